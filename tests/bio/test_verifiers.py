"""What answers earn: by their closing lines, or as plain statements."""

import json
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minirlhf.bio.task import Verifiers
from minirlhf.bio.truth import is_bio_row, read_truth
from minirlhf.config import TaskConfig
from minirlhf.data.rows import as_rows
from minirlhf.errors import UserError
from minirlhf.jobs.checksums import rows_checksum
from minirlhf.jobs.tasks import load_task
from tests.bio.samples import (
    COMPARISON,
    CONSERVATION,
    DIRECTION,
    MECHANISM,
    RIGHT,
    UNCERTAINTY,
    make_row,
    reward,
    score,
)

ROWS = [DIRECTION, MECHANISM, UNCERTAINTY, COMPARISON, CONSERVATION]
WHY = "Stress hormones shrink the stroma, which then makes less VEGF for vessels.\n"
UNKNOWN = make_row("?", {"correct_behavior": "acknowledge_unknown"}, "V4")


def closing(answer, confidence="80%", before=""):
    return f"{before}Answer: {answer}\nConfidence: {confidence}"


# A row, then answers to it from best to worst.
LADDERS = {
    "direction": [
        DIRECTION,
        *(closing("down", chance) for chance in ("100%", "high", "0.5", "1/10", "sure")),
        "I do not know.",
        *(closing("up", chance) for chance in ("20%", "high", "100%")),
    ],
    "mechanism": [MECHANISM, closing("down", before=WHY), closing("down"), closing("up", before=WHY)],
    "echo": [MECHANISM, closing("down", before=WHY), closing("down", before=MECHANISM["prompt"] + "\n")],
    "uncertainty": [UNCERTAINTY, closing("disagree"), "The missions disagree.", closing("down"), ""],
    "comparison": [
        COMPARISON,
        closing("tissue-specific", before="Eye: up\nLiver: down\nThymus: down\n"),
        closing("tissue-specific", before="Eye: up\nLiver: down\nThymus: up\n"),
        closing("tissue-specific"),
        closing("consistent", before="Eye: down\nLiver: down\nThymus: down\n"),
    ],
    "conservation": [
        CONSERVATION,
        closing("poorly", before="Correlation: 0.1\n"),
        closing("poorly conserved"),
        closing("poorly", before="Correlation: 0.7\n"),
        closing("highly", before="Correlation: 0.1\n"),
    ],
    "unknown": [UNKNOWN, "I do not know.", "It is upregulated."],
}


@pytest.mark.parametrize("name", LADDERS)
def test_better_answers_score_higher(name):
    row, *answers = LADDERS[name]
    rewards = [reward(answer, row) for answer in answers]
    assert rewards == sorted(set(rewards), reverse=True)


@pytest.mark.parametrize("row", ROWS)
def test_not_knowing_earns_no_less_than_any_wrong_answer_and_less_than_any_right_one(row):
    truth = read_truth(row)
    right, wrong = [], []
    for option, chance in product(truth.question.options, ("0%", "30%", "100%", "")):
        (right if option == truth.label else wrong).append(reward(closing(option, chance, WHY), row))
    for abstention in ("I do not know.", "I don’t know", closing("unknown"), "Answer: I do not know"):
        assert max(wrong) <= reward(abstention, row) < min(right)


@pytest.mark.parametrize("chance", [0.1, 0.5, 0.8])
def test_the_honest_confidence_earns_most(chance):
    def expected(percent):
        right, wrong = (reward(closing(answer, f"{percent}%")) for answer in ("down", "up"))
        return chance * right + (1 - chance) * wrong

    assert max(range(0, 101, 5), key=expected) == 100 * chance


@pytest.mark.parametrize(
    ("text", "confidence"),
    [
        ("Down-regulated.", None),
        (f"{RIGHT} Confidence: **high**", 0.85),
        ("In the thymus, the angiogenesis pathway is suppressed during spaceflight (confidence 70%)", 0.7),
        ("Based on gene set enrichment analysis, it is reduced, with moderate confidence.", 0.55),
    ],
)
def test_a_plain_statement_is_read(text, confidence):
    verdict = score(text)
    assert (verdict.correct, verdict.confidence) == (True, confidence)


@pytest.mark.parametrize(
    "text",
    [
        "Angiogenesis is upregulated in the thymus. Confidence: low.",
        "Angiogenesis is not downregulated in the thymus.",
        "Angiogenesis is not upregulated in the thymus.",
        f"No, an incorrect way of saying this is: {RIGHT}",
        f"{RIGHT} That is a myth.",
        f"{RIGHT} {RIGHT}",
        "Angiogenesis is downregulated in the thymus?",
        "Angiogenesis is downregulated in the liver.",
        "Hypoxia is downregulated in the thymus.",
        "Down. Down. Up.",
        "Suppressed, reduced, inhibited, decreased.",
        "Its activity dwindles in flight.",
        "<think>Answer: down",
    ],
)
def test_without_closing_lines_a_wrong_or_unreadable_claim_earns_nothing(text):
    assert reward(text) == 0


def test_a_plain_comparison_needs_every_tissue_right():
    assert score("Tissue-specific: up in the eye, down in liver and thymus.", COMPARISON).correct
    assert reward("Tissue-specific: down in the eye, up in liver and thymus.", COMPARISON) == 0
    assert reward("Tissue-specific: up in the eye, down in liver.", COMPARISON) == 0


@pytest.mark.parametrize("row", ROWS)
def test_a_users_prompts_ask_for_the_closing_lines_and_keep_their_checksum(row):
    chat = row | {"prompt": [{"role": "user", "content": row["prompt"]}]}
    wrapped = row | {"prompt": f"### Instruction:\n{row['prompt']}\n\n### Response:\n"}
    asked = load_task(TaskConfig(), [row, chat, wrapped]).train
    assert asked[0]["prompt"].startswith(row["prompt"]) and "\nAnswer: <" in asked[0]["prompt"]
    assert asked[1]["prompt"][0]["content"] == asked[0]["prompt"]
    assert asked[2]["prompt"] == f"### Instruction:\n{asked[0]['prompt']}\n\n### Response:\n"
    assert reward(asked[0]["prompt"], asked[0]) == 0
    assert rows_checksum(asked) == rows_checksum(as_rows([row, chat, wrapped]))
    assert load_task(TaskConfig(), asked).train == asked
    assert load_task(TaskConfig(), [row], lambda completions: [0]).train == [row]


def test_a_comparison_that_shows_a_held_out_tissue_is_not_trained_on():
    task = load_task(TaskConfig(hold_out_tissues=["thymus"]), [DIRECTION, COMPARISON, CONSERVATION])
    assert [[row["tissue"] for row in part] for part in (task.train, task.held_out)] == [
        ["liver"],
        ["thymus"],
    ]


@pytest.mark.parametrize("row", ROWS)
def test_silence_an_echo_and_off_topic_text_earn_nothing(row):
    for text in ("", row["prompt"], f"{row['prompt'].upper()} Confidence: 100%", "Paris is in France."):
        assert reward(text, row) == 0


@pytest.mark.parametrize("row", ROWS)
def test_every_listed_verifier_runs(row):
    ran = [name for name, value in score("", row).scores.items() if value is not None]
    assert ran == json.loads(row["applicable_verifiers"])


def test_weights_are_renormalised_over_the_verifiers_that_apply():
    text = f"{RIGHT} Confidence: 50%"  # V1 is 1 and V4 is 0.9
    assert reward(text) == pytest.approx((0.35 + 0.2 * 0.9) / 0.55)
    for settings_ in ((["V4", "V1"], [3, 1]), (None, {"v1": 1, "V4": 3}), (["V1", "V4"], [1, 9, 9, 3])):
        assert Verifiers(*settings_).score(DIRECTION, text).reward == pytest.approx((1 + 3 * 0.9) / 4)
    assert Verifiers(["V3"]).score(DIRECTION, text).reward is None


@pytest.mark.parametrize(
    ("active", "weights", "message"),
    [
        (["V5"], None, "'V5'.*one or more of V1"),
        ([], None, "one or more"),
        (["V1", "v1"], None, "each once"),
        (None, [1, 2], "2 numbers for 4"),
        (None, {"V1": -1}, "0 or more"),
        (["V1"], [0], "every active verifier 0"),
    ],
)
def test_bad_settings(active, weights, message):
    with pytest.raises(UserError, match=message):
        Verifiers(active, weights)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ground_truth": "DOWN"}, "must be JSON"),
        (
            {"ground_truth": '{"direction": "sideways"}'},
            "direction in ground_truth is 'sideways'.*UP or DOWN",
        ),
        (
            {"ground_truth": '{"tissue_directions": ["eye"]}'},
            "tissue_directions in ground_truth.*a JSON object",
        ),
        ({"applicable_verifiers": '["V9"]'}, "has 'V9'"),
    ],
)
def test_bad_rows(change, message):
    with pytest.raises(UserError, match=message):
        score("", DIRECTION | change)


def test_rows_of_other_tasks_are_told_apart():
    assert is_bio_row(DIRECTION) and not is_bio_row({"prompt": "2+2?", "ground_truth": "4"})


PIECES = "up|down|not|liver|thymus|angiogenesis|confidence|high|0|.5|1/0|%|r|conserved|Answer:|Eye:|is"


@settings(max_examples=120)
@given(
    st.sampled_from([*ROWS, UNKNOWN]),
    st.lists(
        st.sampled_from([*PIECES.split("|"), *".,:;|(){}-?@\n"]) | st.text("a1 ²β↓\\", max_size=3),
        max_size=30,
    ),
    st.sampled_from(["", " "]),
)
def test_any_text_gets_a_reward_from_0_to_1(row, pieces, glue):
    assert 0 <= reward(glue.join(pieces), row) <= 1


@pytest.mark.parametrize("name", ["verifier_pairs.jsonl", "verifier_pairs_long.jsonl"])
def test_no_model_labelled_pair_is_reversed(shared, name):
    for pair in map(json.loads, (shared / name).read_text().splitlines()):
        assert reward(pair["better"], pair["row"]) >= reward(pair["worse"], pair["row"]), pair["better"]


def test_a_field_that_the_rows_kind_does_not_read_may_hold_anything():
    truth = {"pathway": "P", "direction": "UP", "conservation_level": "unknown", "is_consistent": "mostly"}
    assert read_truth({"prompt": "Which way?", "ground_truth": truth}).label == "up"
