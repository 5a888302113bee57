from itertools import combinations
from statistics import fmean

import numpy as np
import pytest

from minirlhf.evaluation import statistics
from minirlhf.evaluation.statistics import Tally, interval, pass_at_k, reading


def test_pass_at_k_equals_trying_every_subset():
    questions = [[True] * right + [False] * (5 - right) for right in (0, 1, 2, 5)]
    expected = {str(k): fmean(fmean(map(any, combinations(q, k))) for q in questions) for k in (1, 2, 4, 5)}
    unjudged = [None] * 5
    assert pass_at_k([a for q in [*questions, unjudged] for a in q], 5) == pytest.approx(expected)
    assert pass_at_k(unjudged, 5) == {}


def test_an_interval_matches_the_normal_approximation():
    draws = Tally([1] * 120 + [0] * 280, range(400)).bootstrap(4000, 0)
    half = 1.96 * (0.3 * 0.7 / 400) ** 0.5
    assert interval(draws) == pytest.approx([0.3 - half, 0.3 + half], abs=0.005)


def test_repeating_each_completion_or_question_does_not_narrow_an_interval():
    values = np.random.default_rng(0).random(30)
    once = Tally(list(values), range(30)).bootstrap(200, 0)
    for clusters in (range(30), np.arange(30).repeat(8)):
        assert Tally(list(values.repeat(8)), clusters).bootstrap(200, 0) == pytest.approx(once)


def test_draws_are_seeded_and_do_not_depend_on_the_chunk_size(monkeypatch):
    entry = Tally([0.1, 0.5, 0.7, None] * 2, range(8))
    whole = entry.bootstrap(100, 1)
    monkeypatch.setattr(statistics, "_DRAWS_AT_ONCE", 56)
    np.testing.assert_allclose(entry.bootstrap(100, 1), whole)
    assert not np.allclose(entry.bootstrap(100, 2), whole, equal_nan=True)


def test_a_resample_that_misses_a_rare_class_does_not_inflate_balanced_accuracy():
    entry = Tally([1] * 20 + [0, None, 1], range(23), ["common"] * 20 + ["rare", "rare", None])
    assert interval(entry.bootstrap(200, 0)) == [0.5, 0.5]


@pytest.mark.parametrize("questions", [6, 12, 40])
def test_equal_models_are_rarely_told_apart(questions):
    generator, readings = np.random.default_rng(0), []
    for _ in range(60):
        one, other = (Tally(list(generator.random(questions).round()), range(questions)) for _ in range(2))
        readings.append(reading(one, other, interval(one.bootstrap(200, 0) - other.bootstrap(200, 0)), 0))
    assert readings.count("unclear") >= 57
