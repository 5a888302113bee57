import shutil
from dataclasses import replace

import pytest

from minirlhf.__main__ import dispatch
from minirlhf.errors import UserError, run_command
from minirlhf.gui import Action, Episode, Step, load_episodes, write_parquet
from tests.gui.recordings import click, episode, frame_number, keys, new_capture, png, save_json

parquet = pytest.importorskip("pyarrow.parquet")

ACTIONS = [
    Action("click", (0.1, 1 / 3), modifiers=("ctrl", "shift"), mark=2, box=(0.0, 0.2, 0.3, 0.4)),
    Action("double_click", mark=7),
    Action("right_click", (0.0, 0.0)),
    Action("drag", (0.1, 0.2), (0.3, 0.4)),
    Action("scroll", (0.5, 0.5), direction="left", amount=2.5),
    Action("type", text=' "a"\r\n\\ 名 ', mark=1),
    Action("type", text=""),
    Action("key", key="enter"),
    Action("hotkey", key="+", modifiers=("ctrl",)),
    *map(Action, ("wait", "fail", "done")),
]


@pytest.fixture
def full(tmp_path):
    (tmp_path / "a.png").write_bytes(png())
    steps = [
        Step(tmp_path / "a.png", action, "So.", 1.5, "Title", "App", "about:blank") for action in ACTIONS
    ]
    return Episode("e", "Go", [*steps, Step(None, Action("done"))], "", {"k": [1, "é"]}, "task", False)


def test_nothing_is_lost(full, tmp_path):
    path = tmp_path / "out/e.parquet"
    write_parquet([full], path)
    assert load_episodes(path) == [replace(full, source=str(path))]


def test_columns_are_upstreams_and_keep_their_types_when_empty(tmp_path):
    write_parquet(save_json(tmp_path, episode(tmp_path, {"type": "done"})), tmp_path / "out/e.parquet")
    table = parquet.read_table(tmp_path / "out/e.parquet")
    strings = "episode_id instruction task_id action_type text key scroll_direction screenshot_path"
    strings += " window_title app_name url reasoning episode_metadata"
    expected = dict.fromkeys(strings.split(), "string") | {"step_index": "int64", "element_index": "int64"}
    expected |= dict.fromkeys(("timestamp", "x", "y", "end_x", "end_y"), "double")
    assert {name: str(table.schema.field(name).type) for name in expected} == expected
    (row,) = table.to_pylist()
    assert (row["screenshot_path"], row["format_version"]) == ("../shots/one_0.png", 1)


def test_repeated_ids_stay_apart(full, tmp_path):
    names = ["e", "e", "e~2", "e"]
    write_parquet([replace(full, id=name, steps=full.steps[:1]) for name in names], tmp_path / "e.parquet")
    assert parquet.read_table(tmp_path / "e.parquet")["episode_id"].to_pylist() == ["e", "e~3", "e~2", "e~4"]
    assert [one.id for one in load_episodes(tmp_path / "e.parquet")] == names


def test_an_exported_capture_can_be_moved(tmp_path, screenshot_cache):
    folder = new_capture(tmp_path / "data/capture", click(1, 50, 50) + keys(2, "a"))
    dispatch(["gui", "export", str(folder), "--output", str(tmp_path / "data/e.parquet")])
    assert len(load_episodes(tmp_path / "data")) == 1  # the export is known for a copy
    for gone in (folder, screenshot_cache):
        shutil.rmtree(gone)
    (read,) = load_episodes((tmp_path / "data").rename(tmp_path / "moved") / "e.parquet")
    assert [frame_number(step) for step in read.steps] == [2, 4, 19]


def test_a_refused_export_changes_nothing(full, tmp_path):
    path = tmp_path / "e.parquet"
    write_parquet([full], path)
    before = path.read_bytes()
    for episodes, cause in (
        ([replace(full, goal="")], "no instruction"),
        ([replace(full, metadata={"a": {1}})], "as JSON"),
    ):
        with pytest.raises(UserError, match=cause):
            write_parquet(episodes, path)
    for name, cause in (
        ("e.parquet", "files that are read"),
        ("new.png", "ends in .parquet"),
        ("a.png", "not replaced"),
        ("e_summary.parquet", "summary"),
    ):
        with pytest.raises(UserError, match=cause):
            dispatch(["gui", "export", str(tmp_path), "--output", str(tmp_path / name)])
    assert path.read_bytes() == before and (tmp_path / "a.png").read_bytes() == png()


def test_another_programs_file_is_not_replaced(full, tmp_path):
    (tmp_path / "e.parquet").write_text("theirs")
    with pytest.raises(UserError, match="not replaced"):
        write_parquet([full], tmp_path / "e.parquet")


def test_show(full, tmp_path, capsys):
    steps = [full.steps[index] for index in (0, 3, 4, 5, 8, 12)]
    write_parquet([replace(full, goal="Go\x1b[2J", steps=steps)], tmp_path / "e.parquet")
    run_command(dispatch, ["gui", "show", str(tmp_path / "e.parquet")])
    assert capsys.readouterr().out.splitlines() == [
        "e: Go\\x1b[2J",
        "    0  click [2] (0.100, 0.333) ctrl+shift",
        "    1  drag (0.100, 0.200) to (0.300, 0.400)",
        "    2  scroll (0.500, 0.500) left 2.5",
        '    3  type [1] " \\"a\\"\\r\\n\\\\ 名 "',
        "    4  hotkey ctrl++",
        "    5  done  (no screenshot)",
        "1 episode(s) with 6 steps",
    ]


def test_the_samples_keep_their_marks(shared, tmp_path):
    episodes = load_episodes([shared / "episodes" / name for name in ("login_som", "login")])
    write_parquet(episodes, tmp_path / "e.parquet")
    assert [one.steps for one in load_episodes(tmp_path / "e.parquet")] == [one.steps for one in episodes]
    assert parquet.read_table(tmp_path / "e.parquet")["element_index"].to_pylist()[:6] == [
        1,
        1,
        2,
        2,
        3,
        None,
    ]
