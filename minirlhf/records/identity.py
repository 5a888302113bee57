"""What makes two commands the same run: the settings that shape the weights, the rows and the models.

Files are compared by content, so a run can move to another machine.
"""

import json
from pathlib import Path
from typing import Any

from minirlhf.config.types import FUNCTION_KEYS
from minirlhf.errors import UserError

HARMLESS = """
    max_steps num_epochs output_dir logging_steps log_completions eval_steps eval_temperature
    eval_dataset_path save_steps save_minutes save_total_limit use_wandb wandb_project wandb_run_name
    device bf16 kernels cuda_graphs share_prefixes draft_tokens
    memory_limit micro_batch_tokens gradient_checkpointing reward_timeout
    chat_template_path datasets dataset_config dataset_train_split dataset_test_split
    use_multi_reward ddp_timeout tool_timeout tool_threads
""".split()  # noqa: SIM905
BY_CONTENT = {
    "model_name": "the model (model_name)",
    "sft_model_path": "the starting adapter (sft_model_path)",
    "dataset_path": "the data set (dataset_path)",
}


def identity(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that a resumed run must share with its checkpoint, as plain JSON."""
    settings = dict(settings)
    for key in FUNCTION_KEYS:  # their names, not their code: fixing one that raised must not cost the run
        if key in settings:
            settings[key] = _without_files(settings[key])
    left_out = (*HARMLESS, "fgsea_dir", "episodes_path")  # the rows' checksum stands for those two
    kept = {key: value for key, value in settings.items() if key not in left_out}
    return json.loads(json.dumps(kept))


def _without_files(entries: Any) -> Any:
    """Returns `file.py:name` entries as their names alone."""
    if isinstance(entries, dict):
        return {name: _without_files(entry) for name, entry in entries.items()}
    if isinstance(entries, list):
        return [_without_files(entry) for entry in entries]
    return entries.rpartition(":")[2] if isinstance(entries, str) else entries


def require_same(before: dict[str, Any], now: dict[str, Any], folder: Path, same_step_size: bool) -> None:
    """Raises an error that lists the differences. A key that only one side has never differs."""
    keys = ["stage"] if before["stage"] != now["stage"] else [key for key in before if key in now]
    if same_step_size:  # another way to cut up the same step
        keys = [key for key in keys if key not in ("batch_size", "gradient_accumulation_steps")]
    differences = [
        f"{BY_CONTENT.get(key, key)} was {before[key]!r}, is now {now[key]!r}"
        for key in keys
        if before[key] != now[key]
    ]
    if differences:
        raise UserError(
            f"{folder} holds a different run: {'; '.join(differences)}. Undo the change to resume it, or "
            "choose another output_dir. To build on it there, set sft_model_path to its latest checkpoint."
        )
