"""`Run` gives any loop a folder, metrics, checkpoints, clean stops and an exact resume.

    with Run(policy, "runs/mine", max_steps=100) as run:
        for step in run.steps():
            ...
            run.log(policy.optim_step(run.learning_rate))

A step is one turn of that loop. Evaluation, logs and checkpoints come between two steps, and whatever ends
a run early, its last finished step is saved. Of several processes, only rank 0 writes.
"""

import errno
import math
import os
import pickle
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from minirlhf import saving
from minirlhf.config.run import Sizes
from minirlhf.errors import EXIT_ERROR, EXIT_STOPPED, Stopped, UserError, notice, warn
from minirlhf.jobs.job import Job
from minirlhf.model.distributed import ProcessGroup
from minirlhf.model.routing import Routing
from minirlhf.model.runtime import NOT_FINITE_REMEDY
from minirlhf.model.trainer import MOST_SKIPS
from minirlhf.policy import Policy
from minirlhf.records.folder import RunFolder, open_folder
from minirlhf.records.unnamed import link_latest
from minirlhf.rewards.isolation import exit_despite_leftovers
from minirlhf.run.guards import GpuMeter, Guards
from minirlhf.run.outline import own_loop, progress_json
from minirlhf.run.recorder import OnLog, Recorder
from minirlhf.run.start import Start, find_start, join_processes, load_result, record_start
from minirlhf.run.stopping import StopRequest
from minirlhf.seeds import rollout_rows

__all__ = ["OnLog", "Run"]

Item = TypeVar("Item")
Evaluate = Callable[[], Mapping[str, float]]
COUNTED = ("completion_tokens", "decode_steps", "prefill_tokens")


class Run:
    def __init__(
        self,
        policy: Policy | Job[Any],
        output_dir: str | os.PathLike[str] | None = None,
        *,
        settings: Mapping[str, Any] | None = None,
        on_log: OnLog | None = None,
        restart: bool = False,
        **keys: Any,
    ) -> None:
        """`keys` are a run's, such as max_steps. `settings` are your own values that decide the result.

        A method of ours passes its job in place of a policy, which then loads only if there is work left.
        """
        job = own_loop(policy.spec, output_dir, settings, keys) if isinstance(policy, Policy) else policy
        self._job: Any = job
        self._given_policy = policy if isinstance(policy, Policy) else None
        self._on_log = on_log
        self._restart = restart
        self.config = job.config
        self.folder = Path(self.config.output_dir).expanduser()
        self._path = self.folder.absolute()  # one of the user's threads may change the working directory
        self.guards = Guards()
        self._stop = StopRequest(self._path)
        self._is_open = False
        self._recorder: Recorder | None = None
        self._settled: bytes | None = None  # the progress between the last two steps
        self._settled_updates = 0  # the policy's steps then
        self._usage_before: dict[str, float] | None = None  # the policy's, while a step is in hand

    def __enter__(self) -> "Run":
        self._context = self._lifetime()
        self._context.__enter__()
        self._is_open = True
        return self

    def __exit__(self, *error: Any) -> None:
        self._is_open = False
        self._context.__exit__(*error)

    @property
    def step(self) -> int:
        """The number of steps that are done."""
        return self._progress.step

    @property
    def learning_rate(self) -> float:
        """The policy's learning_rate, as the run's schedule has it for the step in hand."""
        return self.config.scheduled(self.policy.learning_rate, self.step, self.total_steps)

    def steps(self, evaluate: Evaluate | None = None) -> Iterator[int]:
        """Yields the number of steps that are done. `evaluate` returns held-out scores, such as reward."""
        if not self._is_open:
            raise UserError("a run must be opened before its steps are taken: with Run(...) as run:")
        if self.is_finished:
            return
        if self._recorder:
            link_latest(self._path)  # only now, as a model that had to load may lie where the link led
        self._ticked = time.perf_counter()
        while True:
            if not self._progress.recorded:
                self._record(evaluate)
            if self.step == self.total_steps or self._progress.waited == self.config.early_stopping_patience:
                return
            if self._recorder and self._recorder.is_save_due(self.step):
                self._recorder.save(self._progress)
            self.policy.processes.poll()
            self.policy.draws = 0  # so that no evaluation moves what training samples
            self.policy.routing = Routing()  # no checkpoint holds it
            self._usage_before = self.policy.usage.copy()
            yield self.step
            self._end_step()

    def batch(self, rows: Sequence[Item], size: int) -> list[Item]:
        """Returns the step's share of the rows, which are shuffled anew in each epoch."""
        return [rows[at] for at in rollout_rows(len(rows), size, self.policy.config.seed, self.step)]

    def log(self, metrics: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Takes the step's metrics for metrics.jsonl, which holds their means since its last line."""
        given = {**(metrics or {}), **more}
        numbers = {key: None if value is None else float(value) for key, value in given.items()}
        self._progress.note(numbers)
        self.guards.watch(numbers)

    def log_again(self, metrics: Mapping[str, float | None]) -> None:
        """Takes metrics that an earlier step has logged already, and which no guard should count twice."""
        self._progress.note(metrics)

    def log_completions(self, lines: Sequence[Mapping[str, Any]]) -> None:
        """Adds lines to completions.jsonl."""
        if self._recorder:
            stamped = ({"step": self.step + 1, **line} for line in lines)
            self._recorder.logs.append("completions.jsonl", stamped)

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Adds the time that the block takes to the metric `seconds/PHASE`. The policy times itself."""
        start = time.perf_counter()
        yield
        self._progress.note({f"seconds/{phase}": time.perf_counter() - start})

    @contextmanager
    def _lifetime(self) -> Iterator[None]:
        """All that comes before and after the `with` block, which runs at the `yield`."""
        job, given = self._job, self._given_policy
        folder, start = None, None
        with ExitStack() as stack:
            processes = given.processes if given else stack.enter_context(closing(join_processes(job)))
            stack.callback(setattr, processes, "poll", processes.poll)
            processes.poll = self._poll
            self._stop.listen(stack)  # not earlier: neither a download nor joining the others polls
            try:
                if processes.is_rank_zero:
                    folder = stack.enter_context(open_folder(self._path))
                    self._stop.clear(only_stale=True)
                    start = find_start(job, folder, processes.size, self._restart)
                    if start:
                        record_start(job, folder, start.progress)
                start = processes.gather(start)[0]
                self.is_finished = start is None  # then `steps` yields nothing
                if start is None:
                    if given:
                        load_result(given, self._path)
                    if folder:
                        link_latest(self._path)
                    yield
                    return
                self._load(start, processes, folder, stack)
                yield
                self._finish()
            except BaseException as error:
                self._fail(error, processes, folder, has_begun=start is not None)
        notice(f"Finished. The adapter is in {self.folder}")

    def _load(
        self, start: Start, processes: ProcessGroup, folder: RunFolder | None, stack: ExitStack
    ) -> None:
        """Gets the policy as the checkpoint left it, and on rank 0 the recorder."""
        job, given = self._job, self._given_policy
        self._progress = progress = start.progress
        self.state = progress.state  # the loop's own, which checkpoints keep
        self.sizes = Sizes(progress.step_size, progress.rollout_size)
        self.total_steps: int = job.total_steps(progress.step_size)
        self._intervals = job.intervals(progress.step_size)
        self.policy: Policy = given or Policy(job.spec(self.sizes, self.step, processes.size), processes)
        if turns := self.policy.spec.turns:
            stack.callback(turns.close)
        trainer = self.policy.trainer()
        trainer.most_skips = min(MOST_SKIPS, self.total_steps)
        if start.checkpoint:
            saving.restore(self.policy, start.checkpoint, progress.policy)
        if not given:
            job.introduce(self.sizes, processes.size, len(trainer.adapter.parameters))
        self._meter = GpuMeter(self.policy.model.device)
        stack.callback(self._meter.closed.set)
        if folder:
            self._recorder = Recorder(job, self.policy, progress, folder, self._on_log)
            # The logs' last upload must be brief if the run is stopping, or has failed.
            stack.callback(self._recorder.logs.close, lambda: self._stop.is_asked() or not folder.finished)
        if start.checkpoint:
            self._settle()

    def _end_step(self) -> None:
        assert self._usage_before is not None
        progress, before = self._progress, self._usage_before
        usage = self.policy.usage
        used = {key: now - before.get(key, 0) for key, now in usage.items() if now != before.get(key)}
        self._usage_before = None
        progress.note({key: value for key, value in used.items() if key.startswith("seconds/")})
        self.log(self._meter.take())
        if used.get("slots_offered"):
            progress.note({"occupancy": used["slots_taken"] / used["slots_offered"]})
        for key in ("trained_tokens", *(COUNTED if used.get("completion_tokens") else ())):
            progress.counts[key] = progress.counts.get(key, 0) + int(used.get(key, 0))
        progress.step += 1
        progress.recorded = False
        self._tick()
        self._settle()

    def _record(self, evaluate: Evaluate | None) -> None:
        """Evaluates and logs the step that just ended. A stop in between leaves both to the resumed run."""
        progress, config, step = self._progress, self.config, self.step
        at_an_end = step in (0, self.total_steps)
        scores, every = {}, self._intervals
        is_due = at_an_end or (every.evaluation and step % every.evaluation == 0)
        if evaluate and is_due and config.eval_strategy != "no":
            self.policy.draws = 0
            with self.timed("eval"):
                given = evaluate()
            scores = {f"eval_{key.removeprefix('eval_')}": float(value) for key, value in given.items()}
            self._check_held_out(scores)
            progress.judge(scores, config.early_stopping_threshold)
        if step == 0 and config.keeps_best and not scores.keys() & {"eval_reward", "eval_loss"}:
            raise UserError(
                "early_stopping_patience and load_best_model_at_end need a held-out reward or loss. "
                "Set test_size or eval_dataset_path."
            )
        self._tick()
        logged = at_an_end or bool(scores) or (every.log > 0 and step % every.log == 0)
        if self._recorder:
            self._recorder.record(progress, scores, logged)
        if logged:
            progress.window = {}
        progress.recorded = True
        self._settle()

    def _settle(self) -> None:
        """Marks the present as the point that a stop or a failure goes back to."""
        progress = self._progress
        progress.state = self.state
        progress.policy = saving.policy_state(self.policy)
        if progress.step == 1:
            progress_json(progress)  # a state that cannot be saved fails now, and not at the first checkpoint
        self._settled = pickle.dumps(progress)
        self._settled_updates = self.policy.steps

    def _tick(self) -> None:
        now = time.perf_counter()
        self._progress.seconds += now - self._ticked
        self._ticked = now

    def _check_held_out(self, scores: dict[str, float]) -> None:
        if math.isfinite(scores.get("eval_loss", 0.0)):
            return
        problem = f"the loss on the held-out rows is not finite at step {self.step}."
        if self.step == self.total_steps:
            raise UserError(f"{problem} {NOT_FINITE_REMEDY}")
        warn(problem)

    @property
    def _is_past_update(self) -> bool:
        return self._settled is not None and self.policy.steps != self._settled_updates

    def _poll(self) -> None:
        """Raises Stopped if the run is to stop. Once a step has updated the weights, it may finish first."""
        if not self._is_past_update and self._stop.is_asked():
            raise Stopped(self._stop.reason)

    def _finish(self) -> None:
        if self._usage_before is not None and self._is_past_update:  # the loop was left by `break`
            self._end_step()
            self._record(None)
        if self._settled is None:
            raise UserError("the run took no step. Loop over `run.steps()` inside the `with` block.")
        if self._recorder:
            self._recorder.finish(pickle.loads(self._settled))
        self.policy.processes.gather(None)  # a failure to write the result reaches every process

    def _fail(
        self, error: BaseException, processes: ProcessGroup, folder: RunFolder | None, has_begun: bool
    ) -> NoReturn:
        """Ends every process, once the last finished step is saved. A run that was refused writes nothing."""
        if has_begun and not processes.parted:
            self._stop.pass_on()
        reason = processes.leave(_explained(error))
        stopped = isinstance(reason, Stopped)
        if has_begun and folder:
            self._save_after(reason)
            if not folder.finished:
                folder.report_end("stopped" if stopped else "failed", str(reason))
            self._stop.clear()
        processes.wait_for_all()  # torchrun ends every process as soon as one exits
        exit_despite_leftovers(EXIT_STOPPED if stopped else EXIT_ERROR)
        if stopped:
            raise Stopped(f"by {reason}. Run the same command to resume.") from None
        raise reason from reason.__cause__

    def _save_after(self, reason: BaseException) -> None:
        """Saves the last finished step. After a failure, the earlier checkpoints all stay."""
        try:
            if self._is_past_update:
                warn("no new checkpoint: the step failed after its update, so the weights are ahead.")
            elif self._recorder and self._settled:
                progress = pickle.loads(self._settled)
                if checkpoint := self._recorder.save(progress, may_prune=isinstance(reason, Stopped)):
                    notice(f"Saved {checkpoint}")
        except Exception as error:  # a full disk or a failed GPU; neither may hide the first reason
            if str(_explained(error)) != str(reason):
                warn(f"no new checkpoint: {_explained(error)}")


def _explained(error: BaseException) -> BaseException:
    """Returns a full disk's error with its remedy, and any other as it is."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return UserError(
            f"cannot write {error.filename or 'to output_dir'}: {error.strerror}. Earlier checkpoints are "
            "whole. Free some space or lower save_total_limit, then run the same command to resume."
        )
    return error
