"""final_number's limits, math_answer, and the rewards that TRL's and open-r1's configs name."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minirlhf.config import GRPOConfig
from minirlhf.config.loading import load_config
from minirlhf.errors import UserError
from minirlhf.rewards.numbers import read_final_number, read_label
from minirlhf.rewards.trainer_state import TrainerState
from tests.rewards.scoring import rewards, score

MARKED = (r"\boxed{7}", "<answer>7</answer>", "#### 7", r"<answer>So \boxed{7}, in 2 steps</answer>")
WITHDRAWN = (
    r"\boxed{8}",
    r"\boxed{7",
    r"\boxed{",
    "<answer>8",
    "<answer>none</answer>",
    r"\boxed{\text{none}}",
)


@pytest.mark.parametrize(
    ("text", "number"),
    [
        (r"\boxed{\frac34}", "0.75"),
        (r"\boxed{-\dfrac{3}{4}}", "-0.75"),
        (r"\boxed{3\frac{1}{4}}", "3.25"),
        ("It lasts 3 1/4 hours", "3.25"),
        ("About 3½", "3.5"),
        (r"\boxed{\frac{0.5}{4}}", "0.125"),
        (r"\boxed{2.5 \times 10^{-2}}", "0.025"),
        (r"\boxed{x = 7}", "7"),
        (r"\boxed{12 \text{ cm}^2}", "12"),
        (r"\boxed{90^\circ}", "90"),
        (r"\boxed{\$1\,200}", "1200"),
        (r"\boxed{25\%}", "25"),
        ("The total is **42**.", "42"),
        (r"So it is \(42\).", "42"),
        ("3 + 4 = 7 apples", "7"),
        ("<answer>\nThe sum is \\boxed{8}\n</answer>", "8"),
        ("Step 2: 5", "5"),
        ("It is 42!", "42"),
        ("Answer\n42", "42"),
        ("Step 1:\n42", "42"),
        ("</think> 42", "42"),
        ("It's - 42", "42"),
        ("6 x 7 -> 42", "42"),
        ("It is negative 5.", "-5"),
        ("答案是５", "5"),
        ("1⁄4", "0.25"),
        ("It costs Rs500", "500"),
        ("It is 12m", "12"),
        (r"x \approx3.5", "3.5"),
        (r"\boxed{x = 3 + 4 = 7}", "7"),
        (r"2x = 10 \Rightarrow 5", "5"),
    ],
)
def test_a_plain_number_is_read_in_any_spelling(text, number):
    assert read_final_number(text) == number


@pytest.mark.parametrize(
    "written",
    [
        *(r"3^{4}", "3^4", "3**4", "3²", r"7\sqrt{3}", r"\sqrt{3}", "√3", r"4\pi", "4π", r"\frac{\pi}{2}"),
        *(r"\frac{1}{x}", r"\frac{\sqrt{2}}{2}", r"\frac{\frac{1}{2}}{3}", "(1, 6)", "[0, 1)", r"\{1, 2\}"),
        *("2 + 3i", "x + 1", "4x", "3:45", "1.2.3", "1/0", "1/2/3", r"\log_2 8", r"\sin 30", "2 million"),
        *(r"0.\overline{3}", r"\pm 2", "3 \\times 4", "10^3", "1e1000"),
        *("10 - 3", "2024-01-05", "x-2", "2-x", "12 000", "1'000", "1,5", "1.234,5", "2 and 1/2", "0.333..."),
        *("2x + 3", "2x - 3"),
        *("3a", "5ab", "2(3)", "f(3)", "-(5)", "2 x 3", "ln 2", "sin(30)", "x < 5", "minus 5", "CO2", "1.5M"),
        *("3 Million", "3 hundred", "5 squared", r"3 \text{ million}", r"\sqrt[3]{8}", r"\binom{5}{2}"),
    ],
)
def test_no_other_number_is_read_than_the_one_written(written):
    assert read_final_number(f"With 9 left, we get \\boxed{{{written}}}") is None
    assert read_final_number(f"With 9 left, we get {written}") is None
    assert read_label(written) is None


@pytest.mark.parametrize("written", ["5!", "x = 3 or x = 5", "x=3, y=5", r"x_1 = 1 \text{ and } x_2 = 2"])
def test_a_factorial_or_several_solutions_are_not_one_number(written):
    assert read_final_number(f"\\boxed{{{written}}}") is None
    assert read_label(written) is None


@given(
    st.integers(-999, 999), st.sampled_from([2, 4, 5, 8]), st.sampled_from(["{}/{}", r"\frac{{{}}}{{{}}}"])
)
def test_any_fraction_has_its_value(top, bottom, form):
    assert float(read_final_number(f"\\boxed{{{form.format(top, bottom)}}}")) == top / bottom


def test_answers_that_are_not_one_number_are_counted(capsys):
    labels = [r"\frac14", r"2\sqrt{3}", "odd", "2,5", "1,750"]
    rows = [{"prompt": "a", "answer": label} for label in labels]
    found = score(["0.25", "2", "odd", "2.5", "1750"], rows=rows, reward_funcs=["final_number"])
    assert [item.reward for item in found] == [1, None, None, None, 1]
    assert "does not apply to 3 rows: row 2, row 3, row 4." in capsys.readouterr().err


def test_the_row_that_switches_a_file_to_decimal_commas_is_named(capsys):
    rows = [{"prompt": "a", "answer": label} for label in ("3", "0,5")]
    assert rewards(["3", "0.5"], rows=rows, reward_funcs=["final_number"]) == [1, 1]
    assert "decimal commas, as row 2 has '0,5'" in capsys.readouterr().err


def test_a_dotted_answer_column_reaches_inside():
    rows = [{"prompt": "a", "judge": {"truth": "4"}}, {"prompt": "b", "judge": '{"truth": 5}'}]
    assert rewards(["4", "4"], rows=rows, reward_funcs=["final_number"], answer_column="judge.truth") == [
        1,
        0,
    ]


def test_math_answer_compares_latex_sets_and_intervals():
    pytest.importorskip("math_verify")
    cases = [
        (r"2\sqrt{3}", r"So \boxed{\sqrt{12}}.", 1),
        (r"2\sqrt{3}", r"\boxed{2}", 0),
        (r"2\sqrt{3}", r"<answer>2\sqrt3</answer>", 1),
        (r"\{1, 2\}", r"\boxed{\{2, 1\}}", 1),
        ("[0, 1)", r"\boxed{[0, 1]}", 0),
        ("[0, 1)", r"It is $[0, 1)$", 1),
        ("We add 3 and 4.\n#### 7", "The answer is 7.", 1),
        (r"2\sqrt{3}", r"The side is 2\sqrt{3} metres long.", 1),
        ("2", r"The side is 2\sqrt{3}.", 0),
        ("7", "No idea at all", 0),
    ]
    rows = [{"prompt": "a", "answer": label} for label, _, _ in cases]
    assert rewards([case[1] for case in cases], rows=rows, reward_funcs=["math_answer"]) == [
        c[2] for c in cases
    ]


@pytest.mark.parametrize(
    ("label", "text", "right"),
    [
        *(
            ("7", text, 1)
            for text in ("7", "Answer: 7", "**7**", "**Answer:** 7.", "一共是7。", "Итого 7", "$7$")
        ),
        *(
            ("7", f"{first} No: {last}", 1)
            for first in (r"\boxed{8}.", "<answer>8</answer>")
            for last in MARKED
        ),
        *(("7", f"{first} No: {last}", 0) for first in MARKED[:2] for last in WITHDRAWN),
        ("7", r"It goes in \boxed{}: 7", 1),
        ("2.5e7", r"\boxed{2.5 \times 10^{7}}", 1),
        (2e-05, r"\boxed{0.00002}", 1),
        ("6000000", r"\boxed{6E+6}", 1),
        ("0.0000001", r"\boxed{0.0000003}", 0),
        ("1e-30", "2e-30", 0),
        ("0", "1e-12", 0),
        (r"\frac{1}{3}", "0.333333", 0),
        ("1" * 120, "1" * 119 + "2", 0),
        ("2", "It is 2 million.", 0),
        ("2", r"\boxed{2 \text{ million}}", 0),
        ("5", "It is minus 5", 0),
        ("1", r"\boxed{(x, 1)}", 0),
    ],
)
def test_math_answer_and_final_number_agree(label, text, right):
    pytest.importorskip("math_verify")
    (found,) = score(
        [text], rows=[{"prompt": "a", "answer": label}], reward_funcs=["final_number", "math_answer"]
    )
    assert found.parts == {"final_number": right, "math_answer": right}


@pytest.mark.parametrize(
    ("label", "text", "right"),
    [
        ("state", r"\boxed{taste}", 0),
        ("BCA", r"\boxed{ABC}", 0),
        ("no", r"\boxed{\text{on}}", 0),
        ("(state, 1)", r"\boxed{(taste, 1)}", 0),
        ("1, state", r"\boxed{1, taste}", 0),
        ("(state, 0.5)", r"\boxed{(state, \frac12)}", 1),
        *(
            ("state", text, 1)
            for text in (r"\boxed{\text{State}}", "The answer is state.", "It is **state**.")
        ),
        ("no solution", "Answer: No solution", 1),
        ("B", r"\boxed{\text{B}}", 1),
        ("B", r"\boxed{(B)}", 1),
        ("2ab", r"\boxed{2ba}", 1),
        ("2ab", r"\boxed{2}", 0),
        ("x + 1", "**1 + x**", 1),
        (r"\frac{\sqrt2}{2}", r"答案是\frac{1}{\sqrt{2}}。", 1),
        (r"\frac{1}{3^{40}}", r"\boxed{\frac{1}{3^{41}}}", 0),
        (r"\frac{1}{200!}", r"\boxed{\frac{1}{201!}}", 0),
        (r"\frac{1}{2^{99}}", r"\boxed{2^{-99}}", 1),
        ("(1e-9, 2)", r"\boxed{(0.000000001, 2)}", 1),
        ("(1e-9, 2)", r"\boxed{(0.000000003, 2)}", 0),
        ("0.0000001x", r"\boxed{0.0000003x}", 0),
        ("0.5x", r"\boxed{\frac{x}{2}}", 1),
        (r"\sqrt{2}", r"\boxed{1.41421356}", 0),
        (r"1 + \sqrt{2}", r"\boxed{\sqrt{3 + 2\sqrt{2}}}", 1),
        (r"2\sqrt{3}", r"\boxed{\sqrt{12} \text{ cm}}", 1),
        (r"\sqrt{3}", r"\boxed{\sqrt{3}}, or rather \boxed{\sqrt{5}}", 0),
        (r"\sqrt{3}", r"\boxed{\sqrt{3}}, or rather \boxed{\sqrt{3}", 0),
        ("1024", r"So we get $2^{10}$.", 1),
        ("x = 3", "It is 3.", 1),
        ("x^2 + y^2 = 1", r"\boxed{x + y = 1}", 0),
        ("x^2 + y^2 = 1", r"\boxed{y^2 + x^2 = 1}", 1),
        (r"(-\infty, 0.5]", r"\boxed{\left(-\infty, \frac{1}{2}\right]}", 1),
        (r"\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}", r"\boxed{\begin{pmatrix}1/2\\2\end{pmatrix}}", 1),
    ],
)
def test_math_answer_compares_exactly(label, text, right):
    pytest.importorskip("math_verify")
    assert rewards([text], rows=[{"prompt": "a", "answer": label}], reward_funcs=["math_answer"]) == [right]


TEXTS = [
    "<think>a</think>\\boxed{4}",
    "<think>\\boxed{4}",
    "b <think>a</think>4",
    "<think><think></think>$4$",
]


def test_trls_names_give_trls_scores():
    pytest.importorskip("math_verify")
    theirs = pytest.importorskip("trl.rewards")
    texts = [*TEXTS, "a" * 1100, "a" * 2000]
    rows = [{"prompt": "a", "solution": "Hence $\\boxed{4}$."}] * len(texts)
    arguments = {
        "completions": [[{"role": "assistant", "content": text}] for text in texts],
        "completion_ids": [list(text.encode()) for text in texts],
        "solution": [row["solution"] for row in rows],
    }
    for name in ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward"):
        wanted = getattr(theirs, name)(**arguments)
        if name == "accuracy_reward":  # TRL's also pays for an answer in a thought that never closed
            wanted[1] = 0.0
        assert rewards(texts, rows=rows, reward_funcs=[f"trl.rewards.{name}"]) == wanted
    overlong = theirs.get_soft_overlong_punishment(1280, 256)(**arguments)
    assert rewards(texts, rows=rows, reward_funcs=["get_soft_overlong_punishment"]) == overlong


def test_open_r1s_format_rewards():
    texts = ["<think>\na\n</think>\n<answer>\nb\n</answer>", "<think>\na\n</think>\nb", "b"]
    assert rewards(texts, reward_funcs=["format"]) == [1, 0, 0]
    assert rewards(texts, reward_funcs=["tag_count"]) == [1, 0.5, 0]


def test_dotted_paths_name_a_file_or_a_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "lab_rewards").mkdir()
    for file in ("marks.py", "lab_rewards/sizes.py"):
        (tmp_path / file).write_text(
            "def size(completions):\n    return [len(text) for text in completions]\n"
        )
    config = load_config(GRPOConfig, ["reward_funcs=marks.size,lab_rewards.sizes.size"])
    assert config.reward_funcs == ["marks.py:size", "lab_rewards.sizes.size"]
    assert rewards(["ab"], reward_funcs=config.reward_funcs) == [4]
    with pytest.raises(UserError, match=r"'style' is not a reward.*'lenght' is not a reward. Did you mean"):
        rewards([], reward_funcs=["style", "lenght"])


def test_trainer_state_has_the_fields_of_transformers(tmp_path):
    state = TrainerState()
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"ste')
    state.begin(GRPOConfig(max_steps=10, output_dir=tmp_path), total_steps=10, epoch_steps=4)
    state.global_step = 6
    assert (state.epoch, state.num_train_epochs, state.log_history) == (1.5, 3, [{"step": 1}])
    theirs = pytest.importorskip("transformers").TrainerState
    assert [name for name in theirs.__dataclass_fields__ if not hasattr(state, name)] == []
