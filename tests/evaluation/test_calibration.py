import json

import pytest

from minirlhf.evaluation.calibration import calibration
from minirlhf.evaluation.summary import summarise
from minirlhf.rewards.score import Score


def test_biorlhfs_published_figures_are_reproduced(shared):
    lines = (shared / "biorlhf/published_eval_full_v2.jsonl").read_text().splitlines()
    scores = [
        Score(row["total_reward"], correct=row["total_reward"] > 0.5, confidence=row["confidence"])
        for row in map(json.loads, lines)
    ]
    figures = summarise([""] * len(scores), scores)
    published = {
        "reward": 0.69058,
        "accuracy": 74 / 107,
        "ece": 0.17243,
        "mce": 0.75,
        "brier": 0.24189,
        "overconfidence": 3 / 7,
        "underconfidence": 1,
    }
    ours = figures | figures["calibration"]
    assert {key: ours[key] for key in published} == pytest.approx(published, abs=5e-6)


def test_a_case_worked_on_paper():
    found = calibration([0.9, 1.0, 0.9, 0.2], [True, True, False, True])
    assert found["ece"] == pytest.approx(3 / 4 * (2.8 / 3 - 2 / 3) + 1 / 4 * 0.8)
    assert found["mce"] == pytest.approx(0.8)
    assert found["brier"] == pytest.approx((0.01 + 0 + 0.81 + 0.64) / 4)
    assert found["constant_brier"] == pytest.approx((3 * 0.25**2 + 0.75**2) / 4)
    assert (found["overconfidence"], found["underconfidence"]) == pytest.approx((1 / 3, 1))


@pytest.mark.parametrize(
    ("confidence", "start"),
    [(0, 0), (0.3, 0.3), (0.6, 0.6), (0.7, 0.7), (1 - 0.9, 0.1), (0.699, 0.6), (1, 0.9)],
)
def test_bins_are_closed_below(confidence, start):
    assert calibration([confidence], [True])["bins"][0]["from"] == start


def test_a_share_of_no_answers_is_not_zero():
    found = calibration([0.8, 0.3], [False, True])
    assert (found["overconfidence"], found["underconfidence"]) == (None, None)
