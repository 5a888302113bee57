"""Rewards, rows and the saved template agree on what is thinking, what is the reply and what is a call."""

import pytest

from minirlhf.config import GenerateConfig, GRPOConfig, SFTConfig
from minirlhf.data.chat import ChatTemplate
from minirlhf.data.examples import Prompt, encode_sft
from minirlhf.data.handover import chat_template, template_body
from minirlhf.data.prompts import choose_format
from minirlhf.data.rows import as_rows
from minirlhf.errors import UserError
from minirlhf.jobs.tasks import load_task
from minirlhf.turns.episodes import load_turns
from minirlhf.turns.schemas import tool_schema
from tests.data.chat_models import chat, format_of, text_of, tokenizer_of, trained_text
from tests.turns.scripts import add, model_format, play, tagged

ROWS = [{"prompt": chat("3 + 4?"), "answer": "7"}]
THINKING = {
    "qwen3": "<think>\n{}\n</think>\n\n",
    "qwen3_5_think": "{}\n</think>\n\n",
    "mistral_medium_3_5": "[THINK]{}[/THINK]",
    "gemma4_v5": "<|channel>thought\n{}\n<channel|>",
}


def scored(model, text, has_tools, functions=(), **settings):
    loaded = load_task(GRPOConfig(tools=[add] * has_tools, **settings), ROWS, list(functions))
    if has_tools:
        (outcome,) = play([[text]], ROWS, model, turns=loaded.turns)
        return loaded.rewards.score([outcome.episode], [outcome.text], [outcome.scored_ids])[0].parts
    format, (row,) = model_format(model), loaded.train
    prompt, ids = Prompt(row, row["prompt"], format.encode(row["prompt"], "")), format.tokenizer.encode(text)
    return loaded.rewards.score([prompt], [format.read(prompt.ids, ids)], [ids])[0].parts


@pytest.mark.parametrize("has_tools", [False, True])
@pytest.mark.parametrize("model", THINKING)
def test_built_in_rewards_judge_the_reply(model, has_tools):
    names = ["final_number", "exact_match", "regex", "think_format_reward"]

    def rewards(text, pattern="7"):
        return [*scored(model, text, has_tools, reward_funcs=names, reward_pattern=pattern).values()]

    thought = THINKING[model]
    assert rewards(thought.format("\\boxed{8}?") + "7") == [1, 1, 1, 1]
    assert rewards(thought.format("\\boxed{7}?") + "8") == [0, 0, 0, 1]
    assert rewards(thought.partition("{}")[0] + "7") == [0, 0, 0, 0]
    assert rewards(thought.format("7") + "8", pattern="<think>.*7.*</think>")[2] == 1


@pytest.mark.parametrize("has_tools", [False, True])
@pytest.mark.parametrize("model", THINKING)
def test_a_users_reward_gets_the_text_as_written_and_can_ask_for_the_parts(model, has_tools):
    text = THINKING[model].format("Add.") + "7"

    def whole(completions, **others):
        return [completions[0][-1]["content"] == text and "completion_parts" not in others]

    def parts(completion_parts):
        return [completion_parts == [{"thinking": "Add.", "reply": "7", "calls": []}]]

    assert scored(model, text, has_tools, [whole, parts]) == {"whole": 1, "parts": 1}


def test_the_parts_hold_the_calls_of_all_turns():
    def calls(completion_parts):
        return [completion_parts[0]["calls"] == [{"name": "add", "arguments": {"a": a}} for a in (1, 2)]]

    loaded = load_task(GRPOConfig(tools=[add]), ROWS, [calls])
    (outcome,) = play([[tagged("add", '{"a": 1}'), tagged("add", '{"a": 2}'), "7"]], turns=loaded.turns)
    assert loaded.rewards.score([outcome.episode], [outcome.text], [outcome.scored_ids])[0].reward == 1


def trained(model, *turns, **columns):
    format = model_format(model)
    examples = encode_sft(as_rows([{"messages": [*chat("Q"), *turns], **columns}]), format, SFTConfig())
    return text_of(format, examples[-1].ids)


@pytest.mark.parametrize("model", [*THINKING, "gemma4_v2"])
def test_a_rows_think_block_is_trained_in_the_familys_own_form(model):
    form = THINKING.get(model, THINKING["gemma4_v5"])
    text = trained(model, {"role": "assistant", "content": "<think>\nHm.\n</think>\n\n7"})
    assert form.format("Hm.") + "7" in text and text.count("think>") == 2 * model.startswith("qwen")


def test_a_template_that_reads_thinking_from_parts_gets_parts():
    template = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        "{{ '[THINK]' ~ p.thinking ~ '[/THINK]' if p.thinking else p.text }}{% endfor %}"
        "{% endif %}|{% endfor %}"
    )
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "7"}]
    messages = [{"role": "system", "content": parts}, *chat("Q"), {"role": "assistant", "content": parts}]
    [text] = trained_text("base", {"messages": messages}, chat_template=template)
    assert text == "<s>[THINK]Hm.[/THINK]7|Q|«[THINK]Hm.[/THINK]7|</s>»"


@pytest.mark.parametrize("model", ["qwen3_5_nothink", "gemma4_v10"])
def test_the_remedy_for_thinking_after_a_closed_block_works(model):
    answer = {"role": "assistant", "content": "7", "reasoning_content": "Hm."}
    with pytest.raises(UserError, match="enable_thinking: true"):
        trained(model, answer)
    assert "Hm." in trained(model, answer, chat_template_kwargs={"enable_thinking": True})


def calling(*names):
    return {"role": "assistant", "tool_calls": [{"name": name, "arguments": {"a": 1}} for name in names]}


def test_each_familys_own_form_of_a_result_is_used():
    result, answer = {"role": "tool", "content": {"m": 3}}, chat("", "Three.")[1]
    assert '\n\n{"m": 3}<' in trained("llama3_1", calling("add"), result, answer)
    text = trained("gemma4_v5", calling("one", "two"), result, result, answer)
    assert "response:one{" in text and "response:two{" in text


def test_a_template_that_lists_tools_but_shows_no_calls_keeps_its_list_and_its_results():
    template = "{{ tools[0].function.name if tools }}{% for m in messages %}|{{ m.content }}{% endfor %}|"
    messages = [*chat("Q"), calling("add"), {"role": "tool", "content": "1"}, chat("", "One.")[1]]
    texts = trained_text("base", {"messages": messages, "tools": [tool_schema(add)]}, chat_template=template)
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    assert texts[-1] == f"<s>add|Q|{call}|1|«One.</s>»"


def served(template, format, **variables):
    return ChatTemplate(template, {**format.tokenizer.special_tokens, **variables}).prompt(chat("Hi"), "")


@pytest.mark.parametrize("model", ["plain", "base"])
@pytest.mark.parametrize("prompt_template", [None, "Q: {prompt}\nA:"])
@pytest.mark.parametrize("source", ["config", "rows"])
def test_the_saved_template_shows_the_tools_of_training(model, prompt_template, source):
    config = SFTConfig(prompt_template=prompt_template, tools=[add] * (source == "config"))
    format, schemas = choose_format(tokenizer_of(model), config, {}), [tool_schema(add)]
    if source == "config":
        rows, encode = [{"messages": chat("Hi", "Yes.")}], load_turns(config).encode_sft
    else:
        rows, encode = [{"messages": chat("Hi", "Yes."), "tools": schemas}], encode_sft
    (example,) = encode(as_rows(rows), format, config)
    exported = choose_format(tokenizer_of(model), GenerateConfig(), format.settings())
    text = served(chat_template(exported), format, tools=schemas)
    assert "add" in text and format.tokenizer.encode(text) == example.ids[: example.trained.index(True)]
    if source == "rows":  # other rows were shown with no tools
        assert format.tokenizer.encode(served(chat_template(exported), format)) == format.encode("Hi", "")


@pytest.mark.parametrize("source", ["config", "rows"])
def test_the_saved_template_has_the_variables_of_training(source):
    variables = {"enable_thinking": False, "other": {"a": [None, "{{ }}"], "b": {}}}
    format = (
        format_of("qwen3", chat_template_kwargs=variables)
        if source == "config"
        else format_of(
            "qwen3", as_rows([{"prompt": text, "chat_template_kwargs": variables} for text in "ab"])
        )
    )
    closed = "</think>\n\n"
    assert served(chat_template(format), format).endswith(closed)
    assert not served(chat_template(format), format, enable_thinking=True).endswith(closed)
    assert served(template_body(format), format, enable_thinking=True).endswith(closed)  # as llama.cpp asks
