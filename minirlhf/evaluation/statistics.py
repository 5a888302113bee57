"""pass@k, and the intervals and tests that resample whole questions.

A question's completions are not independent, so they are drawn together. Every figure sees the same
draws, which pairs the differences: a hard question lowers both sides at once.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
FEWEST = 6  # questions for a claim. By chance alone, 5 all move the same way once in 16 times
SWAPS = 4000  # of the permutation test
ROUNDING = 1e-12
_DRAWS_AT_ONCE = 4_000_000


def pass_at_k(correct: Sequence[bool | None], group: int) -> dict[str, float]:
    """The chance that one of k completions is right: 1 - C(n - c, k) / C(n, k) (Chen et al., 2021)."""
    questions = [correct[start : start + group] for start in range(0, len(correct), group)]
    right = [sum(map(bool, answers)) for answers in questions if any(a is not None for a in answers)]
    sizes = sorted({2**power for power in range(group.bit_length())} | {group}) if right else []
    return {str(k): fmean(1 - math.comb(group - c, k) / math.comb(group, k) for c in right) for k in sizes}


class Tally:
    """A figure that is a mean within each class, and then over the classes. A plain mean has one class."""

    def __init__(
        self, values: Sequence[float | None], clusters: Sequence[Hashable], labels: Sequence[str | None] = ()
    ) -> None:
        """There is one value a completion. `clusters` has, for each question, the unit that it is in."""
        group = len(values) // len(clusters)
        labels = labels or [""] * len(values)
        known = [at for at, label in enumerate(labels) if values[at] is not None and label is not None]
        rows = {cluster: row for row, cluster in enumerate(dict.fromkeys(clusters))}
        columns = {label: column for column, label in enumerate(dict.fromkeys(labels[at] for at in known))}
        sums, counts = np.zeros((2, len(rows), len(columns)))  # each [clusters, classes]
        for at in known:
            cell = rows[clusters[at // group]], columns[labels[at]]
            sums[cell] += values[at]
            counts[cell] += 1
        self.sums, self.counts = sums / group, counts / group  # a question weighs 1, whatever its completions

    def figure(self, sums: Array, counts: Array) -> Array:
        """Returns the figure of each resample, given as [resamples, classes]. NaN where it has nothing."""
        # A rare class that a resample misses keeps its own mean. Leaving it out would shift the figure.
        usual = self.sums.sum(axis=0) / self.counts.sum(axis=0)
        means = np.where(counts > ROUNDING, sums / np.maximum(counts, ROUNDING), usual)
        return np.where((counts > ROUNDING).any(axis=1), means.mean(axis=1), np.nan)

    def bootstrap(self, resamples: int, seed: int) -> Array:
        """Returns the figure on each resample; NaN if it rests on too few questions to be resampled."""
        if self.counts.any(axis=1).sum() < FEWEST:
            return np.full(resamples, np.nan)
        clusters, generator = len(self.sums), np.random.default_rng(seed)
        parts = []
        for size in _batches(resamples, clusters):
            draws = generator.multinomial(clusters, [1 / clusters] * clusters, size)  # [size, clusters]
            parts.append(self.figure(draws @ self.sums, draws @ self.counts))
        return np.concatenate(parts)


class Estimate(NamedTuple):
    value: float
    tally: Tally
    draws: Array  # the value on each resample


def difference(one: Estimate, other: Estimate, seed: int) -> dict[str, Any]:
    ends = interval(one.draws - other.draws)
    verdict = reading(one.tally, other.tally, ends, seed)
    return {"difference": one.value - other.value, "interval": ends, "reading": verdict}


def interval(estimates: Array) -> list[float] | None:
    """Returns the middle 95%."""
    known = estimates[np.isfinite(estimates)]
    return [float(end) for end in np.percentile(known, [2.5, 97.5])] if len(known) else None


def reading(one: Tally, other: Tally, ends: list[float] | None, seed: int) -> str:
    """Returns higher, lower or unclear for `one` against `other`, whose difference has that interval.

    A bootstrap is too sure where a few answers make all the difference. So a permutation test must agree:
    with each question's two scores swapped at random, so large a gap must come up less than 5% of the time.
    """
    if ends is None or (ends[0] <= ROUNDING and ends[1] >= -ROUNDING):
        return "unclear"

    def gaps(swaps: Array) -> Array:  # [resamples, clusters], 1 where swapped
        sums, counts = swaps @ (other.sums - one.sums), swaps @ (other.counts - one.counts)
        first = one.figure(one.sums.sum(axis=0) + sums, one.counts.sum(axis=0) + counts)
        second = other.figure(other.sums.sum(axis=0) - sums, other.counts.sum(axis=0) - counts)
        return np.abs(first - second)

    clusters, generator = len(one.sums), np.random.default_rng(seed)
    seen = gaps(np.zeros((1, clusters)))
    by_chance = [gaps(generator.random((size, clusters)).round()) for size in _batches(SWAPS, clusters)]
    if np.mean(np.concatenate(by_chance) >= seen - ROUNDING) >= 0.05:
        return "unclear"
    return "higher" if ends[0] > 0 else "lower"


def _batches(resamples: int, clusters: int) -> Iterator[int]:
    width = max(1, _DRAWS_AT_ONCE // clusters)
    return (min(width, resamples - start) for start in range(0, resamples, width))
