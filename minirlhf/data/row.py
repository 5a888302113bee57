"""A row of data that knows where it came from, and finds its columns whatever their case."""

from collections.abc import Mapping
from typing import Any

from minirlhf.errors import UserError, suggest

MAX_ROW_CHARACTERS = 16_000_000


class Row(dict[str, Any]):
    """`row["NES"]`, `"NES" in row` and `row.get("NES")` all find a column named nes."""

    __slots__ = ("comma_columns", "folder", "pictures", "position", "source")

    def __init__(
        self, values: Mapping[str, Any] | None = None, source: str = "row", position: int = 0
    ) -> None:
        super().__init__(values or ())
        self.source = source  # such as "train.jsonl line": one string, shared by a file's rows
        self.position = position  # from 1; 0 if unknown
        self.comma_columns: tuple[str, ...] = ()  # where its table writes 0,5 for a half
        self.folder = ""  # of its file: where its relative paths start
        self.pictures: tuple[Any, ...] | None = None  # its images, once `images.pictures` has read them

    @property
    def where(self) -> str:
        return f"{self.source} {self.position}" if self.position else self.source

    def __missing__(self, name: str) -> Any:
        wanted = str(name).strip().lower()
        for key, value in self.items():
            if key.lower() == wanted:
                return value
        raise KeyError(name)

    def __contains__(self, name: Any) -> bool:
        return self.get(name, self) is not self

    def get(self, name: str, default: Any = None, /) -> Any:
        try:
            return self[name]
        except KeyError:
            return default


def column(row: Row, name: str) -> Any:
    try:
        return row[name]
    except KeyError:
        names = ", ".join(list(row)[:30]) + (", ..." if len(row) > 30 else "")
        raise UserError(
            f"{row.where} has no column '{name}'. Its columns are: {names or 'none'}.{suggest(name, row)}"
        ) from None
