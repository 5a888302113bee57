"""How a run begins: afresh, from its latest whole checkpoint, or not at all because it has finished."""

from pathlib import Path
from typing import Any, NamedTuple

from minirlhf.errors import UserError, muted, notice, warn
from minirlhf.records import checkpoints
from minirlhf.records.folder import RunFolder, has_adapter, stored_run
from minirlhf.records.identity import FUNCTIONS, STAMP, changed_functions, identity, require_same
from minirlhf.records.progress import Progress
from minirlhf.records.unnamed import weights_stamp
from minirlhf.run.outline import Outline, read_progress
from minirlhf.saving import weights_identity

# What a run of release 0.1.0 did not record, and is known by once it has resumed.
_LATER_KEYS = ("rewards", "load_best_model_at_end", "early_stopping_patience", "early_stopping_threshold")


class Start(NamedTuple):
    progress: Progress
    checkpoint: Path | None  # holds the tensors; None for a new run


def find_start(job: Outline, folder: RunFolder, processes: int) -> Start | None:
    """Returns where the run starts, or None if it has finished."""
    now: dict[str, Any] = identity(job) | weights_identity(job.source) | {STAMP: weights_stamp(job.source)}
    stored, status = stored_run(folder.path), folder.status
    step_size, rollout_size = job.sizes(processes)
    if folder.finished:
        require_same(job, now, stored, folder.path, processes)
        has_all_steps = job.total_steps(status["step_size"]) <= status["step"] or status.get("ended_early")
        folder.mend_result(job.source.tokenizer_folder, must_succeed=bool(has_all_steps))
        if has_all_steps:
            notice(
                f"{folder.path} holds this run, already finished at step {status['step']}, and is left as it "
                "is. Raise max_steps or num_epochs to train on, with that folder as output_dir."
            )
            return None

    checkpoint = checkpoints.latest_whole(folder.path)
    if checkpoint is None:
        if has_adapter(folder.path):
            raise UserError(
                f"{folder.path} has finished and its checkpoints are gone, so it cannot take more steps. "
                "Name it as sft_model_path, with another output_dir."
            )
        return Start(Progress(now, step_size, rollout_size), None)

    progress = read_progress(checkpoint)
    if not folder.finished:  # though run.json may say so, if the result was removed
        stored = stored | {"status": None} if stored.get("status") == "finished" else stored
        require_same(job, now, stored, folder.path, processes)
    total = job.total_steps(progress.step_size)
    if total < progress.step:
        raise UserError(
            f"{checkpoint} is past the {total} steps that max_steps or num_epochs now ask for. "
            "Raise them, or use the checkpoint as it is: it is an adapter too."
        )
    notice(f"Resuming from {checkpoint}, at step {progress.step} of {total}.")
    rate_decays = job.config.lr_scheduler_type not in ("constant", "constant_with_warmup")
    if rate_decays and status.get("total_steps", total) != total:
        notice(f"The learning rate now follows a schedule of {total} steps, not {status['total_steps']}.")
    if (step_size, rollout_size) != (progress.step_size, progress.rollout_size):
        notice(f"A step keeps its size of {progress.step_size}, from the first start.")
    if changed := changed_functions(job, now, stored["identity"]):
        warn(
            f"{changed} has changed since step {progress.step}, so later metrics may not "
            "compare with earlier ones. The next line of metrics.jsonl is marked with code_changed."
        )
        progress.note({"code_changed": 1.0})
    state = {part: None for part, known in stored["identity"].get(FUNCTIONS, {}).items() if known is None}
    with muted():  # `require_same` has said what a migration does
        progress.identity = job.carried_over(progress.identity) | {FUNCTIONS: now[FUNCTIONS] | state}
    progress.identity |= {key: now[key] for key in _LATER_KEYS if key in now}
    return Start(progress, checkpoint)


def start_afresh(job: Outline, folder: RunFolder) -> None:
    """Moves the folder's earlier run aside, unless the new run starts from its adapter."""
    adapter = job.source.adapter and Path(job.source.adapter).expanduser().resolve()
    moved = [path.resolve() for path in folder.run_files()]
    if adapter and any(adapter in (path, path.parent) for path in moved):
        raise UserError(f"restart would move {adapter}, which this run starts from. Use another output_dir.")
    if aside := folder.move_run_aside():
        notice(f"Starting afresh. The earlier run is now in {aside}")
