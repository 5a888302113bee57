"""Scores completions: each reward function is called as TRL calls it, and their results are weighed."""

import inspect
import numbers
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from minirlhf.data.examples import Prompt
from minirlhf.data.images import with_full_paths
from minirlhf.rewards.answers import Judge
from minirlhf.rewards.culprit import Batch, explain
from minirlhf.rewards.function import BadResult, Signature, as_python, with_logs
from minirlhf.rewards.guard import Failure, Guard
from minirlhf.rewards.played import Played, completion_of, is_lost, parts_of, with_lost_episodes
from minirlhf.rewards.score import Score
from minirlhf.rewards.trainer_state import TrainerState

Ids = Sequence[int]  # a completion's
Scores = list[Score] | Awaitable[list[Score]]
ScoreBatch = Callable[[Sequence[Prompt], Sequence[str], Sequence[Ids]], Scores]
# A completion's entries. They are copies, so that editing them changes no row and no training token.
_EACH: dict[str, Callable[[Prompt, str, Ids], Any]] = {
    "prompts": lambda prompt, text, ids: _copied(prompt.prompt),
    "completions": lambda prompt, text, ids: completion_of(prompt, text),
    "completion_parts": lambda prompt, text, ids: parts_of(prompt, text),
    "completion_ids": lambda prompt, text, ids: list(getattr(prompt, "completion_ids", ids)),
    "environments": lambda prompt, text, ids: getattr(prompt, "environment", None),
}


@dataclass(frozen=True)
class Reward:
    name: str
    weight: float
    scorer: ScoreBatch
    isolation: AbstractContextManager[None] = field(default_factory=nullcontext)  # for the user's code

    def scores(self, batch: Batch, guard: Guard) -> list[Score]:
        try:
            return self._call(batch, guard)
        except Failure as failure:
            raise explain(self.name, self._call, batch, failure, guard) from failure.error

    def _call(self, batch: Batch, guard: Guard) -> list[Score]:
        guard.poll()
        with self.isolation:  # outside the guard, whose interruption must not cut its clean-up short
            return guard.call(lambda: self.scorer(*zip(*batch)))


@dataclass(frozen=True)
class Rewards:
    functions: list[Reward]
    timeout: float
    state: TrainerState
    answer_column: str
    constant_answers: Sequence[str] = ()  # question-blind texts that the task knows to be worth trying

    @property
    def names(self) -> list[str]:
        return [function.name for function in self.functions]

    def score(
        self,
        prompts: Sequence[Prompt],
        texts: Sequence[str],
        ids: Sequence[Ids],
        poll: Callable[[], None] = lambda: None,
    ) -> list[Score]:
        """Each argument has one entry a completion.

        `poll` may raise to stop. It is called a varying number of times, also from a signal handler,
        so it must not wait for other processes.
        """
        guard = Guard("reward_timeout", self.timeout, poll)
        kept = [at for at, prompt in enumerate(prompts) if not is_lost(prompt)]
        batch = [(prompts[at], texts[at], ids[at]) for at in kept]
        columns = [function.scores(batch, guard) for function in self.functions if batch]
        scores = {at: self._combine(prompts[at], own) for at, *own in zip(kept, *columns)}
        return with_lost_episodes(prompts, scores) if any(map(is_lost, prompts)) else list(scores.values())

    def _combine(self, prompt: Prompt, scores: Sequence[Score]) -> Score:
        """The first function that judges right and wrong gives the verdict."""
        pairs = list(zip(self.functions, scores))
        weighted = [function.weight * score.reward for function, score in pairs if score.reward is not None]
        parts = {key: part for one, s in pairs for key, part in ((one.name, s.reward), *s.parts.items())}
        reasons = {name: reason for score in scores for name, reason in score.reasons.items()}
        metrics = {name: value for score in scores for name, value in score.metrics.items()}
        verdicts = ((function.name, score) for function, score in pairs if score.correct is not None)
        judged_by, verdict = next(verdicts, (None, Score(None)))
        confidence = next((score.confidence for score in scores if score.confidence is not None), None)
        kind = next((s.kind for s in scores if s.kind), str(prompt.row.get("question_type") or ""))
        reward = sum(weighted) if weighted else None
        judged = verdict.correct, verdict.answer, verdict.label
        return Score(reward, parts, reasons, confidence, *judged, kind or None, metrics, judged_by)


def one_by_one(judge: Judge) -> ScoreBatch:
    """Returns a function that scores a batch by judging each completion alone."""
    return lambda prompts, texts, ids: [judge(p.row, text, i) for p, text, i in zip(prompts, texts, ids)]


class UserFunction(Signature):
    def __call__(self, prompts: Sequence[Prompt], texts: Sequence[str], ids: Sequence[Ids]) -> Scores:
        if self.needs_episodes and not isinstance(prompts[0], Played):
            return [Score(None)] * len(texts)  # a constant answer, which was never played
        extras: dict[str, list[Any]] = {}
        metrics: dict[str, list[float]] = {}
        whole = {
            "trainer_state": self.state,
            "log_extra": lambda column, values: extras.setdefault(str(column), []).extend(values),
            "log_metric": lambda name, value: metrics.setdefault(str(name), []).append(float(value)),
        }
        arguments: dict[str, Any] = {}
        for key in self.columns:
            arguments[key] = [_copied(with_full_paths(prompt.row, key)) for prompt in prompts]
        for key in self.arguments:
            arguments[key] = [*map(_EACH[key], prompts, texts, ids)] if key in _EACH else whole[key]
        result = self.function(**arguments)

        async def when_done() -> list[Score]:
            return _scores(await result, len(texts), extras, metrics)

        return when_done() if inspect.isawaitable(result) else _scores(result, len(texts), extras, metrics)


def _scores(
    result: Any, count: int, extras: dict[str, list[Any]], metrics: dict[str, list[float]]
) -> list[Score]:
    """Checks what a function returned for `count` completions."""
    result = as_python(result)
    if isinstance(result, str | bytes | Mapping | set) or not hasattr(result, "__iter__"):
        raise BadResult(f"returned {result!r:.80}, not a list with one number for each completion")
    values = list(result)
    if len(values) != count:
        raise BadResult(f"returned {len(values)} values for {count} completions, not one for each")
    rewards = [_reward(as_python(value), index) for index, value in enumerate(values)]
    return with_logs(rewards, extras, metrics) if extras or metrics else list(map(Score, rewards))


def _reward(value: Any, index: int) -> float | None:
    if isinstance(value, list) and len(value) == 1:  # a row of a [completions, 1] array
        value = value[0]
    if value is None:
        return None
    is_real = isinstance(value, numbers.Number) and not isinstance(value, complex)
    # The bound is float32's, in which advantages are computed; NaN fails it too.
    if is_real and value == value and abs(value) < 3e38:
        return float(value)
    raise BadResult(f"returned {value!r:.80}, not a finite number or None (for 'does not apply'),", index)


def _copied(value: Any) -> Any:
    if isinstance(value, list):
        return [_copied(item) for item in value]
    return {key: _copied(item) for key, item in value.items()} if isinstance(value, dict) else value
