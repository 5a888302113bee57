"""`Run` gives any loop a folder, metrics, checkpoints, clean stops and an exact resume.

    with Run(policy, "runs/mine", max_steps=100) as run:
        for step in run.steps():
            ...
            run.log(policy.optim_step(run.learning_rate))

A step is one turn of that loop. Evaluation, logs and checkpoints come between two steps, and whatever ends
a run early, its last finished step is saved. lifetime.py has its start and its end.
"""

import math
import os
import pickle
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from minirlhf import saving
from minirlhf.config.run import Sizes
from minirlhf.errors import UserError, warn
from minirlhf.model.routing import Routing
from minirlhf.model.runtime import NOT_FINITE_REMEDY
from minirlhf.policy import Policy
from minirlhf.run.guards import Guards
from minirlhf.run.lifetime import Lifetime
from minirlhf.run.outline import own_loop, progress_json
from minirlhf.run.recorder import OnLog
from minirlhf.seeds import rollout_rows

if TYPE_CHECKING:
    from minirlhf.jobs.job import Job

__all__ = ["OnLog", "Run"]

Item = TypeVar("Item")
Evaluate = Callable[[], Mapping[str, float]]
COUNTED = ("completion_tokens", "decode_steps", "prefill_tokens")


class Run:
    def __init__(
        self,
        policy: "Policy | Job[Any]",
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
        if isinstance(policy, Policy):
            self._life = Lifetime(own_loop(policy.spec, output_dir, settings, keys), policy, on_log, restart)
        else:
            self._life = Lifetime(policy, None, on_log, restart)
        self.config = self._life.job.config
        self.folder = self._life.output_dir
        self.guards = Guards()
        self._is_open = False
        self._step_in_hand: tuple[int, dict[str, float]] | None = None  # the policy's steps and usage before

    def __enter__(self) -> "Run":
        self._life.begin()
        self._is_open = True
        self.is_finished = self._life.is_finished  # then `steps` yields nothing
        if not self.is_finished:
            self.policy = self._life.policy
            self._progress = self._life.progress
            self.state = self._progress.state  # the loop's own, which checkpoints keep
            self.sizes = Sizes(self._progress.step_size, self._progress.rollout_size)
            self.total_steps = self._life.total_steps
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._is_open = False
        if error is None and self._step_in_hand and self._step_in_hand[0] != self.policy.steps:
            try:  # the loop was left by `break`, after an update
                self._end_step()
                self._record(None)
            except BaseException as failure:
                error = failure
        self._life.end(error)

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
        self._life.become_latest()
        self._ticked = time.perf_counter()
        while True:
            if not self._progress.recorded:
                self._record(evaluate)
            if self.step == self.total_steps or self._progress.waited == self.config.early_stopping_patience:
                return
            self._life.save_if_due()
            self.policy.processes.poll()
            self.policy.draws = 0  # so that no evaluation moves what training samples
            self.policy.routing = Routing()  # no checkpoint holds it
            self._step_in_hand = self.policy.steps, self.policy.usage.copy()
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
        if self._life.recorder:
            stamped = ({"step": self.step + 1, **line} for line in lines)
            self._life.recorder.logs.append("completions.jsonl", stamped)

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Adds the time that the block takes to the metric `seconds/PHASE`. The policy times itself."""
        start = time.perf_counter()
        yield
        self._progress.note({f"seconds/{phase}": time.perf_counter() - start})

    def _end_step(self) -> None:
        assert self._step_in_hand is not None
        progress, before = self._progress, self._step_in_hand[1]
        usage = self.policy.usage
        used = {key: now - before.get(key, 0) for key, now in usage.items() if now != before.get(key)}
        self._step_in_hand = None
        progress.note({key: value for key, value in used.items() if key.startswith("seconds/")})
        self.log(self._life.meter.take())
        if used.get("slots_offered"):
            progress.note({"occupancy": used["slots_taken"] / used["slots_offered"]})
        for key in ("trained_tokens", *(COUNTED if used.get("completion_tokens") else ())):
            progress.counts[key] = progress.counts.get(key, 0) + int(used.get(key, 0))
        progress.step += 1
        progress.recorded = False
        self._settle()

    def _record(self, evaluate: Evaluate | None) -> None:
        """Evaluates and logs the step that just ended. A stop in between leaves both to the resumed run."""
        progress, config, step = self._progress, self.config, self.step
        at_an_end = step in (0, self.total_steps)
        scores, every = {}, self._life.intervals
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
        if self._life.recorder:
            self._life.recorder.record(progress, scores, logged)
        if logged:
            progress.window = {}
        progress.recorded = True
        self._settle()

    def _settle(self) -> None:
        """Marks the present as the point that a stop or a failure goes back to."""
        progress, recorder = self._progress, self._life.recorder
        self._tick()
        progress.state = self.state
        progress.policy = saving.policy_state(self.policy)
        if recorder:
            progress.log_sizes = dict(recorder.logs.sizes)
        if progress.step == 1:
            progress_json(progress)  # a state that cannot be saved fails now, and not at the first checkpoint
        self._life.settled = pickle.dumps(progress)
        self._life.settled_updates = self.policy.steps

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
