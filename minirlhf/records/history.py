"""Reads a run's logs, which may be live, long or cut short by a copy."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

Line = dict[str, Any]
Curves = dict[str, dict[int, float]]  # by key, then by step
CLEAR = 2.5  # standard errors
_WINDOW = 2**22  # bytes that are read at each end of completions.jsonl


class Trend(NamedTuple):
    first: float  # the mean of a curve's first fifth
    last: float
    direction: int  # 1 if it clearly rose, -1 if it clearly fell, else 0


def trend(values: Sequence[float]) -> Trend:
    window = max(1, len(values) // 5)
    first, last = fmean(values[:window]), fmean(values[-window:])
    if len(values) < 4:
        return Trend(first, last, 0)
    # The noise comes from how far each value lies off its neighbours' line, which a steady rise leaves alone.
    bends = [before - 2 * value + after for before, value, after in zip(values, values[1:], values[2:])]
    variance = fmean(bend**2 for bend in bends) / 6
    errors = CLEAR + 4 / len(bends)  # few values tell the noise badly, as in Student's t
    least = errors * math.sqrt(2 * variance / window)
    return Trend(first, last, (last - first > least) - (first - last > least))


def read_lines(path: Path) -> list[Line]:
    """Returns the whole lines of a log, and none if there is no such file."""
    return _parsed(path.read_bytes().splitlines()) if path.is_file() else []


def read_curves(run: Path) -> Curves:
    """Returns each finite number of metrics.jsonl and eval.jsonl."""
    curves: Curves = defaultdict(dict)
    lines = [*read_lines(run / "metrics.jsonl"), *read_lines(run / "eval.jsonl")]
    for line in sorted(lines, key=lambda line: line["step"]):
        for key, value in line.items():
            if is_number(value):
                curves[key][line["step"]] = value
    return dict(curves)


def early_and_late(run: Path) -> list[list[Line]]:
    """Returns an early and a late group of completions, of one prompt if one was asked at both ends.

    It is the prompt whose two groups lie furthest apart, among those whose early rewards differ.
    """
    if not (path := run / "completions.jsonl").is_file():
        return []
    with open(path, "rb") as file:
        text = file.read(_WINDOW)
        file.seek(skip := max(len(text), path.stat().st_size - _WINDOW))
        gap = b"\n" if skip > len(text) else b""
        text += gap + file.read(_WINDOW)
    by_row: dict[str, dict[int, list[Line]]] = defaultdict(lambda: defaultdict(list))
    for line in _parsed(text.splitlines()):
        if is_number(line.get("reward")):
            by_row[str(line.get("row") or line.get("prompt"))][line["step"]].append(line)
    ends = [[steps[min(steps)], steps[max(steps)]] for steps in by_row.values()]
    if not ends:
        return []

    def step(group: list[Line]) -> int:
        return group[0]["step"]

    def varies(group: list[Line]) -> bool:
        return len({line["reward"] for line in group}) > 1

    early = min((first for first, _ in ends), key=lambda group: (step(group), not varies(group)))
    late = max((last for _, last in ends), key=lambda group: (step(group), varies(group)))
    span = step(late) - step(early)
    spanning = [(first, last) for first, last in ends if step(last) - step(first) > span / 3]
    if spanning:
        return list(max(spanning, key=lambda pair: (varies(pair[0]), step(pair[1]) - step(pair[0]))))
    return [early, late] if span else [early]


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e100  # false of NaN too


def _parsed(texts: Iterable[bytes]) -> list[Line]:
    lines = []
    for text in texts:
        with suppress(ValueError, RecursionError):
            if isinstance(line := json.loads(text), dict) and isinstance(line.get("step"), int):
                lines.append(line)
    return lines
