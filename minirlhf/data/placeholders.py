"""Texts that name a row's columns, as in "Does it agree with {answer}?". {{ and }} are plain braces."""

import json
import re
from typing import Any

from minirlhf.data.cells import Cells
from minirlhf.data.row import Row, column
from minirlhf.errors import UserError

_PLACE = re.compile(r"\{\{|\}\}|\{([^\W\d][\w. -]*)\}")


def names_in(template: str) -> list[str]:
    return [name for name in _PLACE.findall(template) if name]


def fill(template: str, row: Row, **texts: str) -> str:
    """Fills every place in one pass, so that braces in a cell stay as they are. `texts` come before cells."""

    def filled(place: re.Match[str]) -> str:
        name = place[1]
        return texts.get(name, cell_text(row, name)) if name else place[0][0]

    return _PLACE.sub(filled, template)


def require_column(key: str, name: str, row: Row) -> None:
    try:
        column(row, name)
    except UserError as error:
        raise UserError(
            f"{key} names {{{name}}}, but {error} Write {{{{ and }}}} for plain braces."
        ) from None


def cell_text(row: Row, name: str) -> str:
    """Returns a cell as text, which is empty where the row has none."""
    cells = Cells(row)
    return as_text(cells.get(name)).strip() if cells.filled(name) else ""


def as_text(value: Any) -> str:
    """Returns a text as it is, a lone message as its text, a chat turn by turn, and the rest as JSON."""
    if isinstance(value, str):
        return value
    if not (isinstance(value, list) and all(isinstance(turn, dict) and "role" in turn for turn in value)):
        return json.dumps(value, ensure_ascii=False, default=str)
    if len(value) == 1:
        return _said(value[0])
    return "\n".join(f"{turn['role']}: {_said(turn)}" for turn in value)


def _said(turn: dict[str, Any]) -> str:
    content = turn.get("content") or ""
    texts = [part.get("text") or "" for part in content] if isinstance(content, list) else [str(content)]
    return " ".join([*texts, *map(as_text, turn.get("tool_calls") or ())]).strip()
