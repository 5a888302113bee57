import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minirlhf.errors import UserError
from minirlhf.rewards.numbers import read_final_number
from tests.rewards.scoring import rewards, score


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("She has 3, then 18.", "18"),
        ("It costs $1,234.50", "1234.5"),
        ("18.00", "18"),
        ("1000", "1000"),
        ("so -$5", "-5"),
        ("−7", "-7"),
        ("-0", "0"),
        ("10-3", None),
        ("about .5", "0.5"),
        ("Done...5", "5"),
        ("3/4", "0.75"),
        ("2.5e3", "2500"),
        ("1, 2, 3", "3"),
        ("#### 72\nI checked it 2 times.", "72"),
        ("#### 1. Add the eggs\nThat makes 9", "9"),
        ("#### Step 2\nThat makes 9", "9"),
        (r"\boxed{1{,}200} after 3 days", "1200"),
        (r"\boxed{\frac{1}{2}}", "0.5"),
        (r"\boxed{6 \times 7 = 42}", "42"),
        ("<answer>7</answer> no, <answer>8</answer> of 10", "8"),
        ("12345678901234567891", "12345678901234567891"),
        ("no number", None),
    ],
)
def test_the_final_number_is_read(text, number):
    assert read_final_number(text) == number


@given(st.text(alphabet="0123456789.,-/e#{}\\boxed<answer> $\n", max_size=60))
def test_reading_a_number_again_changes_nothing(text):
    if (number := read_final_number(text)) is not None and len(number) < 100:
        assert read_final_number(number) == number


def test_every_gsm8k_solution_gives_its_own_label(shared):
    for line in (shared / "gsm8k/train.jsonl").read_text().splitlines():
        solution = json.loads(line)["answer"]
        assert read_final_number(solution) == solution.rpartition("#### ")[2].replace(",", "")


def test_final_number_compares_values_and_says_why():
    right, wrong, silent = score(["1 + 1 = 2.0", "4, or maybe 5", "dunno"], reward_funcs=["final_number"])
    assert [(s.reward, s.correct, s.answer, s.label) for s in (right, wrong, silent)] == [
        (1, True, "2", "2"),
        (0, False, "5", "4"),
        (0, False, None, "6"),
    ]
    assert wrong.reasons == {"final_number": "answered '5'; expected '4'"}


def test_a_spreadsheet_with_decimal_commas_scores_like_a_clean_one(tmp_path):
    (path := tmp_path / "rows.csv").write_text("Prompt;Answer\nHalf of 3?;1,5\nAn eighth of 9?;1,125\n")
    assert rewards(["1.5", "1.125"], rows=None, dataset_path=str(path), reward_funcs=["final_number"]) == [
        1,
        1,
    ]


def test_a_comma_before_three_digits_is_otherwise_a_thousands_mark():
    rows = [{"prompt": "a", "answer": "1,125"}, {"prompt": "b", "answer": "2.5"}]
    assert rewards(["1125", "2.5"], rows=rows, reward_funcs=["final_number"]) == [1, 1]


def test_zero_is_an_answer_and_a_blank_is_none(capsys):
    rows = [{"prompt": "a", "answer": 0}, {"prompt": "b", "answer": ""}, {"prompt": "c"}]
    assert rewards(["0", "0", "0"], rows=rows, reward_funcs=["final_number"]) == [1, None, None]
    assert "does not apply to 2 rows" in capsys.readouterr().err


def test_exact_match_takes_any_listed_answer_but_no_more_text():
    rows = [{"prompt": str(n), "gold": ["Paris", "caf\u00e9"]} for n in range(4)]
    texts = [" Paris\n", "cafe\u0301", "paris", "Paris or Rome"]
    assert rewards(texts, rows=rows, reward_funcs=["exact_match"], answer_column="gold") == [1, 1, 0, 0]


def test_regex_searches_across_lines():
    assert rewards(["so <a>1\n2</a>", "<a>"], reward_funcs=["regex"], reward_pattern="<a>.*</a>") == [1, 0]


def test_length_peaks_at_the_target():
    assert rewards(["ab", "abcd", "a" * 16], reward_funcs=["length"], reward_target_length=4) == [
        0.5,
        1,
        0.25,
    ]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("regex", {}, "needs reward_pattern"),
        ("regex", {"reward_pattern": "(a"}, "not a valid regular expression"),
        ("regex", {"reward_pattern": "\bup\b"}, "single quotes"),
        ("length", {}, "needs reward_target_length"),
        ("final_number", {"answer_column": "answr"}, "Did you mean 'answer'"),
        ("final_number", {"rows": [{"prompt": "a", "answer": "many"}]}, "1: final_number .* one number"),
        ("exact_match", {"rows": [{"prompt": "a", "answer": {"x": 1}}]}, "must be text"),
        ("exact_match", {"rows": [{"prompt": "a", "answer": " "}]}, "finds ' ' in 'answer'"),
    ],
)
def test_a_reward_that_cannot_work_fails_before_any_completion(name, settings, message):
    with pytest.raises(UserError, match=message):
        score([], reward_funcs=[name], **settings)
