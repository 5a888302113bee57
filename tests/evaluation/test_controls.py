"""The blind policies, the swap control and the verdict, on made-up answers."""

import json

import pytest

from minirlhf.data.row import Row
from minirlhf.evaluation.blind import BlindAnswers
from minirlhf.evaluation.runs import differing_settings
from minirlhf.evaluation.swap import donors, swap_rows
from minirlhf.rewards.score import Score
from tests.evaluation.comparisons import answers_of, judged, results_of

LABELS = ["up", "down", "same", "opposite"] * 10
TEMPLATE = ["up", "up", "same", "same"] * 10


def answering(texts, **more):
    return answers_of(judged(texts, LABELS), **more)


def against_blind(**models):
    blind = [BlindAnswers("a template", judged(TEMPLATE, LABELS))]
    return results_of(models, {"up": judged(["up"] * 40, LABELS)}, blind)


def test_a_template_that_beats_every_constant_is_not_praised():
    results = against_blind(base=answering(["up"] * 40), tuned=answering(TEMPLATE))
    assert results["constant"]["balanced_accuracy"]["value"] == 0.25
    assert results["blind"]["balanced_accuracy"] == {"value": 0.5, "policy": "a template"}
    assert results["verdict"].startswith("tuned improves on base in balanced accuracy: 0.500 against 0.250")
    assert "does not clearly beat the best blind policy, at 0.500" in results["verdict"]
    assert results["flags"][0] == "tuned scores no higher than a blind policy: a template."
    assert results["flags"][1].startswith("base ")


def test_the_swap_control_tells_who_uses_the_evidence():
    reader = answering(LABELS, swapped=answering(TEMPLATE), what_was_swapped="evidence")
    reciter = answering(LABELS, swapped=answering(LABELS), what_was_swapped="evidence")
    results = against_blind(reciter=reciter, reader=reader)
    swaps = {name: figures["swapped"] for name, figures in results["models"].items()}
    assert [(s["drop"], s["answers_changed"], s["uses_them"]) for s in swaps.values()] == [
        (0, 0, False),
        (0.5, 0.5, True),
    ]
    assert len(results["flags"]) == 1 and results["flags"][0].startswith("reciter may ignore its evidence")
    assert results["verdict"].endswith("and uses its evidence: given another row's, it scores 0.500.")


@pytest.mark.parametrize("unreadable", [Score(None), Score(0.0, correct=False), Score(0.0, label="down")])
def test_an_unreadable_answer_counts_as_a_wrong_one(unreadable):
    wrong_on_down = judged(["up" if label == "down" else label for label in LABELS], LABELS)
    silent_on_down = [score if score.correct else unreadable for score in wrong_on_down]
    results = results_of({"silent": silent_on_down}, {"up": judged(["up"] * 40, LABELS)})
    figures = results["models"]["silent"]
    assert (figures["accuracy"], figures["balanced_accuracy"]) == (0.75, 0.75)


def test_a_donor_has_other_content_and_is_of_the_same_kind_if_it_can_be():
    contents, kinds = ["a", "a", "b", "c", "d", "", "e"], ["x", "x", "x", "y", "y", "y", "z"]
    found = donors(contents, kinds, seed=0)
    assert {index: found[index] for index in (0, 1, 3, 4)} == {0: 2, 1: 2, 3: 4, 4: 3}
    assert found[2] in (0, 1) and found[6] in range(5) and 5 not in found
    assert donors(["a", "a"], ["x", "x"], seed=0) == {}


def test_only_the_evidence_changes_hands():
    chat = [{"role": "user", "content": "Given B, why?"}]
    rows = [Row({"Prompt": "Given A, how?", "evidence": "A"}), Row({"prompt": chat, "evidence": "B"})]
    rows.append(Row({"prompt": "Who?", "evidence": "a column that the prompt does not show"}))
    swapped, parts = swap_rows(rows, "prompt", seed=0)
    assert [row["prompt"] for row in swapped] == [
        "Given B, how?",
        [{"role": "user", "content": "Given A, why?"}],
        "Who?",
    ]
    assert parts == ["evidence"] and chat[0]["content"] == "Given B, why?"


def test_the_settings_in_which_runs_differ(tmp_path):
    runs = {"a": {"seed": 1, "learning_rate": 0.1, "beta": 0}, "b": {"seed": 1, "learning_rate": 0.2}}
    for name, identity in runs.items():
        (tmp_path / name / "best").mkdir(parents=True)
        (tmp_path / name / "run.json").write_text(json.dumps({"format_version": 1, "identity": identity}))
    adapters = {"a": str(tmp_path / "a/best"), "b": str(tmp_path / "b"), "foreign": str(tmp_path)}
    assert differing_settings(adapters) == {"learning_rate": {"a": 0.1, "b": 0.2}}
