"""Reads delimited tables as spreadsheets, R and pandas save them, and the numbers in their cells."""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, pairwise
from typing import Any

from minirlhf.data.row import MAX_ROW_CHARACTERS, Row, column
from minirlhf.errors import UserError, notice
from minirlhf.files import AnyPath, read_text, without_fence

DELIMITERS = {",": "comma", "\t": "tab", ";": "semicolon", "|": "bar"}
HEADER_SEARCH_ROWS = 50
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none")

_POINT = re.compile(r"[-+]?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?")
_COMMA = re.compile(r"[-+]?(?:(?:\d{1,3}(?:\.\d{3})+|\d+)(?:,\d*)?|,\d+)(?:[eE][-+]?\d+)?")
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # a decimal, or thousands
_MARKDOWN_RULE = re.compile(r"^ *\|? *:?-+:? *\|[-:| ]*$")
_FEW_CHARACTERS = 12  # a cell this short is no evidence of rows that ran together

Record = tuple[int, list[str]]  # the line it starts on, and its cells


def read_table(path: AnyPath, expect: Sequence[str] = ()) -> list[Row]:
    """Rows of text under lower-case column names. `expect` names columns that help to find the header."""
    rows = parse_table(without_fence(read_text(path)), path, expect)
    marks = {name: {_decimal_mark(row[name].strip()) for row in rows} - {None} for name in rows[0]}
    anywhere = set().union(*marks.values())  # decides for a column that gives no sign itself
    comma_columns = tuple(name for name in marks if (marks[name] or anywhere) == {","})
    for row in rows:
        row.comma_columns = comma_columns
    return rows


def parse_table(
    text: str, path: AnyPath, expect: Sequence[str] = (), needed: Sequence[str] | None = None
) -> list[Row]:
    """`needed` are those of `expect` without any of which the table is of no use; unset, all of them."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    delimiters = list(DELIMITERS)
    if declared := re.match(r'"?sep=(.)"?[,;\t ]*\n', text, re.IGNORECASE):  # Excel's own hint
        delimiters, text = [declared[1]], text[declared.end() - 1 :]
        if declared[1] not in DELIMITERS:
            raise UserError(f"{path} line 1: part the columns with commas, semicolons, tabs or bars.")
    delimiter, (header_line, header) = _find_header(text, path, delimiters, expect, needed or expect)
    padded = len(header) > 1 and all(name.startswith(" ") for name in header[1:])  # a, b, c
    records = _records(text, path, header_line, delimiter=delimiter, skipinitialspace=padded, strict=True)
    if delimiter == "\t" and len(header) > 1 and '"' in text:
        records = _tab_records(text, path, records, header_line)
    elif delimiter == "|" and _MARKDOWN_RULE.match(next(_lines(text, header_line + 1), "")):
        records = _markdown_records(text, header_line)
    names = _column_names(next(records), path)
    if title := [line for line in islice(_lines(text), header_line - 1) if line.strip(',;|"\t\n ')]:
        notice(f"{path}: skipped the text above the header on line {header_line}: {title[0].strip()[:60]!r}")
    rows, source = [], f"{path} line"
    for line, cells in records:
        if len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
            raise UserError(
                f"{path} line {line} has {len(cells)} cell(s), but the header on line {header_line} has "
                f"{len(names)}. Give each row one cell a column, with double quotes around any cell "
                f"that holds a {DELIMITERS[delimiter]} or a line break."
            )
        if len(names) > 1 and all(cell.strip("\ufeff ").lower() == name for name, cell in zip(names, cells)):
            notice(f"{path} line {line} repeats the header; skipped it.")
        else:
            rows.append(Row(dict(zip(names, cells)), source, line))
    if not rows:
        raise UserError(f"{path} has a header but no rows.")
    return rows


def _lines(text: str, first_line: int = 1) -> Iterator[str]:
    """Lazily, and parted at newlines only: splitlines() would also cut at U+2028 inside a cell."""
    lines = (match[0] for match in re.finditer(r".*\n|.+", text))
    return islice(lines, first_line - 1, None)


def _records(text: str, path: AnyPath, first_line: int, **dialect: Any) -> Iterator[Record]:
    """The rows that are not blank. `dialect` holds the options of `csv.reader`."""
    reader = csv.reader(_lines(text, first_line), **dialect)
    line = first_line
    try:
        for cells in reader:
            if sum(map(len, cells)) > MAX_ROW_CHARACTERS:
                raise csv.Error("limit")
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        if "limit" in str(error):
            raise UserError(
                f"{path} line {line}: the row is over {MAX_ROW_CHARACTERS:,} characters."
            ) from None
        raise UserError(
            f"{path} line {line}: a quoted cell does not end where it should. Close the quote, and "
            'write a quote inside a cell as "".'
        ) from None


def _tab_records(text: str, path: AnyPath, quoted: Iterator[Record], first_line: int) -> Iterator[Record]:
    """Many programs write tab-separated files with no quoting, in which a quote is just a character."""
    try:
        records = list(quoted)
    except UserError:
        records = list(_records(text, path, first_line, delimiter="\t", quoting=csv.QUOTE_NONE))
        is_cut_off = any(cell.startswith('"') and cell.count('"') == 1 for cell in records[-1][1])
        if is_cut_off or len({len(cells) for _, cells in records}) > 1:
            raise
        notice(f"{path}: its quotes do not enclose cells, so they are read as part of the text.")
        return iter(records)
    for line, cells in records:
        if _ran_together(cells):
            raise UserError(
                f"{path} line {line} is ambiguous: a quote opens a cell of several lines, but each of them "
                'is also a whole row. Write a quote as "" inside a quoted cell, or save as JSON Lines.'
            )
    return iter(records)


def _ran_together(cells: list[str]) -> bool:
    if not any("\n" in cell and len(cell) > _FEW_CHARACTERS for cell in cells):
        return False
    return all(line.count("\t") == len(cells) - 1 for line in "\t".join(cells).split("\n") if line)


def _markdown_records(text: str, first_line: int) -> Iterator[Record]:
    """A Markdown table has a rule under its header, bars at its edges, padded cells and no quoting."""
    for line, row in enumerate(_lines(text, first_line), first_line):
        is_rule = line == first_line + 1 or ("---" in row and _MARKDOWN_RULE.match(row))
        if row.strip() and not is_rule:
            inner = re.sub(r"^\||(?<!\\)\|$", "", row.strip())
            yield line, [cell.strip().replace("\\|", "|") for cell in re.split(r"(?<!\\)\|", inner)]


def _find_header(
    text: str, path: AnyPath, delimiters: Sequence[str], expect: Sequence[str], needed: Sequence[str]
) -> tuple[str, Record]:
    """Returns the delimiter under which the header has the most expected names, and that header."""
    expected, wanted = ({name.lower() for name in names} for names in (expect, needed))
    candidates = []
    for delimiter in delimiters:
        records: list[Record] = []
        with suppress(UserError):  # a wrong delimiter may open a quote that never ends
            records += islice(_records(text, path, 1, delimiter=delimiter), HEADER_SEARCH_ROWS)
        if records:
            line, cells = _header_among(records, expected, wanted)
            is_table = len(cells) > 1 and len(cells) in (len(row) for _, row in records[-2:])
            rank = (len(_names(cells) & expected), is_table, -line, len(cells))
            candidates.append((rank, delimiter, cells))
    if not candidates:
        next(_records(text, path, 1, strict=True), None)  # raises if the first row is the trouble
        raise UserError(f"{path} is empty.")
    rank, delimiter, cells = max(candidates, key=lambda candidate: candidate[0])
    if len(cells) == 1:  # with one column, a bare comma is part of the text
        delimiter = next((other for other in delimiters if other not in text), delimiter)
    return delimiter, (-rank[2], cells)


def _header_among(records: list[Record], expected: set[str], needed: set[str]) -> Record:
    """Returns the first row that names the run's columns, or else the first that is no title."""
    for index, (line, cells) in enumerate(records):
        if _names(cells) & needed and (index == 0 or len(_names(cells) & expected) > 1):
            return line, cells
    usual_width = Counter(len(_trimmed(cells)) for _, cells in reversed(records)).most_common(1)[0][0]
    for (line, cells), (next_line, below) in pairwise(records):
        width = len(_trimmed(cells))
        stands_apart = next_line > line + 1 and (width < len(_trimmed(below)) or len(cells) != len(below))
        if _names(cells) & needed or not (width == 1 < usual_width or stands_apart):
            return line, cells
    return records[-1]


def _names(cells: list[str]) -> set[str]:
    return {cell.strip().strip('"').lower() for cell in cells}


def looks_like_table(text: str, names: Sequence[str]) -> bool:
    """Whether its first lines share their tabs, or one of them is a header with these names."""
    lines = [line.strip() for line in islice(_lines(text), HEADER_SEARCH_ROWS) if line.strip()]
    found = [len(_names(re.split(r"[,;|\t]", line)) & {name.lower() for name in names}) for line in lines]
    headers = [line for at, line in enumerate(lines) if found[at] > (at > 0 and "\t" not in line)]
    is_prose = all(line.endswith((".", "!", "?")) for line in headers)
    return not is_prose or (len(lines) > 1 and all("\t" in line for line in lines))


def _trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells that a spreadsheet leaves at the end of a row."""
    return cells[: max(i for i, cell in enumerate(cells, 1) if cell.strip())]


def _column_names(header: Record, path: AnyPath) -> list[str]:
    line, cells = header
    names = [cell.strip().lower() for cell in _trimmed(cells)]
    names = [name or f"column_{i}" for i, name in enumerate(names, 1)]  # R's and pandas' row index
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise UserError(f"{path} line {line}: {count} columns are named {name[:60]!r}. Rename or remove one.")
    return names


def _decimal_mark(text: str) -> str | None:
    """The decimal mark that a cell proves its column to use, if any."""
    if _EITHER.fullmatch(text):
        return None
    if "," in text and _COMMA.fullmatch(text):
        return ","
    return "." if "." in text and _POINT.fullmatch(text) else None


def number(row: Row, name: str) -> float | None:
    """A cell as a number; None where it is empty or NA."""
    cell = column(row, name)
    text = str(cell).strip().replace("\N{MINUS SIGN}", "-")
    if text.lower() in MISSING:
        return None
    mark = _decimal_mark(text) or ("," if name.strip().lower() in row.comma_columns else ".")
    if _EITHER.fullmatch(text) and mark not in text:
        digits = re.sub("[.,]", "", text)
        raise UserError(
            f"{row.where}: {name} is {text}, which could be {text.replace(',', '.')} or {digits}. "
            "Save the table with decimal points and no thousands separators."
        )
    if (_COMMA if mark == "," else _POINT).fullmatch(text):
        value = float(text.replace(".", "").replace(",", ".") if mark == "," else text.replace(",", ""))
        if math.isfinite(value):
            return value
    raise UserError(f"{row.where}: {name} is {text[:60]!r}, not a number. Write a number, or NA.")
