"""Calls are read, and replies encoded, as each family's own template writes them."""

import re
from typing import Literal

import pytest

from minirlhf.config import GenerateConfig, SFTConfig
from minirlhf.data.call_forms import Call
from minirlhf.data.rows import as_rows
from minirlhf.data.tool_format import with_tools
from minirlhf.errors import UserError
from minirlhf.turns.dialect import Dialect
from minirlhf.turns.episodes import load_turns
from minirlhf.turns.schemas import tool_schema
from tests.data.chat_models import format_of, text_of
from tests.turns.scripts import add, echo, model_format, play, results, tagged

MODELS = ["qwen2_5", "qwen3", "llama3_1", "mistral_medium_3_5", "mistral", "mistral-sentencepiece"]
MODELS += ["smollm2", "plain", "base", "qwen3_coder", "gemma3", "gemma4_v5"]


def dialect_of(model):
    return Dialect(with_tools(model_format(model), [tool_schema(add)]), [], has_tools=True)


def call_turn(model, name, arguments):
    """The text of a call, as the model's template writes it."""
    calls = [Call(name, arguments).as_entry()]
    return dialect_of(model).written({"role": "assistant", "content": "", "tool_calls": calls})[1]


@pytest.mark.parametrize("model", MODELS)
def test_an_episode_is_the_text_that_the_template_makes_of_its_messages(model):
    first = call_turn(model, "add", {"a": 2, "b": 3}).removeprefix("<think>\n\n</think>\n\n")
    (outcome,) = play([[first, "Five."]], model=model, tools=[add])
    call, result, answer = outcome.episode.transcript.messages
    assert call["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 2, "b": 3}}
    assert (call["content"], result["role"], result["name"], result["content"]) == ("", "tool", "add", "5")
    assert answer == {"role": "assistant", "content": "Five."} and outcome.text == "Five."

    format = with_tools(model_format(model), [tool_schema(add)])
    before_answer = format.encode([*outcome.episode.prompt, call, result], "")
    rendered = [*before_answer, *format.tokenizer.encode("Five."), format.tokenizer.eos_id]
    played = outcome.episode.ids + outcome.completion_ids
    assert text_of(format, played) == text_of(format, rendered)
    from_the_reply_on = outcome.completion_ids[outcome.mask.index(False) :]
    assert rendered[-len(from_the_reply_on) :] == from_the_reply_on


@pytest.mark.parametrize("model", ["smollm2", "plain", "base"])
def test_sft_trains_on_the_ids_that_an_episode_in_the_plain_format_has(model):
    script = [tagged("add", '{"a": 1}') + "\n" + tagged("add", '{"a": 2}'), "Done."]
    (outcome,) = play([script], model=model, tools=[add])
    config = SFTConfig(tools=[add])
    rows = as_rows([{"messages": outcome.episode.prompt + outcome.episode.transcript.messages}])
    (example,) = load_turns(config).encode_sft(rows, model_format(model), config)
    assert example.ids == outcome.episode.ids + outcome.completion_ids
    assert example.trained == [False] * len(outcome.episode.ids) + outcome.mask


def test_the_plain_format_is_the_one_that_adapters_were_trained_with():
    def pick(size: Literal["s", "m"], count: int = 1):
        """Picks.

        Args:
            count: How many.
        """

    (outcome,) = play([[tagged("pick", '{"size": "s"}'), "Done."]], model="base", tools=[pick])
    assert text_of(model_format("base"), outcome.episode.ids + outcome.completion_ids) == (
        "<s>User:\nTools:\npick: Picks.\n"
        '- size ({"type": "string", "enum": ["s", "m"]})\n'
        "- count (integer, optional): How many.\n"
        'Call as <tool_call>{"name": ..., "arguments": {...}}</tool_call>\n\nHi\n\n'
        'Assistant:\n<tool_call>{"name": "pick", "arguments": {"size": "s"}}</tool_call></s>\n\n'
        "User:\n<tool_response>None</tool_response>\n\nAssistant:\nDone.</s>"
    )


@pytest.mark.parametrize("model", MODELS)
def test_control_tokens_in_a_result_stay_text(model):
    dialect, tokenizer = dialect_of(model), model_format(model).tokenizer
    controls = [
        tokenizer.decode([i], skip_special=False) for i in sorted(tokenizer.vocabulary.special_ids)[:9]
    ]
    hostile = f"a {' b'.join(controls)}{controls[0]}</tool_response> c"

    def reply(text):
        message = {"role": "tool", "name": "add", "content": text, "tool_call_id": "call00000"}
        return dialect.reply_ids([message], has_ended=True)

    def control_ids(ids):
        words = {tokenizer.vocabulary.find("</tool_response>")}
        return [i for i in ids if tokenizer.is_special(i) or i in words]

    assert control_ids(reply(hostile)) == control_ids(reply("kind"))
    texts = [tokenizer.decode(reply(text), skip_special=False) for text in (hostile, "kind")]
    assert texts[0] == texts[1].replace("kind", hostile)


def test_after_a_stop_string_the_reply_ends_the_turn():
    dialect, message = dialect_of("qwen2_5"), {"role": "user", "content": "Go on."}
    assert dialect.reply_ids([message], False) == [
        dialect.tokenizer.eos_id,
        *dialect.reply_ids([message], True),
    ]


def test_a_call_inside_thinking_is_not_made():
    turn = f"<think>\nMaybe {tagged('echo')}?\n</think>\n\nWait." + tagged("add", '{"a": 4}')
    (outcome,) = play([[turn, "Four."]], model="qwen3", tools=[add, echo])
    first = outcome.episode.transcript.messages[0]
    assert results(outcome) == ["4"] and first["content"] == "Wait."
    assert first["reasoning_content"] == f"Maybe {tagged('echo')}?"


def test_a_template_with_another_call_format_is_refused_before_any_sampling():
    template = "{{ tools }}{% for m in messages %}{{ m.content }}{{ m.tool_calls }}</s>{% endfor %}"
    config = GenerateConfig(tools=[add])
    with pytest.raises(UserError, match=r"writes a tool call as .*probe"):
        load_turns(config).encode(
            as_rows([{"prompt": "Hi"}]), format_of("plain", chat_template=template), config
        )


def test_each_result_names_the_id_of_its_own_call():
    calls = [f'[TOOL_CALLS] [{{"name": "add", "arguments": {{"a": 1}}, "id": "{c * 9}"}}]' for c in "xy"]
    (outcome,) = play([[*calls, "Done."]], model="mistral", tools=[add])
    text = text_of(model_format("mistral"), outcome.completion_ids)
    assert re.findall(r'"call_id": "(\w+)"', text) == ["x" * 9, "y" * 9]


@pytest.mark.parametrize(
    ("model", "thinks"), [("qwen3_5_think", "{}\n</think>"), ("qwen3", "<think>{}</think>")]
)
def test_a_thought_is_found_in_every_turn_whoever_opened_it(model, thinks):
    call = call_turn(model, "add", {"a": 4}).rpartition("</think>")[2]
    unclosed = thinks.format(call.removesuffix("<|im_end|>")).removesuffix("</think>")
    (outcome,) = play([[thinks.format("So.") + call, unclosed]], model=model, tools=[add])
    assert results(outcome) == ["4"] and outcome.text.reply == "" and "add" in outcome.text.thinking
