"""Holds out a share of the prompts. A prompt's side follows from its text and `data_seed` alone."""

import hashlib
import json
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from minirlhf.config import DPOConfig, SFTConfig
from minirlhf.data.cells import Cells
from minirlhf.data.digests import DIGEST_BYTES, digest_of, prompt_digests
from minirlhf.data.forms import dpo_columns, prompt_source, sft_columns
from minirlhf.data.images import pictures, with_digests
from minirlhf.data.row import Row
from minirlhf.errors import UserError

Split = tuple[list[Row], list[Row]]  # the rows to train on, and the rows held out


def split_rows(rows: Sequence[Row], config: Any, key: Callable[[Row], str] | None = None) -> Split:
    """Returns both sides in the rows' order. `key` gives a text that decides in place of the prompt."""
    if config.test_size == 0:
        return list(rows), []
    if config.data_version == 1:
        key = key or (lambda row: _row_key(row, config))
        return split_by_position(rows, config.test_size, config.seed, key)
    names = [*map(key, rows)] if key else [digest.hex() for digest in prompt_digests(rows, config)]
    draws = [_draw(config.split_seed, name) for name in names]
    ranked = sorted(set(draws))
    _require_two(len(ranked))
    # Among a handful of prompts one side could be empty. The nearest prompt then crosses over.
    line = min(max(config.test_size, ranked[0]), ranked[-2])
    held_out = {id(row): row for row, draw in zip(rows, draws) if draw <= line}  # a weight repeats rows
    return [row for row in rows if id(row) not in held_out], list(held_out.values())


def _draw(seed: int, name: str) -> float:
    """Returns a number from 0 to 1. A digest, as no library promises the same random numbers for ever."""
    return int.from_bytes(digest_of(seed, name), "big") / 256**DIGEST_BYTES


def _require_two(prompts: int) -> None:
    if prompts < 2:
        raise UserError(
            f"test_size needs 2 or more different prompts to hold some out, but the data has {prompts}. "
            "Add rows, or set test_size=0."
        )


def split_by_position(rows: Sequence[Row], share: float, seed: int, key: Callable[[Row], Hashable]) -> Split:
    """Returns release 0.1.0's split, which the runs that it began keep. Rows of one key stay together."""
    groups: dict[Hashable, list[int]] = {}
    for index, row in enumerate(rows):
        groups.setdefault(key(row), []).append(index)
    _require_two(len(groups))
    shuffled = sorted(
        groups.values(), key=lambda group: hashlib.sha256(f"{seed} {group[0]}".encode()).digest()
    )
    held: set[int] = set()
    for group in shuffled:
        comes_nearer = len(held) + len(group) / 2 <= share * len(rows)
        if comes_nearer and len(held) + len(group) < len(rows):
            held.update(group)
    smallest = min(shuffled, key=len)
    held = held or set(smallest)
    return [row for i, row in enumerate(rows) if i not in held], [rows[i] for i in sorted(held)]


def _row_key(row: Row, config: Any) -> str:
    """Release 0.1.0's: equal for rows with the same prompt and answers."""
    values = [row.get(name) for name in _columns_read(row, config)]
    filled = [
        value.strip() if isinstance(value, str) else value for value in values if value not in (None, "")
    ]
    digests = [picture.digest for picture in pictures(row)]
    return json.dumps([filled or with_digests(row), digests], sort_keys=True, default=str)


def _columns_read(row: Row, config: Any) -> tuple[str, ...]:
    """Returns the columns that hold a row's prompt and answers; none where an environment reads it all."""
    cells = Cells(row)
    prompt = prompt_source(cells, config.prompt_column)
    if isinstance(config, SFTConfig):
        names = sft_columns(row, config.prompt_column, config.completion_column)
        return (*names, "input") if names[:1] == ("instruction",) and names[1] != "completion" else names
    if isinstance(config, DPOConfig):
        return (prompt, *dpo_columns(cells, config.chosen_column, config.rejected_column))
    return () if getattr(config, "environment_factory", None) else (prompt,)
