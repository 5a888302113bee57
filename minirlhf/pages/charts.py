"""Lays out line charts, which the macro `chart` in parts.html draws as SVG."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

LEFT, RIGHT, TOP, BOTTOM = 44, 308, 8, 164  # the plot's edges, in a picture of 320 by 200
MAX_POINTS = 60  # a step's figures are mostly noise, so a longer line shows the means of stretches


class Line(NamedTuple):
    name: str
    points: Sequence[tuple[float, float]]  # x and y, in the order of x
    band: Sequence[tuple[float, float, float]] = ()  # x, and the lowest and highest y of a spread
    dots: Sequence[float] | bool = False  # true to mark each point, or the radius of each mark


class Drawn(NamedTuple):
    """A line in the picture's coordinates."""

    name: str
    path: str
    band: str
    dots: list[tuple[float, float, float]]  # x, y and radius


class Chart(NamedTuple):
    title: str
    x_label: str
    lines: list[Drawn]
    x_ticks: dict[str, float]  # where each label stands
    y_ticks: dict[str, float]


def line_chart(title: str, lines: Sequence[Line], x_label: str = "step") -> Chart:
    """Returns the chart of some lines, with axes that fit them. All numbers must be finite."""
    lines = [line._replace(points=_thinned(line.points), band=_thinned(line.band)) for line in lines]
    places = [point for line in lines for point in (*line.points, *line.band)]
    x_ticks = _ticks([x for x, *_ in places])
    y_ticks = _ticks([y for _, *ys in places for y in ys])

    def across(x: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (x - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]), 1)

    def down(y: float) -> float:
        return round(BOTTOM + (TOP - BOTTOM) * (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    def path(points: Sequence[tuple[float, float]]) -> str:
        return " ".join(f"{across(x)},{down(y)}" for x, y in points)

    drawn = []
    for name, points, band, dots in lines:
        outline = [(x, low) for x, low, _ in band] + [(x, high) for x, _, high in reversed(band)]
        if isinstance(dots, bool):
            dots = [2.5] * len(points) if dots or len(points) == 1 else []  # one point makes no line
        marks = [(across(x), down(y), radius) for (x, y), radius in zip(points, dots)]
        drawn.append(Drawn(name, path(points), path(outline), marks))
    return Chart(
        title, x_label, drawn, {f"{x:g}": across(x) for x in x_ticks}, {f"{y:g}": down(y) for y in y_ticks}
    )


def _thinned(points: Sequence[tuple[float, ...]]) -> list[Any]:
    size = max(1, math.ceil(len(points) / MAX_POINTS))
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    return [tuple(map(fmean, zip(*stretch))) for stretch in stretches]


def _ticks(values: Sequence[float]) -> list[float]:
    """Returns a few round numbers, from the least of the values or below to the greatest or above."""
    low, high = min(values, default=0), max(values, default=0)
    if math.isclose(low, high, rel_tol=1e-4, abs_tol=1e-12):
        low, high = (0, 1) if 0 <= low <= 1 else (low - abs(low), high + abs(high))  # a share has ends
    power = 10 ** math.floor(math.log10((high - low) / 5))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= (high - low) / 5)
    first, last = math.floor(round(low / gap, 6)), math.ceil(round(high / gap, 6))
    return [gap * count for count in range(first, last + 1)]
