"""Every published form of a row gives the same chat, and nothing in it vanishes or is trained unasked."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minirlhf.config import DPOConfig, GRPOConfig, SFTConfig
from minirlhf.data.examples import encode_dpo, encode_prompts, encode_sft
from minirlhf.data.messages import as_messages
from minirlhf.data.rows import as_rows, read_rows
from minirlhf.data.split import _row_key as row_key
from minirlhf.errors import UserError
from tests.data.chat_models import PUBLISHED, chat, format_of, marked, text_of, trained_text

SHAREGPT = {"system": "system", "user": "human", "assistant": "gpt", "tool": "observation"}


def tool(name, **types):
    parameters = {"type": "object", "properties": {key: {"type": kind} for key, kind in types.items()}}
    return {
        "type": "function",
        "function": {"name": name, "description": "Finds it", "parameters": parameters},
    }


def call(name, **arguments):
    calls = [{"type": "function", "function": {"name": name, "arguments": arguments}}]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def shown_pair(row, name="plain", **keys):
    format = format_of(name)
    [pair] = encode_dpo(as_rows([row]), format, DPOConfig(**keys))
    return [text_of(format, ids) for ids in (pair.prompt, pair.chosen, pair.rejected)]


def sharegpt(turn):
    if "tool_calls" in turn:
        return {"from": "function_call", "value": json.dumps(turn["tool_calls"][0]["function"])}
    return {"from": SHAREGPT[turn["role"]], "value": inline(turn)["content"]}


def inline(turn):
    if "reasoning_content" not in turn:
        return turn
    return {
        "role": "assistant",
        "content": f"<think>\n{turn['reasoning_content']}\n</think>\n\n{turn['content']}",
    }


def openai(turn):
    if "tool_calls" in turn:
        function = turn["tool_calls"][0]["function"]
        function = function | {"arguments": json.dumps(function["arguments"])}
        return {"role": "assistant", "content": None, "tool_calls": [{"id": "call_7", "function": function}]}
    if turn["role"] == "tool":
        return turn | {"tool_call_id": "call_7"}
    return turn | {"role": "developer"} if turn["role"] == "system" else turn


def openai_functions(turn):
    if "tool_calls" in turn:
        return {"role": "assistant", "function_call": openai(turn)["tool_calls"][0]["function"]}
    return turn | {"role": "function"} if turn["role"] == "tool" else turn


def swift(turn):
    if "tool_calls" in turn:
        return {"role": "tool_call", "content": sharegpt(turn)["value"]}
    return turn | {"role": "tool_response"} if turn["role"] == "tool" else inline(turn)


def in_parts(turn):
    if "tool_calls" in turn:
        return {"role": "assistant", "content": [{"type": "tool_call", "value": sharegpt(turn)["value"]}]}
    thinking = (
        [{"type": "reasoning", "value": turn["reasoning_content"]}] if "reasoning_content" in turn else []
    )
    halves = [
        {"type": "text", "value": turn["content"][:2]},
        {"type": "input_text", "text": turn["content"][2:]},
    ]
    return {"role": turn["role"], "content": thinking + halves}


def forms_of(messages, tools):
    """Yields one chat as the rows of each publisher, with the keys that a config needs for it."""
    functions = [schema["function"] for schema in tools]
    system = messages[0]["content"] if messages[0]["role"] == "system" else ""
    turns = messages[bool(system) :]
    yield {"messages": messages, "tools": tools}, {}
    yield {"messages": json.dumps(messages), "tools": json.dumps(tools, indent=2)}, {}
    yield {"messages": [*map(openai, messages)], "tools": [*map(json.dumps, tools)]}, {}
    yield {"messages": [*map(openai_functions, messages)], "functions": functions}, {}
    yield {"messages": [*map(swift, messages)], "tools": json.dumps(tools)}, {}
    yield {"messages": [*map(in_parts, messages)], "tools": tools}, {}
    yield {"conversations": [*map(sharegpt, turns)], "system": system, "tools": json.dumps(functions)}, {}
    yield {"prompt": messages[: 1 + bool(system)], "completion": turns[1:], "tools": tools}, {}
    if not tools:
        *history, question, answer = (inline(turn)["content"] for turn in turns)
        context = {"system": system, "history": [history[at : at + 2] for at in range(0, len(history), 2)]}
        yield {"instruction": question, "input": "", "output": answer, **context}, {}
        yield {"query": question, "response": answer, **context}, {}
        keys = {"prompt_column": "info.question", "completion_column": "info.answer"}
        yield {"info": {"question": question, "answer": answer}, **context}, keys


@st.composite
def chats(draw):
    """A chat, its tools, and all its texts, no two of which are alike."""
    texts, numbers = [], itertools.count()

    def text():
        texts.append(f"w{next(numbers)}{draw(st.text('aé 7{<', max_size=4))}z")
        return texts[-1]

    messages, tools = [], []
    if draw(st.booleans()):
        messages.append({"role": "system", "content": text()})
    for _ in range(draw(st.integers(1, 3))):
        messages.append({"role": "user", "content": text()})
        if draw(st.booleans()):
            tools = [tool("look_up", word="string")]
            messages += [call("look_up", word=text()), {"role": "tool", "content": text()}]
        thinking = {"reasoning_content": text()} if draw(st.booleans()) else {}
        messages.append({"role": "assistant", "content": text(), **thinking})
    return messages, tools, texts


@pytest.mark.parametrize("name", ["plain", *PUBLISHED])
@settings(max_examples=8)
@given(chats())
@pytest.mark.slow
def test_all_forms_of_a_chat_give_the_same_ids_and_show_every_text(name, drawn):
    messages, tools, texts = drawn
    if name.startswith("deepseek") and tools:  # it shows calls, but has no place for their schemas
        tools = []
    format = format_of(name)
    results = []
    for row, keys in forms_of(messages, tools):
        if "history" in row and any("tool_calls" in turn for turn in messages):
            continue
        examples = encode_sft(as_rows([row]), format, SFTConfig(max_length=10_000, **keys))
        results.append([(example.ids, example.trained) for example in examples])
    assert all(result == results[0] for result in results)

    shown = "".join(text_of(format, ids) for ids, _ in results[0])
    trained = "".join(text_of(format, [*itertools.compress(ids, mask)]) for ids, mask in results[0])
    answers = json.dumps([turn for turn in messages if turn["role"] == "assistant"], ensure_ascii=False)
    for text in texts:
        assert text in shown
        assert trained.count(text) == (text in answers)
    assert as_messages(as_messages(messages, ""), "") == as_messages(messages, "")


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("Where?"), "chosen": "It is north.", "rejected": "It is south."},
        {"instruction": "Where?", "input": "", "chosen": "It is north.", "rejected": "It is south."},
        {"messages": chat("Where?", "It is north."), "rejected_response": "It is south."},
        {"messages": chat("Where?", "It is north."), "rejected_messages": chat("Where?", "It is south.")},
        {"query": "Where?", "response": "It is north.", "rejected_response": "It is south."},
        {
            "conversations": [{"from": "human", "value": "Where?"}],
            "chosen": {"from": "gpt", "value": "It is north."},
            "rejected": {"from": "gpt", "value": "It is south."},
        },
        {
            "input": {"messages": chat("Where?")},
            "preferred_output": chat("", "It is north.")[1:],
            "non_preferred_output": chat("", "It is south.")[1:],
        },
        {
            "prompt": "Where?",
            "messages": chat("Where?", "It is north."),
            "chosen": json.dumps(chat("Where?", "It is north.")),
            "rejected": json.dumps(chat("Where?", "It is south.")),
        },
    ],
)
def test_the_published_forms_of_a_pair(row, capsys):
    assert shown_pair(row) == ["<s><|user|>\nWhere?\n<|assistant|>\n", "It is north.</s>", "It is south.</s>"]
    assert capsys.readouterr().err == ""


def test_a_pairs_columns_can_be_named_and_alpacas_input_joins_its_prompt():
    row = {"instruction": "Spell it.", "input": "owl", "system": "S", "a": {"good": "o-w-l"}, "bad": "no"}
    texts = shown_pair(row, prompt_column="instruction", chosen_column="a.good", rejected_column="bad")
    assert texts == ["<s><|system|>\nS\n<|user|>\nSpell it.\n\nowl\n<|assistant|>\n", "o-w-l</s>", "no</s>"]
    with pytest.raises(UserError, match="set prompt_column to problem"):
        shown_pair({"problem": "Where?", "chosen": "It is north.", "rejected": "It is south."})


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "mistral", "plain"])
def test_only_the_assistants_turns_of_a_long_answer_are_scored(name):
    chosen = [call("depth", lake="Morar"), {"role": "tool", "content": "RESULT"}, *chat("", "Deep.")[1:]]
    row = {"prompt": chat("How deep?"), "chosen": chosen, "rejected": "Unknown.", "tools": [tool("depth")]}
    format = format_of(name)
    [pair] = encode_dpo(as_rows([row]), format, DPOConfig(max_length=5000))
    scored = text_of(format, [*itertools.compress(pair.chosen + pair.rejected, pair.scored)])
    assert all(text in scored for text in ("Morar", "Deep.", "Unknown."))
    assert "RESULT" in text_of(format, pair.chosen) and "RESULT" not in scored
    if name not in ("qwen3", "llama3_1"):  # there SFT has two examples, as the first turn's ids change
        row = {"prompt": row["prompt"], "completion": chosen, "tools": row["tools"]}
        [example] = encode_sft(as_rows([row]), format, SFTConfig(max_length=5000))
        assert example.ids == pair.prompt + pair.chosen
        assert example.trained[len(pair.prompt) :] == pair.scored[: len(pair.chosen)]


def test_alpacas_system_and_history_are_turns_in_its_own_template():
    row = {"instruction": "And now?", "output": "Dry.", "system": "Be brief.", "history": [["Then?", "Wet."]]}
    wrapped = "### Instruction:\n{}\n\n### Response:\n".format
    expected = f"<s>Be brief.\n\n{wrapped('Then?')}«Wet.</s>»\n\n{wrapped('And now?')}«Dry.</s>»"
    assert trained_text("plain", row) == trained_text("base", row) == [expected]


def test_a_prompt_takes_its_system_column_but_rewards_see_the_row_as_it_is(capsys):
    rows = as_rows([{"prompt": "Why?", "system": "S"}, {"messages": chat("Why?", "So.", system="S")}])
    format = format_of("plain")
    first, second = encode_prompts(rows, format, GRPOConfig())
    assert first.ids == second.ids == format.encode(chat("Why?", system="S"), "")
    assert first.prompt == "Why?" and first.row == {"prompt": "Why?", "system": "S"}
    assert "last assistant turn is not part of the prompt in 1 chats: row 2" in capsys.readouterr().err


def test_the_new_columns_leave_the_split_of_an_alpaca_file_as_it_was():
    [row] = as_rows(
        [{"instruction": "a", "input": "b", "output": "c", "system": "S", "history": [["d", "e"]]}]
    )
    assert row_key(row, SFTConfig()) == '[["a", "c", "b"], []]'
    assert row_key(row, GRPOConfig(prompt_column="instruction")) == '[["a"], []]'


@pytest.mark.parametrize("answers_only", [True, False])
@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"loss_weight": 0.0}, {"loss": False}, {"train": False}, {"masked": True}]
)
def test_a_turn_that_is_marked_unwanted_is_not_trained(mark, answers_only):
    messages = chat("6 x 9?", "42", "Again.", "54")
    messages[1] |= mark
    messages[3] |= {"weight": 1}
    [text] = trained_text("plain", {"messages": messages}, completion_only_loss=answers_only)
    assert text.endswith("42</s>\n<|user|>\nAgain.\n<|assistant|>\n«54</s>»") and text.count("«") == 1


def test_a_greeting_is_not_trained_even_after_a_system_turn():
    messages = [*chat(system="S"), *chat("", "Hello!")[1:], *chat("Open?", "Yes.")]
    [text] = trained_text("plain", {"messages": messages})
    assert "Hello!" in text and text.endswith("«Yes.</s>»") and text.count("«") == 1


@pytest.mark.parametrize("mark", [{"label": False}, {"Label": "FALSE"}, {"kto_tag": 0}, {"weight": 0}])
def test_a_row_that_is_marked_unwanted_is_left_out_and_counted(mark, capsys):
    rows = as_rows(
        [{"prompt": "a", "completion": "bad", **mark}, {"prompt": "a", "completion": "b", "label": True}]
    )
    assert [example.row for example in encode_sft(rows, format_of("plain"), SFTConfig())] == rows[1:]
    warning = capsys.readouterr().err
    assert "1 of 2 rows left out" in warning and "marked unwanted" in warning


@pytest.mark.parametrize(
    ("answers", "kept"),
    [(["Quito.", "Lima.", "Bern.", "Oslo."], ["Lima.", "Oslo."]), (["sad", "glad", "sad", "glad"], None)],
)
def test_a_label_of_0_is_a_bad_answer_unless_the_answers_name_classes(answers, kept):
    rows = as_rows([{"prompt": "a", "completion": text, "label": at % 2} for at, text in enumerate(answers)])
    examples = encode_sft(rows, format_of("plain"), SFTConfig())
    assert [example.row["completion"] for example in examples] == (kept or answers)


def test_a_pair_of_weight_0_is_left_out(capsys):
    rows = as_rows([{"prompt": "a", "chosen": "b", "rejected": "c", "weight": weight} for weight in (0, 1)])
    assert [pair.row for pair in encode_dpo(rows, format_of("plain"), DPOConfig())] == rows[1:]
    assert "1 of 2 rows left out" in capsys.readouterr().err


def test_unused_columns_and_keys_are_named(capsys):
    messages = chat("a", "b")
    messages[0] |= {"name": "Ann", "mood": "calm", "unset": None}
    row = {"messages": messages, "context": "A passage.", "blank": ""}
    nested = {"info": {"q": "a", "hint": "h"}, "completion": "b"}
    trained_text("plain", row, nested, prompt_column="info.q")
    assert capsys.readouterr().err == (
        "Columns not used in training: context, info.hint.\n"
        "Message keys not used by the chat template: name, mood.\n"
    )


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        ({"content": "b", "weight": 0.5}, "weight must be 0 or 1"),
        ({"content": "b", "train_detail": [{"train": False}]}, "marks parts of a turn"),
        ({"content": [{"type": "text", "body": "b"}]}, "needs the key text, but has body"),
        ({"content": [{"type": "text", "text": "b", "train": False}]}, "one part is marked"),
        ({"content": "<think>x</think>b", "reasoning_content": "y"}, "another think block"),
        ({"tool_calls": [{"name": "f", "arguments": "{'a': 1}"}]}, "arguments is not valid JSON"),
        ({"tool_calls": [{"name": "f", "kwargs": {"a": 1}}]}, "has 'kwargs' but no arguments"),
    ],
)
def test_what_cannot_be_honoured_is_refused(turn, message):
    with pytest.raises(UserError, match=f"row 1.*message 2.*{message}"):
        trained_text("plain", {"messages": [*chat("a"), {"role": "assistant", **turn}]})


@pytest.mark.parametrize("tools", ["a hammer", ["saw"], [{"description": "Has no name"}], 3])
def test_tools_that_cannot_be_used_are_refused(tools):
    with pytest.raises(UserError, match="row 1, 'tools'"):
        trained_text("plain", {"messages": chat("a", "b"), "tools": tools})


def test_parquets_nulls_are_not_trained_but_a_written_null_is(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [
        {"messages": [*chat("a"), call("depth", lake="Morar")], "tools": [tool("depth", lake="string")]},
        {"messages": [*chat("b"), call("height", rank=3)], "tools": [tool("height", rank="integer")]},
    ]
    table = arrow.Table.from_pylist(rows)
    parquet.write_table(table, tmp_path / "rows.parquet")
    format, config = format_of("qwen2_5"), SFTConfig()
    padded = (read_rows(tmp_path / "rows.parquet"), as_rows(table.to_pylist()))
    for read in padded:
        assert [marked(format, e) for e in encode_sft(read, format, config)] == trained_text("qwen2_5", *rows)
    assert (
        '{"lake": null}' in trained_text("qwen2_5", {"messages": [*chat("a"), call("depth", lake=None)]})[0]
    )


def test_a_huge_row_is_left_out_without_being_encoded(monkeypatch):
    format = format_of("plain")
    monkeypatch.setattr(type(format), "encode_text", None)
    with pytest.raises(UserError, match=r"No rows to use.*max_prompt_length=512.*15,000,000 characters"):
        encode_prompts(as_rows([{"prompt": "ab " * 5_000_000}]), format, GRPOConfig(max_prompt_length=512))
