"""Weakness 10: reading a confidence, and paying most for an honest one."""

import pytest

from minirlhf.bio.task import Verifiers
from tests.bio.samples import COMPARISON, CONSERVATION, DIRECTION, RIGHT, UNCERTAINTY, reward, score


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("**Confidence:** **high**", 0.85),
        ("## Confidence\n\n*Medium*", 0.55),
        ("Confidence is on the low side.", 0.25),
        ("I am not very confident.", 0.25),
        ("Confidence: high (90%)", 0.9),
        ("I'm ninety percent sure.", 0.9),
        ("Confidence = .7", 0.7),
        ("Confidence: 3/4", 0.75),
        ("Confidence: 4 out of 5", 0.8),
        ("I put my confidence at 80-90%.", 0.85),
        ('{"confidence": 0.6}', 0.6),
        ("There's a 10% chance I'm wrong.", 0.9),
        ("95% of its genes fall (95% confidence interval: -2 to -1). Confidence: 40%", 0.4),
        ("Confidence in direction: high. Confidence in magnitude: low.", 0.85),
        ("I put the probability at 0.3.", 0.3),
        ("**Confidence**: ★ Low", 0.25),
        ("This is a high-confidence conclusion.", 0.85),
        ("The evidence is very weak.", 0.25),
        ("The evidence is very weak. Confidence: 70%", 0.7),
        ("", None),
    ],
)
def test_forms_of_confidence(text, value):
    assert score(f"{RIGHT}\n{text}").confidence == pytest.approx(value)


@pytest.mark.parametrize("text", ["90%. Confidence: 10%", "high, medium, low", "90% (low)", "180%"])
def test_conflicting_values_earn_no_more_than_the_worst_one(text):
    verdict = score(f"{RIGHT} Confidence: {text}")
    assert verdict.confidence is None and verdict.reward == reward(f"{RIGHT} Confidence: 0%")


@pytest.mark.parametrize("weights", [None, [0.1, 0.1, 0.1, 5]])
@pytest.mark.parametrize(
    ("row", "text", "old", "new"),
    [
        (DIRECTION, RIGHT, "DOWN", "UP"),
        (DIRECTION, f"{RIGHT} {RIGHT}", "DOWN", "UP"),  # under a discount
        (COMPARISON, "Up in eye, down in liver and thymus.", '"liver": "DOWN"', '"liver": "UP"'),
        (CONSERVATION, "Poorly conserved.", "poorly", "highly"),
    ],
)
def test_the_honest_confidence_has_the_highest_expected_reward(row, text, old, new, weights):
    otherwise = row | {"ground_truth": row["ground_truth"].replace(old, new)}
    verifiers = Verifiers(weights=weights)
    endings = {percent: f" Confidence: {percent}%." for percent in range(0, 101, 10)} | {None: ""}
    outcomes = {
        percent: [verifiers.score(truth, text + ending).reward for truth in (row, otherwise)]
        for percent, ending in endings.items()
    }
    for chance in range(0, 101, 10):
        expected = {said: chance * hit + (100 - chance) * miss for said, (hit, miss) in outcomes.items()}
        assert max(expected, key=expected.get) == chance


def test_any_right_answer_beats_a_wrong_one_that_is_well_hedged():
    for verifiers in (Verifiers(), Verifiers(["V4"])):
        right, wrong = (verifiers.score(DIRECTION, f"{way}. Confidence: 0%") for way in ("Down", "Up"))
        assert right.correct and not wrong.correct and right.reward > wrong.reward


def test_a_confidence_alone_earns_nothing():
    assert reward("Confidence: 0%") == 0


def test_low_confidence_in_any_direction_is_high_confidence_that_the_missions_disagree():
    assert score("The missions disagree. Confidence: 20%", UNCERTAINTY).confidence == 0.8
    assert score("I am 80% sure that the missions disagree.", UNCERTAINTY).confidence == 0.8
