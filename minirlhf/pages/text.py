"""Numbers, tables and users' text, as a page or the terminal shows them."""

import re

Table = list[list[str]]  # the first row is the header; a table with no rows is not shown
# Control codes, the marks that reverse the text after them, and halves of characters.
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Returns the text with each character that could act on a terminal or a page spelt out."""
    return _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], text)


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def brief(text: str, limit: int = 70) -> str:
    return text[:limit] + "..." * (len(text) > limit)


def aligned(table: Table) -> str:
    """Returns a table as lines of text, with its first column to the left and the others to the right."""
    widths = [max(map(len, cells)) for cells in zip(*table)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in table
    )
