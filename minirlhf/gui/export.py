"""Writes episodes as Parquet: OpenAdapt's columns, and those that it lacks."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from minirlhf.errors import UserError, require
from minirlhf.files import AnyPath
from minirlhf.gui.episode import Episode, Step
from minirlhf.gui.episode_files import FORMAT_VERSION
from minirlhf.gui.image_files import cache_folder, store
from minirlhf.gui.load import load_episodes
from minirlhf.records.outputs import check_outputs, write_outputs

# Every other column is text. An empty column keeps its type, so that files can be joined.
NUMBERS = ("timestamp", "x", "y", "end_x", "end_y", "scroll_amount")
WHOLE_NUMBERS = ("step_index", "element_index", "format_version")


def write_parquet(episodes: Any, path: AnyPath, mask: str | Sequence[str] = ()) -> None:
    """Checks the episodes, and writes a row for each step. `episodes` and `mask` are as for `load_episodes`.

    Screenshots that have no file of their own are copied to NAME_screenshots beside NAME.parquet.
    """
    target = Path(os.path.expanduser(path))
    if not target.name.lower().endswith(".parquet") or target.name.lower().endswith("_summary.parquet"):
        raise UserError(f"{path}: name a file that ends in .parquet, but not in _summary.parquet.")
    check_outputs("gui export", [target])
    content = as_parquet(load_episodes(episodes, mask), lambda screenshot: _relative(screenshot, target))
    write_outputs("gui export", {target: content})


def as_parquet(episodes: list[Episode], name_of: Callable[[Path], str]) -> bytes:
    """Returns the file's content. `name_of` gives the path by which it refers to a screenshot."""
    arrow = require("pyarrow", "gui", "Writing Parquet")
    parquet = require("pyarrow.parquet", "gui", "Writing Parquet")
    shared = [_episode_columns(episode, name) for episode, name in zip(episodes, _unique_ids(episodes))]
    rows = [
        {**columns, "step_index": step.index, **_step_columns(step, name_of)}
        for episode, columns in zip(episodes, shared)
        for step in episode.steps
    ]
    types = dict.fromkeys(rows[0], arrow.string())
    types |= dict.fromkeys(NUMBERS, arrow.float64()) | dict.fromkeys(WHOLE_NUMBERS, arrow.int64())
    types |= {"success": arrow.bool_(), "bbox": arrow.list_(arrow.float64())}
    types |= {"modifiers": arrow.list_(arrow.string())}
    content = arrow.BufferOutputStream()
    parquet.write_table(arrow.Table.from_pylist(rows, arrow.schema(types)), content)
    return content.getvalue().to_pybytes()


def _unique_ids(episodes: list[Episode]) -> list[str]:
    """Readers group rows by id, which would merge two episodes that share one."""
    taken, names = {episode.id for episode in episodes}, []
    counts: dict[str, int] = {}
    for episode in episodes:
        name, count = episode.id, counts.get(episode.id, 0)
        while count and name in taken:
            count += 1
            name = f"{episode.id}~{count}"
        counts[episode.id] = max(count, 1)
        taken.add(name)
        names.append(name)
    return names


def _episode_columns(episode: Episode, name: str) -> dict[str, Any]:
    try:
        metadata = json.dumps(episode.metadata) if episode.metadata else None
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(
            f"{episode.source}, episode {episode.id}: its metadata cannot be written as JSON: {error}."
        ) from None
    return {
        "episode_id": name,
        "original_episode_id": None if name == episode.id else episode.id,
        "instruction": episode.goal,
        "task_id": episode.task_id,
        "success": episode.success,
        "episode_metadata": metadata,
        "format_version": FORMAT_VERSION,
    }


def _step_columns(step: Step, name_of: Callable[[Path], str]) -> dict[str, Any]:
    action = step.action
    (x, y), (end_x, end_y) = action.point or (None, None), action.end or (None, None)
    return {
        "timestamp": step.timestamp,
        "action_type": action.type,
        "x": x,
        "y": y,
        "end_x": end_x,
        "end_y": end_y,
        "text": action.text,
        "key": action.key,
        "modifiers": action.modifiers or None,
        "scroll_direction": action.direction,
        "scroll_amount": action.amount,
        "element_index": action.mark,
        "bbox": action.box,
        "screenshot_path": step.screenshot and name_of(step.screenshot),
        "window_title": step.window_title,
        "app_name": step.app_name,
        "url": step.url,
        "reasoning": step.reasoning,
    }


def _relative(screenshot: Path, target: Path) -> str:
    folder = target.parent.resolve()
    if screenshot.parent == cache_folder():  # a cache may be emptied, and does not travel
        screenshot = store(screenshot.read_bytes(), folder / f"{target.stem}_screenshots")
    return Path(os.path.relpath(screenshot, folder)).as_posix()
