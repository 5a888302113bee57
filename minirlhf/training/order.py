"""Which rows a step takes. That follows from the seed and the step, so a resume has nothing to restore."""

import functools
import math

from minirlhf.rollout.sampling import derive_seed


@functools.lru_cache(maxsize=2)
def _shuffled(rows: int, seed: int, epoch: int) -> list[int]:
    """By hash, because no library promises the same shuffle in its next version."""
    return sorted(range(rows), key=lambda row: derive_seed(seed, "order", epoch, row))


def step_rows(rows: int, size: int, seed: int, step: int) -> list[int]:
    """An epoch's last step takes what is left."""
    epoch, index = divmod(step, math.ceil(rows / size))
    return _shuffled(rows, seed, epoch)[index * size : (index + 1) * size]


def rollout_rows(rows: int, size: int, seed: int, rollout: int) -> list[int]:
    """Every rollout is full: one may span two epochs."""
    return [
        _shuffled(rows, seed, at // rows)[at % rows] for at in range(rollout * size, (rollout + 1) * size)
    ]
