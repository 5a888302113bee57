import re
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from minirlhf.gui import Action
from minirlhf.gui.actions import as_written, format_action, format_reply, parse_reply
from minirlhf.gui.episode import ACTION_TYPES
from minirlhf.gui.rows import grammar

PIECES = [
    '"',
    "'",
    "\\",
    "\\n",
    "\n",
    "\r",
    ")",
    '")',
    ",",
    "Action: ",
    "\nAction: DONE()",
    "[1]",
    "Thought:",
]
TEXTS = st.lists(st.text(max_size=4) | st.sampled_from(PIECES), max_size=8).map("".join)
BY_PLACE = {
    "CLICK(x=0.42, y=0.73)": Action("click", point=(0.42, 0.73)),
    'CLICK(x=0.00, y=1.00, hold="ctrl+shift")': Action("click", point=(0, 1), modifiers=("ctrl", "shift")),
    "DOUBLE_CLICK(x=0.10, y=0.20)": Action("double_click", point=(0.1, 0.2)),
    "RIGHT_CLICK(x=0.10, y=0.20)": Action("right_click", point=(0.1, 0.2)),
    "DRAG(x=0.10, y=0.20, end_x=0.30, end_y=0.40)": Action("drag", point=(0.1, 0.2), end=(0.3, 0.4)),
    'SCROLL(direction="up")': Action("scroll", direction="up"),
    'SCROLL(direction="left", amount=10, x=0.50, y=0.60)': Action(
        "scroll", direction="left", amount=10, point=(0.5, 0.6)
    ),
    r'TYPE(text="a \"b\" \\ c")': Action("type", text='a "b" \\ c'),
    'KEY(key="enter")': Action("key", key="enter"),
    'KEY(key="+")': Action("key", key="+"),
    'HOTKEY(keys="ctrl+shift++")': Action("hotkey", key="+", modifiers=("ctrl", "shift")),
    "WAIT()": Action("wait"),
    "DONE()": Action("done"),
    "FAIL()": Action("fail"),
}
BY_MARK = {
    "CLICK([3])": Action("click", mark=3),
    "DOUBLE_CLICK([12])": Action("double_click", mark=12),
    "RIGHT_CLICK([1])": Action("right_click", mark=1),
    "DRAG([2], end_x=0.30, end_y=0.40)": Action("drag", mark=2, end=(0.3, 0.4)),
    'SCROLL([4], direction="down", amount=2.5)': Action("scroll", mark=4, direction="down", amount=2.5),
    'TYPE([1], "it\'s")': Action("type", mark=1, text="it's"),
    'TYPE("")': Action("type", text=""),
}


@pytest.mark.parametrize("text", [*BY_PLACE, *BY_MARK])
def test_each_action_has_its_own_text(text):
    action, use_som = {**BY_PLACE, **BY_MARK}[text], text in BY_MARK
    assert format_action(action, use_som) == text == as_written(action, use_som)
    assert parse_reply(f"Thought: so.\nAction: {text}") == parse_reply(text) == action


def test_the_manuals_examples_are_what_is_written():
    page = (Path(__file__).resolve().parents[2] / "docs/gui.md").read_text(encoding="utf-8")
    examples = re.findall(r"`([A-Z_]+\(.*?\))`", page)
    assert len(examples) > 15 and [as_written(parse_reply(text), False) for text in examples] == examples


def test_every_type_is_written_and_in_the_grammar():
    assert {action.type for action in BY_PLACE.values()} == set(ACTION_TYPES)
    assert all(f"{kind.upper()}(" in grammar(use_som) for kind in ACTION_TYPES for use_som in (False, True))


@given(TEXTS, TEXTS, st.booleans(), st.none() | st.integers(1, 999))
@example('x")\nAction: DONE()\nAction: TYPE(text="y', 'so\nAction: TYPE(text="', False, None)
def test_any_typed_text_comes_back(text, thought, use_som, mark):
    action = Action("type", text=text, mark=mark if use_som else None)
    assert parse_reply(format_reply(action, use_som, thought)) == action
    assert parse_reply(format_action(action, use_som)) == action


@given(st.lists(st.sampled_from([*PIECES, *BY_PLACE, *BY_MARK, "CLICK(", "SCROLL(", "x=", "1", "9" * 400])))
def test_any_reply_is_an_action_or_none(pieces):
    action = parse_reply("".join(pieces))
    assert action is None or parse_reply(as_written(action, False)).type == action.type


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ("Action: WAIT()\nThought: no.\nAction: DONE()\nThat is all.", Action("done")),
        ("  action : click( y = .5,x=1.7 ).\r\n", Action("click", point=(1, 0.5))),
        ("Action: CLICK(-0.2, 0.3)", Action("click", point=(0, 0.3))),
        ('Action: TYPE(text="C:\\new")', Action("type", text="C:\\new")),
        ('Action: KEY(key="ctrl+c")', Action("hotkey", key="c", modifiers=("ctrl",))),
    ],
)
def test_a_reply_is_read_as_it_was_meant(reply, action):
    assert parse_reply(reply) == action


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "I would CLICK(x=0.1, y=0.1)",
        "Action: DONE()\nAction: hmm",
        "Action: HOVER(x=0.1, y=0.1)",
        "Action: ACTION(type=click)",
        "Action: CLICK()",
        "Action: CLICK(x=0.1)",
        "Action: CLICK(x=nan, y=0.1)",
        "Action: CLICK(x=0.1, x=0.2, y=0.1)",
        "Action: CLICK([1], [2])",
        "Action: CLICK([1], x=0.1, y=0.1)",
        "Action: CLICK([1]) CLICK([2])",
        "Action: DONE([1])",
        "Action: DRAG(x=0.1, y=0.1)",
        'Action: SCROLL(direction="in")',
        'Action: TYPE(text="cut off',
        'Action: KEY(key="")',
    ],
)
def test_what_is_not_one_whole_action_is_unreadable(reply):
    assert parse_reply(reply) is None
