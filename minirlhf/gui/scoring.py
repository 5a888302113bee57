"""Compares a reply with a step's true action. The reward and the metrics both read this one verdict."""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from minirlhf.data.turn import as_turn
from minirlhf.gui.actions import format_action, parse_reply
from minirlhf.gui.episode import CLICKS, Action, Box, Point
from minirlhf.gui.read_action import KEY_SYNONYMS

HIT_RADIUS = 0.05  # in fractions of the screen
TYPE_CREDIT = 0.25  # the reward for the right type with a wrong target, text or key
_SAME_KEY = {
    **KEY_SYNONYMS,
    **dict.fromkeys(("meta", "super", "win"), "cmd"),
    "return": "enter",
    "escape": "esc",
    "del": "delete",
}


@dataclass(frozen=True)
class Verdict:
    true: Action
    predicted: Action | None  # None if the reply is unreadable
    right_type: bool
    mistake: str | None  # None if the whole action is right
    figures: dict[str, float]  # this step's part in each metric that applies to it

    @property
    def reward(self) -> float:
        """Nothing for being near: a reward that grows with nearness pays for always clicking the middle."""
        return 1.0 if self.mistake is None else TYPE_CREDIT * self.right_type


def judge(row: Mapping[str, Any], completion: str, use_som: bool) -> Verdict:
    """`row` is one of `step_rows`. An action in the completion's thinking was only considered."""
    true, predicted = Action(**row["action"]), parse_reply(as_turn(completion).reply)
    # What the model is taught to write: it has rounded places, and nothing that this mode leaves unsaid.
    taught = parse_reply(format_action(true, use_som))
    assert taught
    true = replace(taught, point=true.point or taught.point, end=true.end, box=true.box)
    right_type = predicted is not None and predicted.type == true.type
    if predicted is None:
        mistake: str | None = "no readable action"
    else:
        mistake = _mistake(true, taught, predicted) if right_type else "wrong type"

    figures = {"action_type_accuracy": float(right_type)}
    same_mark = predicted is not None and true.mark is not None and predicted.mark == true.mark
    if true.mark is not None:
        figures["element_accuracy"] = float(same_mark)
    if true.type in CLICKS:  # every true click counts, whatever was answered
        clicked = predicted is not None and predicted.type in CLICKS
        point = predicted.point if predicted and clicked else None
        error = math.dist(point, true.point) if point and true.point else None
        figures["click_hit_rate"] = float(clicked and same_mark if error is None else error < HIT_RADIUS)
        if error is not None:
            figures["mean_coord_error"] = error
        if true.box and not use_som:
            figures["bbox_hit_rate"] = float(point is not None and _on_target(point, true.point, true.box))
    return Verdict(true, predicted, right_type, mistake, figures)


def _mistake(true: Action, taught: Action, predicted: Action) -> str | None:
    if predicted.mark is not None:
        if predicted.mark != true.mark:
            return "wrong element"
    elif true.type in (*CLICKS, "drag") or (true.type == "scroll" and true.box and taught.point):
        if not (predicted.point and _on_target(predicted.point, true.point, true.box)):
            return "wrong place"
    elif true.mark is not None:
        return "no element"
    if predicted.end and not _on_target(predicted.end, true.end, None):
        return "wrong end point"
    if predicted.direction != true.direction:
        return "wrong direction"
    if _composed(predicted.text) != _composed(true.text):
        return "wrong text"
    return "wrong keys" if _keys(predicted) != _keys(true) else None


def _on_target(point: Point, true: Point | None, box: Box | None) -> bool:
    if box is None:
        return true is not None and math.dist(point, true) < HIT_RADIUS
    left, top, right, bottom = box
    # Two decimals may have no value inside a thin element, so the true point, rounded, is always right.
    rounded = true is not None and point == (round(true[0], 2), round(true[1], 2))
    return rounded or (left <= point[0] <= right and top <= point[1] <= bottom)


def _composed(text: str | None) -> str | None:
    """Tokenizers compose accents, so a model cannot write them apart."""
    return text and unicodedata.normalize("NFC", text)


def _keys(action: Action) -> tuple[set[str], str]:
    def name(key: str) -> str:
        return _SAME_KEY.get(key.lower(), key.lower())

    key = action.key or ""
    is_character = len(key) == 1 and not action.modifiers  # pressed alone, A is not a
    return set(map(name, action.modifiers)), key if is_character else name(key)


def action_metrics(
    rows: Sequence[Mapping[str, Any]], verdicts: Sequence[Verdict], group: int = 1
) -> dict[str, float | None]:
    """With `group` verdicts a row, the k-th of each step make one attempt at an episode.

    A metric that no step has is None. A step that was left out as too long counts as wrong in its episode.
    """

    def mean(name: str) -> float | None:
        values = [verdict.figures[name] for verdict in verdicts if name in verdict.figures]
        return fmean(values) if values else None

    right: dict[tuple[int, int], int] = {}
    for index, verdict in enumerate(verdicts):
        attempt = rows[index // group]["episode"], index % group
        right[attempt] = right.get(attempt, 0) + (verdict.mistake is None)
    steps = {row["episode"]: row["episode_steps"] for row in rows}
    shares = [count / steps[episode] for (episode, _), count in right.items()]
    names = "action_type_accuracy click_hit_rate bbox_hit_rate element_accuracy mean_coord_error"
    return {name: mean(name) for name in names.split()} | {
        "mean_episode_step_score": fmean(shares),
        "episode_success_rate": fmean(share == 1 for share in shares),
        "unreadable_rate": fmean(verdict.predicted is None for verdict in verdicts),
    }
