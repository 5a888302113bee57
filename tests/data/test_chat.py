import pytest

from minirlhf.data.chat import ChatTemplate, as_messages
from minirlhf.errors import UserError
from tests.data.chat_models import PIECES, REAL, STYLES, chat, format_of, reference_of, tokenizer_of

TOOLS = [{"type": "function", "function": {"name": "f", "description": "<é> & 'so'", "parameters": {}}}]


@pytest.mark.parametrize("name", [*REAL, PIECES, *STYLES])
@pytest.mark.slow
def test_rendering_equals_the_reference(name):
    tokenizer = tokenizer_of(name)
    for tools in (None, TOOLS):
        template = ChatTemplate(tokenizer.chat_template, {**tokenizer.special_tokens, "tools": tools})
        for messages in (
            chat(" {{ 1 }} é\n"),
            chat("a", "<think>x</think> b ", "c", system="S"),
            chat("a", "b"),
        ):
            for opened in (True, False):
                assert template.render(messages, "row 1", opened) == reference_of(name).apply_chat_template(
                    messages, tools=tools, add_generation_prompt=opened, tokenize=False
                )


@pytest.mark.parametrize("name", [*REAL, PIECES, "plain", "dated", "moving", "thinking"])
def test_prompt_ids_equal_the_reference(name):
    format = format_of(name)
    for messages in (chat("a"), chat("a", "b", "c", system="S"), chat("a", "It is"), chat("a", "It is ")):
        begun = messages[-1]["role"] == "assistant"
        assert format.encode(messages, "row 1") == reference_of(name).apply_chat_template(
            messages, add_generation_prompt=not begun, continue_final_message=begun, return_dict=False
        )


def test_a_continued_turn_keeps_a_system_prompt_that_the_template_would_drop():
    assert format_of("moving").render(chat("a", "It is", system="S"), "") == "<s>[Q] S: a[/Q] It is"


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__ }}",
        "{{ raise_exception.__globals__ }}",
        "{{ strftime_now | attr('__globals__') }}",
        "{{ '{0.__class__}'.format(messages) }}",
        "{{ messages[0].update(content='changed') }}",
        "{% include 'FILE' %}",
        "{% import 'FILE' as other %}",
        "{% extends 'FILE' %}",
    ],
)
def test_a_template_reaches_neither_python_nor_files(source, tmp_path):
    (tmp_path / "other.jinja").write_text("private")
    messages = chat("hi")
    with pytest.raises(UserError, match="row 3: the model's chat template"):
        ChatTemplate(source.replace("FILE", str(tmp_path / "other.jinja")), {}).render(messages, "row 3")
    assert messages == chat("hi")


def test_template_errors_name_their_place():
    with pytest.raises(UserError, match=r"row 3: .*Roles must alternate"):
        ChatTemplate("{{ raise_exception('Roles must alternate') }}", {}).render(chat("hi"), "row 3")
    with pytest.raises(UserError, match="broken at its line 2"):
        ChatTemplate("\n{% nonsense %}", {}).render(chat("hi"), "row 3")


def test_messages_as_other_programs_save_them():
    saved = [
        {"role": "User", "content": [{"type": "text", "text": "6"}, {"type": "text", "text": "×7"}]},
        {"role": "assistant", "content": 42, "tool_calls": None},
    ]
    assert as_messages(saved, "") == chat("6×7", "42")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([], "list of messages"),
        (["hi"], "message 1: needs the keys role and content"),
        ([{"who": "human", "value": "hi"}], "but has who, value"),
        ([{"role": "asistant", "content": "hi"}], "unknown role 'asistant'"),
        ([{"role": "user"}], "content must be text"),
        ([{"role": "user", "content": [{"type": "video"}]}], "content must be text"),
    ],
)
def test_bad_messages_are_named(value, message):
    with pytest.raises(UserError, match=message):
        as_messages(value, "row 1")
