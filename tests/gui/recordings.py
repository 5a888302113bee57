"""Episodes and captures, made as OpenAdapt stores them. A frame's shade of grey tells which one it is."""

import io
import json
import sqlite3
from contextlib import closing
from fractions import Fraction

import pytest

from minirlhf.errors import UserError
from minirlhf.gui import load_episodes

Image = pytest.importorskip("PIL.Image")

WIDTH, HEIGHT = 200, 100
START = 1_700_000_000.0
SHADE = 6  # from one frame to the next


def png(shade=0, size=(WIDTH, HEIGHT), form="PNG"):
    content = io.BytesIO()
    Image.new("RGB", size, (shade,) * 3).save(content, form)
    return content.getvalue()


def frame_number(step):
    with Image.open(step.screenshot) as image:
        return round(image.getpixel((5, 5))[0] / SHADE)


def episode(folder, *actions, name="one", goal="Log in"):
    """An episode in the JSON's shape. Its screenshots are written under `folder`."""
    (folder / "shots").mkdir(parents=True, exist_ok=True)
    steps = []
    for index, action in enumerate(actions or [{"type": "click", "normalized_coordinates": [0.25, 0.5]}]):
        path = f"shots/{name}_{index}.png"
        (folder / path).write_bytes(png(index * SHADE))
        steps.append({"step_index": index, "observation": {"screenshot_path": path}, "action": action})
    return {"episode_id": name, "instruction": goal, "steps": steps}


def save_json(folder, value, name="episodes.json"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(json.dumps(value, indent=1))
    return folder / name


def save_parquet(folder, rows, name="episodes.parquet"):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    names = dict.fromkeys(column for row in rows for column in row)
    parquet.write_table(arrow.table({key: [row.get(key) for row in rows] for key in names}), folder / name)
    return folder / name


def flat_rows(record):
    """What OpenAdapt's Parquet export keeps of an episode."""
    rows = []
    for step in record["steps"]:
        action = step["action"]
        x, y = action.get("normalized_coordinates", (None, None))
        end_x, end_y = action.get("normalized_end", (None, None))
        rows.append(
            {name: record.get(name) for name in ("episode_id", "instruction", "task_id")}
            | {name: step.get(name) for name in ("step_index", "timestamp", "reasoning")}
            | {name: action.get(name) for name in ("text", "key", "scroll_direction")}
            | {"action_type": action["type"], "x": x, "y": y, "end_x": end_x, "end_y": end_y}
            | {"screenshot_path": step["observation"]["screenshot_path"], "episode_metadata": None}
        )
    return rows


def actions(source):
    (only,) = load_episodes(source)
    return [step.action for step in only.steps]


def refusal(source):
    with pytest.raises(UserError) as caught:
        load_episodes(source)
    return str(caught.value)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def click(time, x, y, button="left", to=None):
    end_x, end_y = to or (x, y)
    return [
        (time - 0.02, "move", {"x": x, "y": y}),
        (time, "down", {"x": x, "y": y, "button": button}),
        (time + 0.05, "up", {"x": end_x, "y": end_y, "button": button}),
    ]


def scroll(time, dx, dy):
    return [(time, "scroll", {"x": 100, "y": 50, "dx": dx, "dy": dy})]


def keys(time, *names):
    """Each is pressed and released. "+ctrl" is only pressed, and "-ctrl" only released."""
    events = []
    for place, name in enumerate(names):
        kinds = {"+": ["press"], "-": ["release"]}.get(name[0]) if len(name) > 1 else None
        name = name[1:] if kinds else name
        fields = {"key_char": name} if len(name) == 1 else {"key_name": name}
        for part, kind in enumerate(kinds or ["press", "release"]):
            events.append((time + place * 0.02 + part * 0.01, kind, fields))
    return events


def write_video(path, times, size=(WIDTH, HEIGHT)):
    av = pytest.importorskip("av")
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=20)
        stream.width, stream.height = size
        stream.codec_context.qmax = 2
        for number, time in enumerate(times):
            frame = av.VideoFrame.from_image(Image.new("RGB", size, (number * SHADE,) * 3))
            frame.pts, frame.time_base = round(time * 20), Fraction(1, 20)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _write_tables(path, tables):
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as connection, connection:
        for table, rows in tables.items():
            names = list(dict.fromkeys(["timestamp", *(name for row in rows for name in row)]))
            connection.execute(f"CREATE TABLE {table} ({', '.join(names)})")
            values = [[row.get(name) for name in names] for row in rows]
            connection.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(names))})", values)


FRAMES = [half / 2 for half in range(20)]
SETTINGS = {"pixel_ratio": 1.0, "task_description": "Log in", "video_start_time": START}


def old_capture(folder, events, frames=FRAMES, size=(WIDTH, HEIGHT), **settings):
    types = {"press": "key.down", "release": "key.up"}
    rows = [
        {"timestamp": START + time, "type": types.get(kind, f"mouse.{kind}"), "data": json.dumps(fields)}
        for time, kind, fields in events
    ]
    capture = {**SETTINGS, "started_at": START, "screen_width": WIDTH, "screen_height": HEIGHT, **settings}
    _write_tables(folder / "capture.db", {"capture": [capture], "events": rows})
    write_video(folder / "video.mp4", frames, size)
    return folder


def new_capture(folder, events, frames=FRAMES, size=(WIDTH, HEIGHT), video=False, **settings):
    names = {
        "x": "mouse_x",
        "y": "mouse_y",
        "dx": "mouse_dx",
        "dy": "mouse_dy",
        "button": "mouse_button_name",
    }
    rows = [
        {"timestamp": START + time, "name": "click" if kind in ("down", "up") else kind}
        | {"mouse_pressed": {"down": 1, "up": 0}.get(kind)}
        | {names.get(name, name): value for name, value in fields.items()}
        for time, kind, fields in events
    ]
    shots = [
        {"timestamp": START + time, "png_data": None if video else png(number * SHADE, size)}
        for number, time in enumerate(frames)
    ]
    recording = {**SETTINGS, "timestamp": START, "monitor_width": WIDTH, "monitor_height": HEIGHT, **settings}
    _write_tables(
        folder / "recording.db", {"recording": [recording], "action_event": rows, "screenshot": shots}
    )
    if video:
        write_video(folder / f"oa_recording-{START}.mp4", frames, size)
    return folder


def filmed_capture(folder, events, **settings):
    return new_capture(folder, events, video=True, **settings)
