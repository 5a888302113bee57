from itertools import combinations
from statistics import fmean

import numpy as np
import pytest

from minirlhf.evaluation import statistics
from minirlhf.evaluation.statistics import bootstrap, interval, pass_at_k, tally


def test_pass_at_k_equals_trying_every_subset():
    questions = [[True] * right + [False] * (5 - right) for right in (0, 1, 2, 5)]
    expected = {str(k): fmean(fmean(map(any, combinations(q, k))) for q in questions) for k in (1, 2, 4, 5)}
    unjudged = [None] * 5
    assert pass_at_k([a for q in [*questions, unjudged] for a in q], 5) == pytest.approx(expected)
    assert pass_at_k(unjudged, 5) == {}


def test_an_interval_matches_the_normal_approximation():
    (draws,) = bootstrap([tally([1] * 120 + [0] * 280, 1)], 4000, 0)
    half = 1.96 * (0.3 * 0.7 / 400) ** 0.5
    assert interval(draws) == pytest.approx([0.3 - half, 0.3 + half], abs=0.005)


def test_repeating_each_completion_does_not_narrow_an_interval():
    values = np.random.default_rng(0).random(30)
    once, often = bootstrap([tally(list(values), 1), tally(list(values.repeat(8)), 8)], 200, 0)
    assert often == pytest.approx(once)


def test_draws_are_seeded_and_do_not_depend_on_the_chunk_size(monkeypatch):
    entry = tally([0.1, 0.5, 0.7, None], 1)
    whole = bootstrap([entry], 100, 1)
    monkeypatch.setattr(statistics, "_DRAWS_AT_ONCE", 28)
    np.testing.assert_allclose(bootstrap([entry], 100, 1), whole)
    assert not np.allclose(bootstrap([entry], 100, 2), whole, equal_nan=True)


def test_a_resample_that_misses_a_rare_class_does_not_inflate_balanced_accuracy():
    (draws,) = bootstrap([tally([1] * 20 + [0], 1, ["common"] * 20 + ["rare"])], 200, 0)
    assert interval(draws) == [0.5, 0.5]


def test_classes_count_equally_and_none_does_not_count():
    entry = tally([1, 1, 1, 0, None, 1], 1, ["down", "down", "down", "up", "up", None])
    assert entry.estimate(np.ones((1, 6))) == [0.5]
    assert interval(entry.estimate(np.array([[0.0, 0, 0, 0, 6, 0]]))) is None
