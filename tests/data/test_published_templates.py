"""Tool calls, thinking and the end of a turn, under the real templates that TRL ships."""

import re

import pytest

from minirlhf.config import ModelConfig
from minirlhf.data.prompts import choose_format
from minirlhf.data.tokenizer import load_tokenizer
from minirlhf.errors import UserError
from tests.data.chat_models import PUBLISHED, chat, folder_of, format_of, tokenizer_of, trained_text

CALL = {"id": "call_Zx81kQp0aa", "function": {"name": "depth", "arguments": '{"lake": "Morar"}'}}
CALLING = {"role": "assistant", "content": None, "tool_calls": [CALL]}
TOOLS = [{"name": "depth", "description": "In metres", "parameters": {"type": "object", "properties": {}}}]
DEEPSEEK_CALL = (
    '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>depth\n```json\n{"lake": "Morar"}\n```'
    "<｜tool▁call▁end｜><｜tool▁calls▁end｜><｜end▁of▁sentence｜>"
)
QWEN_CALL = '<tool_call>\n{"name": "depth", "arguments": {"lake": "Morar"}}\n</tool_call><|im_end|>'


def answers(name, *turns, **columns):
    texts = trained_text(name, {"messages": [*chat("How deep?"), *turns], **columns})
    return re.findall("«(.*?)»", "".join(texts), re.DOTALL)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen2_5", QWEN_CALL),
        ("qwen3", "<think>\n\n</think>\n\n" + QWEN_CALL),
        ("qwen3_thinking_2507", "\n</think>\n\n" + QWEN_CALL),
        ("llama3_1", '{"name": "depth", "parameters": {"lake": "Morar"}}<|eot_id|>'),
        ("deepseek_r1_distill", "\n</think>\n\n" + DEEPSEEK_CALL),
    ],
)
def test_a_calls_arguments_are_encoded_once(name, expected):
    assert answers(name, CALLING) == [expected]


def test_mistral_gets_ids_of_nine_characters_that_still_pair_calls_and_results():
    other = {"id": "call_2", "function": {"name": "depth", "arguments": {"lake": "Ness"}}}
    results = [{"role": "tool", "tool_call_id": c["id"], "content": c["id"][:6]} for c in (other, CALL)]
    messages = [*chat("How deep?"), CALLING | {"tool_calls": [CALL, other]}, *results, *chat("", "Very.")[1:]]
    [text] = trained_text("mistral", {"messages": messages, "tools": TOOLS})
    morar, ness = re.findall(r'"arguments": \{"lake": "\w+"\}, "id": "([a-z0-9]{9})"', text)
    assert re.findall(r'"content": (\w+), "call_id": "(\w+)"', text) == [("call_2", ness), ("call_Z", morar)]


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_thinking_2507", "deepseek_r1_distill", "deepseek_r1_distill_v2"]
)
@pytest.mark.parametrize(
    "answer",
    [{"content": "Deep.", "reasoning_content": "Hm."}, {"content": "<think>\nHm.\n</think>\n\nDeep."}],
)
def test_a_think_block_is_opened_and_closed_once(name, answer):
    [text] = trained_text(name, {"messages": [*chat("a"), {"role": "assistant", **answer}]})
    assert "<think>\nHm.\n</think>\n\nDeep." in text.replace("«", "")
    assert text.count("<think>") == text.count("</think>") == 1 and text.index("«") < text.index("Hm.")


@pytest.mark.parametrize("name", ["qwen3_thinking_2507", "deepseek_r1_distill"])
def test_a_block_that_the_prompt_opens_is_closed_before_the_reply(name):
    assert answers(name, *chat("", "<think>Hm.</think>Deep.")[1:])[0].startswith("Hm.\n</think>\n\nDeep.<")
    assert answers(name, *chat("", "Deep.")[1:])[0].startswith("\n</think>\n\nDeep.<")
    assert answers(name, CALLING | {"reasoning_content": "Hm."})[0].startswith("Hm.\n</think>\n\n<")


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", "deepseek_r1_distill"])
def test_a_prefilled_think_tag_follows_the_generation_prompt_once(name):
    text = format_of(name).render(chat("a", "<think>"), "")
    assert text.rstrip().endswith("<think>") and text.count("think>") == 1


@pytest.mark.parametrize("name", PUBLISHED)
def test_nothing_follows_the_end_of_a_turn(name):
    end = format_of(name).tokenizer.special_tokens["eos_token"]
    first, second = answers(name, *chat("", "Deep.", "Sure?", "Yes.")[1:])
    assert first.endswith("Deep." + end) and second.endswith("Yes." + end)


@pytest.mark.parametrize(("name", "end"), [("llama3_1_v2", "<|eot_id|>"), ("qwen2_5", "<|im_end|>")])
def test_a_base_models_own_eos_follows_the_end_of_a_turn(name, end):
    template = tokenizer_of(name).chat_template
    [text] = trained_text("base", {"messages": chat("a", "b")}, chat_template=template)
    assert text.endswith(f"«b{end}</s>»")


@pytest.mark.parametrize(
    ("name", "turns", "columns", "message"),
    [
        ("llama3_1", [CALLING | {"content": "Let me see."}], {}, "drops the text"),
        ("mistral", [CALLING | {"reasoning_content": "Hm."}], {}, "drops the thinking"),
        ("deepseek_r1_distill", [CALLING], {"tools": TOOLS}, "drops the tool 'depth'"),
        (
            "deepseek_r1_distill",
            [*chat(system="One."), *chat(system="Two."), *chat("", "b")[1:]],
            {},
            r"drops the text of turn 2 \(system\)",
        ),
        ("qwen3", chat("", "<think>Cut off")[1:], {}, "never closes"),
        (
            "qwen3",
            chat("", "<think>Hm.</think>b")[1:],
            {"chat_template_kwargs": {"enable_thinking": False}},
            "closed the think block already",
        ),
    ],
)
def test_what_a_template_would_drop_or_spoil_is_an_error(name, turns, columns, message):
    with pytest.raises(UserError, match=f"row 1: .*{message}"):
        answers(name, *turns, **columns)


def test_a_template_from_a_file_serves_a_base_model_and_is_handed_on(tmp_path):
    path = tmp_path / "chat.jinja"
    path.write_text(
        "{% for m in messages %}{{ m.role }}> {{ m.content }}\n{% endfor %}"
        + "{{ 'assistant>' if add_generation_prompt }}"
    )
    row = {"messages": chat("a", "b", system="S")}
    assert trained_text("base", row, chat_template_path=path) == [
        "<s>system> S\nuser> a\nassistant>« b\n</s>»"
    ]
    saved = format_of("base", chat_template_path=path).settings()
    path.unlink()
    assert choose_format(tokenizer_of("base"), ModelConfig(), saved).render("a", "") == "user> a\nassistant>"


def test_rewards_see_added_special_tokens():
    format = choose_format(load_tokenizer(folder_of("plain")), ModelConfig(), {})
    prompt, ids = format.encode("a", ""), format.tokenizer.encode("<|system|>ok<s></s>")
    assert (format.read(prompt, ids), format.decode_completion(prompt, ids)) == ("<|system|>ok", "ok")


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_completion_goes_on_from_a_begun_answer(name):
    [text] = trained_text(name, {"prompt": chat("a", "<think>\nHm"), "completion": ".\n</think>\n\nDeep."})
    assert "<think>\nHm«.\n</think>\n\nDeep." in text and text.count("<think>") == 1
