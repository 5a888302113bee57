import json
from dataclasses import replace

import numpy as np
import pytest

from minirlhf.evaluation import tables
from minirlhf.rewards.score import Score
from tests.evaluation.comparisons import answers_of, judged, results_of

LABELS = ["down"] * 31 + ["up"] * 17
CONSTANTS = {text: judged([text] * 48, LABELS) for text in ("up", "down")}


def terminal(results):
    return tables.terminal(results, list(tables.sections(results, "question", [])))


def difference(results, model, against, figure="reward"):
    return next(
        entry
        for entry in results["differences"]
        if (entry["model"], entry["against"], entry["figure"]) == (model, against, figure)
    )


def test_a_model_that_always_says_down_is_shown_to_have_learnt_nothing():
    results = results_of({"blind": CONSTANTS["down"], "expert": judged(LABELS, LABELS)}, CONSTANTS)
    blind = results["models"]["blind"]
    assert (blind["accuracy"], blind["balanced_accuracy"]) == (31 / 48, 0.5)
    assert results["constant"]["rewards/match"] == {"value": 31 / 48, "answer": "down"}
    assert results["flags"] == [
        "blind gives one answer: 'down', in 48 of 48 answers.",
        "blind scores no higher than a blind policy: always down.",
    ]
    assert difference(results, "blind", "constant")["interval"] == [0, 0]
    gain = difference(results, "expert", "blind")
    assert 0 < gain["interval"][0] < gain["difference"] == pytest.approx(17 / 48)
    assert difference(results, "expert", "constant", "balanced_accuracy")["difference"] == 0.5
    assert json.loads(json.dumps(results, allow_nan=False)) == results


def test_each_kind_has_its_own_scores_constant_and_flag():
    labels, kinds = LABELS + ["mixed"] * 12, ["direction"] * 48 + ["uncertainty"] * 12
    constants = {text: judged([text] * 60, labels, kinds) for text in ("down", "mixed")}
    results = results_of({"m": judged(["down"] * 48 + ["mixed"] * 12, labels, kinds)}, constants)
    assert {
        kind: (scope["questions"], scope["models"]["m"]["reward"], scope["constant"]["reward"]["answer"])
        for kind, scope in results["by_kind"].items()
    } == {"direction": (48, 31 / 48, "down"), "uncertainty": (12, 1, "mixed")}
    # "mixed" is the right answer to every uncertainty question, so giving it is no fault.
    assert results["flags"] == ["m gives one answer to direction questions: 'down', in 48 of 48 answers."]


def test_pairing_finds_a_small_gain_under_a_wide_spread():
    hardness = np.random.default_rng(0).random(40).tolist()
    models = {name: [Score(value + gain) for value in hardness] for name, gain in (("a", 0), ("b", 0.01))}
    results = results_of(models)
    low, high = results["models"]["a"]["intervals"]["reward"]
    assert high - low > 0.1
    assert difference(results, "b", "a")["interval"] == pytest.approx([0.01, 0.01])
    assert "b - a +0.010 [0.010, 0.010] higher" in " ".join(terminal(results).split())


def test_correct_threshold_says_what_is_correct():
    scores = [Score(reward) for reward in (0.7, 0.9, 0.1, 0.7, None, None)]
    results = results_of({"m": scores}, num_generations=2, correct_threshold=0.7)
    assert (results["questions"], results["correct_means"]) == (3, "reward > 0.7")
    assert results["models"]["m"]["reward"] == pytest.approx(0.6)
    assert results["models"]["m"]["pass_at_k"] == {"1": 0.25, "2": 0.5}


def test_a_verdict_comes_before_the_reward():
    well_hedged_but_wrong = Score(0.9, correct=False, confidence=0.1)
    figures = results_of({"m": [well_hedged_but_wrong]})["models"]["m"]
    assert (figures["accuracy"], figures["calibration"]["brier"]) == (0, pytest.approx(0.01))


def test_unreadable_and_cut_off_answers_are_counted_beside_the_verdict():
    base = answers_of(judged([None] * 20 + LABELS[20:], LABELS), truncated=True)
    results = results_of({"base": base, "grpo": judged([None, *LABELS[1:]], LABELS)})
    assert results["verdict"].endswith(
        "No readable answer: base 20, grpo 1 of 48. Cut off: base 48, grpo 0 of 48."
    )
    assert results["flags"] == ["100% of base's completions were cut off. Raise max_completion_length."]


def test_no_accuracy_is_made_up_from_a_continuous_reward():
    before = np.random.default_rng(0).random(40) / 4
    results = results_of({"base": list(map(Score, before)), "grpo": list(map(Score, before + 0.14))})
    assert results["verdict"].startswith("grpo improves on base in reward") and "accuracy" not in terminal(
        results
    )
    assert (results["models"]["grpo"]["accuracy"], results["models"]["grpo"]["pass_at_k"]) == (None, {})


def test_the_verdict_goes_by_what_was_trained_for():
    base = judged(["down"] * 48, LABELS)
    models = {"base": base, "grpo": [replace(score, reward=score.reward + 0.2) for score in base]}
    both = results_of(models)["verdict"]
    assert (
        "not clearly differ from base in balanced accuracy" in both and "improves on base in reward" in both
    )
    assert results_of(models, weight=0)["verdict"].startswith("grpo improves on base in reward")
    judged_on_two = {name: [*own[:2], *(Score(s.reward) for s in own[2:])] for name, own in models.items()}
    assert results_of(judged_on_two)["verdict"].startswith("grpo improves on base in reward")


def test_each_adapter_is_compared_with_its_own_start():
    wrong, right = judged(["down"] * 48, LABELS), judged(LABELS, LABELS)
    models = {"base": wrong, "a": right, "grpo": right, "sft": right, "stray": right}
    lines = results_of(models, starts={"grpo": "sft", "stray": None})["verdict"].splitlines()
    assert [line.partition(" in ")[0] for line in lines] == [
        "a improves on base",
        "grpo does not clearly differ from sft",
        "stray improves on base",
    ]
    assert ["another adapter" in line for line in lines] == [False, False, True]


@pytest.mark.parametrize(
    ("labels", "gained", "is_clear"),
    [
        (["a", "b"], 2, False),
        (["a", "b"] * 50, 2, False),
        (["a", "b"] * 50, 5, False),
        (["a", "b"] * 50, 6, True),
        (["rare"] * 2 + ["a", "b"] * 50, 2, False),  # a third of the balanced accuracy
    ],
)
def test_no_claim_rests_on_a_few_answers(labels, gained, is_clear):
    base = judged(["wrong"] * gained + labels[gained:], labels)
    results = results_of({"base": base, "grpo": judged(labels, labels)})
    assert ("improves" in results["verdict"]) == is_clear
    assert ("higher" in [entry["reading"] for entry in results["differences"]]) == is_clear


def test_two_stated_confidences_give_no_calibration_to_compare():
    sure, silent = (judged(LABELS, LABELS, confidence=confidence) for confidence in (1.0, None))
    results = results_of({"base": sure[:2] + silent[2:], "grpo": judged(LABELS, LABELS, confidence=0.6)})
    assert difference(results, "grpo", "base", "brier")["interval"] is None
    assert "ECE - 0.400" in " ".join(terminal(results).split())


def test_a_model_that_no_reward_applies_to_gets_no_made_up_zero():
    results = results_of({"m": [Score(None)] * 3}, {"": [Score(None)] * 3})
    assert (results["models"]["m"]["reward"], results["differences"]) == (None, [])
    assert "No reward applies to any completion of m." in terminal(results)


def test_the_terminal_gets_no_escape_codes():
    assert "\x1b" not in terminal(results_of({"\x1b[2J": CONSTANTS["up"]}, CONSTANTS))


@pytest.mark.parametrize("group", [1, 2])
def test_answers_that_do_not_recur_give_no_false_certainty(group):
    labels = [str(number) for number in range(20) for _ in range(group)]
    one_right = judged(["0"] * len(labels), labels)
    models = {"base": judged(["-"] * len(labels), labels), "grpo": one_right}
    results = results_of(models, num_generations=group, temperature=1.0)
    assert results["models"]["grpo"]["balanced_accuracy"] is None
    assert results["verdict"].startswith("grpo does not clearly differ from base in accuracy")
