"""Seeds, and the order of rows. Both follow from `seed` and the step, so a resume has nothing to restore."""

import functools
import hashlib
import math


def derive_seed(*parts: object) -> int:
    """Returns a seed for one purpose, step or row, unrelated to every other."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "big")


def rollout_seeds(seed: int, rollout: int, prompts: int) -> list[int]:
    return [derive_seed(seed, "rollout", rollout, index) for index in range(prompts)]


def held_out_seeds(seed: int, prompts: int) -> list[int]:
    """The same in every evaluation, so that two models differ by their weights alone."""
    return [derive_seed(seed, "held out", index) for index in range(prompts)]


def step_rows(rows: int, size: int, seed: int, step: int) -> list[int]:
    """Returns the indices of a step's rows. An epoch's last step takes what is left."""
    epoch, index = divmod(step, math.ceil(rows / size))
    return _shuffled(rows, seed, epoch)[index * size : (index + 1) * size]


def rollout_rows(rows: int, size: int, seed: int, rollout: int) -> list[int]:
    """Returns the indices of a rollout's rows. Every rollout is full: one may span two epochs."""
    places = range(rollout * size, (rollout + 1) * size)
    return [_shuffled(rows, seed, at // rows)[at % rows] for at in places]


@functools.lru_cache(maxsize=4)
def _shuffled(rows: int, seed: int, epoch: int) -> list[int]:
    """By hash, because no library promises the same shuffle in its next version."""
    return sorted(range(rows), key=lambda row: derive_seed(seed, "order", epoch, row))
