"""Scores completions: each reward function is called as TRL calls it, and their results are weighed."""

import inspect
import math
import numbers
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from minirlhf.data.examples import Prompt
from minirlhf.data.images import with_full_paths
from minirlhf.rewards.answers import Judge
from minirlhf.rewards.culprit import Batch, explain
from minirlhf.rewards.function import BadResult, Signature
from minirlhf.rewards.guard import Failure, Guard
from minirlhf.rewards.played import Played, completion_of, is_lost, parts_of
from minirlhf.rewards.score import Score
from minirlhf.rewards.trainer_state import TrainerState

Scores = list[Score] | Awaitable[list[Score]]
ScoreBatch = Callable[[Sequence[Prompt], Sequence[str], Sequence[Sequence[int]]], Scores]
# A completion's entries. They are copies, so that editing them changes no row and no training token.
_EACH: dict[str, Callable[[Prompt, str, Sequence[int]], Any]] = {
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
            scores: list[Score] = guard.call(lambda: self.scorer(*zip(*batch)))
        return scores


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
        ids: Sequence[Sequence[int]],
        poll: Callable[[], None] = lambda: None,
    ) -> list[Score]:
        """Each argument has one entry a completion.

        `poll` may raise to stop. It is called a varying number of times, also from a signal handler,
        so it must not wait for other processes.
        """
        guard = Guard("reward_timeout", self.timeout, poll)
        kept = [at for at, prompt in enumerate(prompts) if not is_lost(prompt)]
        batch = [(prompts[at], texts[at], ids[at]) for at in kept]
        columns = [dict(zip(kept, function.scores(batch, guard))) for function in self.functions if batch]
        scores = {
            at: self._combine(prompts[at], [column[at] for column in columns])
            for at in kept
            if not is_lost(prompts[at])
        }
        # A lost episode counts as failed, or a model that hangs its environment would escape every penalty.
        lowest = min([0.0, *(score.reward or 0.0 for score in scores.values())])
        lost = Score(lowest, correct=False if any(s.correct is not None for s in scores.values()) else None)
        return [scores.get(at, lost) for at in range(len(prompts))]

    def _combine(self, prompt: Prompt, scores: Sequence[Score]) -> Score:
        """The first function that judges right and wrong gives the verdict."""
        pairs = list(zip(self.functions, scores))
        weighted = [function.weight * score.reward for function, score in pairs if score.reward is not None]
        parts = {key: part for one, s in pairs for key, part in ((one.name, s.reward), *s.parts.items())}
        reasons = {name: reason for score in scores for name, reason in score.reasons.items()}
        metrics = {name: value for score in scores for name, value in score.metrics.items()}
        verdict = next((score for score in scores if score.correct is not None), Score(None))
        confidence = next((score.confidence for score in scores if score.confidence is not None), None)
        kind = next(
            (score.kind for score in scores if score.kind), str(prompt.row.get("question_type") or "")
        )
        reward = sum(weighted) if weighted else None
        judged_by = next((function.name for function, score in pairs if score is verdict), None)
        judged = verdict.correct, verdict.answer, verdict.label
        return Score(reward, parts, reasons, confidence, *judged, kind or None, metrics, judged_by)


def one_by_one(judge: Judge) -> ScoreBatch:
    """Returns a function that scores a batch by judging each completion alone."""
    return lambda prompts, texts, ids: [judge(p.row, text, i) for p, text, i in zip(prompts, texts, ids)]


class UserFunction(Signature):
    def __call__(
        self, prompts: Sequence[Prompt], texts: Sequence[str], ids: Sequence[Sequence[int]]
    ) -> list[Score] | Awaitable[list[Score]]:
        if self.needs_episodes and not isinstance(prompts[0], Played):
            return [Score(None)] * len(texts)  # a constant answer, which was never played
        extras: dict[str, list[Any]] = {}
        metrics: dict[str, list[float]] = {}
        whole = {
            "trainer_state": self.state,
            "log_extra": lambda column, values: extras.setdefault(str(column), []).extend(values),
            "log_metric": lambda name, value: metrics.setdefault(str(name), []).append(float(value)),
        }
        arguments: dict[str, Any] = {
            key: [_copied(with_full_paths(p.row, key)) for p in prompts] for key in self.columns
        }
        for key in self.arguments:
            arguments[key] = [*map(_EACH[key], prompts, texts, ids)] if key in _EACH else whole[key]
        result = self.function(**arguments)

        async def when_done() -> list[Score]:
            return _scores(await result, len(texts), extras, metrics)

        return when_done() if inspect.isawaitable(result) else _scores(result, len(texts), extras, metrics)


def _scores(
    result: Any, count: int, extras: dict[str, list[Any]], metrics: dict[str, list[float]]
) -> list[Score]:
    values = _as_list(result, count)
    for key, logged in extras.items():
        if len(logged) != count:
            raise BadResult(f"gave log_extra {len(logged)} values of '{key}' for {count} completions")
    means = {key: mean for key, seen in metrics.items() if math.isfinite(mean := sum(seen) / len(seen))}
    columns = [{key: _python(logged[index]) for key, logged in extras.items()} for index in range(count)]
    return [_score(_reward(value, index), columns[index], means) for index, value in enumerate(values)]


def _copied(value: Any) -> Any:
    if isinstance(value, list):
        return [_copied(item) for item in value]
    return {key: _copied(item) for key, item in value.items()} if isinstance(value, dict) else value


def _python(value: Any) -> Any:
    """A numpy, torch or pandas value as plain Python."""
    return value.tolist() if hasattr(value, "tolist") else value


def _as_list(result: Any, count: int) -> list[Any]:
    result = _python(result)
    if isinstance(result, str | bytes | Mapping | set) or not hasattr(result, "__iter__"):
        raise BadResult(f"returned {result!r:.80}, not a list with one number for each completion")
    values = list(result)
    if len(values) != count:
        raise BadResult(f"returned {len(values)} values for {count} completions, not one for each")
    return values


def _reward(value: Any, index: int) -> float | None:
    value = _python(value)
    if isinstance(value, list) and len(value) == 1:  # a row of a [completions, 1] array
        value = value[0]
    if value is None:
        return None
    # The bound is float32's, in which advantages are computed; NaN fails it too.
    if isinstance(value, numbers.Number) and not isinstance(value, complex):
        number: Any = value
        if number == number and abs(number) < 3e38:
            return float(number)
    raise BadResult(f"returned {value!r:.80}, not a finite number or None (for 'does not apply'),", index)


def _score(reward: float | None, extra: dict[str, Any], metrics: dict[str, float]) -> Score:
    """Logged columns are shown beside the sample; a `confidence` and a `correct` also feed the statistics."""
    confidence, correct = extra.get("confidence"), extra.get("correct")
    return Score(
        reward,
        reasons={key: str(value) for key, value in extra.items() if value is not None},
        confidence=float(confidence)
        if isinstance(confidence, int | float) and 0 <= confidence <= 1
        else None,
        correct=bool(correct) if correct in (0, 1) else None,
        metrics=metrics,
    )
