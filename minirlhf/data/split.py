"""Holds out a share of the rows, the same on every machine, with no question on both sides."""

import hashlib
from collections.abc import Callable, Hashable, Sequence

from minirlhf.data.row import Row
from minirlhf.errors import UserError


def split_rows(
    rows: Sequence[Row], test_size: float, seed: int, key: Callable[[Row], Hashable]
) -> tuple[list[Row], list[Row]]:
    """Training rows and held-out rows, each in their first order. Rows with an equal key stay together."""
    if test_size == 0:
        return list(rows), []
    groups: dict[Hashable, list[int]] = {}
    for index, row in enumerate(rows):
        groups.setdefault(key(row), []).append(index)
    if len(groups) < 2:
        raise UserError(
            f"test_size needs 2 or more different prompts to hold some out, but the data has {len(groups)}. "
            "Add rows, or set test_size=0."
        )
    # A digest, since Python promises neither hash() nor random.shuffle to stay the same.
    shuffled = sorted(
        groups.values(), key=lambda group: hashlib.sha256(f"{seed} {group[0]}".encode()).digest()
    )
    wanted = test_size * len(rows)
    held: set[int] = set()
    for group in shuffled:
        comes_nearer = len(held) + len(group) / 2 <= wanted
        if comes_nearer and len(held) + len(group) < len(rows):
            held.update(group)
    smallest = min(shuffled, key=len)
    held = held or set(smallest)
    return [row for i, row in enumerate(rows) if i not in held], [rows[i] for i in sorted(held)]
