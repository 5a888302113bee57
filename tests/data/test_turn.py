"""The reader of a turn, on texts that no template would write."""

import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minirlhf.data.call_forms import CALL_FORMS, GEMMA, LLAMA, MISTRAL, TAGGED_JSON, TAGGED_XML, Call
from minirlhf.data.turn import BRACKETS, TAGS, read_turn
from tests.data.chat_models import chat, format_of
from tests.turns.scripts import tagged

ONE, TWO = Call("f", {"x": 1}), Call("g", {})


@pytest.mark.parametrize(
    ("text", "opened", "thinking", "reply"),
    [
        (" Plain. ", None, None, " Plain. "),
        ("<think>\n8?\n</think>\n\n7", None, "8?", "7"),
        ("<think>It is 7", None, "It is 7", ""),
        ("It is 7", TAGS, "It is 7", ""),
        ("", TAGS, "", ""),
        ("8?</think>7", TAGS, "8?", "7"),
        ("8?</think>7", None, "8?", "7"),
        ("So. <think>8?</think>7<think>9?</think>", None, "8?\n\n9?", "So. 7"),
        ("[THINK]8?</think>9?[/THINK]7", None, "8?</think>9?", "7"),
        ("<|channel>thought\n8?\n<channel|>7", None, "8?", "7"),
        ('{"tag": "</think>"}', None, None, '{"tag": "</think>"}'),
        ('<think>{"a": "</think>"} 8?</think>["<think>"]', None, '{"a": "</think>"} 8?', '["<think>"]'),
        ('<think>He said {"no</think>"7"', None, 'He said {"no', '"7"'),
    ],
)
def test_thinking_is_told_from_the_reply(text, opened, thinking, reply):
    turn = pickle.loads(pickle.dumps(read_turn(text, opened)))
    assert (turn, turn.thinking, turn.reply) == (text, thinking, reply)


@pytest.mark.parametrize(
    ("template", "prompt", "reply"),
    [
        ("qwen3_thinking_2507", chat("Why?"), ""),
        ("qwen3", chat("Start with <think>"), "7"),
        ("qwen3", chat("Why?", "<think>\nLet me see. " + "Hm. " * 50), ""),
        ("qwen3", chat("Why?", "<think>\nHm.\n</think>\n\nIt is"), "7"),
    ],
)
def test_the_prompt_may_open_the_thought(template, prompt, reply):
    format = format_of(template)
    assert format.read(format.encode(prompt, ""), format.tokenizer.encode("7"), prompt=prompt).reply == reply


def xml(value):
    return f"<function=f>\n<parameter=x>\n{value}\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("form", "text", "reply", "calls"),
    [
        (TAGGED_JSON, "A" + tagged("f", '{"x": 1}') + "B" + tagged("g") + "C", "ABC", [ONE, TWO]),
        (TAGGED_JSON, '<tool_call>\n{"name": "g"}', "", [TWO]),
        (TAGGED_JSON, '<tool_call>[{"name": "g"}, {"name": "g"}]</tool_call>', "", [TWO, TWO]),
        (TAGGED_JSON, '<tool_call>{"name": "g"}\n{"name": "g"}</tool_call>', "", [TWO, TWO]),
        (
            TAGGED_JSON,
            tagged("f", '{"x": "</think><tool_call>"}'),
            "",
            [Call("f", {"x": "</think><tool_call>"})],
        ),
        (TAGGED_JSON, '{"tag": "<tool_call>"}', '{"tag": "<tool_call>"}', []),
        (TAGGED_JSON, f"<think>{tagged('f')}</think>{tagged('g')}", "", [TWO]),
        (
            TAGGED_XML,
            xml("</parameter></think>"),
            "",
            [Call("f", {"x": "</parameter></think>"}, is_untyped=True)],
        ),
        (MISTRAL, '[TOOL_CALLS] [{"name": "f", "arguments": {"x": 1}}, {"name": "g"}]', "", [ONE, TWO]),
        (MISTRAL, 'So[TOOL_CALLS]f[ARGS]{"x": 1}[TOOL_CALLS]g[ARGS]{}', "So", [ONE, TWO]),
        (TAGGED_JSON, f"{tagged('f')}?</think>{tagged('g')}", "", [TWO]),
        (MISTRAL, "[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{}", "", [Call("g", {}, "abcdefghi")]),
        (MISTRAL, BRACKETS.form.format("[TOOL_CALLS]g[ARGS]{}") + "No.", "No.", []),
        (GEMMA, '<|tool_call>call:f{x:<|"|>{a:None}<|"|>}<tool_call|>', "", [Call("f", {"x": "{a:None}"})]),
        (LLAMA, '{"name": "f", "parameters": {"x": 1}}; {"name": "g", "parameters": {}}', "", [ONE, TWO]),
        (LLAMA, '<|python_tag|>{"type": "function", "name": "g"}', "", [TWO]),
        (LLAMA, '{"name": "Ada", "born": 1815}', '{"name": "Ada", "born": 1815}', []),
    ],
)
def test_calls_are_read(form, text, reply, calls):
    turn = read_turn(text, None, form)
    assert (turn.reply, turn.calls) == (reply, calls)


@pytest.mark.parametrize(
    "body",
    ['{"name": "f", "arguments": {"x": }}', '{"name": 3, "arguments": {}}', '{"name": "f", "arguments": [1]}',
     '{"name": "f", "arguments": {"x": NaN}}', '{"name": "f", "arguments": {"x": "\\ud800"}}', "[]",
     "[" * 10**5, "", "<function=f><parameter=x>1</function>", 'call:f{x:<|"|>a}'],
    ids=lambda body: body[:40],
)  # fmt: skip
def test_a_malformed_call_is_noticed_once_and_its_text_kept(body):
    openers = ("<tool_call>", "<tool_call>", "[TOOL_CALLS]", "<|tool_call>", "<|python_tag|>")
    for form, opener in zip(CALL_FORMS, openers, strict=True):
        turn = read_turn(opener + body, None, form)
        (call,) = turn.calls
        assert call.problem and turn.reply == opener + body


PIECES = [
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "<|python_tag|>",
    '{"name": "f"',
    *'{}[],;" f',
]
PIECES += [
    ', "arguments": ',
    "<think>",
    "</think>",
    "<function=f>",
    "</function>",
    "<|tool_call>call:f",
    '<|"|>',
]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_no_text_breaks_the_reader(text):
    for form in CALL_FORMS:
        turn = read_turn(text, None, form)
        assert len(turn.reply) <= len(turn) <= len(text)
        assert all(isinstance(call.arguments, dict) for call in turn.calls)
