"""Traces a reward's failure to the row that caused it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from minirlhf.data.examples import Prompt, places
from minirlhf.errors import UserError
from minirlhf.rewards.function import BadResult
from minirlhf.rewards.guard import Failure, Guard

Batch = Sequence[tuple[Prompt, str, Sequence[int]]]  # each completion's prompt, text and ids
Call = Callable[[Batch, Guard], object]
SEARCH_SECONDS = 30.0  # for finding the row at fault; its last call may take as long again


def explain(name: str, call: Call, batch: Batch, failure: Failure, guard: Guard) -> UserError:
    error = failure.error
    if isinstance(error, BadResult):
        rows = batch if error.index is None else [batch[error.index]]
        return UserError(f"Reward '{name}' {error} on {_rows(rows)}.")
    remedy = " Fix it, or raise reward_timeout." if error is None else ""
    return UserError(f"Reward '{name}' {failure}, {_culprit(call, batch, failure, guard)}{remedy}")


def _culprit(call: Call, batch: Batch, failure: Failure, guard: Guard) -> str:
    """Calls the function on one completion at a time, until it fails in the same way."""
    guard = replace(guard, seconds=min(guard.seconds, SEARCH_SECONDS))
    deadline = time.monotonic() + SEARCH_SECONDS
    for prompt, text, ids in batch:
        is_culprit = len(batch) == 1
        try:
            if not is_culprit and time.monotonic() < deadline:
                call([(prompt, text, ids)], guard)
        except Failure as alone:
            is_culprit = alone.kind == failure.kind  # one that needs whole groups fails too, but elsewhere
        if is_culprit:
            return f"on {prompt.row.where} with the completion {text[:200]!r}{'...' * (len(text) > 200)}."
    return f"on {_rows(batch)}. No completion that was tried alone did the same."


def _rows(batch: Batch) -> str:
    return places(list({id(prompt.row): prompt.row for prompt, _, _ in batch}.values()))
