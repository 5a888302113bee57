import pytest

from minirlhf.pages.charts import BOTTOM, LEFT, MAX_POINTS, RIGHT, TOP, Line, line_chart
from minirlhf.pages.render import render
from minirlhf.pages.text import aligned


def points_of(path):
    return [tuple(map(float, point.split(","))) for point in path.split()]


def test_a_line_stands_where_its_ticks_say():
    chart = line_chart("reward", [Line("a", [(0, 0.2), (10, 0.6)], band=[(0, 0.1, 0.3), (10, 0.5, 0.7)])])
    assert points_of(chart.lines[0].path) == [
        (chart.x_ticks["0"], chart.y_ticks["0.2"]),
        (chart.x_ticks["10"], chart.y_ticks["0.6"]),
    ]
    assert chart.y_ticks["0.6"] < chart.y_ticks["0.2"] and len(points_of(chart.lines[0].band)) == 4


@pytest.mark.parametrize("values", [[], [0], [3, 3], [1e-9, 3e-9], [-5, 1e12], list(range(5000))])
def test_any_line_fits_its_picture(values):
    chart = line_chart("", [Line("", list(enumerate(values)))])
    points = points_of(chart.lines[0].path)
    assert len(points) <= MAX_POINTS and bool(points) == bool(values) and 2 <= len(chart.y_ticks) <= 7
    assert all(LEFT <= x <= RIGHT and TOP <= y <= BOTTOM for x, y in points)


def test_a_page_has_its_style_inside():
    assert "<style>\nbody {" in render("pages/base.html")


def test_text_for_the_terminal():
    assert aligned([["", "base"], ["reward", "1"]]) == "        base\nreward     1"
