"""A row of data that knows where it came from, and finds its columns whatever their case."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from minirlhf.errors import UserError, suggest

MAX_ROW_CHARACTERS = 16_000_000


class MalformedRow(UserError):
    """A fault in what a row's author wrote, such as a stray think tag. Published files have a few."""


class Row(dict[str, Any]):
    """`row["NES"]`, `"NES" in row` and `row.get("NES")` all find a column named nes.

    A dotted name such as `reward_model.ground_truth` reaches inside a cell.
    """

    __slots__ = (
        "as_read",
        "comma_columns",
        "digests",
        "folder",
        "from_arrow",
        "pictures",
        "position",
        "source",
    )

    def __init__(
        self, values: Mapping[str, Any] | None = None, source: str = "row", position: int = 0
    ) -> None:
        super().__init__(values or ())
        self.source = source  # such as "train.jsonl line": one string, shared by a file's rows
        self.position = position  # from 1; 0 if unknown
        self.as_read: Row | None = None  # the user's own row, where this is a copy that a task has added to
        self.comma_columns: tuple[str, ...] = ()  # where its table writes 0,5 for a half
        self.folder = ""  # of its file: where its relative paths start
        self.from_arrow = False  # as from Parquet: each nested object has the others' keys too, as nulls
        self.digests: Any = None  # of its prompt, once `digests.py` has worked them out
        self.pictures: tuple[Any, ...] | None = None  # its images, once `images.pictures` has read them

    @property
    def where(self) -> str:
        return f"{self.source} {self.position}" if self.position else self.source

    def __missing__(self, name: str) -> Any:
        wanted = str(name).strip().lower()
        for key, value in self.items():
            if key.lower() == wanted:
                return value
        outer, dot, inner = str(name).rpartition(".")
        if not dot:
            raise KeyError(name)
        return _inside(self[outer], inner)

    def __contains__(self, name: Any) -> bool:
        return self.get(name, self) is not self

    def get(self, name: str, default: Any = None, /) -> Any:
        try:
            return self[name]
        except KeyError:
            return default


def _inside(cell: Any, name: str) -> Any:
    """Returns an object's value or a list's item. A table holds either as JSON text."""
    try:
        if isinstance(cell, str):
            cell = json.loads(cell, strict=False)
        return Row(cell)[name] if isinstance(cell, dict) else cell[int(name)]
    except (ValueError, TypeError, IndexError, AttributeError, RecursionError):
        raise KeyError(name) from None


def places(rows: Sequence[Row]) -> str:
    return few([row.where for row in rows])


def few(names: Sequence[str], most: int = 3) -> str:
    """Returns the first names, and a count of the others."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def column(row: Row, name: str) -> Any:
    try:
        return row[name]
    except KeyError:
        names = few(list(row), 30)
        raise UserError(
            f"{row.where} has no column '{name}'. Its columns are: {names or 'none'}.{suggest(name, row)}"
        ) from None
