import json
import shutil
import sqlite3
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from minirlhf.gui import Action, load_episodes
from tests.gui.recordings import (
    START,
    Image,
    actions,
    click,
    contents,
    filmed_capture,
    frame_number,
    keys,
    new_capture,
    old_capture,
    refusal,
    scroll,
)

CLICK, DONE = Action("click", (0.25, 0.5)), Action("done")


@pytest.fixture(params=[old_capture, new_capture, filmed_capture])
def capture(request, tmp_path):
    return lambda events, **settings: request.param(tmp_path / "log-in_now", events, **settings)


def typed(text):
    return Action("type", text=text)


def key(name, *held):
    return Action("hotkey" if held else "key", key=name, modifiers=held)


def frames(folder):
    return [step.screenshot and frame_number(step) for step in load_episodes(folder)[0].steps]


@pytest.mark.parametrize("name", ["capture_db", "recording_db"])
def test_a_sample_capture_is_the_first_login_episode(shared, name):
    pytest.importorskip("av")
    numpy = pytest.importorskip("numpy")
    (read,) = load_episodes(shared / "episodes/captures" / name)
    (true,) = load_episodes(shared / "episodes/login/canonical/episode_0000_login.json")
    assert read.goal == true.goal and len(read.steps) == 6
    assert [step.action for step in read.steps] == [replace(step.action, box=None) for step in true.steps]
    screens = [numpy.asarray(Image.open(step.screenshot).convert("RGB"), float) for step in true.steps]
    for step, screen in zip(read.steps, screens):  # a video is lossy, so look for the nearest
        frame = numpy.asarray(Image.open(step.screenshot).convert("RGB"), float)
        assert ((frame - screen) ** 2).sum() == min(((frame - other) ** 2).sum() for other in screens)


def test_a_whole_session(capture):
    events = click(1, 50, 50) + keys(2, "h", "i", "enter") + click(3, 50, 50, "right")
    events += click(4, 50, 50) + click(4.3, 53, 52) + click(5, 50, 50, to=(150, 25)) + scroll(6, 0, -1)
    folder = capture(events + scroll(6.2, 0, -2) + keys(7, "+ctrl_l", "s", "-ctrl_l"))
    before = contents(folder)
    assert actions(folder) == [
        *(CLICK, typed("hi"), key("enter"), Action("right_click", (0.25, 0.5))),
        *(Action("double_click", (0.25, 0.5)), Action("drag", (0.25, 0.5), (0.75, 0.25))),
        *(Action("scroll", (0.5, 0.5), direction="down", amount=3), key("s", "ctrl"), DONE),
    ]
    assert frames(folder) == [2, 4, 4, 6, 8, 10, 12, 14, 19]
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("pressed", "expected"),
    [
        ("+shift H -shift i space +shift_r ! -shift_r", [typed("Hi !")]),
        ("a b x backspace c", [typed("abc")]),
        ("a +shift backspace B -shift", [typed("B")]),
        ("a backspace backspace b", [key("backspace"), typed("b")]),
        ("a left backspace", [typed("a"), key("left"), key("backspace")]),
        ("a +ctrl backspace -ctrl", [typed("a"), key("backspace", "ctrl")]),
        ("a tab b", [typed("a"), key("tab"), typed("b")]),
        ("+shift tab -shift_l tab", [key("tab", "shift"), key("tab")]),
        ("+ctrl_l \x03 \x16 -ctrl_l v", [key("c", "ctrl"), key("v", "ctrl"), typed("v")]),
        ("+shift +ctrl T -shift -ctrl", [key("t", "ctrl", "shift")]),
        ("+cmd space -cmd", [key("space", "cmd")]),
        ("+cmd +cmd -cmd n", [key("cmd"), typed("n")]),
        ("+alt f -alt", [key("f", "alt")]),
        ("a +ctrl_l +alt_gr @ -alt_gr -ctrl_l b", [typed("a@b")]),
        ("a caps_lock B shift ctrl é", [typed("aBé")]),
    ],
)
def test_keys(tmp_path, pressed, expected):
    assert actions(new_capture(tmp_path, keys(1, *pressed.split(" ")))) == [*expected, DONE]


def test_option_types_on_a_mac(capture):
    events = keys(1, "+alt", "@", "left", "-alt")
    assert actions(capture(events, platform="darwin")) == [typed("@"), key("left", "alt"), DONE]


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (click(1, 50, 50) + click(1.5, 55, 50), ["double_click"]),
        (click(1, 50, 50) + click(1.6, 50, 50), ["click", "click"]),
        (click(1, 50, 50) + click(1.2, 56, 50), ["click", "click"]),
        (click(1, 50, 50) + keys(1.1, "a") + click(1.2, 50, 50), ["click", "type", "click"]),
        (click(1, 50, 50) + click(1.2, 50, 50, "right"), ["click", "right_click"]),
        (click(1, 50, 50, to=(59, 50)), ["click"]),
        (click(1, 50, 50, to=(56, 58)), ["drag"]),
        (click(0.5, 9, 9)[2:] + click(1, 50, 50), ["click"]),
        (keys(1, "a") + click(2, 50, 50) + keys(3, "backspace"), ["type", "click", "key"]),
        (scroll(1, 0, 1) + scroll(2, 0, 1), ["scroll", "scroll"]),
    ],
)
def test_where_one_gesture_ends(tmp_path, events, expected):
    assert [action.type for action in actions(new_capture(tmp_path, events))] == [*expected, "done"]


def test_the_recorded_double_click_time_holds(capture):
    folder = capture(click(1, 50, 50) + click(1.8, 50, 50), double_click_interval_seconds=0.9)
    assert actions(folder)[0].type == "double_click"


def test_scroll_directions(capture):
    events = scroll(1, 0, 2) + scroll(1.1, 0, -1) + scroll(1.2, 3, 1) + scroll(1.3, -1, 0) + scroll(1.4, 0, 0)
    found = [(action.direction, action.amount) for action in actions(capture(events))[:-1]]
    assert found == [("up", 2), ("down", 1), ("right", 3), ("left", 1)]


def test_a_click_keeps_the_keys_that_were_held(capture):
    events = keys(0.9, "+cmd") + click(1, 50, 50) + keys(1.2, "-cmd")
    assert actions(capture(events)) == [replace(CLICK, modifiers=("cmd",)), DONE]


def test_input_without_an_action_is_told(capture, capsys):
    events = click(1, 9, 9, "middle") + click(2, 50, 50) + [(3, "press", {})] + click(4, 9, 9)[:2]
    assert actions(capture(events)) == [CLICK, DONE]
    told = capsys.readouterr().err
    assert "middle button" in told and "never released" in told and "neither a name" in told


def test_retina_points_are_scaled(capture):
    folder = capture(click(1, 25, 25) + click(2, 25, 25, to=(50, 10)), pixel_ratio=2.0)
    assert actions(folder) == [CLICK, Action("drag", (0.25, 0.5), (0.5, 0.2)), DONE]


@pytest.mark.parametrize("mode", ["capture_window", "capture_desktop"])
def test_points_of_a_window_or_desktop_are_in_its_pixels(tmp_path, mode):
    settings = {"pixel_ratio": 2.0, "config": json.dumps({mode: {"id": 1}}), "size": (100, 80)}
    assert actions(new_capture(tmp_path, click(1, 25, 40), **settings)) == [CLICK, DONE]


def test_frames_that_were_scaled_down(capture):
    assert actions(capture(click(1, 50, 50), size=(100, 50))) == [CLICK, DONE]


def test_a_screen_size_that_is_not_in_pixels(capture):
    assert actions(capture(click(1, 50, 50), size=(400, 200), pixel_ratio=2.0)) == [CLICK, DONE]


def test_disabled_events_are_left_out(tmp_path):
    off = [(time, kind, {**fields, "disabled": 1}) for time, kind, fields in click(2, 999, 9) + keys(3, "x")]
    assert actions(new_capture(tmp_path, click(1, 50, 50) + off + keys(4, "a"))) == [CLICK, typed("a"), DONE]


def test_done_is_not_shown_the_result_of_disabled_events(tmp_path):
    off = [(time, kind, {**fields, "disabled": 1}) for time, kind, fields in click(3.2, 9, 9)]
    assert frames(new_capture(tmp_path, click(1, 50, 50) + off)) == [2, 6]


def test_a_frame_never_shows_the_result(capture):
    # The frames at 1.5 and 2.5 s are the nearest to the click and to the first key.
    assert frames(capture(click(1.48, 50, 50) + keys(2.45, *"abcdefgh"))) == [2, 4, 19]


def test_the_video_has_its_own_start(tmp_path):
    assert frames(old_capture(tmp_path, click(3.1, 50, 50), video_start_time=START + 2)) == [2, 19]


@pytest.mark.parametrize("video", [False, True])
def test_the_frame_that_the_recorder_chose_unless_it_is_late(tmp_path, video):
    def tied(events, time):
        return [(at, kind, {**fields, "screenshot_timestamp": START + time}) for at, kind, fields in events]

    assert frames(
        new_capture(tmp_path, tied(click(2.2, 50, 50), 1) + tied(keys(4.4, "a"), 4.5), video=video)
    ) == [2, 8, 19]


def test_a_still_screen_needs_no_new_frame(capture):
    assert frames(capture(click(3, 50, 50) + keys(8, "a"), frames=[0, 4, 9])) == [0, 1, 2]


def test_steps_outside_the_frames_have_no_screenshot(tmp_path):
    assert frames(new_capture(tmp_path, click(0.9, 9, 9) + click(2, 50, 50), frames=[1, 1.9])) == [
        None,
        1,
        None,
    ]


def test_frames_that_end_early_are_a_fault(capture):
    message = refusal(capture(click(1, 50, 50) + keys(5, "a"), frames=[0, 0.5, 1]))
    assert "episode log-in_now, step 1: no frame shows" in message


def test_a_click_off_the_screen(capture):
    assert "step 1: the point (-300, 50) is off the screen" in refusal(
        capture(keys(1, "a") + click(2, -300, 50))
    )


def test_the_folder_names_a_capture_without_a_task(capture, monkeypatch):
    monkeypatch.chdir(capture(click(1, 50, 50), task_description=None))
    (read,) = load_episodes(".")
    assert (read.id, read.goal) == ("log-in_now", "log in now")


def test_a_folder_of_captures(tmp_path):
    old_capture(tmp_path / "a?b #1%20", click(1, 50, 50))
    new_capture(tmp_path / "later/c", keys(1, "x"))
    (tmp_path / "later/c/episodes.json").write_text("not ours")
    assert [one.steps[0].action for one in load_episodes(tmp_path)] == [CLICK, typed("x")]
    assert actions(tmp_path / "later/c/recording.db") == [typed("x"), DONE]


def test_a_video_is_decoded_once(tmp_path, monkeypatch):
    folder = old_capture(tmp_path, click(1, 50, 50))
    first = load_episodes(folder)
    monkeypatch.setitem(sys.modules, "av", None)
    assert load_episodes(folder) == first
    first[0].steps[0].screenshot.write_bytes(b"damaged")
    assert "'gui' extra" in refusal(folder)


def test_an_interrupted_recording_is_read_with_its_log_and_left_alone(tmp_path):
    live = new_capture(tmp_path / "live", keys(1, "a"))
    with closing(sqlite3.connect(live / "recording.db", isolation_level=None)) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("UPDATE action_event SET key_char = 'b'")
        shutil.copytree(live, tmp_path / "cut")
    for folder in (tmp_path / "cut", live):
        before = contents(folder)
        assert actions(folder) == [typed("b"), DONE] and contents(folder) == before


@pytest.mark.parametrize(
    ("name", "keep", "cause"),
    [
        ("video.mp4", None, "no video lies beside it"),
        ("video.mp4", 300, "not a readable video"),
        ("video.mp4", 0, "not a readable video"),
        ("capture.db", 5000, "not a readable capture"),
        ("capture.db", 0, "not a readable capture"),
    ],
)
def test_damaged_files(tmp_path, name, keep, cause):
    path = old_capture(tmp_path, click(1, 50, 50)) / name
    path.unlink() if keep is None else path.write_bytes(path.read_bytes()[:keep])
    assert refusal(tmp_path).startswith(str(tmp_path / "capture.db")) and cause in refusal(tmp_path)


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        (
            "UPDATE screenshot SET png_data = substr(png_data, 1, 70)",
            "step 0: the embedded screenshot: it is not a readable image",
        ),
        ("UPDATE action_event SET mouse_x = NULL", "row 2 of action_event: mouse_x is None"),
        ("UPDATE action_event SET name = 'pinch'", "unknown event 'pinch'"),
        ("UPDATE recording SET config = '{'", "config is '{'"),
        ("DELETE FROM action_event", "no clicks, keys or scrolls"),
        ("DELETE FROM recording", "0 recordings"),
    ],
)
def test_damaged_tables(tmp_path, statement, cause):
    path = new_capture(tmp_path, click(1, 50, 50), config=None) / "recording.db"
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(statement)
    assert cause in refusal(tmp_path)
