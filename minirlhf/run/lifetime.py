"""A run's start and its end: the folder's lock, the signals, the checkpoint to resume, and the last save."""

import errno
import pickle
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NoReturn

from minirlhf import saving
from minirlhf.config.run import Sizes
from minirlhf.data.hub import model_folder
from minirlhf.errors import EXIT_ERROR, EXIT_STOPPED, Stopped, UserError, notice, warn
from minirlhf.model.device import choose_device
from minirlhf.model.distributed import ProcessGroup
from minirlhf.model.trainer import MOST_SKIPS
from minirlhf.policy import Policy
from minirlhf.records import checkpoints
from minirlhf.records.folder import RunFolder
from minirlhf.records.unnamed import link_latest
from minirlhf.rewards.isolation import exit_despite_leftovers
from minirlhf.run.guards import GpuMeter
from minirlhf.run.recorder import OnLog, Recorder
from minirlhf.run.start import Start, find_start, start_afresh
from minirlhf.run.stopping import StopRequest


class Lifetime:
    """One process's part in it. Only rank 0 has the folder and a recorder."""

    def __init__(self, job: Any, policy: Policy | None, on_log: OnLog | None, restart: bool) -> None:
        """`job` is an `OwnLoop` with its policy, or a `Job`, whose policy is yet to load."""
        self.job = job
        self.on_log = on_log
        self.restart = restart
        self.output_dir = Path(job.config.output_dir).expanduser()
        self.path = self.output_dir.absolute()  # one of the user's threads may change the working directory
        self.stop = StopRequest(self.path)
        self.folder: RunFolder | None = None
        self.recorder: Recorder | None = None
        self.is_finished = False
        self.settled: bytes | None = None  # the progress between the last two steps
        self.settled_updates: int | None = None  # the policy's steps then
        self._given_policy = policy
        self._start: Start | None = None
        self._stack = ExitStack()

    def begin(self) -> None:
        job, stack = self.job, self._stack
        if self._given_policy:
            self.processes = self._given_policy.processes
        else:
            on_gpu = choose_device(job.config).type == "cuda"
            # A download does not poll, so it comes while a signal still ends the process.
            for source in (job.source, *(model.source for model in job.beside)):
                for name in filter(None, (source.base, source.adapter)):
                    model_folder(name)
            self.processes = stack.enter_context(closing(ProcessGroup(on_gpu, job.config.ddp_timeout)))
        stack.callback(setattr, self.processes, "poll", self.processes.poll)
        self.processes.poll = self.poll
        stack.enter_context(self.stop)  # not earlier: joining the other processes does not poll either
        try:
            if self.processes.is_rank_zero:
                self._open_folder()
            self._start = self.processes.gather(self._start)[0]
            if self._start:
                self._load(self._start)
            else:
                self.is_finished = True
                self._load_result()
                self.become_latest()
        except BaseException as error:
            self.end(error)

    def end(self, error: BaseException | None) -> None:
        """Writes the result; or after a stop or a failure saves the last finished step, and raises."""
        with self._stack:
            try:
                if error:
                    raise error
                if self.is_finished:
                    return
                if self.settled is None:
                    raise UserError("the run took no step. Loop over `run.steps()` inside the `with` block.")
                if self.recorder:
                    self.recorder.finish(pickle.loads(self.settled))
                self.processes.gather(None)  # a failure to write the result reaches every process
            except BaseException as failure:
                self._fail(failure)
        notice(f"Finished. The adapter is in {self.output_dir}")

    def become_latest(self) -> None:
        """Call it once every model has loaded, as one of them may lie where the link led."""
        if self.folder:
            link_latest(self.path)

    def poll(self) -> None:
        """Raises Stopped if the run is to stop. Once a step has updated the weights, it may finish first."""
        if not self._is_past_update:
            self.stop.poll()

    def save_if_due(self) -> None:
        if self.recorder and self.recorder.is_save_due(self.progress.step):
            self.recorder.save(self.progress)

    @property
    def _is_past_update(self) -> bool:
        return self.settled_updates is not None and self.policy.steps != self.settled_updates

    def _open_folder(self) -> None:
        self.folder = folder = self._stack.enter_context(closing(RunFolder(self.path)))
        self.stop.clear(only_stale=True)
        if self.restart:
            start_afresh(self.job, folder)
        self._start = find_start(self.job, folder, self.processes.size)
        if self._start and not folder.finished:  # loading takes minutes, in which launchers read the status
            progress = self._start.progress
            total = self.job.total_steps(progress.step_size)
            known = {"stage": self.job.stage, "identity": progress.identity, "total_steps": total}
            folder.report(status="running", message="", step=progress.step, **known)
        if self._start and self.job.source.adapter and Path(self.job.source.adapter).is_dir():
            folder.keep_start(Path(self.job.source.adapter))

    def _load(self, start: Start) -> None:
        """Gets the policy and the progress, as the checkpoint left them."""
        job, processes = self.job, self.processes
        self.progress = progress = start.progress
        self.total_steps: int = job.total_steps(progress.step_size)
        self.intervals = job.intervals(progress.step_size)
        sizes = Sizes(progress.step_size, progress.rollout_size)
        given = self._given_policy
        self.policy: Policy = given or Policy(job.spec(sizes, progress.step, processes.size), processes)
        if turns := self.policy.spec.turns:
            self._stack.callback(turns.close)
        trainer = self.policy.trainer()
        trainer.most_skips = min(MOST_SKIPS, self.total_steps)
        if start.checkpoint:
            saving.restore(self.policy, start.checkpoint, progress.policy)
        if not given:
            job.introduce(sizes, processes.size, len(trainer.adapter.parameters))
        progress.policy = saving.policy_state(self.policy)
        self.meter = GpuMeter(self.policy.model.device)
        self._stack.callback(self.meter.closed.set)
        if self.folder:
            self.recorder = Recorder(job, self.policy, progress, self.folder, self.total_steps, self.on_log)
            self._stack.callback(self.recorder.logs.close, self._is_hurried)
            progress.log_sizes = dict(self.recorder.logs.sizes)
        if progress.step:
            self.settled, self.settled_updates = pickle.dumps(progress), self.policy.steps

    def _load_result(self) -> None:
        """The caller's policy is the trained one after the `with` block, whenever the training was."""
        if self._given_policy:
            saved = checkpoints.checkpoints(self.path)
            if not saved:
                raise UserError(
                    f"{self.path} has finished. Its checkpoints are gone, so use Policy.load on it."
                )
            self._given_policy.load_state(saved[-1])

    def _is_hurried(self) -> bool:
        """True if the logs' last upload must be brief: the run is stopping, or has failed."""
        try:
            self.stop.poll()
        except Stopped:
            return True
        return not (self.folder and self.folder.finished)

    def _fail(self, error: BaseException) -> NoReturn:
        if self._start and not self.processes.parted:
            self.stop.pass_on()
        reason = self.processes.leave(_explained(error))
        if self._start and self.folder:
            self._save_after(reason, self.folder)
            self.stop.clear()
        self.processes.wait_for_all()  # torchrun ends every process as soon as one exits
        if isinstance(reason, Stopped):
            exit_despite_leftovers(EXIT_STOPPED)
            raise Stopped(f"by {reason}. Run the same command to resume.") from None
        exit_despite_leftovers(EXIT_ERROR)
        raise reason from reason.__cause__

    def _save_after(self, reason: BaseException, folder: RunFolder) -> None:
        """Saves the last finished step and the status. After a failure, the earlier checkpoints all stay."""
        stopped = isinstance(reason, Stopped)
        try:
            if self._is_past_update:
                warn(
                    "no new checkpoint: the step failed after its update, so the weights "
                    "are ahead of the state."
                )
            elif self.recorder and self.settled:
                checkpoint = self.recorder.save(pickle.loads(self.settled), may_prune=stopped)
                if checkpoint:
                    notice(f"Saved {checkpoint}")
        except Exception as error:  # a full disk or a failed GPU; neither may hide the first reason
            if str(_explained(error)) != str(reason):
                warn(f"no new checkpoint: {_explained(error)}")
        if not folder.finished:
            folder.report_end("stopped" if stopped else "failed", str(reason))


def _explained(error: BaseException) -> BaseException:
    """Returns a full disk's error with its remedy, and any other as it is."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return UserError(
            f"cannot write {error.filename or 'to output_dir'}: {error.strerror}. Earlier checkpoints are "
            "whole. Free some space or lower save_total_limit, then run the same command to resume."
        )
    return error
