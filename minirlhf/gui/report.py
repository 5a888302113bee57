"""What an evaluation's report says of GUI episodes: the metrics, and the clicks drawn on the screenshots."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from minirlhf.config import EvalConfig
from minirlhf.data.images import pictures
from minirlhf.data.row import Row
from minirlhf.errors import UserError, warn
from minirlhf.evaluation.report import SampleRecord
from minirlhf.evaluation.tables import Section, by_model
from minirlhf.gui.actions import as_written, format_action
from minirlhf.gui.episode import CLICKS, centre
from minirlhf.gui.scoring import action_metrics, judge
from minirlhf.pages.render import render

MAX_SCREENS = 60
MAX_SIDE = 720  # pixels
MAX_BYTES = 100_000  # of one picture, so all take at most 8 MB of the page
SAME_SPOT = 0.04  # of the screen: about a dot's width on the page
DOT_PIXELS = 15


class Dot(NamedTuple):
    at: Sequence[float]
    model: int  # from 1; 0 for the true action
    ends_drag: bool
    aside: int  # pixels, to stand clear of the dots that are already on its spot


def add_actions(
    config: EvalConfig, rows: Sequence[Row], results: dict[str, Any], samples: Sequence[dict[str, Any]]
) -> Section:
    """Extends results.json and samples.jsonl, whichever rewards scored the replies. Returns the metrics."""
    use_som = bool(config.use_som)
    for name, figures in results["models"].items():
        own = [sample for sample in samples if sample["model"] == name]
        verdicts = [judge(rows[sample["question"]], sample["completion"], use_som) for sample in own]
        figures["actions"] = action_metrics(rows, verdicts, config.num_generations)
        for sample, verdict in zip(own, verdicts):
            row, predicted = rows[sample["question"]], verdict.predicted
            sample["step"] = {
                "episode_id": row["episode_id"],
                "index": row["step"],
                "goal": row["goal"],
                "screenshot": row["images"][0],
                "true": asdict(verdict.true),
                "true_text": format_action(verdict.true, use_som),
                "predicted": predicted and asdict(predicted),
                "predicted_text": predicted and as_written(predicted, use_som),
                "mistake": verdict.mistake,
            }
    steps = {row["episode"]: row["episode_steps"] for row in rows}
    if missing := sum(steps.values()) - len(rows):
        warn(f"{missing} steps are too long or were trained on, so their episodes cannot succeed.")
    clicks = sum(row["action"]["type"] in CLICKS for row in rows)
    results["episodes"] = {"count": len(steps), "steps": len(rows), "clicks": clicks, "use_som": use_som}
    results["data"] = list(dict.fromkeys(row.source.partition(", episode ")[0] for row in rows))
    note = (
        f"Episodes: {len(steps)}. Steps: {len(rows)}. Clicks: {clicks}. Actions are by "
        f"{'mark number' if use_som else 'coordinates'}, and each step is given the true history."
    )
    return Section("Actions", note, [by_model(results["models"], lambda figures: figures["actions"])])


def drawn_clicks(samples: Sequence[SampleRecord]) -> list[Section]:
    """Returns nothing if no step has a place: neither its true action nor any model's."""
    steps: dict[int, list[SampleRecord]] = {}
    for sample in samples:
        if sample["sample"] == 0:
            steps.setdefault(sample["question"], []).append(sample)
    placed = [answers for answers in steps.values() if any(_has_place(a["step"]) for a in answers)]
    if not placed:
        return []
    shown = [
        placed[at] for at in sorted({index * len(placed) // MAX_SCREENS for index in range(MAX_SCREENS)})
    ]
    note = (
        f"{len(shown)} of the {len(placed)} steps with a click or another place. The green ring is the true "
        "point, and the green frame its element. A numbered dot is a model's point; a square ends a drag. "
        "Dots that would cover each other stand side by side, with the first on the spot. "
        "A mark number is drawn only when it is the true one, whose place is known."
    )
    html = render("gui/screens.html", steps=shown, dots=_dots, thumbnail=_thumbnail)
    return [Section("Clicks", note, printed=False, html=html)]


def _has_place(step: Mapping[str, Any]) -> bool:
    true, predicted = step["true"], step["predicted"] or {}
    return bool(true["point"] or true["box"] or predicted.get("point") or true["type"].endswith("click"))


def _dots(answers: Sequence[SampleRecord]) -> list[Dot]:
    """Returns the places of a step's true action, and of each model's."""
    true = answers[0]["step"]["true"]
    dots = [Dot(at, 0, bool(end), 0) for end, at in enumerate([true["point"], true["end"]]) if at]
    for model, answer in enumerate(answers, 1):
        if not (predicted := answer["step"]["predicted"]):
            continue
        point = predicted["point"]
        if predicted["mark"] is not None and predicted["mark"] == true["mark"]:
            point = true["point"] or (true["box"] and centre(true["box"]))
        for end, at in enumerate([point, predicted["end"]]):
            if at:
                taken = [dot.at for dot in dots if dot.model]
                covered = sum(abs(at[0] - x) < SAME_SPOT and abs(at[1] - y) < SAME_SPOT for x, y in taken)
                dots.append(
                    Dot(at, model, bool(end), covered * (DOT_PIXELS if at[0] <= 0.5 else -DOT_PIXELS))
                )
    return dots


def _thumbnail(path: str) -> str | None:
    """Returns a screenshot as the model saw it, as a small JPEG in base 64."""
    try:
        image = pictures(Row({"images": [path]}))[0].rgb()
    except UserError:  # the answers took long to make, and a lost picture must not cost them
        return None
    side = MAX_SIDE
    while True:
        image.thumbnail((side, side))
        image.save(jpeg := io.BytesIO(), "JPEG", quality=80)
        if jpeg.tell() <= MAX_BYTES:
            return base64.b64encode(jpeg.getvalue()).decode()
        side = side * 3 // 4
