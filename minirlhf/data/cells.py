"""One row's cells as text or messages, with a note of which ones were read."""

from typing import Any

from minirlhf.data.messages import Message, as_messages, is_broken_chat, messages_in
from minirlhf.data.row import Row, column
from minirlhf.data.tool_calls import from_json, has_null_property, without_nulls
from minirlhf.errors import UserError
from minirlhf.files import check_value


class Cells:
    def __init__(self, row: Row) -> None:
        self.row = row
        self._values = {name.lower(): value for name, value in row.items()}
        self._read: set[str] = set()

    def get(self, name: str) -> Any:
        """Returns a cell as it is, or None. Looking at it does not count as reading it."""
        if name.islower() and name.partition(".")[0] not in self._values and name not in self._values:
            return None  # the usual answer, which a Row takes long to give
        value = self.row.get(name)
        return None if _is_nan(value) else value

    def filled(self, name: str) -> bool:
        return not is_blank(self.get(name))

    def take(self, name: str) -> Any:
        """Reads a cell that must be there."""
        self.mark(name)
        value = column(self.row, name)
        if isinstance(value, list | dict) and (self.row.from_arrow or has_null_property(self.get("tools"))):
            return without_nulls(value)
        return value

    def content(self, name: str) -> str | list[Message]:
        """Reads a cell as text or as messages."""
        value = self.take(name)
        if isinstance(value, str):
            if (messages := messages_in(value)) is not None:
                check_value(messages, self.row.where)
                value = messages
            elif is_broken_chat(value):
                raise UserError(
                    f"{self.row.where}: '{name}' looks like chat messages but is not valid JSON. "
                    "Store the list itself, or write it with json.dumps."
                )
            else:
                return value
        where = self.row.where
        if type(value) in (int, float) and not _is_nan(value):
            return str(value)
        if isinstance(value, list | dict):
            return as_messages(value if isinstance(value, list) else [value], f"{where}, '{name}'")
        raise UserError(f"{where}: '{name}' must be text or a list of messages, but is {value!r:.80}.")

    def text(self, name: str) -> str:
        value = self.take(name)
        if not isinstance(value, str) and type(value) not in (int, float):
            raise UserError(f"{self.row.where}: '{name}' must be text. Put a chat in the column 'messages'.")
        return str(value)

    def messages(self, name: str) -> list[Message]:
        value, where = self.take(name), f"{self.row.where}: '{name}'"
        if isinstance(value, str) and not value.lstrip().startswith(("[", "{")):
            raise UserError(f"{where} must be a list of messages, each with role and content.")
        value = from_json(value, where)
        return as_messages([value] if isinstance(value, dict) else value, f"{self.row.where}, '{name}'")

    def mark(self, *names: str) -> None:
        for name in names:
            self._read.add(name.strip().lower())

    def mark_if_repeated(self, name: str, turns: list[Message]) -> None:
        """Counts a cell as read if it only repeats what these turns say."""
        value = self.get(name)
        repeated = [value]
        if isinstance(value, list):
            repeated = [turn.get("content") for turn in value if isinstance(turn, dict)]
        said = [turn["content"] for turn in turns]
        if repeated and all(text in said for text in repeated):
            self.mark(name)

    def unused(self) -> dict[str, None]:
        """Returns the names of the filled cells that were not read, also inside one that was read in part."""
        names: dict[str, None] = {}
        if self._read.issuperset(self._values):
            return names
        cells = list(self._values.items())
        for name, value in cells:
            if name in self._read or is_blank(value):
                continue
            if isinstance(value, dict) and any(read.startswith(f"{name}.") for read in self._read):
                cells += [(f"{name}.{str(key).lower()}", item) for key, item in value.items()]
            else:
                names[name] = None
        return names


def is_blank(value: Any) -> bool:
    return value is None or _is_nan(value) or (isinstance(value, str | list | tuple | dict) and not value)


def _is_nan(value: Any) -> bool:
    """pandas writes NaN in an empty cell."""
    return isinstance(value, float) and value != value
