"""Episodes as rows: one for each step, with its screenshot, the goal and the true actions before it.

Nothing in a prompt tells how long the episode is, or what comes next.
"""

import os
from collections.abc import Sequence
from dataclasses import asdict

from minirlhf.data.chat import Message
from minirlhf.data.row import Row, few
from minirlhf.errors import UserError, warn
from minirlhf.gui.actions import format_action, format_reply
from minirlhf.gui.episode import Action, Episode
from minirlhf.gui.read_action import read_action

_GRAMMAR = """You operate a computer. From a screenshot, a goal and the actions so far, pick the next one.
{places}
CLICK({target}), DOUBLE_CLICK({target}), RIGHT_CLICK({target})
DRAG({target}, end_x=X, end_y=Y)
SCROLL({scroll}), with the target left out if any will do
{typing}
KEY(key="..."), HOTKEY(keys="...+...")
WAIT(), DONE() once the goal is reached, FAIL() if it cannot be
For keys held during a click, drag or scroll, end with hold="...+...".
In text, put a backslash before each quote and backslash.
You may start with a line "Thought: ...". End with a line "Action: ..."."""
_SCROLL = 'direction="up|down|left|right", amount=N'
_PLACES = "X and Y are fractions of the screen's width and height from its top left, with two decimals."


def grammar(use_som: bool) -> str:
    """The system prompt. It has placeholders and no examples, which could be some task's answers."""
    if use_som:
        places = f"[N] is the number drawn above an element. {_PLACES}"
        typing = 'TYPE([N], "..."), TYPE("...")'
        return _GRAMMAR.format(places=places, target="[N]", typing=typing, scroll=f"[N], {_SCROLL}")
    scroll = f"{_SCROLL}, x=X, y=Y"
    return _GRAMMAR.format(places=_PLACES, target="x=X, y=Y", typing='TYPE(text="...")', scroll=scroll)


def step_rows(
    episodes: Sequence[Episode],
    use_som: bool,
    system_prompt: str | None = None,
    prompt_column: str = "prompt",
) -> list[Row]:
    """`episode` counts from 0, as ids repeat across files. A step with no screenshot is only history."""
    rows, unseen = [], []
    for number, episode in enumerate(episodes):
        history: list[str] = []
        shown = sum(step.screenshot is not None for step in episode.steps)
        for position, step in enumerate(episode.steps):
            index = position if step.index is None else step.index
            where = f"{episode.source or 'Python'}, episode {episode.id}, step {index}"
            chat = _chat(episode.goal, history, use_som, system_prompt)
            history.append(_written(step.action, use_som, where))
            if step.screenshot is None:
                unseen.append(where)
                continue
            answer = format_reply(step.action, use_som, step.reasoning)
            values = {
                prompt_column: chat,
                "completion": [{"role": "assistant", "content": answer}],
                "images": [os.path.abspath(step.screenshot)],
                "action": asdict(step.action),
                "goal": episode.goal,
                "episode": number,
                "episode_id": episode.id,
                "episode_steps": shown,
                "step": index,
            }
            rows.append(Row(values, where))
    if unseen:
        warn(f"{len(unseen)} step(s) have no screenshot, so they serve only as history: {few(unseen)}.")
    return rows


def next_step_chat(
    goal: str, history: Sequence[Action], use_som: bool, system_prompt: str | None
) -> list[Message]:
    """Returns the prompt of the step that follows these actions, as `step_rows` would write it."""
    if not isinstance(goal, str) or not goal.strip():
        raise UserError(f"goal must be some text, but is {goal!r:.60}.")
    written = []
    for number, action in enumerate(history, 1):
        if not isinstance(action, Action):
            raise UserError(f"history item {number} must be a minirlhf.gui.Action, but is {action!r:.60}.")
        written.append(_written(action, use_som, f"history item {number}"))
    return _chat(goal, written, use_som, system_prompt)


def _chat(goal: str, history: Sequence[str], use_som: bool, system_prompt: str | None) -> list[Message]:
    system = grammar(use_som) if system_prompt is None else system_prompt
    numbered = [f"{number}. {action}" for number, action in enumerate(history, 1)]
    before = "\n".join(["Actions so far:", *numbered]) if history else "No actions so far."
    question = {"role": "user", "content": f"Goal: {goal}\n{before}"}
    return [{"role": "system", "content": system}, question] if system else [question]


def _written(action: Action, use_som: bool, where: str) -> str:
    try:
        read_action(action, None)  # one that was made in Python may lack something
        return format_action(action, use_som)
    except UserError as error:
        raise UserError(f"{where}: {error}") from None
