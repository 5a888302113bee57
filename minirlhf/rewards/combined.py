"""Several rewards as one weighted sum. A failure is traced to its function and its row."""

import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

from minirlhf.data.examples import Prompt, places
from minirlhf.errors import UserError
from minirlhf.rewards.answers import Judge
from minirlhf.rewards.function import BadResult
from minirlhf.rewards.guard import Failure, Guard
from minirlhf.rewards.played import is_lost
from minirlhf.rewards.score import Score
from minirlhf.rewards.trainer_state import TrainerState

Scores = list[Score] | Awaitable[list[Score]]
ScoreBatch = Callable[[Sequence[Prompt], Sequence[str], Sequence[Sequence[int]]], Scores]
Batch = Sequence[tuple[Prompt, str, Sequence[int]]]
SEARCH_SECONDS = 30.0  # for finding the row at fault; its last call may take as long again


@dataclass(frozen=True)
class Reward:
    name: str
    weight: float
    scorer: ScoreBatch
    isolation: AbstractContextManager[None] = field(default_factory=nullcontext)  # for the user's code

    def call(self, batch: Batch, guard: Guard) -> list[Score]:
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
        columns = [dict(zip(kept, _scores(function, batch, guard))) for function in self.functions if batch]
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


def _scores(function: Reward, batch: Batch, guard: Guard) -> list[Score]:
    try:
        return function.call(batch, guard)
    except Failure as failure:
        named, error = f"Reward '{function.name}'", failure.error
        if isinstance(error, BadResult):
            rows = batch if error.index is None else [batch[error.index]]
            raise UserError(f"{named} {error} on {_rows(rows)}.") from None
        remedy = " Fix it, or raise reward_timeout." if error is None else ""
        raise UserError(f"{named} {failure}, {_culprit(function, batch, failure, guard)}{remedy}") from error


def _culprit(function: Reward, batch: Batch, failure: Failure, guard: Guard) -> str:
    """Calls the function on one completion at a time, until it fails in the same way."""
    guard, deadline = (
        replace(guard, seconds=min(guard.seconds, SEARCH_SECONDS)),
        time.monotonic() + SEARCH_SECONDS,
    )
    for prompt, text, ids in batch:
        is_culprit = len(batch) == 1
        try:
            if not is_culprit and time.monotonic() < deadline:
                function.call([(prompt, text, ids)], guard)
        except Failure as alone:
            is_culprit = alone.kind == failure.kind  # one that needs whole groups fails too, but elsewhere
        if is_culprit:
            return f"on {prompt.row.where} with the completion {text[:200]!r}{'...' * (len(text) > 200)}."
    return f"on {_rows(batch)}. No completion that was tried alone did the same."


def _rows(batch: Batch) -> str:
    return places(list({id(prompt.row): prompt.row for prompt, _, _ in batch}.values()))
