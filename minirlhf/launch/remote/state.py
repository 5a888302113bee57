"""What the launchers remember between commands: small, private, versioned JSON files."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from minirlhf.errors import UserError, warn
from minirlhf.files import read_json, write_atomically

VERSION = 1
Record = TypeVar("Record")


def state_folder(provider: str) -> Path:
    folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "minirlhf", provider)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder.absolute()


def save(path: Path, values: Mapping[str, Any]) -> None:
    write_atomically(path, json.dumps({"format_version": VERSION, **values}, indent=2) + "\n")


def load(path: Path) -> dict[str, Any]:
    """Returns what was saved there, or nothing if there is no such file."""
    values = read_json(path) if path.exists() else {"format_version": VERSION}
    if values.pop("format_version", None) != VERSION:
        raise UserError(f"{path} was written by another version of minirlhf. Upgrade to read it.")
    return values


def load_all(make: Callable[..., Record], folder: Path, pattern: str) -> list[Record]:
    """Returns a record for each file, by name. A bad file is passed over: it must not hide what bills."""
    records = []
    for path in sorted(folder.glob(pattern)):
        try:
            records.append(make(**load(path)))
        except (UserError, TypeError) as error:
            warn(f"{path} is not as minirlhf wrote it, and is passed over: {error}")
    return records


def json_object(text: str) -> dict[str, Any]:
    """Returns nothing for text that is no whole object: it may be absent, or still being written."""
    try:
        record = json.loads(text)
    except ValueError:
        return {}
    return record if isinstance(record, dict) else {}
