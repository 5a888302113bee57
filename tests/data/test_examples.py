import pytest
from hypothesis import given
from hypothesis import strategies as st

from minirlhf.config import DPOConfig, GRPOConfig, SFTConfig
from minirlhf.data.examples import encode_dpo, encode_prompts, encode_sft
from minirlhf.data.rows import as_rows, read_rows
from minirlhf.data.split import _row_key as row_key
from minirlhf.errors import UserError
from tests.data.chat_models import PIECES, REAL, STYLES, chat, format_of, marked, reference_of, text_of

WRAPPED = "### Instruction:\nWhy?\n\n### Response:\n"
RENDERED = "<s><|user|>\nWhy?\n<|assistant|>\n"


def sft(name, *rows, template=None, **settings):
    rows = as_rows(rows)
    format = format_of(name, rows, prompt_template=template)
    return format, encode_sft(rows, format, SFTConfig(**settings))


@pytest.mark.parametrize(
    ("name", "row", "settings", "expected"),
    [
        ("plain", {"text": WRAPPED + "So."}, {}, f"<s>{WRAPPED}«So.</s>»"),
        ("plain", {"TEXT": f"<s>{WRAPPED}So.</s></s>\n"}, {}, f"<s>{WRAPPED}«So.</s>»"),
        ("plain", {"text": f"{WRAPPED}A\n{WRAPPED}B"}, {}, f"<s>{WRAPPED}A\n{WRAPPED}«B</s>»"),
        ("plain", {"text": WRAPPED + "So."}, {"completion_only_loss": False}, f"<s>«{WRAPPED}So.</s>»"),
        ("plain", {"text": "Q => A"}, {"response_template": "=>"}, "<s>Q =>« A</s>»"),
        ("plain", {"text": "Q: a\nA: b"}, {"template": "Q: {prompt}\nA:"}, "<s>Q: a\nA:« b</s>»"),
        ("plain", {"text": "a\nb\nc"}, {"template": "{prompt}\n"}, "<s>a\n«b\nc</s>»"),
        ("plain", {"text": "Q: a\nb\nc"}, {"template": "Q: {prompt}\n"}, "<s>Q: a\n«b\nc</s>»"),
        ("plain", {"text": "Prose."}, {}, "<s>«Prose.</s>»"),
        ("plain", {"prompt": "Why?", "completion": "So."}, {}, RENDERED + "«So.</s>»"),
        ("plain", {"q": "Why?", "completion": 42}, {"prompt_column": "q"}, RENDERED + "«42</s>»"),
        ("plain", {"prompt": chat("Why?"), "completion": chat("", "So.")[1:]}, {}, RENDERED + "«So.</s>»"),
        ("plain", {"prompt": chat("Why?", "As"), "completion": " so."}, {}, RENDERED + "As« so.</s>»"),
        ("plain", {"messages": chat("Why?", "So.</s>"), "text": None}, {}, RENDERED + "«So.</s>»"),
        (
            "plain",
            {"messages": chat("Why?", "A", "b", "C")},
            {},
            RENDERED + "«A</s>»\n<|user|>\nb\n<|assistant|>\n«C</s>»",
        ),
        (
            "plain",
            {"messages": chat("Why?", "A") + chat("", "B")[1:]},
            {},
            RENDERED + "«A</s>»\n<|assistant|>\n«B</s>»",
        ),
        (
            "plain",
            {"prompt": chat("Why?", "A", "b"), "completion": "C"},
            {},
            RENDERED + "A</s>\n<|user|>\nb\n<|assistant|>\n«C</s>»",
        ),
        ("base", {"prompt": "1+1=", "completion": "2"}, {}, "<s>1+1=«2</s>»"),
        ("base", {"messages": chat("a", "b")}, {"template": "Q {prompt} A"}, "<s>Q a A«b</s>»"),
        ("base", {"instruction": "Why?", "input": "", "output": "So."}, {}, f"<s>{WRAPPED}«So.</s>»"),
        (
            "base",
            {"instruction": "a", "input": "b", "output": "c"},
            {},
            "<s>### Instruction:\na\n\n### Input:\nb\n\n### Response:\n«c</s>»",
        ),
        ("base", {"instruction": "a", "input": "b", "output": "c"}, {"template": ""}, "<s>a\n\nb«c</s>»"),
        (
            "opening",
            {"messages": chat("a", "<think>hm</think>b")},
            {},
            "<s><|user|>a<|assistant|><think>«hm</think>b</s>»",
        ),
        (
            "thinking",
            {"messages": chat("a", "b"), "chat_template_kwargs": {"enable_thinking": False}},
            {},
            "<s><|user|>\na</s>\n<|assistant|>\n<think></think>«b</s>»",
        ),
    ],
)
def test_what_is_trained(name, row, settings, expected):
    format, examples = sft(name, row, **settings)
    assert [marked(format, example) for example in examples] == [expected]


def test_a_template_that_rewrites_earlier_turns_gives_an_example_a_turn():
    row = {"messages": chat("a", "b", "c", "d", system="S")}
    format, examples = sft("moving", row)
    assert [marked(format, example) for example in examples] == [
        "<s>[Q] S: a[/Q]« b</s>»",
        "<s>[Q] a[/Q] b</s>[Q] S: c[/Q]« d</s>»",
    ]
    assert len(sft("moving", {"messages": chat("a", "b", "c", "d")})[1]) == 1
    # One turn that is too long takes the row's other turns with it.
    short = {"messages": chat("a", "b")}
    assert [e.row for e in sft("moving", row, short, max_length=len(examples[0].ids))[1]] == [short]


@pytest.mark.parametrize("name", [*REAL, PIECES, *STYLES])
@pytest.mark.parametrize("system", [None, "Be brief."])
def test_every_answer_is_trained_once_after_its_generation_ids(name, system):
    messages = chat("One?", "<think>hm</think>1", "Two?", "\nTwo é", "Three?", "3.", system=system)
    format, examples = sft(name, {"messages": messages})
    starts = [
        example.ids[:i]
        for example in examples
        for i in range(1, len(example.ids))
        if example.trained[i] and not example.trained[i - 1]
    ]
    turns = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    assert starts == [format.encode(messages[:i], "") for i in turns]
    trained = [i for example in examples for i, on in zip(example.ids, example.trained) if on]
    assert trained.count(format.tokenizer.eos_id) == 3
    assert "hm</think>1" in text_of(format, trained)


@pytest.mark.parametrize("name", REAL[1:])  # SmolLM2's template knows no tools
def test_a_chat_with_a_tool_call_has_the_references_ids(name):
    call = {"id": "abcdefghi", "function": {"name": "add", "arguments": {"a": 1}}}
    messages = chat("Add.", "", "", "It is 2.")
    messages[1]["tool_calls"] = [call]
    messages[2] = {"role": "tool", "content": "2", "tool_call_id": "abcdefghi"}
    tools = [{"type": "function", "function": {"name": "add", "description": "Adds", "parameters": {}}}]
    _, [example] = sft(name, {"messages": messages, "tools": tools})
    expected = reference_of(name).apply_chat_template(messages, tools=tools, return_dict=False)
    assert example.ids == expected


@pytest.mark.parametrize("name", REAL)
@pytest.mark.slow
def test_real_rows_are_tokenized_as_whole_texts(name, shared):
    reference = reference_of(name)
    rows = read_rows(shared / "biorlhf" / "kmp_sft_final.json")
    format = format_of(name, rows)
    examples = encode_sft(rows, format, SFTConfig())
    assert len({row_key(row, SFTConfig()) for row in rows}) == len(examples) - 96
    for example in examples:
        text = example.row["text"]
        assert example.ids == [*reference.encode(text), reference.eos_token_id]
        question = text.removeprefix("### Instruction:\n").partition("\n\n### Response:")[0]
        assert example.ids[: example.trained.index(True)] == format.encode(question, "")
    rows = read_rows(shared / "biorlhf" / "kmp_dpo_preferences.json")
    for row, pair in zip(rows, encode_dpo(rows, format, DPOConfig()), strict=True):
        for ids, text in ((pair.chosen, row["chosen"]), (pair.rejected, row["rejected"])):
            assert pair.prompt + ids == [*reference.encode(row["prompt"] + text), reference.eos_token_id]
    rows = read_rows(shared / "biorlhf" / "grpo_train.jsonl")
    chats = [chat(row["prompt"]) for row in rows]
    expected = reference.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    assert [prompt.ids for prompt in encode_prompts(rows, format_of(name), GRPOConfig())] == expected


@pytest.mark.parametrize("name", [PIECES, "plain"])
def test_rows_are_tokenized_as_whole_texts(name):
    reference, answers = reference_of(name), ["So.", "  In the end,\n\nit is 3 × 4."]
    format, examples = sft(name, *({"text": WRAPPED + answer} for answer in answers))
    for example, answer in zip(examples, answers, strict=True):
        assert example.ids == [*reference.encode(WRAPPED + answer), reference.eos_token_id]
    rows = as_rows([{"prompt": WRAPPED, "chosen": answers[0], "rejected": answers[1]}])
    [pair] = encode_dpo(rows, format, DPOConfig())
    assert [pair.prompt + pair.chosen, pair.prompt + pair.rejected] == [example.ids for example in examples]


@pytest.mark.parametrize("name", ["base", *REAL, PIECES])
def test_the_prompts_ids_win_where_a_token_would_span_the_boundary(name):
    format, [example] = sft(name, {"prompt": "Say t", "completion": "he end"}, template="{prompt}")
    prompt = format.encode("Say t", "")
    assert format.encode("Say the end", "")[: len(prompt)] != prompt
    assert example.ids[: example.trained.index(True)] == prompt
    assert format.tokenizer.decode(example.ids) == "Say the end"


def test_long_rows_are_left_out_whole_and_reported(capsys):
    rows = [{"prompt": "x" * size, "completion": "y"} for size in (1, 7, 8, 9, 10, 20)]
    _, examples = sft("base", *rows, max_length=10)
    assert [len(example.ids) for example in examples] == [4, 10]
    report = "4 of 6 rows left out, longer than max_length=10 tokens: row 3, row 4, row 5 and 1 more."
    assert f"{report} Set max_length to 23 to keep them." in capsys.readouterr().err
    with pytest.raises(UserError, match=r"No rows to use.*max_length to 23"):
        sft("base", *rows, max_length=3)
    prompts = encode_prompts(as_rows(rows), format_of("base"), GRPOConfig(max_prompt_length=8))
    assert [prompt.prompt for prompt in prompts] == ["x", "x" * 7]
    assert "max_prompt_length to 21" in capsys.readouterr().err


def test_long_pairs_are_left_out_by_either_limit(capsys):
    sizes = [(3, 3), (4, 1), (1, 6)]
    rows = as_rows([{"prompt": "x" * p, "chosen": "y", "rejected": "z" * r} for p, r in sizes])
    pairs = encode_dpo(rows, format_of("base"), DPOConfig(max_length=8, max_prompt_length=4))
    assert [pair.row for pair in pairs] == rows[:1]
    report = capsys.readouterr().err
    assert "max_prompt_length=4 tokens: row 2." in report and "max_length=8 tokens: row 3." in report


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "Prose."}, "every token of them is trained"),
        ({"messages": chat("a", "b", "c")}, "turns after the last answer"),
    ],
)
def test_surprises_are_announced(row, message, capsys):
    sft("plain", row)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"question": "a", "answer": "b"}, {}, "This row has: question, answer"),
        ({"text": "Prose."}, {"response_template": "=>"}, "lacks '=>'"),
        ({"text": "Prose."}, {"template": "Q: {prompt}\nA:"}, "lacks"),
        ({"text": " "}, {}, "empty"),
        ({"text": chat("a", "b")}, {}, "must be text"),
        ({"messages": "hi"}, {}, "list of messages"),
        ({"messages": chat("a")}, {}, "no assistant turn"),
        ({"prompt": "a", "completion": True}, {}, "'completion' must be text"),
    ],
)
def test_a_bad_sft_row_is_named(row, settings, message):
    with pytest.raises(UserError, match=f"row 1: .*{message}"):
        sft("plain", row, **settings)


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "Why?", "chosen": "So.", "rejected": "Sad.</s>"}, RENDERED),
        ({"prompt": chat("Why?"), "chosen": chat("", "So.")[1:], "rejected": "Sad."}, RENDERED),
        ({"chosen": chat("Why?", "So."), "rejected": chat("Why?", "Sad.")}, RENDERED),
        ({"prompt": "Why?", "chosen": chat("Why?", "So."), "rejected": chat("Why?", "Sad.")}, RENDERED),
        ({"prompt": WRAPPED, "chosen": "So.", "rejected": "Sad."}, "<s>" + WRAPPED),
        ({"chosen": WRAPPED + "So.", "rejected": WRAPPED + "Sad."}, "<s>" + WRAPPED),
        ({"chosen": "Human: Why?\nSo.", "rejected": "Human: Why?\nSad."}, "<s>Human: Why?\n"),
    ],
)
def test_the_forms_of_a_pair(row, prompt):
    rows = as_rows([row])
    format = format_of("plain", rows)
    [pair] = encode_dpo(rows, format, DPOConfig())
    texts = [text_of(format, ids) for ids in (pair.prompt, pair.chosen, pair.rejected)]
    assert texts == [prompt, "So.</s>", "Sad.</s>"]


def test_an_implicit_prompt_ends_between_words():
    format = format_of("base")
    rows = as_rows([{"chosen": "The sky is blue", "rejected": "The sky is black"}])
    [pair] = encode_dpo(rows, format, DPOConfig())
    assert (text_of(format, pair.prompt), text_of(format, pair.chosen)) == ("<s>The sky is", " blue</s>")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "chosen": "b"}, "no column 'rejected'"),
        ({"question": "a", "chosen": "b", "rejected": "c"}, "prompt_column"),
        ({"question": "a", "chosen": "The b", "rejected": "The c"}, "prompt_column"),
        ({"prompt": "", "chosen": "The b", "rejected": "The c"}, "prompt is empty"),
        ({"chosen": chat("a", "b"), "rejected": chat("x", "c")}, "differ in that turn alone"),
        ({"chosen": chat("a"), "rejected": chat("a")}, "end with an assistant turn"),
    ],
)
def test_a_bad_pair_is_named(row, message):
    with pytest.raises(UserError, match=f"row 1.*{message}"):
        encode_dpo(as_rows([row]), format_of("plain"), DPOConfig())


def test_duplicates_are_judged_by_the_columns_trained_on():
    row = {"prompt": "a", "completion": "b", "chosen": "c", "rejected": "d", "id": 1}
    changes = {"id": 2, "prompt": "x", "completion": "x", "rejected": "x"}
    first, *others = as_rows([row] + [row | {name: value} for name, value in changes.items()])
    for config, same in [
        (SFTConfig(), [True, False, False, True]),
        (DPOConfig(), [True, False, True, False]),
        (GRPOConfig(), [True, False, True, True]),
    ]:
        assert [row_key(other, config) == row_key(first, config) for other in others] == same


TEXTS = st.lists(st.sampled_from(["a", " ", "\n", "</s>", "<s>", "é", WRAPPED]), max_size=4).map("".join)
MESSAGES = st.lists(
    st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant", "system"]), "content": TEXTS}),
    max_size=4,
)
VALUES = TEXTS | MESSAGES | st.none() | st.integers() | st.dictionaries(TEXTS, TEXTS, max_size=1)
FORMS = [("text",), ("messages",), ("prompt", "completion"), ("instruction", "input", "output")]
FORMS += [("chosen", "rejected"), ("prompt", "chosen", "rejected")]


@pytest.mark.parametrize("columns", FORMS)
@given(name=st.sampled_from(["base", *STYLES]), answers_only=st.booleans(), data=st.data())
@pytest.mark.slow
def test_any_row_gives_sound_ids_or_a_message(columns, name, answers_only, data):
    rows = as_rows([{column: data.draw(VALUES) for column in columns}])
    format = format_of(name, rows)
    try:
        if "chosen" in columns:
            [pair] = encode_dpo(rows, format, DPOConfig())
            prompt, answers = pair.prompt, [pair.chosen, pair.rejected]
        else:
            examples = encode_sft(rows, format, SFTConfig(completion_only_loss=answers_only))
            assert all(len(e.ids) == len(e.trained) and e.trained[-1] > e.trained[0] for e in examples)
            prompt, answers = (
                examples[0].ids,
                [[i for i, on in zip(e.ids, e.trained) if on] for e in examples],
            )
    except UserError as error:
        assert "row 1" in str(error)
        return
    assert prompt[0] == 1 and prompt[1:2] != [1]
    assert all(answer[-1] == 2 for answer in answers)
    assert "chosen" not in columns or all(answer[-2:] != [2, 2] for answer in answers)
