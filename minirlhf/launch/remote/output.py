"""What both launchers must know of a run's folder, to refuse a job early and to copy results safely."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from minirlhf.config.types import FUNCTION_KEYS, as_settings
from minirlhf.errors import UserError
from minirlhf.files import read_json
from minirlhf.jobs.checksums import fingerprint
from minirlhf.jobs.job import Job

# A run records these by their weights, or lets them change together.
_LEFT_TO_TRAINING = (
    "model_name",
    "sft_model_path",
    "dataset_path",
    "episodes_path",
    "batch_size",
    "gradient_accumulation_steps",
)
_RESULTS = (
    *("*.safetensors", "config.json", "adapter_config.json", "checkpoint-*", "best"),
    *("metrics.jsonl", "eval.jsonl", "completions.jsonl"),
)


def require_nothing_to_lose(folder: Path) -> None:
    """Results will be written over what is there, so it must be a run's own."""
    if (folder / "run.json").exists() or any(folder.glob("checkpoint-*/manifest.json")):
        return
    if path := any_result(folder):
        raise UserError(
            f"output_dir: {folder} already holds {path.name}, from something else. Choose another."
        )


def any_result(folder: Path) -> Path | None:
    return next((path for pattern in _RESULTS for path in folder.glob(pattern)), None)


def with_each_entry(entries: Any, change: Callable[[str], str]) -> Any:
    """Returns the value of one of FUNCTION_KEYS, in its own shape, with `change` applied to each entry."""
    if isinstance(entries, Mapping):
        return {name: with_each_entry(entry, change) for name, entry in entries.items()}
    if isinstance(entries, list):
        return [with_each_entry(entry, change) for entry in entries]
    return change(entries) if isinstance(entries, str) else entries


def require_same_run(job: Job[Any], before: dict[str, Any], output_dir: Path) -> None:
    """`before` is the run's identity. Training checks it too, but only after the queue or the bill."""
    before = job.carried_over(before)
    now: dict[str, Any] = as_settings(job.config) | job.format.settings()
    now |= {"use_4bit": job.source.nf4, "stage": job.stage}
    for key in set(FUNCTION_KEYS) & set(now):  # by name alone: their files lie elsewhere over there
        now[key] = with_each_entry(now[key], lambda entry: entry.rpartition(":")[2])
    now = json.loads(json.dumps(now, default=str))
    changed = [
        key for key in before if key not in _LEFT_TO_TRAINING and now.get(key, before[key]) != before[key]
    ]
    if before and fingerprint(job.train)[:12] not in before["dataset_path"]:
        changed.append("the training rows")
    if changed:
        raise UserError(
            f"{output_dir} holds a run that differs in {', '.join(changed)}. "
            "Undo the change to resume it, or choose another output_dir."
        )


def drop_outdated_result(folder: Path) -> None:
    """A finished run that got more steps moved its adapter to finished-N, and a copy deletes nothing."""
    stage, run = folder / "minirlhf.json", folder / "run.json"
    if stage.is_file() and run.is_file() and read_json(run).get("status") != "finished":
        aside = folder / f"finished-{read_json(stage).get('step')}"
        names = ("adapter_config.json", "adapter_model.safetensors", stage.name)
        if all((aside / name).is_file() for name in names):
            for name in names:
                (folder / name).unlink(missing_ok=True)
