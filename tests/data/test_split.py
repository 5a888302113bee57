"""A prompt's side of a split follows from its text and `data_seed` alone."""

import hashlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minirlhf.config import DPOConfig, EvalConfig, GRPOConfig, SFTConfig
from minirlhf.data.digests import prompt_digests, shown_in
from minirlhf.data.rows import as_rows
from minirlhf.data.split import split_rows
from minirlhf.errors import UserError

QUESTIONS = [f"What is {number} + 1?" for number in range(200)]


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


# Each stage's ways to write a question and an answer.
FORMS = [
    (GRPOConfig, lambda q, a: {"prompt": q, "answer": a}),
    (GRPOConfig, lambda q, a: {"Prompt": [{"role": "system", "content": "Be brief."}, *chat(q)]}),
    (GRPOConfig, lambda q, a: {"prompt": f"<|im_start|>user\n{q}<|im_end|>\n<|im_start|>assistant\n"}),
    (EvalConfig, lambda q, a: {"prompt": f" {q}\r\n", "id": a}),
    (SFTConfig, lambda q, a: {"prompt": q, "completion": a}),
    (SFTConfig, lambda q, a: {"messages": chat(q, a)}),
    (SFTConfig, lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]}),
    (SFTConfig, lambda q, a: {"instruction": q[:7], "input": q[8:], "output": a}),
    (SFTConfig, lambda q, a: {"text": f"Below is a task.\n### Instruction:\n{q}\n\n### Response:\n{a}"}),
    (SFTConfig, lambda q, a: {"text": f"<s>[INST] {q} [/INST] {a}</s>"}),
    (DPOConfig, lambda q, a: {"prompt": q, "chosen": a, "rejected": "no"}),
    (DPOConfig, lambda q, a: {"chosen": chat(q, a), "rejected": chat(q, "no")}),
    (
        DPOConfig,
        lambda q, a: {side: f"\n\nHuman: {q}\n\nAssistant: {side} {a}" for side in ("chosen", "rejected")},
    ),
]


def held_out(questions, form=FORMS[0], **keys):
    cls, write = form
    rows = as_rows(write(question, f"answer {at}") for at, question in enumerate(questions))
    return {questions[row.position - 1] for row in split_rows(rows, cls(test_size=0.25, **keys))[1]}


@pytest.mark.parametrize("form", FORMS)
def test_the_side_is_the_same_in_any_order_stage_form_and_seed(form):
    expected = held_out(QUESTIONS)
    assert 35 < len(expected) < 65
    assert held_out(QUESTIONS[::-1] + QUESTIONS[:50], form, seed=7) == expected
    assert held_out(QUESTIONS[::3], form) == expected & set(QUESTIONS[::3])


def test_a_template_of_the_users_own_is_no_part_of_the_prompt():
    form = (SFTConfig, lambda q, a: {"text": f"Q: {q}\nA: {a}"})
    assert held_out(QUESTIONS, form, prompt_template="Q: {prompt}\nA:") == held_out(QUESTIONS)
    choices = [f"{question}\nA: one\nB: two" for question in QUESTIONS]  # they hold the template's end
    for each in (form, FORMS[0], (GRPOConfig, lambda q, a: {"prompt": f"Q: {q}\nA:"})):
        assert held_out(choices, each, prompt_template="Q: {prompt}\nA:") == held_out(choices)


def test_data_seed_picks_another_split_and_the_order():
    assert held_out(QUESTIONS, data_seed=1) == held_out(QUESTIONS, data_seed=1, seed=2) != held_out(QUESTIONS)
    orders = [
        next(config.rows_taken(50, config.sizes(1), range(1)))
        for config in (SFTConfig(seed=1), SFTConfig(seed=2, data_seed=1), SFTConfig(seed=2))
    ]
    assert orders[0] == orders[1] != orders[2]


def test_the_digest_that_adapters_store_never_changes():
    [digest] = prompt_digests(as_rows([{"prompt": "Why  not?"}]), GRPOConfig())
    assert digest == hashlib.sha256(b'[["Why not?"], []]').digest()[:8]


def test_a_chat_shows_the_prompt_of_each_of_its_answers():
    shown = shown_in(as_rows([{"messages": chat("a", "1", "b", "2")}]), SFTConfig())
    asked = prompt_digests(as_rows({"prompt": p} for p in ("a", chat("a", "x", "b"), "b")), GRPOConfig())
    assert [digest in shown for digest in asked] == [True, True, False]


@pytest.mark.parametrize(
    ("write", "keys"),
    [
        (lambda q, a: {"system": q, "prompt": "Answer that."}, {}),
        (lambda q, a: {"prompt": f"{q}\n### Instruction:\nAnswer that.\n### Response:\n"}, {}),
        (lambda q, a: {"secret": q, "prompt": "Guess."}, {"environment_factory": "game.py:Game"}),
    ],
)
def test_rows_that_all_ask_one_thing_are_told_apart_by_their_setting(write, keys):
    assert 35 < len(held_out(QUESTIONS, (GRPOConfig, write), **keys)) < 65


@given(
    st.lists(st.sampled_from("abcdefgh"), min_size=2).filter(lambda prompts: len(set(prompts)) > 1),
    st.floats(0.001, 0.999),
    st.sampled_from([None, 1]),
)
def test_no_row_is_lost_no_prompt_straddles_and_no_side_is_empty(prompts, test_size, version):
    rows = as_rows({"prompt": prompt, "id": at} for at, prompt in enumerate(prompts))
    train, test = split_rows(rows, GRPOConfig(test_size=test_size, data_version=version))
    assert train and test
    assert not {row["prompt"] for row in train} & {row["prompt"] for row in test}
    assert sorted(train + test, key=lambda row: row["id"]) == rows


def test_the_first_release_split_by_position_and_seed():
    order = sorted(range(200), key=lambda at: hashlib.sha256(f"3 {at}".encode()).digest())
    assert held_out(QUESTIONS, data_version=1, seed=3, data_seed=9) == {QUESTIONS[at] for at in order[:50]}


def test_one_prompt_cannot_be_split_unless_nothing_is_asked():
    rows = as_rows([{"prompt": "a"}] * 3)
    assert split_rows(rows, GRPOConfig()) == (rows, [])
    with pytest.raises(UserError, match="test_size needs 2 or more different prompts"):
        split_rows(rows, GRPOConfig(test_size=0.5))
