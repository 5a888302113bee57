"""What is typed into a password field reaches no prompt, export or terminal."""

import json

import pytest

from minirlhf.__main__ import dispatch
from minirlhf.config import SFTConfig
from minirlhf.errors import UserError
from minirlhf.gui import load_episodes, write_parquet
from minirlhf.gui.training import episode_rows
from tests.gui.recordings import (
    click,
    episode,
    flat_rows,
    keys,
    new_capture,
    old_capture,
    save_json,
    save_parquet,
)

GOAL = "Log in as ann with s3cret!, not as3cret!"
FIELDS = {
    "macOS": {"element_state": {"AXRole": "AXTextField", "AXSubrole": "AXSecureTextField"}},
    "Windows": {"element_state": {"control_type": "Edit", "is_password": True}},
    "Linux": {"structural_observation": {"element": {"role": "password text"}}},
    "a label": {"structural_observation": {"element": {"role": "Edit", "name": "Your passphrase"}}},
}
PLAIN = {
    "element_state": {"is_password": False, "value": "my password notes", "children": [FIELDS["macOS"]]},
    "structural_observation": {"element": {"name": "User"}, "window": {"title": "Password reset"}},
}


def at(field, events):
    stored = {name: json.dumps(value) for name, value in field.items()}
    return [(time, kind, fields | stored) for time, kind, fields in events]


def typed(episodes):
    return [step.action.text for step in episodes[0].steps if step.action.type == "type"]


def login(folder, field=FIELDS["macOS"], write=new_capture):
    """Only the click says which field it is. The arrow key splits the password in two."""
    events = at(PLAIN, click(1, 50, 20) + keys(2, *"ann")) + at(field, click(3, 50, 50))
    events += keys(4, *"s3cret!", "left", "x", "enter") + keys(6, *"hello")
    return write(folder / "login", events, task_description=GOAL)


@pytest.mark.parametrize("field", FIELDS.values(), ids=FIELDS)
def test_a_password_field_is_masked_by_default(tmp_path, field):
    episodes = load_episodes(login(tmp_path, field))
    assert typed(episodes) == ["ann", "<hidden>", "<hidden>", "hello"]
    assert episodes[0].goal == "Log in as ann with <hidden>, not as3cret!"


@pytest.mark.parametrize("write", [old_capture, new_capture])
def test_a_field_that_was_reached_by_tab_is_known_by_any_of_its_keys(tmp_path, write):
    events = keys(1, "a", "tab", "s") + at(FIELDS["Linux"], keys(2, "e", "c", "tab")) + keys(3, "b")
    assert typed(load_episodes(write(tmp_path / "login", events))) == ["a", "<hidden>", "b"]


def test_episode_json_is_masked_too_wherever_it_repeats_the_text(tmp_path):
    password = {"type": "type", "text": "hunter2 @", "element": {"role": "password"}}
    record = episode(
        tmp_path, password, {"type": "click", "x": 0, "y": 0}, {"type": "type", "text": "hunter2 @"}
    )
    record["steps"][0]["reasoning"] = "Type hunter2 @."
    record["steps"][1]["observation"]["url"] = "https://lab.invalid/?p=hunter2+%40&q=hunter2%20%40"
    record["metadata"] = {"logins": [{"password": "hunter2 @"}]}
    assert "hunter2" not in repr(load_episodes(save_json(tmp_path, record)))


@pytest.mark.parametrize("goal", ["Log in", "Log in with hunter2"])
def test_a_copy_that_names_no_field_does_not_bring_the_password_back(tmp_path, goal):
    record = episode(tmp_path, {"type": "type", "text": "hunter2"}, goal=goal)
    save_parquet(tmp_path, flat_rows(record))
    save_json(tmp_path, record)
    record["steps"][0]["observation"]["focused_element"] = {"role": "password"}
    save_json(tmp_path, record, "canonical/one.json")
    episodes = load_episodes(tmp_path)
    assert len(episodes) == 1 and "hunter2" not in repr(episodes)


def test_it_reaches_no_row_export_or_terminal(tmp_path, capsys):
    folder = login(tmp_path)
    rows, _ = episode_rows(SFTConfig(episodes_path=str(folder)), None)
    write_parquet(folder, tmp_path / "e.parquet")
    dispatch(["gui", "show", str(folder)])
    everything = repr([rows, load_episodes(tmp_path / "e.parquet", "none"), capsys.readouterr()])
    assert "hello" in everything and "s3cret" not in everything.replace("as3cret", "")
    assert len(load_episodes(tmp_path)) == 1  # the export is still known for a copy


def test_more_or_less_can_be_masked(tmp_path):
    folder = login(tmp_path, field={})  # a recorder that notes no fields
    assert typed(load_episodes(folder)) == ["ann", "s3cret!", "x", "hello"]
    assert typed(load_episodes(folder, "all")) == ["<hidden>"] * 4
    dispatch(["gui", "export", str(folder), "--mask", "login:3", "--output", str(tmp_path / "e.parquet")])
    assert typed(load_episodes(tmp_path / "e.parquet")) == ["ann", "<hidden>", "x", "hello"]
    with pytest.raises(UserError, match="'login:2' is not all, none, or"):
        load_episodes(folder, ["login:2"])


def test_none_lasts_through_an_export_and_a_run_of_the_first_release_keeps_its_rows(tmp_path):
    folder = login(tmp_path)
    dispatch(["gui", "export", str(folder), "--mask", "none", "--output", str(tmp_path / "e.parquet")])
    assert typed(load_episodes(tmp_path / "e.parquet"))[1] == "s3cret!"
    rows, _ = episode_rows(SFTConfig(episodes_path=str(folder), data_version=1), None)
    assert 'TYPE(text="s3cret!")' in rows[3]["completion"][0]["content"]


def test_each_copy_adds_its_secrets(tmp_path):
    typing = [{"type": "type", "text": text} for text in ("hunter2", "swordfish", "tango9", "hello")]
    enter = {"type": "key", "key": "enter"}
    actions = [action for typed in typing for action in (typed, enter)]
    for name, marked in (("a.json", 0), ("b.json", 2)):
        record = episode(tmp_path, *actions)
        record["steps"][marked]["observation"]["focused_element"] = {"role": "password"}
        save_json(tmp_path, record, name)
    [plain] = load_episodes(tmp_path / "a.json", mask="none")
    write_parquet(load_episodes([plain], mask=["none", f"{plain.id}:4"]), tmp_path / "c.parquet")
    [kept] = load_episodes(tmp_path)
    assert [step.action.text for step in kept.steps[::2]] == ["<hidden>"] * 3 + ["hello"]
