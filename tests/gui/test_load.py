import base64
import enum
import json
import math
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from minirlhf.gui import Action, Episode, Step, load_episodes
from tests.gui.recordings import (
    actions,
    contents,
    episode,
    flat_rows,
    frame_number,
    png,
    refusal,
    save_json,
    save_parquet,
)
from tests.saved_forms import SAVED_FORMS

CLICK = {"type": "click", "normalized_coordinates": [0.25, 0.5]}
TYPE = {"type": "type", "text": 'Zoë\'s "x"\n'}
DONE = {"type": "done"}
READ = [Action("click", (0.25, 0.5)), Action("type", text=TYPE["text"]), Action("done")]
UNSUPPORTED = (  # OpenAdapt's other types
    *("hover", "click_and_type", "screenshot", "goto", "back", "forward", "refresh", "open_app"),
    *("close_app", "select_monitor", "window_focus", "window_resize", "window_move"),
)
BOUNDS = {"x": 50, "y": 25, "width": 100, "height": 25}


@pytest.mark.parametrize(
    "shape",
    [json.dumps, lambda one: json.dumps([one]), lambda one: json.dumps({"episodes": [one]})],
    ids=["episode", "list", "wrapped"],
)
def test_every_json_shape(tmp_path, shape):
    record = episode(tmp_path, CLICK, TYPE, DONE) | {"task_id": "t", "success": True, "metadata": {"a": 1}}
    record["steps"][0] |= {"reasoning": "Focus it.", "timestamp": 2.5}
    record["steps"].reverse()
    (tmp_path / "e.json").write_text(shape(record))
    (read,) = load_episodes(tmp_path / "e.json")
    assert (read.id, read.goal, read.task_id, read.success, read.metadata) == (
        "one",
        "Log in",
        "t",
        True,
        {"a": 1},
    )
    assert [step.action for step in read.steps] == READ
    assert read.steps[0] == Step(tmp_path / "shots/one_0.png", READ[0], "Focus it.", 2.5)


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_json_lines_however_saved(tmp_path, form):
    records = [episode(tmp_path, CLICK, TYPE, DONE, name=name) for name in "ab"]
    text = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    (tmp_path / "e.jsonl").write_bytes(SAVED_FORMS[form](text))
    assert [[step.action for step in one.steps] for one in load_episodes(tmp_path)] == [READ, READ]


def test_old_names_in_json_and_parquet(tmp_path):
    episode(tmp_path)
    old = [
        {"type": "drag", "x": 0.1, "y": 0.2, "end_x": 0.3, "end_y": 0.0},
        {"type": "key_press", "key": "Enter"},
    ]
    seen, about = {"image_path": "shots/one_0.png"}, {"id": 7, "goal": "Go"}
    steps = [{"t": 1.5, "thought": "So.", "observation": seen, "action": action} for action in old]
    rows = [{**about, **seen, "t": 1.5, "thought": "So.", **action} for action in old]
    for path in (save_json(tmp_path, {**about, "steps": steps}), save_parquet(tmp_path, rows)):
        (read,) = load_episodes(path)
        assert (read.id, read.goal) == ("7", "Go")
        assert read.steps == [
            Step(tmp_path / "shots/one_0.png", action, "So.", 1.5)
            for action in (Action("drag", (0.1, 0.2), (0.3, 0.0)), Action("key", key="enter"))
        ]


@pytest.mark.parametrize(
    ("recorded", "expected"),
    [
        ({"type": "click", "coordinates": {"x": 50, "y": 0}}, Action("click", (0.25, 0.0))),
        ({"type": "Right-Click", "x": 1, "y": 0}, Action("right_click", (1.0, 0.0))),
        ({"type": "double_click", "raw": {"element_index": 3}}, Action("double_click", mark=3)),
        ({"type": "click", "element": {"element_id": "12"}}, Action("click", mark=12)),
        (
            {"type": "click", "element": {"element_id": "77"}, "raw": {"element_index": 3}},
            Action("click", mark=3),
        ),
        (CLICK | {"element": {"element_id": "button_2"}}, READ[0]),
        (
            CLICK | {"raw": {"bbox": [-0.1, 0.4, 0.3, 0.6]}},
            Action("click", (0.25, 0.5), box=(0, 0.4, 0.3, 0.6)),
        ),
        (
            {"type": "click", "element": {"bounds": BOUNDS}},
            Action("click", (0.5, 0.375), box=(0.25, 0.25, 0.75, 0.5)),
        ),
        (CLICK | {"modifiers": ["Shift"]}, Action("click", (0.25, 0.5), modifiers=("shift",))),
        (
            {"type": "drag", "normalized_start": [0, 0], "normalized_end": [1, 1]},
            Action("drag", (0, 0), (1, 1)),
        ),
        (
            {"type": "drag", "start_coordinates": {"x": 20, "y": 20}, "end_coordinates": {"x": 100, "y": 75}},
            Action("drag", (0.1, 0.2), (0.5, 0.75)),
        ),
        (
            {"type": "scroll", "scroll_direction": "Up", "scroll_amount": 3},
            Action("scroll", direction="up", amount=3),
        ),
        ({"type": "key", "key": "c", "modifiers": ["ctrl"]}, Action("hotkey", key="c", modifiers=("ctrl",))),
        (
            {"type": "hotkey", "key": "Shift+Control+T"},
            Action("hotkey", key="t", modifiers=("ctrl", "shift")),
        ),
        ({"type": "hotkey", "key": "ctrl++"}, Action("hotkey", key="+", modifiers=("ctrl",))),
        ({"type": "key", "key": "+"}, Action("key", key="+")),
        ({"type": "key", "key": " "}, Action("key", key="space")),
        ({"type": "type", "text": " "}, Action("type", text=" ")),
        ({"type": "type", "text": 1234}, Action("type", text="1234")),
        ({"type": "WAIT"}, Action("wait")),
        ({"type": "fail"}, Action("fail")),
    ],
)
def test_actions(tmp_path, recorded, expected):
    assert actions(save_json(tmp_path, episode(tmp_path, recorded))) == [expected]


def test_pixels_are_measured_by_screen_size_before_the_image(tmp_path):
    record = episode(
        tmp_path, {"type": "click", "coordinates": {"x": 100, "y": 40}, "element": {"bounds": BOUNDS}}
    )
    record["steps"][0]["observation"]["screen_size"] = [400, 200]
    assert actions(save_json(tmp_path, record)) == [
        Action("click", (0.25, 0.2), box=(0.125, 0.125, 0.375, 0.25))
    ]


@pytest.mark.parametrize(
    ("recorded", "cause"),
    [
        ({"type": "clik", "x": 0.5, "y": 0.5}, "unknown action 'clik'. Did you mean 'click'?"),
        *(({**CLICK, "type": name}, f"unknown action '{name}'") for name in UNSUPPORTED),
        ({}, "no type"),
        (None, "no type"),
        ("click", "the action is 'click', but must be a JSON object"),
        ({"type": "click"}, "no target"),
        ({"type": "click", "x": 0.5}, "only one of x and y"),
        ({"type": "click", "x": 1.01, "y": 0.5}, "(1.01, 0.5) is off the screen"),
        ({"type": "click", "coordinates": {"x": 5, "y": 101}}, "200 by 100 pixels"),
        ({"type": "click", "normalized_coordinates": [0.5, math.nan]}, "must be a number"),
        ({"type": "click", "normalized_coordinates": [True, 0]}, "must be a number"),
        ({"type": "click", "normalized_coordinates": [0.5]}, "must give x, y"),
        ({"type": "click", "raw": {"element_index": 0}}, "count from 1"),
        ({"type": "click", "raw": {"element_index": 1e30}}, "count from 1"),
        ({"type": "click", "raw": {"element_index": 1.5}}, "whole number"),
        (CLICK | {"raw": {"bbox": [0, 0, 80, 30]}}, "fractions"),
        (CLICK | {"element": {"bounds": BOUNDS | {"x": 300}}}, "box is off the screen"),
        ({**CLICK, "type": "drag"}, "no end"),
        ({**CLICK, "type": "drag", "normalized_end": [0.5, -0.1]}, "off the screen"),
        ({"type": "drag", "normalized_end": [0.5, 0.5]}, "no start"),
        ({"type": "scroll", "scroll_direction": "north"}, "not 'north'"),
        ({"type": "type"}, "no text"),
        ({"type": "type", "text": ["a"]}, "must be text"),
        ({"type": "key"}, "no key"),
        ({"type": "hotkey", "key": "c"}, "no modifiers"),
        ({"type": "hotkey", "key": "c", "modifiers": '["ctrl"]'}, "list of names"),
    ],
)
def test_a_faulty_action_is_named(tmp_path, recorded, cause):
    path = save_json(tmp_path, episode(tmp_path, CLICK, recorded))
    message = refusal(path)
    assert message.startswith(f"{path}, episode one, step 1: ") and cause in message


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"instruction": " "}, "no instruction"),
        ({"steps": []}, "no list of steps"),
        ({"steps": "click"}, "no list of steps"),
        ({"steps": [3]}, "step 0: it is 3"),
        ({"steps": [{"action": DONE}]}, "no step has a screenshot"),
        ({"steps": [{"action": DONE, "observation": "a.png"}]}, "step 0: the observation is 'a.png'"),
        ({"steps": [{"action": DONE, "step_index": 4}] * 2}, "step 4: 2 steps have this step_index"),
        ({"steps": [{"action": {"type": "click", "coordinates": [1, 1]}}]}, "no screenshot or screen_size"),
        ({"steps": [{"action": DONE, "observation": {"screen_size": [0, 9]}}]}, "screen_size is"),
        ({"success": "maybe"}, "true or false"),
        ({"metadata": [1]}, "JSON object"),
    ],
)
def test_a_faulty_episode_is_named(tmp_path, change, cause):
    path = save_json(tmp_path, episode(tmp_path) | change)
    message = refusal(path)
    assert message.startswith(f"{path}, episode one") and cause in message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "does not exist"),
        (b"", "no known format"),
        (png()[:-30], "not a readable image"),
        (png()[:60] + b"\xff\xff" + png()[62:], "not a readable image"),
        (png(form="JPEG")[:-100], "not a readable image"),
    ],
    ids=["missing", "empty", "truncated", "damaged", "truncated jpeg"],
)
def test_a_bad_image_is_one_fault(tmp_path, content, cause):
    path = save_json(tmp_path, episode(tmp_path, CLICK, {"type": "click", "coordinates": {"x": 9, "y": 9}}))
    image = tmp_path / "shots/one_1.png"
    image.unlink() if content is None else image.write_bytes(content)
    message = refusal(path)
    assert message.startswith(f"{path}, episode one, step 1: ") and str(image) in message and cause in message


def test_faults_are_all_counted_across_files(tmp_path):
    (tmp_path / "a.json").write_text('[{"steps": ')
    for name in "bc":
        save_json(tmp_path, episode(tmp_path, *[{"type": "jump"}] * 7, name=name), f"{name}.json")
    lines = refusal(tmp_path).splitlines()
    assert (lines[0], lines[-1], len(lines)) == ("the episodes have 15 faults:", "  ... and 5 more.", 12)
    assert "a.json line 1: not valid JSON" in lines[1] and "c.json, episode c, step 1" in lines[10]


def test_screenshots_are_relative_to_the_file_or_the_folder_above(tmp_path, monkeypatch):
    record = episode(tmp_path / "data", CLICK, DONE)
    record["steps"][1]["observation"]["screenshot_path"] = "shots\\one_1.png"
    save_json(tmp_path / "data", record, "canonical/one.json")
    monkeypatch.chdir(tmp_path)
    (read,) = load_episodes("data/canonical/one.json")
    assert [step.screenshot for step in read.steps] == [tmp_path / f"data/shots/one_{i}.png" for i in (0, 1)]


def test_a_missing_screenshot_is_not_taken_from_another_set(tmp_path):
    episode(tmp_path, CLICK, DONE)
    path = save_json(tmp_path / "inner", episode(tmp_path / "inner", CLICK, DONE))
    (tmp_path / "inner/shots/one_1.png").unlink()
    assert "inner/shots/one_1.png does not exist" in refusal(path)


def test_base64_is_written_once_and_only_to_the_cache(tmp_path, screenshot_cache):
    encoded = base64.encodebytes(png(18)).decode()
    forms = (encoded, f"data:image/png;base64,{encoded}")
    steps = [{"observation": {"screenshot_base64": form}, "action": DONE} for form in forms]
    path = save_json(tmp_path, {"instruction": "Go", "steps": steps})
    before = contents(tmp_path)
    first, second = load_episodes(path)[0].steps
    assert list(screenshot_cache.iterdir()) == [first.screenshot] == [second.screenshot]
    inode = first.screenshot.stat().st_ino
    assert load_episodes(path)[0].steps[0].screenshot.stat().st_ino == inode
    first.screenshot.write_bytes(b"damaged")
    assert frame_number(load_episodes(path)[0].steps[0]) == 3 and contents(tmp_path) == before


@pytest.mark.parametrize(("encoded", "cause"), [("a?b", "not valid base64"), ("abcd", "embedded screenshot")])
def test_bad_base64(encoded, cause):
    steps = [{"observation": {"screenshot_base64": encoded}, "action": DONE}]
    assert cause in refusal({"instruction": "Go", "steps": steps})


def test_a_step_that_names_no_screenshot_stays(tmp_path):
    record = episode(tmp_path, CLICK, DONE) | {"success": False}
    record["steps"][1]["observation"] = {}
    assert load_episodes(save_json(tmp_path, record))[0].steps[1] == Step(None, Action("done"))


@pytest.mark.parametrize("empty", [None, math.nan], ids=["null", "nan"])
def test_parquet_with_empty_cells_and_shuffled_rows(tmp_path, empty):
    rows = [row for name in "ba" for row in flat_rows(episode(tmp_path, CLICK, TYPE, DONE, name=name))]
    for row in rows:
        row |= {name: empty for name in ("x", "y", "end_x", "end_y", "key", "reasoning") if row[name] is None}
        row["element_index"] = 2.0 if row["action_type"] == "click" else empty
    read = load_episodes(save_parquet(tmp_path, [rows[i] for i in (2, 5, 0, 4, 3, 1)]))
    assert [one.id for one in read] == ["b", "a"]
    for one in read:
        assert [step.action for step in one.steps] == [Action("click", (0.25, 0.5), mark=2), *READ[1:]]
        assert [(frame_number(step), step.reasoning) for step in one.steps] == [
            (0, None),
            (1, None),
            (2, None),
        ]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"step_index": 0}, "episode one, step 0: 2 steps"),
        ({"action_type": "swipe"}, "episode one, step 1: unknown action 'swipe'"),
        ({"action_type": None}, "episode one, step 1: the action has no type"),
        ({"action_type": "hotkey", "key": "c"}, "use the episodes' JSON"),
        ({"episode_id": None}, "row 2 has no episode_id"),
        ({"instruction": "Other"}, "row 2: episode one has two instructions"),
        ({"episode_metadata": "{oops"}, "episode one: metadata"),
        ({"format_version": 2}, "newer minirlhf"),
    ],
)
def test_faulty_parquet(tmp_path, change, cause):
    first, second = flat_rows(episode(tmp_path, CLICK, DONE))
    path = save_parquet(tmp_path, [first, second | change])
    assert refusal(path).startswith(str(path)) and cause in refusal(path)


def test_files_of_other_kinds(tmp_path):
    summary = save_parquet(tmp_path, [{"episode_id": "a", "step_count": 2}], "e_summary.parquet")
    assert "no column 'action_type'" in refusal(summary)
    assert "no column 'episode_id'" in refusal(save_parquet(tmp_path, [{"prompt": "Hi"}]))
    assert "holds no episodes" in refusal(save_json(tmp_path, {"hidden_size": 8}))
    assert "holds no episodes" in refusal(tmp_path)
    assert "Did you mean 'episodes.json'" in refusal(tmp_path / "episode.json")
    summary.write_bytes(summary.read_bytes()[:-20])
    assert "not a readable Parquet" in refusal(summary)


def test_a_folder_gives_each_episode_once_from_its_fullest_copy(tmp_path, capsys):
    hotkey = {"type": "hotkey", "key": "c", "modifiers": ["ctrl"]}  # which the Parquet copy has lost
    records = [
        episode(tmp_path, CLICK | {"raw": {"element_index": 4}}, name="a"),
        episode(tmp_path, hotkey, name="b"),
    ]
    save_parquet(tmp_path, flat_rows(records[0]) + flat_rows(records[1]), "all.parquet")
    save_parquet(tmp_path, [{"episode_id": "a", "step_count": 1}], "all_summary.parquet")
    save_json(tmp_path, records)
    save_json(tmp_path, records[0], "canonical/a.json")
    save_json(tmp_path, {"seed": 1}, "settings.json")
    (tmp_path / "._episodes.json").write_bytes(b"\0\5\x16\7")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert [one.steps[0].action for one in load_episodes(tmp_path)] == [
        Action("click", (0.25, 0.5), mark=4),
        Action("hotkey", key="c", modifiers=("ctrl",)),
    ]
    told = capsys.readouterr().err
    assert "leaving out 3 copies" in told and "1 file(s) that hold no episodes: settings.json" in told


def test_a_copy_hides_neither_a_fault_nor_a_difference(tmp_path, capsys):
    save_parquet(tmp_path, flat_rows(episode(tmp_path, CLICK)))
    save_json(tmp_path, episode(tmp_path, {"type": "click", "x": 5, "y": 5}))
    assert "off the screen" in refusal(tmp_path)
    save_json(tmp_path, episode(tmp_path, {"type": "click", "x": 0.5, "y": 0.5}))
    assert len(load_episodes(tmp_path)) == 2 and "Both are used" in capsys.readouterr().err


def test_an_id_may_repeat_across_files(tmp_path):
    paths = [save_json(tmp_path / name, episode(tmp_path / name, CLICK, DONE)) for name in "ab"]
    for source in (tmp_path, paths):
        found = [(one.id, one.source, len(one.steps)) for one in load_episodes(source)]
        assert found == [("one", str(path), 2) for path in paths]


def test_python_objects(tmp_path, monkeypatch):
    class Model(SimpleNamespace):
        def __iter__(self):  # as pydantic's models are
            return iter(vars(self).items())

    monkeypatch.chdir(tmp_path)
    record = episode(tmp_path, CLICK, TYPE, DONE)
    model = json.loads(json.dumps(record), object_hook=lambda fields: Model(**fields))
    model.steps[0].action.type = enum.Enum("ActionType", {"CLICK": "click"}).CLICK
    ours = Episode("one", "Log in", [Step(Path(f"shots/one_{i}.png"), READ[i]) for i in range(3)])
    expected = [Step(tmp_path / step.screenshot, step.action) for step in ours.steps]
    for source in (record, [record], {"episodes": [record]}, model, iter([model]), ours, (ours,)):
        assert [one.steps for one in load_episodes(source)] == [expected]
    assert "broken character" in refusal(episode(tmp_path, {"type": "type", "text": "\ud83d"}))
    wrong = Episode("x", "Go", [Step(expected[0].screenshot, Action("click", (2, 0)))])
    assert refusal([ours, wrong]).startswith("Python, episode x, step 0: the point (2, 0) is off")


@pytest.mark.parametrize(
    ("source", "cause"), [([], "no episodes"), ("", "empty"), (None, "NoneType"), ([3], "episode 1: it is 3")]
)
def test_what_is_no_source(source, cause):
    assert cause in refusal(source)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    path = save_json(tmp_path, episode(tmp_path))
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    assert "'gui' extra" in refusal(path) and "pip install pillow" in refusal(path)
