"""One recorded episode as an `Episode`, with a fault for each step that is wrong.

Every source comes through here: JSON as it is, and the others as records of the same shape.
"""

import base64
import os
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from minirlhf.errors import UserError
from minirlhf.files import check_value
from minirlhf.gui.episode import Action, Episode, Step
from minirlhf.gui.fields import as_record, first, is_list, label, number, text, vector, whole_number
from minirlhf.gui.image_files import image_size, store
from minirlhf.gui.masking import is_password_field
from minirlhf.gui.read_action import Screen, read_action

UNREADABLE = Action("")  # holds the place of an action that has a fault


@dataclass
class Draft:
    """An episode that may not be fit to use."""

    episode: Episode
    faults: list[str]
    secret_in_copies: tuple[int | None, ...] = ()  # steps whose text other copies of it keep secret


def read_episode(record: Any, source: str, position: int, folder: Path) -> Draft:
    """`position` counts from 1, and names an episode that has no id. Paths start from `folder`."""
    name, records = str(position), first(record, "steps")
    try:
        name = label(as_record(record, "it"), "episode_id", "id") or name
        goal, task_id = label(record, "instruction", "goal"), label(record, "task_id")
        success, metadata = _success(record), _metadata(record)
        check_value([name, goal, task_id], "its text")
        if not goal:
            raise UserError("it has no instruction. Say what the task was.")
        if not is_list(records) or not len(records):
            raise UserError("it has no list of steps. Add them, or remove the episode.")
    except UserError as error:
        return Draft(Episode(name, "", [], source), [f"{source}, episode {name}: {error}"])

    where = f"{source}, episode {name}"
    folder = _screenshot_folder(records, folder)
    faults: list[str] = []
    steps = [_step(step, place, where, folder, faults) for place, step in enumerate(records)]
    steps.sort(key=lambda step: step.index or 0)
    faults += [
        f"{where}, step {index}: {count} steps have this step_index. Renumber them or, if they are from "
        "different episodes, give each episode its own id."
        for index, count in Counter(step.index for step in steps).items()
        if count > 1
    ]
    if not faults and not any(step.screenshot for step in steps):
        faults.append(f"{where}: no step has a screenshot. Give screenshot_path or screenshot_base64.")
    return Draft(Episode(name, goal, steps, source, metadata, task_id, success), faults)


def _success(record: Any) -> bool | None:
    value = first(record, "success")
    if value is not None and str(value).lower() not in ("true", "false", "1", "0", "1.0", "0.0"):
        raise UserError(f"success is {value!r:.60}, but must be true or false.")
    return None if value is None else str(value).lower() in ("true", "1", "1.0")


def _metadata(record: Any) -> dict[str, Any]:
    value = first(record, "metadata")
    if value is not None and not isinstance(value, Mapping):
        raise UserError(f"metadata is {value!r:.60}, but must be a JSON object.")
    older = {name: found for name in ("summary", "workflow_id") if (found := first(record, name))}
    return {**older, **(value or {})}


def _step(record: Any, place: int, episode: str, folder: Path, faults: list[str]) -> Step:
    """A step with a fault keeps its screenshot, by which a sound copy of its episode is found."""
    index, screenshot = place, None
    try:
        given = record.index if isinstance(record, Step) else whole_number(record, "step_index")
        index = place if given is None else given
        seen, done = _observation(record), as_record(first(record, "action"), "the action")
        screenshot = _screenshot(seen, folder)
        action = read_action(done, _screen(seen, screenshot))
        title, app, url = (text(seen, name) for name in ("window_title", "app_name", "url"))
        reasoning = label(record, "reasoning", "thought")
        check_value([reasoning, action.text, action.key, action.direction, title, app, url], "its text")
        at_password = is_password_field([first(seen, "focused_element"), first(done, "element")])
        return Step(screenshot, action, reasoning, _timestamp(record), title, app, url, index, at_password)
    except UserError as error:
        faults.append(f"{episode}, step {index}: {error}")
        return Step(screenshot, UNREADABLE, index=index)


def _screen(observation: Any, screenshot: Path | None) -> Screen:
    size = image_size(screenshot) if screenshot else None  # a broken image is found here
    stated = vector(observation, "screen_size", ("width", "height"))
    if stated and min(stated) <= 0:
        raise UserError(f"screen_size is {list(stated)}, but must be a width and a height in pixels.")
    return stated or size


def _timestamp(record: Any) -> float | None:
    value = first(record, "timestamp", "t")
    if isinstance(value, str) and ":" in value:
        with suppress(ValueError):
            value = datetime.fromisoformat(value.replace("Z", "+00:00"))
    return value.timestamp() if isinstance(value, datetime) else number(record, "timestamp", "t")


def _observation(step: Any) -> Any:
    observation = first(as_record(step, "it"), "observation")
    return step if observation is None else as_record(observation, "the observation")


def _path_name(observation: Any) -> str | None:
    for name in ("screenshot_path", "image_path", "screenshot"):
        value = first(observation, name)
        if found := os.fspath(value) if isinstance(value, os.PathLike) else label(observation, name):
            return found
    return None


def _locate(name: str, folder: Path) -> Path:
    path = os.path.join(folder, os.path.expanduser(name))
    if not os.path.exists(path):  # written on Windows?
        path = os.path.join(folder, name.replace("\\", "/"))
    return Path(os.path.normpath(path))


def _screenshot_folder(steps: list[Any], folder: Path) -> Path:
    """The file's folder or, for a file kept in a subfolder, the one above. An episode never mixes them."""
    names = []
    for step in steps:
        with suppress(UserError):  # told with its step
            names.append(_path_name(_observation(step)))
    relative = [name for name in names if name and not os.path.isabs(name)]
    places = (folder, folder.parent)
    return next((top for top in places if any(os.path.exists(_locate(n, top)) for n in relative)), folder)


def _screenshot(observation: Any, folder: Path) -> Path | None:
    name, encoded = _path_name(observation), label(observation, "screenshot_base64")
    path = _locate(name, folder) if name else None
    if not encoded or (path and os.path.isfile(path)):
        return path
    try:
        return store(base64.b64decode(re.sub(r"^data:[^,]*,|\s", "", encoded), validate=True))
    except ValueError:
        raise UserError("screenshot_base64 is not valid base64. Was it cut off?") from None
