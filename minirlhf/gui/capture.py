"""A capture folder, of either generation of OpenAdapt's recorder, as one episode."""

import json
import math
import shutil
import sqlite3
import tempfile
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from minirlhf.errors import UserError, warn
from minirlhf.gui.episode import Action, Point
from minirlhf.gui.fields import as_number, label, number, text
from minirlhf.gui.gestures import DOUBLE_CLICK_PIXELS, DOUBLE_CLICK_SECONDS, Event, Gesture, Gestures
from minirlhf.gui.image_files import image_size, store
from minirlhf.gui.masking import is_password_field
from minirlhf.gui.read_episode import Draft, read_episode
from minirlhf.gui.video import Frame, frames_before

DATABASES = ("recording.db", "capture.db")  # the newer first
FRAME_SECONDS = 0.5
CLOCK_ERROR = 0.001  # a video's clock is coarser than the events'

_KINDS = {"mouse.down": "down", "mouse.up": "up", "mouse.scroll": "scroll"}
_KINDS |= {"key.down": "press", "key.up": "release"}
_ELEMENT_COLUMNS = ("element_state", "structural_observation")  # from the accessibility API

Record = dict[str, Any]


def read_capture(database: Path) -> Draft:
    folder = database.parent.resolve()
    try:
        with _read_only(database) as connection:
            settings, events = _contents(connection)
            gestures = Gestures(
                sorted(events, key=lambda event: event.time),
                number(settings, "double_click_interval_seconds") or DOUBLE_CLICK_SECONDS,
                number(settings, "double_click_distance_pixels") or DOUBLE_CLICK_PIXELS,
                option_types=settings.get("platform") == "darwin",
            )
            if not gestures.found:
                raise UserError("it holds no clicks, keys or scrolls. Record it again, or remove it.")
            # What was done after the last action, and then disabled, is no part of the task's outcome.
            later = (event.time for event in events if event.kind == "disabled")
            end = min((time for time in later if time > gestures.found[-1].end), default=math.inf)
            frames = _frames(connection, folder, settings, gestures.found, end)
            (scale, screen), goal = _geometry(settings), label(settings, "task_description")
    except sqlite3.Error as error:
        raise UserError(f"{database} is not a readable capture: {error}. Copy or record it again.") from None
    except UserError as error:
        raise UserError(f"{database}: {error}") from None
    for what, count in gestures.left_out.items():
        warn(f"{database}: left out {what} ({count} time(s)), which no action can express.")

    began = min(event.time for event in events)
    secret_times = [event.time for event in events if event.at_password and event.kind in ("down", "press")]
    last = gestures.found[-1].end
    steps = [
        {
            "screenshot": frame,
            "screen_size": _screen_size(screen, frame),
            "action": _in_pixels(gesture.action, scale),
            "timestamp": round(gesture.start.time - began, 6),
            "focused_element": {
                "is_password": any(gesture.start.time <= at <= gesture.end for at in secret_times)
            },
        }
        for gesture, frame in zip([*gestures.found, Gesture(Action("done"), Event("up", last), last)], frames)
    ]
    goal = goal or folder.name.replace("_", " ").replace("-", " ")
    draft = read_episode({"id": folder.name, "goal": goal, "steps": steps}, str(database), 1, folder)
    # Input may begin before the first frame, and end after the last. Those steps stay, as history.
    draft.faults += [
        f"{database}, episode {folder.name}, step {index}: no frame shows the screen just before this "
        "action. Is the video cut short, or are screenshots missing?"
        for index, frame in enumerate(frames[:-1])
        if frame is None and any(frames[:index])
    ]
    return draft


@contextmanager
def _read_only(database: Path) -> Iterator[sqlite3.Connection]:
    """SQLite writes beside a database even to read it, unless told that it cannot change.

    It then ignores the log that an interrupted recorder leaves, so such a capture is read from a copy.
    """
    path = database.resolve()
    logs = [
        log for end in ("-wal", "-journal") if (log := Path(f"{path}{end}")).exists() and log.stat().st_size
    ]
    with ExitStack() as stack:
        address = f"{path.as_uri()}?mode=ro&immutable=1"
        if logs:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            for file in (path, *logs):
                shutil.copyfile(file, scratch / file.name)
            address = (scratch / path.name).as_uri()
        connection = stack.enter_context(closing(sqlite3.connect(address, uri=True)))
        connection.row_factory = sqlite3.Row
        yield connection


def _tables(connection: sqlite3.Connection) -> set[str]:
    return {row[0] for row in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}


def _contents(connection: sqlite3.Connection) -> tuple[Record, list[Event]]:
    is_new = "recording" in _tables(connection)
    tables = ("recording", "action_event") if is_new else ("capture", "events")
    settings = [dict(row) for row in connection.execute(f"SELECT * FROM {tables[0]}")]
    if len(settings) != 1:
        raise UserError(f"it holds {len(settings)} recordings, but a capture folder has one.")
    events = []
    for place, row in enumerate(connection.execute(f"SELECT * FROM {tables[1]} ORDER BY rowid"), 1):
        try:
            events.append(_new_event(dict(row)) if is_new else _old_event(dict(row)))
        except UserError as error:
            raise UserError(f"row {place} of {tables[1]}: {error}") from None
    return settings[0], [event for event in events if event]


def _old_event(row: Record) -> Event | None:
    """The table also holds moves, frames, sound, and merged forms of the raw events."""
    kind = _KINDS.get(row.get("type", ""))
    return _event(kind, {**_json(row, "data"), "timestamp": row.get("timestamp")}, "") if kind else None


def _new_event(row: Record) -> Event | None:
    name = row.get("name")
    if name == "move":
        return None
    if row.get("disabled"):
        return Event("disabled", as_number(row.get("timestamp"), "timestamp"))
    if name not in ("click", "scroll", "press", "release"):
        raise UserError(f"unknown event {name!r:.60}. Only a recorder's raw events can be read.")
    return _event(("down" if row.get("mouse_pressed") else "up") if name == "click" else name, row, "mouse_")


def _event(kind: str, record: Record, prefix: str) -> Event:
    time = as_number(record.get("timestamp"), "timestamp")
    at_password = any(is_password_field(_element(record, name)) for name in _ELEMENT_COLUMNS)
    tied = number(record, "screenshot_timestamp")
    event = Event(kind, time, frame_time=math.inf if tied is None else tied, at_password=at_password)
    if kind in ("press", "release"):
        char, name = text(record, "key_char"), label(record, "key_name")
        if not char and not name:
            char, name = text(record, "canonical_key_char"), label(record, "canonical_key_name")
        return replace(event, char=char, name=name)
    x, y = (as_number(record.get(prefix + axis), prefix + axis) for axis in "xy")
    across, up = (number(record, f"{prefix}d{axis}") or 0.0 for axis in "xy")
    button = (label(record, "button", "mouse_button_name") or "left").lower().removeprefix("button.")
    return replace(event, point=(x, y), wheel=(across, up), button=button)


def _element(record: Record, name: str) -> Any:
    with suppress(UserError):  # then any shape will do, and a text is searched as it is
        return _json(record, name)
    return record[name]


def _json(record: Record, name: str) -> Record:
    try:
        value = json.loads(record.get(name) or "null") or {}
    except (ValueError, TypeError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise UserError(f"{name} is {record[name]!r:.60}, but must be a JSON object.")
    return value


def _geometry(settings: Record) -> tuple[float, Point | None]:
    """Pixels to a unit of the mouse, and the screen's size in pixels."""
    config = _json(settings, "config")
    if config.get("capture_window") or config.get("capture_desktop"):
        return 1.0, None  # the recorder has put the mouse in the frame's own pixels
    ratio = number(settings, "pixel_ratio") or number(config, "pixel_ratio") or 1.0
    width, height = (number(settings, f"screen_{side}", f"monitor_{side}") for side in ("width", "height"))
    return ratio, (width, height) if width and height else None


def _screen_size(screen: Point | None, frame: Path | None) -> Point | None:
    """A frame may have been scaled down. One larger than the screen shows that its size was not in pixels."""
    with suppress(UserError):  # a broken frame is reported with its step
        if frame and screen and image_size(frame)[0] > screen[0]:
            return None
    return screen


def _in_pixels(action: Action, scale: float) -> Record:
    def scaled(point: Point | None) -> Point | None:
        return point and (point[0] * scale, point[1] * scale)

    places = {"coordinates": scaled(action.point), "end_coordinates": scaled(action.end)}
    return {**vars(action), "point": None, "end": None, **places}


def _frames(
    connection: sqlite3.Connection, folder: Path, settings: Record, gestures: list[Gesture], end: float
) -> list[Path | None]:
    """The screen before each gesture, and then at `end`. A later frame could show the result."""
    times = [*(min(gesture.start.time, gesture.start.frame_time) for gesture in gestures), end]
    # A frame fits if it is recent, or if nothing was done since it was taken.
    idle_since = [-math.inf, *(gesture.end for gesture in gestures)]
    earliest = [min(time - FRAME_SECONDS, idle) for time, idle in zip(times[:-1], idle_since)]
    earliest.append(gestures[-1].end)

    def fitting(frames: list[Frame | None]) -> list[Path | None]:
        return [frame[1] if frame and frame[0] >= limit else None for frame, limit in zip(frames, earliest)]

    stored = _database_frames(connection, times)
    videos = sorted(folder.glob("oa_recording-*.mp4")) or sorted(folder.glob("video.mp4"))
    if len(videos) > 1:
        raise UserError(f"{len(videos)} videos lie beside it. Keep only its own.")
    if not videos and not any(stored):
        raise UserError("it has no screenshots, and no video lies beside it. Copy the whole capture folder.")
    if not videos or all(fitting(stored)):
        return fitting(stored)
    start = number(settings, "video_start_time", "started_at", "timestamp") or 0.0
    offsets = [time - start + CLOCK_ERROR for time in times]
    filmed = [frame and (frame[0] + start, frame[1]) for frame in frames_before(videos[0], offsets)]
    return [kept or other for kept, other in zip(fitting(stored), fitting(filmed))]


def _database_frames(connection: sqlite3.Connection, times: list[float]) -> list[Frame | None]:
    """For each time, the last screenshot at or before it."""
    query = "SELECT timestamp, rowid FROM screenshot WHERE length(png_data) AND timestamp NOT NULL ORDER BY 1"
    shots = connection.execute(query).fetchall() if "screenshot" in _tables(connection) else []
    taken = [as_number(shot[0], "a screenshot's timestamp") for shot in shots]
    frames: list[Frame | None] = []
    for time in times:
        if place := bisect_right(taken, time):
            query = "SELECT CAST(png_data AS BLOB) FROM screenshot WHERE rowid = ?"
            data = connection.execute(query, (shots[place - 1][1],)).fetchone()[0]
        frames.append((taken[place - 1], store(data)) if place else None)
    return frames
