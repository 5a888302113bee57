"""How a run begins: afresh, from its latest whole checkpoint, or not at all because it has finished."""

from pathlib import Path
from typing import NamedTuple

from minirlhf.errors import UserError, notice, warn
from minirlhf.records import checkpoints
from minirlhf.records.folder import RunFolder, has_adapter
from minirlhf.records.identity import identity, require_same
from minirlhf.records.progress import Progress
from minirlhf.run.outline import Outline, read_progress
from minirlhf.run.user_code import changed_code, code_checksums
from minirlhf.saving import weights_identity

CODE = "code"  # the checksums' key in an identity. Only stored identities have it, so it refuses no run


class Start(NamedTuple):
    progress: Progress
    checkpoint: Path | None  # holds the tensors; None for a new run


def find_start(job: Outline, folder: RunFolder, processes: int) -> Start | None:
    """Returns where the run starts, or None if it has finished."""
    now, status = identity(job.settings() | weights_identity(job.source)), folder.status
    code = code_checksums(job.functions())
    step_size, rollout_size = job.sizes(processes)
    if folder.finished:
        before = job.carried_over(status["identity"])
        require_same(before, now, folder.path, same_step_size=step_size == status["step_size"])
        has_all_steps = job.total_steps(status["step_size"]) <= status["step"] or "ended_early" in status
        folder.mend_result(job.source.tokenizer_folder, must_succeed=has_all_steps)
        if has_all_steps:
            _say_finished(folder, code)
            return None

    checkpoint = checkpoints.latest_whole(folder.path)
    if checkpoint is None:
        if has_adapter(folder.path):
            raise UserError(
                f"{folder.path} has finished and its checkpoints are gone, so it cannot take more steps. "
                "Name it as sft_model_path, with another output_dir."
            )
        return Start(Progress({**now, CODE: code}, step_size, rollout_size), None)

    progress = read_progress(checkpoint)
    progress.identity = job.carried_over(progress.identity)
    require_same(progress.identity, now, folder.path, same_step_size=step_size == progress.step_size)
    total = job.total_steps(progress.step_size)
    if total < progress.step:
        raise UserError(
            f"{checkpoint} is past the {total} steps that max_steps or num_epochs now ask for. "
            "Raise them, or use the checkpoint as it is: it is an adapter too."
        )
    notice(f"Resuming from {checkpoint}, at step {progress.step} of {total}.")
    rate_decays = not job.config.lr_scheduler_type.startswith("constant")
    if rate_decays and status.get("total_steps", total) != total:
        notice(f"The learning rate now follows a schedule of {total} steps, not {status['total_steps']}.")
    if (step_size, rollout_size) != (progress.step_size, progress.rollout_size):
        notice(f"A step keeps its size of {progress.step_size}, from the first start.")
    if changed := changed_code(progress.identity.get(CODE, {}), code):
        warn(
            f"the code of {changed} has changed since step {progress.step}, so later metrics may not "
            "compare with earlier ones. The next line of metrics.jsonl is marked with code_changed."
        )
        progress.note({"code_changed": 1.0})
    progress.identity[CODE] = code
    return Start(progress, checkpoint)


def start_afresh(job: Outline, folder: RunFolder) -> None:
    """Moves the folder's earlier run aside, unless the new run starts from its adapter."""
    adapter = job.source.adapter and Path(job.source.adapter).expanduser().resolve()
    moved = [path.resolve() for path in folder.run_files()]
    if adapter and any(adapter in (path, path.parent) for path in moved):
        raise UserError(f"restart would move {adapter}, which this run starts from. Use another output_dir.")
    if aside := folder.move_run_aside():
        notice(f"Starting afresh. The earlier run is now in {aside}")


def _say_finished(folder: RunFolder, code: dict[str, str]) -> None:
    notice(
        f"{folder.path} holds this run, already finished at step {folder.status['step']}, and is left as it "
        "is. Raise max_steps or num_epochs to train on, or choose another output_dir."
    )
    if changed := changed_code(folder.status["identity"].get(CODE, {}), code):
        warn(
            f"the code of {changed} has changed since then, so that adapter was trained with the old code. "
            "To train with the new, choose another output_dir, or in Python pass restart=True."
        )
