"""What every reader gives: a goal, then screenshots with actions. Places are fractions of the screen."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Point = tuple[float, float]  # x and y, from the top left
Box = tuple[float, float, float, float]  # left, top, right, bottom

CLICKS = ("click", "double_click", "right_click")
ACTION_TYPES = (*CLICKS, "drag", "scroll", "type", "key", "hotkey", "wait", "done", "fail")
DIRECTIONS = ("up", "down", "left", "right")


@dataclass(frozen=True)
class Action:
    type: str
    point: Point | None = None  # where a drag starts
    end: Point | None = None  # where it ends
    text: str | None = None
    key: str | None = None
    modifiers: tuple[str, ...] = ()
    direction: str | None = None  # of a scroll: up, down, left or right
    amount: float | None = None  # likewise
    mark: int | None = None  # the element's Set-of-Marks number, from 1
    box: Box | None = None  # the element's


@dataclass(frozen=True)
class Step:
    screenshot: Path | None  # before the action; never opened until it is needed
    action: Action
    reasoning: str | None = None
    timestamp: float | None = None
    window_title: str | None = None
    app_name: str | None = None
    url: str | None = None
    index: int | None = field(default=None, compare=False)  # its number in its file, for messages
    at_password: bool = field(default=False, compare=False)  # its file says that it acts on a password field


@dataclass(frozen=True)
class Episode:
    id: str  # may repeat across files
    goal: str
    steps: list[Step]
    source: str = ""  # its file, for messages
    metadata: dict[str, Any] = field(default_factory=dict)
    task_id: str | None = None
    success: bool | None = None


def centre(box: Box) -> Point:
    left, top, right, bottom = box
    return (left + right) / 2, (top + bottom) / 2
