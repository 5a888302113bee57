"""How a run begins: afresh, from its latest whole checkpoint, or not at all because it has finished."""

from pathlib import Path
from typing import Any, NamedTuple

from minirlhf.data.hub import model_folder
from minirlhf.errors import UserError, muted, notice, warn
from minirlhf.jobs.job import Job
from minirlhf.model.device import choose_device
from minirlhf.model.distributed import ProcessGroup
from minirlhf.policy import Policy
from minirlhf.records import checkpoints
from minirlhf.records.folder import RunFolder, has_adapter, stored_run
from minirlhf.records.identity import (
    FUNCTIONS,
    STAMP,
    changed_functions,
    has_all_steps,
    identity,
    require_same,
)
from minirlhf.records.progress import Progress
from minirlhf.records.unnamed import weights_stamp
from minirlhf.run.outline import Outline, read_progress
from minirlhf.saving import weights_identity

# What a run of release 0.1.0 did not record, and is known by once it has resumed.
_LATER_KEYS = ("rewards", "load_best_model_at_end", "early_stopping_patience", "early_stopping_threshold")


class Start(NamedTuple):
    progress: Progress
    checkpoint: Path | None  # holds the tensors; None for a new run


def join_processes(job: Job[Any]) -> ProcessGroup:
    """Downloads every model of the job, and then meets the other processes."""
    on_gpu = choose_device(job.config).type == "cuda"
    for source in (job.source, *(model.source for model in job.beside)):
        for name in filter(None, (source.base, source.adapter)):
            model_folder(name)
    return ProcessGroup(on_gpu, job.config.ddp_timeout)


def find_start(job: Outline, folder: RunFolder, processes: int, restart: bool) -> Start | None:
    """Returns where the run starts, or None if it has finished."""
    if restart:
        folder.move_run_aside(job.source.adapter)
    now: dict[str, Any] = identity(job) | weights_identity(job.source) | {STAMP: weights_stamp(job.source)}
    stored, status = stored_run(folder.path), folder.status
    step_size, rollout_size = job.sizes(processes)
    if folder.finished:
        require_same(job, now, stored, folder.path, processes)
        is_done = has_all_steps(status, job.total_steps(status["step_size"]))
        folder.mend_result(job.source.tokenizer_folder, must_succeed=is_done)
        if is_done:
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


def record_start(job: Outline, folder: RunFolder, progress: Progress) -> None:
    """Writes what cannot wait for the model, which takes minutes to load."""
    if not folder.finished:  # launchers read the status meanwhile
        total = job.total_steps(progress.step_size)
        known = {"stage": job.stage, "identity": progress.identity, "total_steps": total}
        folder.report(status="running", message="", step=progress.step, **known)
    if job.source.adapter and Path(job.source.adapter).is_dir():
        folder.keep_start(Path(job.source.adapter))


def load_result(policy: Policy, run: Path) -> None:
    """Gives the caller's policy the weights of a run that has finished earlier."""
    saved = checkpoints.checkpoints(run)
    if not saved:
        raise UserError(f"{run} has finished. Its checkpoints are gone, so use Policy.load on it.")
    policy.load_state(saved[-1])
