"""Keeps typed secrets out of prompts, reports and exports. Screenshots stay as they are."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from minirlhf.gui.episode import CLICKS, Episode, Step

HIDDEN = "<hidden>"
# As macOS, Windows, Linux and browsers mark such a field, or as its label names it.
_PASSWORD = re.compile(r"secure.?text|pass(word|wd|code|phrase)", re.IGNORECASE)
_NOT_THE_ELEMENT = re.compile(r"(?i)(ax)?(value|children|parent|ancestry|tree|window|process|_.*)")


def is_password_field(element: Any) -> bool:
    """Returns whether an accessibility record, in any recorder's shape, describes one."""
    if isinstance(element, str):
        return bool(_PASSWORD.search(element))
    if isinstance(element, list):
        return any(map(is_password_field, element))
    fields = element if isinstance(element, Mapping) else getattr(element, "__dict__", {})
    return any(
        is_password_field(key if value in (True, "true") else value)
        for key, value in fields.items()
        if not _NOT_THE_ELEMENT.fullmatch(str(key))
    )


def password_steps(steps: list[Step]) -> list[int | None]:
    """Returns the numbers of the steps at a password field. The focus stays until a click, tab or enter."""
    found, has_focus = [], False
    for step in steps:
        leaves = step.action.key in ("tab", "enter", "return")
        has_focus = not leaves and (step.at_password or (has_focus and step.action.type not in CLICKS))
        found += [step.index] if has_focus else []
    return found


def masked(episode: Episode, numbers: Collection[int | None]) -> Episode:
    """Returns the episode without the text that these steps type, wherever else it repeats that text."""
    typed = {step.action.text for step in episode.steps if step.index in numbers and step.action.text}
    # A few characters would also match words that have nothing to do with them.
    forms = {text for text in typed if len(text) > 3}
    in_urls = {quote(text, safe="", errors="replace") for text in forms}
    forms |= in_urls | {text.replace("%20", "+") for text in in_urls}
    secrets = "|".join(sorted(map(re.escape, forms), key=len, reverse=True))

    def without(value: Any) -> Any:
        if not secrets:
            return value
        if isinstance(value, dict):
            return {key: without(item) for key, item in value.items()}
        if isinstance(value, list):
            return [without(item) for item in value]
        return re.sub(rf"(?<!\w)({secrets})(?!\w)", HIDDEN, value) if isinstance(value, str) else value

    steps = []
    for step in episode.steps:
        text = HIDDEN if step.index in numbers and step.action.text else without(step.action.text)
        notes = {name: without(getattr(step, name)) for name in ("reasoning", "window_title", "url")}
        steps.append(replace(step, action=replace(step.action, text=text), **notes))
    return replace(episode, goal=without(episode.goal), steps=steps, metadata=without(episode.metadata))
