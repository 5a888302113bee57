"""Estimates the decoding steps and the seconds of one rollout, whose rows end at different lengths."""

import heapq
import math
import random
from collections import Counter, deque
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple

from minirlhf.plan.memory import FREE_TOKENS, MOST_DRAFTS
from minirlhf.plan.speed import Speed

SIGMA = 0.6  # of the logarithm of a completion's length
POINTS = 64  # lengths at which the sums over steps are taken
SIMULATED_ROWS = 4096  # through which the schedule of overlapping rollouts is followed


@dataclass(frozen=True)
class Lengths:
    """Completion lengths that are log-normal, with this mean before they are cut at the limit."""

    uncut_mean: float
    limit: int

    @property
    def stride(self) -> float:
        return self.limit / POINTS

    @property
    def logarithm(self) -> NormalDist:
        return NormalDist(math.log(self.uncut_mean) - SIGMA**2 / 2, SIGMA)

    def shuffled(self, count: int) -> list[int]:
        """Returns `count` evenly spaced quantiles of the lengths, in a fixed random order."""
        uncut = (math.exp(self.logarithm.inv_cdf((index + 0.5) / count)) for index in range(count))
        lengths = [min(self.limit, math.ceil(length)) for length in uncut]
        random.Random(0).shuffle(lengths)
        return lengths

    @cached_property
    def longer(self) -> dict[float, float]:
        """The share of completions that are longer than each of POINTS evenly spaced lengths."""
        lengths = [(point + 0.5) * self.stride for point in range(POINTS)]
        return {length: 1 - self.logarithm.cdf(math.log(length)) for length in lengths}

    @property
    def mean(self) -> float:
        return self.longest(1)

    @property
    def mean_position(self) -> float:
        """How many tokens of its own completion come before a token, on average."""
        return self.stride * sum(length * share for length, share in self.longer.items()) / self.mean

    def longest(self, count: float) -> float:
        """Returns the expected length of the longest of `count` completions."""
        return self.stride * sum(1 - (1 - share) ** count for share in self.longer.values())


class Work(NamedTuple):
    steps: Counter[int]  # by the number of live rows
    prefilled_again: int  # tokens of the rows that were unfinished at an update


def overlapped_work(lengths: list[int], rows: int, slots: int, max_staleness: int) -> Work:
    """Follows the engine's schedule through rollouts of `rows` completions, which have these lengths.

    The last `max_staleness` rollouts only fill free slots.
    """
    steps: Counter[int] = Counter()
    prefilled_again = 0
    now = 0
    waiting = deque(range(len(lengths)))
    live: list[tuple[int, int]] = []  # a heap of each row's last step, with its index
    for end in range(rows, len(lengths) - rows * max_staleness + 1, rows):
        # This rollout's rows are those before `end`. It waits for all of them.
        unfinished = sum(row < end for _, row in live) + (max(0, end - waiting[0]) if waiting else 0)
        if unfinished:
            prefilled_again += sum(lengths[row] - (last_step - now) for last_step, row in live)
        while unfinished:
            while waiting and waiting[0] < end + rows * max_staleness and len(live) < slots:
                row = waiting.popleft()
                heapq.heappush(live, (now + lengths[row], row))
            last_step, row = live[0]
            steps[len(live)] += last_step - now
            now = last_step
            heapq.heappop(live)
            unfinished -= row < end
    return Work(steps, prefilled_again)


@dataclass(frozen=True)
class Sampler:
    speed: Speed
    lengths: Lengths
    draft_tokens: int | None  # as in the config
    draft_gain: float  # how many times fewer steps are needed with drafts

    def rollout(self, rows: int) -> float:
        """Returns the seconds to decode `rows` completions. Waiting rows fill the slots; then they empty."""
        lengths = self.lengths
        slots = min(rows, self.speed.plan.decode_rows)
        full_steps = (rows - slots) * lengths.mean / slots
        seconds = self.speed.recording() + full_steps * self._step(slots, lengths.mean_position)
        for length, share in lengths.longer.items():
            any_live = 1 - (1 - share) ** slots
            if any_live > 0:
                seconds += lengths.stride * any_live * self._step(slots * share / any_live, length)
        return seconds

    def overlapped_rollout(self, rows: int, max_staleness: int) -> float:
        """Returns a rollout's mean seconds, when its slots go on to later rollouts' rows."""
        rollouts = max(8, SIMULATED_ROWS // rows)
        lengths = self.lengths.shuffled(rows * (rollouts + max_staleness))
        work = overlapped_work(lengths, rows, self.speed.plan.decode_rows, max_staleness)
        context = self.lengths.mean_position
        decoding = sum(steps * self._step(live, context) for live, steps in work.steps.items())
        prefill = self.speed.forward(work.prefilled_again / rollouts, context / 2)
        return self.speed.recording() + decoding / rollouts + prefill

    def _step(self, rows: float, context: float) -> float:
        """Returns the seconds in which each of `rows` rows gains one token."""
        drafts = self.draft_tokens
        if drafts is None:
            drafts = max(0, min(MOST_DRAFTS, int(FREE_TOKENS / rows) - 1))
        plain = self.speed.decode_step(rows, context)
        if drafts == 0 or self.speed.planner.shape.delta:  # a recurrent state cannot take back a guess
            return plain
        drafted = self.speed.decode_step(rows, context, 1 + drafts) / self.draft_gain
        return min(plain, drafted) if self.draft_tokens is None else drafted
