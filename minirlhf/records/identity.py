"""What makes two commands the same run: the settings that shape the weights, the rows and the functions.

Files are compared by content, so a run can move to another machine. Training adds the weights' checksums.
"""

import dataclasses
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from minirlhf.config.types import FUNCTION_KEYS, mapped
from minirlhf.errors import UserError
from minirlhf.records.functions import entries, function_checksums, name_of, source_checksums

if TYPE_CHECKING:
    from minirlhf.run.outline import Outline

HARMLESS = """
    max_steps num_epochs output_dir logging_steps logging_strategy log_completions
    eval_steps eval_strategy eval_temperature eval_dataset_path
    save_steps save_strategy save_minutes save_total_limit use_wandb wandb_project wandb_run_name
    device bf16 kernels cuda_graphs share_prefixes draft_tokens
    memory_limit micro_batch_tokens gradient_checkpointing reward_timeout judge_url judge_max_calls
    chat_template_path eos_token datasets dataset_config dataset_train_split dataset_test_split
    use_multi_reward ddp_timeout tool_timeout tool_threads allow_changed_functions
""".split()  # noqa: SIM905
BY_CONTENT = {
    "model_name": "the model (model_name)",
    "sft_model_path": "the starting adapter (sft_model_path)",
    "dataset_path": "the data set (dataset_path)",
}
FUNCTIONS = "functions"  # their parts' checksums. A part that changed as the run went is state, and has None
STAMP = "weights_stamp"  # only finds an unnamed run's folder
Stored = Mapping[str, Any]  # what `folder.stored_run` returns


def identity(job: "Outline") -> dict[str, Any]:
    """Returns all that a resumed run must share with its checkpoint but the weights, as plain JSON."""
    settings, functions, config = job.settings(), job.functions(), job.config
    settings |= {
        key: mapped(_name, functions[key]) for key in (*FUNCTION_KEYS, "rewards") if key in functions
    }
    if config.keeps_best:  # then the evaluations choose the result
        when = {key: settings.get(key) for key in ("eval_steps", "eval_strategy", "eval_temperature")}
        settings["the evaluation"] = when | {"rows": job.held_out_checksum()[:12]}
    left_out = (*HARMLESS, "model_name", "sft_model_path", "fgsea_dir", "episodes_path")  # known by content
    kept = {key: value for key, value in settings.items() if key not in left_out}
    return json.loads(json.dumps(kept | {FUNCTIONS: function_checksums(functions)}))


def _name(entry: Any) -> str | None:
    return None if entry is None else name_of(entry)


def require_same(
    job: "Outline", now: Mapping[str, Any], run: Stored, folder: Path, processes: int = 1
) -> None:
    """Raises an error that lists what sets the job apart from the folder's run. `now` is its identity."""
    if found := differences(job, now, run, processes):
        is_open = run.get("status") != "finished" and changed_functions(job, now, run["identity"])
        hint = " To go on with the changed functions, set allow_changed_functions." if is_open else ""
        raise UserError(
            f"{folder} holds a different run: {'; '.join(found)}. Undo the change to resume it, or choose "
            f"another output_dir. To build on it there, set sft_model_path to its latest checkpoint.{hint}"
        )


def has_all_steps(run: Mapping[str, Any], total_steps: int) -> bool:
    """True if a finished run has nothing left to do. More steps extend it, unless it ended early."""
    return total_steps <= run["step"] or bool(run.get("ended_early"))


def differences(job: "Outline", now: Mapping[str, Any], run: Stored, processes: int = 1) -> list[str]:
    """Returns a phrase for each. More steps are none, and neither is mending a function that failed."""
    if not run:
        return []
    before, step_size = job.carried_over(run["identity"]), run["step_size"]
    if before["stage"] != now["stage"]:
        return [f"stage was {before['stage']!r}, is now {now['stage']!r}"]
    total = job.total_steps(step_size)
    is_done = run.get("status") == "finished" and has_all_steps(run, total)
    if is_done:  # a key that is newer than the run was unset in it
        fields = dataclasses.fields(job.config)
        before = {field.name: field.default for field in fields if field.default in (None, False)} | before
    skipped = {FUNCTIONS, STAMP, "base_weights"}  # model_name says more exactly what that does
    if job.sizes(processes).step == step_size:  # another way to cut up the same step
        skipped |= {"batch_size", "gradient_accumulation_steps"}
    found = [
        f"{BY_CONTENT.get(key, key)} was {before[key]!r}, is now {now[key]!r}"
        for key in now
        if key not in skipped and before.get(key, now[key]) != now[key]
    ]
    if is_done and total != run["total_steps"]:
        found.append(f"it was to take {run['total_steps']} steps, and has finished; this one takes {total}")
    changed = changed_functions(job, now, before)
    if changed and (is_done or not _may_change_functions(job, run)):
        found.append(f"{changed} changed")
    return found


def changed_functions(job: "Outline", now: Mapping[str, Any], before: Mapping[str, Any]) -> str:
    """Returns the names of the parts that differ, as words."""
    if FUNCTIONS in before:
        old, new = before[FUNCTIONS], now[FUNCTIONS]
        parts = [part for part in old if old[part] not in (None, new.get(part, old[part]))]
        changed = [part.partition(": ")[2] for part in parts]
    else:
        new = source_checksums(job.functions())
        old = before.get("code", new)
        changed = [name for name in old | new if old.get(name) != new.get(name)]
    return f"the code or value of {', '.join(changed[:5])}" if changed else ""


def _may_change_functions(job: "Outline", run: Stored) -> bool:
    if job.config.allow_changed_functions:
        return True
    if FUNCTIONS not in (before := run["identity"]):  # 0.1.0 allowed it, and its checksums count comments
        return before.get("code", {}).keys() == source_checksums(job.functions()).keys()
    blamed = (word for label, entry in entries(job.functions()) for word in (label, name_of(entry)))
    words = re.findall(r"\w+", run.get("message", ""))
    return run.get("status") == "failed" and any(word in words for word in blamed)
