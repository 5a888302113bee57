"""Drafts with no second model: a row guesses its next tokens from what its prompt and its group hold.

One wider step draws the token after each guess, with the uniform number that belongs to that position.
A guess counts only if it is the very token that was drawn there, so the completions stay the same.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from minirlhf.plan.memory import FREE_TOKENS, MOST_DRAFTS

SUFFIXES = (6, 4, 3, 2, 1)  # lengths of context to look up, the most telling first
LEAST_GAIN = 0.25  # accepted guesses a row and step, below which drafting does not pay
TRIAL_ROW_STEPS = 32  # over which the gain is judged
REST_STEPS = 64  # with no drafts, after a trial that did not pay


class Phrases:
    """Which token most often followed each short run of tokens, in one prompt and its completions."""

    def __init__(self, prompt: list[int]) -> None:
        self.following: dict[tuple[int, ...], int] = {}
        self.times_seen: Counter[tuple[int, ...]] = Counter()  # of a run with the token after it
        self.read: dict[int, int] = {}  # by row: how many of its tokens are in `following`
        self.prompt_length = len(prompt)
        self._add(prompt, 1)

    def update(self, row: int, tokens: list[int]) -> None:
        """Reads what a row has written since the last call. `tokens` begin with the prompt."""
        self._add(tokens, self.read.get(row, self.prompt_length))
        self.read[row] = len(tokens)

    def guess(self, tokens: list[int], count: int) -> list[int]:
        """Returns `count` tokens to follow `tokens`. With nothing to go by, it repeats the latest."""
        context = tokens[-SUFFIXES[0] :]
        for _ in range(count):
            known = (self.following.get(tuple(context[-length:])) for length in SUFFIXES)
            context.append(next((token for token in known if token is not None), context[-1]))
        return context[len(context) - count :]

    def _add(self, tokens: list[int], start: int) -> None:
        for at in range(start, len(tokens)):
            if tokens[at] >= 0:  # an image's ids cannot be drawn
                for length in SUFFIXES:
                    if length <= at:
                        self._count(tuple(tokens[at - length : at]), tokens[at])

    def _count(self, context: tuple[int, ...], token: int) -> None:
        """Notes that `token` followed `context`. In a tie, the later token wins."""
        self.times_seen[(*context, token)] += 1
        commonest = self.following.get(context, token)
        if self.times_seen[(*context, token)] >= self.times_seen[(*context, commonest)]:
            self.following[context] = token


@dataclass
class DraftRule:
    """Decides how many tokens to guess. It looks at counts and never at a clock, so a run repeats exactly."""

    forced: int | None
    device: str
    accepted: int = 0
    row_steps: int = 0
    resting_until: int = 0

    def drafts(self, slots: int, step: int) -> int:
        """Returns the number of guesses a row for a step on this many slots."""
        if self.forced is not None:
            return self.forced
        if self.device == "cpu" or step < self.resting_until:  # a CPU pays for every token
            return 0
        return max(0, min(MOST_DRAFTS, FREE_TOKENS // slots - 1))

    def note(self, accepted: Sequence[int], step: int) -> None:
        """Takes each row's number of accepted guesses."""
        self.accepted += sum(accepted)
        self.row_steps += len(accepted)
        if self.row_steps >= TRIAL_ROW_STEPS:
            if self.accepted < LEAST_GAIN * self.row_steps:
                self.resting_until = step + REST_STEPS
            self.accepted = 0
            self.row_steps = 0
