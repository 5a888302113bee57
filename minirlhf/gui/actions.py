"""The action language: an action as the text that a model writes, and that text as an action again.

By place: CLICK(x=0.42, y=0.73). By Set-of-Marks number: CLICK([3]). The parser reads both.
"""

import re
from dataclasses import replace

from minirlhf.errors import UserError
from minirlhf.gui.episode import ACTION_TYPES, CLICKS, DIRECTIONS, Action, Point, centre

BARE = ("wait", "done", "fail")

# What each type's call may hold. Values without a name fill these in order.
_ARGUMENTS = {
    **dict.fromkeys(CLICKS, ("x", "y", "hold")),
    "drag": ("x", "y", "end_x", "end_y", "hold"),
    "scroll": ("direction", "amount", "x", "y", "hold"),
    "type": ("text",),
    "key": ("key",),
    "hotkey": ("keys",),
    **dict.fromkeys(BARE, ()),
}
_NO_MARK = (
    "Give episode JSON with raw.element_index or element.element_id, or Parquet with an element_index column "
    "(`minirlhf gui export` writes one). For screenshots with no marks drawn on them, set use_som=false."
)
_TEXTS = ("text", "key", "keys", "direction", "hold")
_CALL = re.compile(r"[ \t]*(?:action[ \t]*:\s*)?([a-z_]+)[ \t]*\(", re.IGNORECASE)
_ARGUMENT = re.compile(
    r"""\s*(?:\[\s*(?P<mark>[0-9]{1,9})\s*\]
    |(?:(?P<name>\w{1,9})\s*=\s*)?
     (?:"(?P<text>(?:[^"\\]|\\.)*)"|(?P<number>-?(?:[0-9]{1,30}(?:\.[0-9]*)?|\.[0-9]+)))
    )\s*(?:,|(?=\)))""",
    re.VERBOSE | re.DOTALL,
)
_CLOSE = re.compile(r"\s*\)")
_ACTION_LINE = re.compile(r"^[ \t]*action[ \t]*:", re.IGNORECASE | re.MULTILINE)


def format_reply(action: Action, use_som: bool, reasoning: str | None = None) -> str:
    # On one line, so that no line of a thought can pass for the action.
    thought = " ".join((reasoning or "").split())
    return (f"Thought: {thought}\n" if thought else "") + f"Action: {format_action(action, use_som)}"


def format_action(action: Action, use_som: bool) -> str:
    """Takes an action that has been checked. Raises if it lacks the target that this mode needs."""
    mark = [f"[{action.mark}]"] if use_som and action.mark is not None else []
    arguments: list[str] = []
    if action.type in CLICKS:
        if use_som and not mark:
            raise UserError(f"the {action.type} has no mark number, which use_som needs. {_NO_MARK}")
        arguments = mark or _place(action, action.point)
    elif action.type == "drag":  # data numbers one element a step, so the end is always a place
        arguments = (mark or _place(action, action.point)) + _place(action, action.end, "end_")
    elif action.type == "scroll":
        arguments = [*mark, f'direction="{action.direction}"']
        if action.amount:
            arguments.append("amount=" + f"{abs(action.amount):.2f}".rstrip("0").rstrip("."))
        if action.point and not use_som:
            arguments += _place(action, action.point)
    elif action.type == "type":
        text = _quoted(action.text or "")
        arguments = [*mark, text] if use_som else [f"text={text}"]
    elif action.type in ("key", "hotkey"):
        *held, key = chord(action)
        return f"HOTKEY(keys={_quoted('+'.join([*held, key]))})" if held else f"KEY(key={_quoted(key)})"
    if action.modifiers and "hold" in _ARGUMENTS[action.type]:
        arguments.append(f"hold={_quoted('+'.join(action.modifiers))}")
    return f"{action.type.upper()}({', '.join(arguments)})"


def as_written(parsed: Action, use_som: bool) -> str:
    """A parsed action's text. A model may answer in the mode that it was not asked for."""
    return format_action(parsed, parsed.mark is not None or (use_som and parsed.point is None))


def chord(action: Action) -> list[str]:
    """The keys that are held, then the one that is pressed. Recorders also write "ctrl+c" as the key."""
    key = action.key or ""
    return [*action.modifiers, *(re.split(r"(?<=[^+])\+(?=.)", key, flags=re.DOTALL))]


def _place(action: Action, point: Point | None, prefix: str = "") -> list[str]:
    if point is None and not prefix and action.box:
        point = centre(action.box)
    if point is None:
        raise UserError(f"the {action.type} has no point, only a mark number, which needs --use-som.")
    return [f"{prefix}x={point[0]:.2f}", f"{prefix}y={point[1]:.2f}"]


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def parse_reply(reply: str) -> Action | None:
    """The action of the last `Action:` line, or of a reply that is only a call. None if it is unreadable.

    A call is read to its end before the search goes on, so a line inside typed text is not a line.
    """
    action, end = _parse_call(reply, len(reply) - len(reply.lstrip()))
    while line := _ACTION_LINE.search(reply, end):
        action, end = _parse_call(reply, line.start())
        end = max(end, line.end())
    return action


def _parse_call(text: str, start: int) -> tuple[Action | None, int]:
    """The action that starts here, and where its text ends."""
    if not (call := _CALL.match(text, start)) or (kind := call[1].lower()) not in ACTION_TYPES:
        return None, start
    arguments, end = [], call.end()
    while argument := _ARGUMENT.match(text, end):
        arguments.append(argument)
        end = argument.end()
    close = _CLOSE.match(text, end)
    if not close or text[close.end() :].partition("\n")[0].strip(" \t\r.;"):  # such as a second action
        return None, end
    try:
        return _action(kind, arguments), close.end()
    except (KeyError, ValueError):
        return None, close.end()


def _action(kind: str, arguments: list[re.Match[str]]) -> Action:
    """Raises KeyError for a missing argument, and ValueError for a wrong one."""
    values: dict[str, str] = {}
    mark = int(arguments.pop(0)["mark"]) if arguments and arguments[0]["mark"] else None
    names = [name for name in _ARGUMENTS[kind] if mark is None or name not in ("x", "y")]
    if mark is not None and kind in ("key", "hotkey", *BARE):
        raise ValueError(kind)
    for argument in arguments:
        free = [name for name in names if name not in values]
        name = (argument["name"] or "".join(free[:1])).lower()
        value = argument["text" if name in _TEXTS else "number"]
        if name not in free or value is None:
            raise ValueError(name)
        values[name] = re.sub(r'\\(["\\])', r"\1", value)

    def point(prefix: str = "") -> Point:
        x, y = (min(max(float(values[prefix + axis]), 0.0), 1.0) for axis in "xy")
        return x, y

    held = tuple(values["hold"].split("+")) if values.get("hold") else ()
    action = Action(kind, mark=mark, modifiers=held)
    if (mark is None and kind in (*CLICKS, "drag")) or values.keys() & {"x", "y"}:
        action = replace(action, point=point())
    if kind == "drag":
        return replace(action, end=point("end_"))
    if kind == "scroll":
        direction = DIRECTIONS[DIRECTIONS.index(values["direction"].lower())]
        amount = float(values["amount"]) if "amount" in values else None
        return replace(action, direction=direction, amount=amount)
    if kind == "type":
        return replace(action, text=values["text"])
    if kind in ("key", "hotkey"):
        *modifiers, key = chord(Action(kind, key=values[names[0]]))
        if not key:
            raise ValueError(kind)
        return Action("hotkey" if modifiers else "key", key=key, modifiers=tuple(modifiers))
    return action
