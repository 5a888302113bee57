"""One recorded action, under any of the names that its fields have had, as a checked `Action`."""

import re
from dataclasses import replace
from typing import Any

from minirlhf.errors import UserError, suggest
from minirlhf.gui.episode import ACTION_TYPES, CLICKS, DIRECTIONS, Action, Box, Point, centre
from minirlhf.gui.fields import first, is_list, label, number, text, vector, whole_number

# None of OpenAdapt's other types equals one of ours: `back`, say, is a different key on each system.
SYNONYMS = {"key_press": "key", "keypress": "key", "left_click": "click", "doubleclick": "double_click"}
MODIFIERS = ("ctrl", "alt", "shift", "cmd", "meta", "win", "super")
KEY_SYNONYMS = {"control": "ctrl", "option": "alt", "command": "cmd"}

_NAME = re.compile(r"[\w\s]*")

Screen = tuple[float, ...] | None  # width and height in pixels, where known


def read_action(record: Any, screen: Screen) -> Action:
    kind = _kind(record)
    key, modifiers = _keys(record)
    starts = ("normalized_start", "start_coordinates") if kind == "drag" else ()
    action = Action(
        "hotkey" if kind == "key" and modifiers else kind,
        point=_point(record, screen, "", *starts, "normalized_coordinates", "point", "coordinates"),
        end=_point(record, screen, "end_", "normalized_end", "end", "end_coordinates"),
        text=text(record, "text"),
        key=key,
        modifiers=modifiers,
        direction=(label(record, "scroll_direction", "direction") or "").lower() or None,
        amount=number(record, "scroll_amount", "amount"),
        mark=_mark(record),
        box=_box(record, screen),
    )
    if kind in CLICKS and action.point is None and action.box:
        action = replace(action, point=centre(action.box))
    if lack := _lack(action):
        raise UserError(f"the {kind} action has no {lack}")
    return action


def _kind(record: Any) -> str:
    name = label(record, "type", "action_type")
    if name is None:
        raise UserError(f"the action has no type. Give one of: {', '.join(ACTION_TYPES)}.")
    kind = re.sub("[ -]", "_", name.lower().removeprefix("actiontype."))
    kind = SYNONYMS.get(kind, kind)
    if kind not in ACTION_TYPES:
        raise UserError(
            f"unknown action {name!r:.60}.{suggest(kind, ACTION_TYPES)} "
            f"Remove the step, or write it as one of: {', '.join(ACTION_TYPES)}."
        )
    return kind


def _lack(action: Action) -> str | None:
    lossy = "OpenAdapt's Parquet export leaves this out: use the episodes' JSON."
    if action.type in CLICKS and action.point is None and action.mark is None:
        return "target. Give its coordinates, or its element's bounds or mark number."
    if action.type == "drag" and action.point is None and action.mark is None:
        return f"start. Give normalized_start. {lossy}"
    if action.type == "drag" and action.end is None:
        return "end. Give normalized_end, or end_x and end_y."
    if action.type == "scroll" and action.direction not in DIRECTIONS:
        found = f", not {action.direction!r:.60}" if action.direction else ""
        return f"direction. Set scroll_direction to up, down, left or right{found}."
    if action.type == "type" and action.text is None:
        return "text. Give what was typed."
    if action.type in ("key", "hotkey") and action.key is None:
        return "key. Give its name, such as enter."
    if action.type == "hotkey" and not action.modifiers:
        return f"modifiers. Give them, or a key such as ctrl+c. {lossy}"
    return None


def _keys(record: Any) -> tuple[str | None, tuple[str, ...]]:
    """`Ctrl+C` in the key, and a list of modifiers beside it, come to the same."""
    held = first(record, "modifiers")
    held = re.split("[+,]", held) if isinstance(held, str) else [] if held is None else held
    if not is_list(held) or not all(isinstance(name, str) and _NAME.fullmatch(name) for name in held):
        raise UserError(f'modifiers is {held!r:.60}, but must be a list of names, such as ["ctrl"].')
    key = text(record, "key") or ""
    key = {" ": "space", "\n": "enter", "\t": "tab"}.get(key, key.strip())
    *before, key = re.split(r"(?<=\w)\s*\+\s*(?=\S)", key)
    names = dict.fromkeys(_key_name(name) for name in (*held, *before) if name.strip())
    order = {name: place for place, name in enumerate(MODIFIERS)}
    modifiers = tuple(sorted(names, key=lambda name: order.get(name, len(order))))
    return (_key_name(key) if modifiers or len(key) > 1 else key) or None, modifiers


def _key_name(name: str) -> str:
    name = name.strip().lower()
    return KEY_SYNONYMS.get(name, name)


def _point(record: Any, screen: Screen, prefix: str, *names: str) -> Point | None:
    """From the first of `names` that is there, else from the flat fields x and y."""
    for name in names:
        if found := vector(record, name, "xy"):
            in_pixels = name.endswith("coordinates") and not name.startswith("normalized")
            return _on_screen(found[0], found[1], _known(screen, name) if in_pixels else None)
    x, y = number(record, f"{prefix}x"), number(record, f"{prefix}y")
    if x is None and y is None:
        return None
    if x is None or y is None:
        raise UserError(f"only one of {prefix}x and {prefix}y is given. Give both.")
    return _on_screen(x, y, None)


def _known(screen: Screen, name: str) -> tuple[float, ...]:
    if screen is None:
        raise UserError(f"{name} is in pixels, but there is no screenshot or screen_size to measure it by.")
    return screen


def _on_screen(x: float, y: float, pixels: Screen) -> Point:
    width, height = pixels or (1, 1)
    if not (0 <= x <= width and 0 <= y <= height):
        limit = f"is {width:g} by {height:g} pixels" if pixels else "runs from 0 to 1 each way"
        raise UserError(f"the point ({x:g}, {y:g}) is off the screen, which {limit}. Correct it.")
    return x / width, y / height


def _mark(record: Any) -> int | None:
    mark = whole_number(record, "element_index", "mark")
    if mark is None:
        mark = whole_number(first(record, "raw"), "element_index")
    if mark is not None and not 1 <= mark < 10**9:
        raise UserError(f"element_index is {mark:g}, but marks count from 1. Give the one that is drawn.")
    # An element's id may just as well be a name, which is no mark.
    drawn = re.fullmatch(r"\[?0*([1-9][0-9]{0,8})\]?", label(first(record, "element"), "element_id") or "")
    return mark or (int(drawn[1]) if drawn else None)


def _box(record: Any, screen: Screen) -> Box | None:
    """An element may hang over the screen's edge: its box is then the part that shows."""
    sides = ("left", "top", "right", "bottom")
    box = vector(first(record, "raw"), "bbox", sides) or vector(record, "bbox", sides)
    box = box or vector(record, "box", sides)
    if box and not all(-1 <= side <= 2 for side in box):
        raise UserError(f"bbox is {list(box)}, but must be in fractions of the screen, from 0 to 1.")
    if not box and (bounds := vector(first(record, "element"), "bounds", ("x", "y", "width", "height"))):
        (x, y, across, down), (width, height) = bounds, _known(screen, "bounds")
        box = (x / width, y / height, (x + across) / width, (y + down) / height)
    if not box:
        return None
    left, top, right, bottom = max(box[0], 0.0), max(box[1], 0.0), min(box[2], 1.0), min(box[3], 1.0)
    if left > right or top > bottom:
        raise UserError("the element's box is off the screen, or its sides are swapped. Correct it.")
    return left, top, right, bottom
