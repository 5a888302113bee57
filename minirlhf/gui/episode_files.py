"""The episodes in a JSON or Parquet file, as records in the JSON's shape."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from minirlhf.data.rows import Row, read_rows
from minirlhf.errors import UserError
from minirlhf.files import read_text, scan_json, without_fence
from minirlhf.gui.fields import first

FORMAT_VERSION = 1  # of the Parquet files that we write

_SPACE = re.compile(r"[\s\ufeff]*")


class NoEpisodes(UserError):
    """A sound file of some other kind. In a folder it is passed over."""


def json_records(path: Path) -> list[Any]:
    """From an episode, a list, {"episodes": [...]}, or several of those in a row, as in JSON Lines."""
    content, records = without_fence(read_text(path)), []
    offset, counted, line = 0, 0, 1
    while (offset := _SPACE.match(content, offset).end()) < len(content):  # type: ignore[union-attr]
        line, counted = line + content.count("\n", counted, offset), offset
        value, offset = scan_json(content, offset, path, line)
        records += unwrapped(value)
    if not content.strip():
        raise UserError(f"{path} is empty. Copy or export it again.")
    if not any(isinstance(record, dict) and {"steps", "episode_id"} & set(record) for record in records):
        raise NoEpisodes(f"{path} holds no episodes. Each needs an episode_id, an instruction and steps.")
    return records


def unwrapped(value: Any) -> list[Any]:
    if isinstance(value, Mapping) and "episodes" in value and "steps" not in value:
        value = value["episodes"]
    return list(value) if isinstance(value, list | tuple) else [value]


def parquet_records(path: Path) -> list[dict[str, Any]]:
    rows = read_rows(path)
    if "steps" in rows[0]:  # a row an episode, as a DataFrame of the JSON is saved
        return list(rows)
    for names in (("episode_id", "id"), ("action_type", "type")):
        if not any(name in rows[0] for name in names):
            # With a column that only episodes have, it is a faulty file and not one of another kind.
            kind = UserError if {"episode_id", "step_index", "action_type"} & set(rows[0]) else NoEpisodes
            raise kind(
                f"{path} has no column '{names[0]}'. Its columns are: {', '.join(list(rows[0])[:30])}."
            )
    groups: dict[str, list[Row]] = {}
    for row in rows:
        if first(row, "format_version") not in (None, FORMAT_VERSION):
            raise UserError(f"{path} was written by a newer minirlhf. Upgrade to read it.")
        name = first(row, "episode_id", "id")
        if name is None or not str(name).strip():
            raise UserError(f"{row.where} has no episode_id. Fill it in on every row.")
        groups.setdefault(str(name).strip(), []).append(row)
    return [_episode(name, group) for name, group in groups.items()]


def _episode(name: str, rows: list[Row]) -> dict[str, Any]:
    def shared(*names: str) -> Any:
        return next((value for row in rows if (value := first(row, *names)) not in (None, "")), None)

    goal, metadata = shared("instruction", "goal"), shared("episode_metadata")
    for row in rows:
        if (other := first(row, "instruction", "goal")) not in (None, "", goal):
            raise UserError(
                f"{row.where}: episode {name} has two instructions, {goal!r:.60} and {other!r:.60}. "
                "Give each episode its own episode_id."
            )
    if isinstance(metadata, str):
        with suppress(ValueError, RecursionError):  # what stays text is reported with its episode
            metadata = json.loads(metadata)
    return {
        "episode_id": shared("original_episode_id") or name,
        "instruction": goal,
        "task_id": shared("task_id"),
        "success": shared("success"),
        "metadata": metadata,
        "steps": [Row({**row, "action": row}) for row in rows],
    }
