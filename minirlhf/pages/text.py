"""Numbers and tables, as a page or the terminal shows them."""

Table = list[list[str]]  # the first row is the header; a table with no rows is not shown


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
