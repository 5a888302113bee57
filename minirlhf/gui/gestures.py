"""Turns a capture's raw mouse and key events into the actions that a person meant."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from minirlhf.gui.episode import Action, Point

DOUBLE_CLICK_SECONDS, DOUBLE_CLICK_PIXELS, DRAG_PIXELS = 0.5, 5.0, 10.0
SCROLL_SECONDS = 0.5  # a longer pause starts a new scroll

_MODIFIER = re.compile(r"(ctrl|alt|shift|cmd)(_[lr])?|alt_gr")
_CONTROL_KEYS = {
    "\r": "enter",
    "\n": "enter",
    "\t": "tab",
    "\b": "backspace",
    "\x1b": "esc",
    "\x7f": "delete",
}


@dataclass(frozen=True)
class Event:
    kind: str  # down, up, scroll, press, release or disabled
    time: float
    point: Point = (0.0, 0.0)  # in the mouse's own units
    button: str = "left"
    wheel: Point = (0.0, 0.0)  # positive is right, and up
    char: str | None = None
    name: str | None = None  # of a key that is no character
    frame_time: float = math.inf  # of the screenshot that the recorder tied to it, if any
    at_password: bool = False  # the recorder saw a password field under the mouse, or in focus


@dataclass(frozen=True)
class Gesture:
    action: Action  # its points are still in the mouse's units
    start: Event
    end: float


class Gestures:
    """`found` is in order of time. `left_out` counts the input that no action can express."""

    def __init__(self, events: Iterable[Event], seconds: float, pixels: float, option_types: bool) -> None:
        self.found: list[Gesture] = []
        self.left_out: Counter[str] = Counter()
        self._seconds, self._pixels = seconds, pixels  # a double click's limits
        self._option_types = option_types  # on a Mac, alt picks another character
        self._held: dict[str, str] = {}  # from a key, such as ctrl_l, to its modifier
        self._alone: Event | None = None  # a modifier's press, until something else happens
        self._buttons: dict[str, tuple[Event, tuple[str, ...]]] = {}
        for event in events:
            if event.kind in ("press", "release"):
                self._key(event)
            elif event.kind != "disabled":
                self._alone = None
                self._mouse(event)
        self.left_out.update("a mouse button that was never released" for _ in self._buttons)
        self.found.sort(key=lambda gesture: gesture.start.time)

    def _modifiers(self) -> tuple[str, ...]:
        return tuple(sorted(set(self._held.values())))

    def _last(self, kind: str) -> Gesture | None:
        return self.found[-1] if self.found and self.found[-1].action.type == kind else None

    def _add(self, action: Action, start: Event, end: Event | None = None) -> None:
        self.found.append(Gesture(action, start, (end or start).time))

    def _extend(self, action: Action, event: Event) -> None:
        self.found[-1] = replace(self.found[-1], action=action, end=event.time)

    def _mouse(self, event: Event) -> None:
        if event.kind == "scroll":
            self._scroll(event)
        elif event.kind == "down":
            if event.button in self._buttons:
                self.left_out["a mouse button that was never released"] += 1
            self._buttons[event.button] = event, self._modifiers()
        elif event.button in self._buttons:  # if not, it went down before the recording began
            self._click(*self._buttons.pop(event.button), event)

    def _click(self, down: Event, modifiers: tuple[str, ...], up: Event) -> None:
        dragged, last = math.dist(down.point, up.point) >= DRAG_PIXELS, self._last("click")
        if down.button != "left" and (dragged or down.button != "right"):
            self.left_out[f"a {'drag' if dragged else 'click'} with the {down.button} button"] += 1
        elif down.button == "right":
            self._add(Action("right_click", down.point, modifiers=modifiers), down, up)
        elif dragged:
            self._add(Action("drag", down.point, up.point, modifiers=modifiers), down, up)
        elif (
            last
            and last.action.modifiers == modifiers
            and down.time - last.start.time <= self._seconds
            and math.dist(down.point, last.start.point) <= self._pixels
        ):
            self._extend(replace(last.action, type="double_click"), up)
        else:
            self._add(Action("click", down.point, modifiers=modifiers), down, up)

    def _scroll(self, event: Event) -> None:
        across, up = event.wheel
        if not (amount := max(abs(across), abs(up))):
            return
        direction = ("up" if up > 0 else "down") if abs(up) == amount else "right" if across > 0 else "left"
        last, modifiers = self._last("scroll"), self._modifiers()
        if (
            last
            and (last.action.direction, last.action.modifiers) == (direction, modifiers)
            and event.time - last.end <= SCROLL_SECONDS
        ):
            self._extend(replace(last.action, amount=(last.action.amount or 0) + amount), event)
        else:
            self._add(
                Action("scroll", event.point, modifiers=modifiers, direction=direction, amount=amount), event
            )

    def _key(self, event: Event) -> None:
        name = (event.name or "").lower().removeprefix("key.")
        if modifier := _MODIFIER.fullmatch(name):
            self._modifier(event, name, modifier[1] or "alt_gr")
        elif event.kind == "press":
            self._alone = None
            if name != "caps_lock":  # its effect is in the characters
                self._press(event, " " if name == "space" else event.char or "", name)

    def _modifier(self, event: Event, name: str, modifier: str) -> None:
        if event.kind == "press":
            if name not in self._held:  # a key that is held down repeats
                self._alone = None if self._held else event
            self._held[name] = modifier
            return
        # A key may go down as shift and come up as shift_l.
        released = (
            [name] if name in self._held else [key for key in self._held if self._held[key] == modifier]
        )
        self._held = {key: held for key, held in self._held.items() if key not in released}
        if self._alone and released and modifier in ("cmd", "alt") and not self._option_types:
            self._add(Action("key", key=modifier), self._alone, event)  # it opens a menu
        self._alone = None

    def _press(self, event: Event, char: str, name: str) -> None:
        held = set(self._modifiers())
        if "ctrl" in held and not name and len(char) == 1 and char < " ":
            char = chr(ord(char) + 64).lower()  # ctrl+c arrives as the control character 3
        if char in _CONTROL_KEYS or not char.isprintable():
            char, name = "", name or _CONTROL_KEYS.get(char, "")
        commands = held - {"shift", "alt_gr"}
        if "alt_gr" in held or (self._option_types and commands == {"alt"}):
            commands -= {"ctrl", "alt"} if char else set()  # Windows reports AltGr with ctrl
        typing = self._last("type")
        typed = (typing.action.text or "") if typing else ""
        if char and not commands:
            if typing:
                self._extend(Action("type", text=typed + char), event)
            else:
                self._add(Action("type", text=char), event)
        elif name == "backspace" and typed and not commands:
            self._extend(Action("type", text=typed[:-1]), event)
            if len(typed) == 1:
                self.found.pop()
        elif key := name or char.lower():
            modifiers = tuple(sorted({"alt" if each == "alt_gr" else each for each in held}))
            self._add(Action("hotkey" if modifiers else "key", key=key, modifiers=modifiers), event)
        else:
            self.left_out["a key with neither a name nor a character"] += 1
