"""Reads rows from JSON, JSON Lines, CSV, TSV, Parquet or plain text, or takes them from Python."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from minirlhf.data.row import MAX_ROW_CHARACTERS, Row, column
from minirlhf.data.tables import looks_like_table, parse_table
from minirlhf.data.tool_calls import from_json
from minirlhf.errors import UserError, notice, require
from minirlhf.files import AnyPath, check_value, decode_text, read_bytes, scan_json, without_fence

__all__ = ["Row", "as_rows", "column", "read_rows"]

# These help to tell a table's header from a title above it.
_FIRST_COLUMNS = ("prompt", "text", "messages", "conversations", "instruction", "chosen")  # each form has one
USUAL_COLUMNS = (*_FIRST_COLUMNS, "completion", "rejected", "question", "answer", "input", "output")

_SPACE = re.compile(r"[\s\ufeff]*")  # files joined with `cat` keep their byte-order marks
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*(["'])(?:role|content)\1\s*:""")


def read_rows(path: AnyPath, columns: Sequence[str] = ()) -> list[Row]:
    """Every row of a file. Its content tells the format, unless its name says JSON or Parquet.

    `columns` are names that the config gives, which help to find a table's header.
    """
    data = read_bytes(path)
    name = os.fspath(path).lower().removesuffix(".gz")
    if data.startswith(b"PAR1") or name.endswith(".parquet"):
        rows = _parquet_rows(data, path)
    else:
        text = without_fence(decode_text(data, path))
        del data
        looks_like_json = re.match(r'\s*(\[\s*)?\{\s*"', text)
        expected = (*columns, *USUAL_COLUMNS)
        if looks_like_json or name.endswith((".json", ".jsonl", ".ndjson")):
            rows = _json_rows(text, path)
        elif name.endswith((".txt", ".text", ".md")) and not looks_like_table(text, expected):
            rows = _text_rows(text, path)
        else:
            rows = parse_table(text, path, expected, (*columns, *_FIRST_COLUMNS))
            for row in rows:
                _parse_messages(row)
    if not rows:
        raise UserError(f"{path} holds no rows.")
    folder = os.path.dirname(os.path.abspath(os.path.expanduser(path)))
    for row in rows:
        row.folder = folder
    return rows


def as_rows(rows: Iterable[Mapping[str, Any]]) -> list[Row]:
    """Copies of rows given in Python: a list of dicts, a datasets.Dataset or any other iterable."""
    if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable):
        raise UserError(
            f"rows must be a list of dicts, not a {type(rows).__name__}. For a file, set dataset_path; "
            "for a DatasetDict, pass one split."
        )
    result = _checked_rows(rows, "row", from_arrow=hasattr(rows, "features"))  # as a Dataset has
    if not result:
        raise UserError("rows is empty.")
    return result


def _checked_rows(items: Iterable[Any], source: str, from_arrow: bool) -> list[Row]:
    rows = []
    for position, item in enumerate(items, 1):
        known = isinstance(item, Row) and item.position
        row = _row(item, item.source, item.position) if known else _row(item, source, position)
        row.from_arrow = from_arrow or (isinstance(item, Row) and item.from_arrow)
        _check_size(check_value(row, row.where), row.source, row.position)
        rows.append(row)
    return rows


def _check_size(characters: int, source: str, position: int) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise UserError(
            f"{source} {position}: the row is over {MAX_ROW_CHARACTERS:,} characters. Shorten it."
        )


def _row(item: Any, source: str, position: int) -> Row:
    if not isinstance(item, Mapping):
        raise UserError(
            f'{source} {position}: a row must have named columns, like {{"prompt": "..."}}, '
            f"but this is a {type(item).__name__}."
        )
    row = Row({str(name).strip(): value for name, value in item.items()}, source, position)
    row.folder = item.folder if isinstance(item, Row) else ""
    if len(row) < len(item):
        raise UserError(f"{row.where}: two column names differ only in spaces. Rename or remove one.")
    return row


def _json_rows(text: str, path: AnyPath) -> list[Row]:
    """One pass serves arrays and JSON Lines alike, and gives each row its line."""
    rows, source = [], f"{path} line"
    offset, counted, line = 0, 0, 1
    in_array = needs_comma = False
    while (offset := _SPACE.match(text, offset).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, offset), offset
        if text[offset] == ("]" if in_array else "["):
            in_array, needs_comma, offset = not in_array, False, offset + 1
        elif text[offset] == "," and needs_comma:
            needs_comma, offset = False, offset + 1
        elif in_array and needs_comma:
            raise UserError(f"{path} line {line}: not valid JSON: a comma or ] should follow the last row.")
        else:
            item, end = scan_json(text, offset, path, line)
            _check_size(end - offset, source, line)
            rows.append(_row(item, source, line))
            needs_comma, offset = True, end
    if in_array:
        raise UserError(f"{path} line {line}: the file ends before the closing ]. Was it cut off?")
    cells = rows[0].values() if len(rows) == 1 else ()
    if cells and all(isinstance(cell, dict) and "0" in cell for cell in cells):
        raise UserError(f"{path} holds columns, not rows. In pandas, save it with to_json(orient='records').")
    return rows


def _text_rows(text: str, path: AnyPath) -> list[Row]:
    notice(f"{path} is read as plain text: each line that is not blank is a row with the column 'text'.")
    rows, source = [], f"{path} line"
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            _check_size(len(line), source, number)
            rows.append(Row({"text": line}, source, number))
    return rows


def _parse_messages(row: Row) -> None:
    """A table's cells are text, except a JSON list of chat messages."""
    for name, cell in row.items():
        if _MESSAGES.match(cell):
            row[name] = from_json(cell, f"{row.where}: the chat in '{name}'")


def _parquet_rows(data: bytes, path: AnyPath) -> list[Row]:
    arrow = require("pyarrow", "parquet", f"Reading {path}")
    parquet = require("pyarrow.parquet", "parquet", f"Reading {path}")
    try:
        file = parquet.ParquetFile(arrow.BufferReader(data))
        names = file.schema_arrow.names
        if len(set(names)) < len(names):
            raise UserError(f"{path}: two columns are named {max(names, key=names.count)!r}. Rename one.")
        batches = file.iter_batches(batch_size=1024, use_threads=False)
        items = (item for batch in batches for item in batch.to_pylist())
        return _checked_rows(items, f"{path} row", from_arrow=True)
    except (arrow.ArrowException, OSError, ValueError, OverflowError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise UserError(f"{path} is not a readable Parquet file: {cause}. Copy or export it again.") from None
