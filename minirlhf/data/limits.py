"""Rows that cannot be used. Each is left out whole, never cut, and they are counted."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from minirlhf.data.row import MalformedRow, Row, places
from minirlhf.errors import UserError, warn

# No real vocabulary averages near this many characters a token over a long text.
_MOST_CHARACTERS_A_TOKEN = 64
_QUICK_TO_ENCODE = 200_000  # characters; a tokenizer takes about 200 bytes for each
# Published files have a few bad rows. More than these mean that the file or the config is wrong.
_FEW_FAULTY, _FEW_MALFORMED, _ALWAYS_FEW = 0.01, 0.05, 3


class LeftOut:
    """The rows that one pass over `rows` has turned away, by reason."""

    def __init__(self, rows: Sequence[Row], config: object) -> None:
        self.total, self.config = len(rows), config
        self.rows: dict[str, list[Row]] = {}
        self.remedies: dict[str, tuple[int, str]] = {}  # for each reason, that of its worst row
        self.faults: list[UserError] = []

    def add(self, row: Row, reason: str, remedy: str = "", size: int = 0) -> None:
        self.rows.setdefault(reason, []).append(row)
        self.remedies[reason] = max(self.remedies.get(reason, (0, "")), (size, remedy))

    def is_too_long(self, row: Row, key: str, ids: list[int]) -> bool:
        limit = getattr(self.config, key)
        if limit is None or len(ids) <= limit:
            return False
        length = sum(token >= 0 for token in ids)  # max_pixels limits the images
        if length > limit:
            self.add(row, f"longer than {key}={limit} tokens", f"Set {key} to {length} to keep them.", length)
        return length > limit

    def is_far_too_long(self, row: Row, key: str, characters: int) -> bool:
        """True for text so far over the limit that it is not worth encoding."""
        limit = getattr(self.config, key)
        if limit is None or characters <= max(_QUICK_TO_ENCODE, limit * _MOST_CHARACTERS_A_TOKEN):
            return False
        remedy = f"The longest has {characters:,} characters: shorten it, or raise {key}."
        self.add(row, f"longer than {key}={limit} tokens", remedy, characters)
        return True

    @contextmanager
    def if_faulty(self, row: Row) -> Iterator[None]:
        """Leaves the row out if the block finds a fault in it, while such rows are few."""
        try:
            yield
        except UserError as error:
            is_malformed = isinstance(error, MalformedRow)
            few = max(_ALWAYS_FEW, _FEW_MALFORMED * self.total) if is_malformed else _FEW_FAULTY * self.total
            self.faults.append(error)
            if not str(error).startswith(row.where):
                raise
            if len(self.faults) > few or len(self.faults) == self.total:
                if len(self.faults) == 1:
                    raise
                raise UserError(
                    f"{self.faults[0]} Too many rows have faults to leave them out; the last: {error}"
                ) from None
            self.add(row, "as they are malformed", f"The first is {self.faults[0]}")

    def report(self, kept: Sequence[object]) -> None:
        reports = []
        for reason, rows in self.rows.items():
            _, remedy = self.remedies[reason]
            count = f"{len(rows)} of {self.total} rows"
            reports.append(f"{count} left out, {reason}: {places(rows)}. {remedy}".rstrip())
        if not kept:
            raise UserError(" ".join(["No rows to use.", *reports]))
        for report in reports:
            warn(report)
