import json

import pytest

from minirlhf.config import GenerateConfig, ModelConfig
from minirlhf.config.loading import load_config
from minirlhf.data.prompts import ALPACA_TEMPLATE, choose_format
from minirlhf.data.row import Row
from minirlhf.data.rows import as_rows
from minirlhf.errors import UserError
from tests.data.chat_models import PIECES, REAL, chat, format_of, text_of, tokenizer_of

WRAPPED = "### Instruction:\nWhy?\n\n### Response:\n"
WITH_INPUT = "Read this first.\n\n### Instruction:\nWhy?\n\n### Input:\nData\n\n### Response:\n"
RENDERED = "<|user|>\nWhy?\n<|assistant|>\n"


@pytest.mark.parametrize(
    ("name", "settings", "prompt", "expected"),
    [
        ("plain", {}, "Why?", RENDERED),
        ("plain", {}, RENDERED, RENDERED),
        ("plain", {}, "<s>" + RENDERED, RENDERED),
        ("plain", {}, "Is <|user|> a token?", "<|user|>\nIs <|user|> a token?\n<|assistant|>\n"),
        ("moving", {}, "[Q] Why?[/Q]", "[Q] Why?[/Q]"),
        ("plain", {"system_prompt": "S"}, "Why?", "<|system|>\nS\n" + RENDERED),
        ("plain", {"system_prompt": "S"}, chat("Why?", system="Own"), "<|system|>\nOwn\n" + RENDERED),
        ("plain", {"use_chat_template": False}, "<s><s>Why?", "Why?"),
        ("plain", {"use_chat_template": False}, chat("Why?"), RENDERED),
        ("plain", {"prompt_template": ALPACA_TEMPLATE}, "Why?", WRAPPED),
        ("plain", {"prompt_template": ALPACA_TEMPLATE}, WRAPPED, WRAPPED),
        ("plain", {"prompt_template": ALPACA_TEMPLATE}, WITH_INPUT, WITH_INPUT),
        ("plain", {"prompt_template": ALPACA_TEMPLATE}, chat("Why?"), RENDERED),
        ("base", {}, "Why?", "Why?"),
        ("base", {"prompt_template": ALPACA_TEMPLATE}, chat("Why?"), WRAPPED),
        ("base", {"prompt_template": "Q {x}: {prompt}\nA:"}, "{0} {prompt}", "Q {x}: {0} {prompt}\nA:"),
        ("base", {"prompt_template": "Q: {prompt}\nA:"}, "Q: Why?\nA: As", "Q: Why?\nA: As"),
        ("base", {"prompt_template": "{prompt}\nA:"}, "Why?\nA:", "Why?\nA:"),
        ("base", {"prompt_template": "{prompt}\n"}, "Why?", "Why?\n"),
        ("base", {"prompt_template": "{prompt}\n"}, "Why?\n", "Why?\n"),
    ],
)
def test_how_a_prompt_is_shown(name, settings, prompt, expected):
    format = format_of(name, **settings)
    assert text_of(format, format.encode(prompt, "row 1")) == "<s>" + expected


@pytest.mark.parametrize("name", [*REAL, PIECES])
def test_text_messages_and_rendered_text_give_the_same_ids(name):
    format = format_of(name)
    ids = format.encode(chat("Why?"), "")
    assert format.encode("Why?", "") == ids == format.encode(format.render("Why?", ""), "")
    assert ids.count(format.tokenizer.bos_id) == (name != "smollm2")


@pytest.mark.parametrize(
    ("name", "prompt", "message"),
    [
        ("plain", " \n", "the prompt is empty"),
        ("plain", "cut \ud83d", "broken character"),
        ("plain", chat("a", "b")[1:], "only an assistant turn"),
        ("base", chat("Why?"), "no chat template"),
    ],
)
def test_a_prompt_that_cannot_be_shown_names_its_row(name, prompt, message):
    with pytest.raises(UserError, match=f"row 7: .*{message}"):
        format_of(name).encode(prompt, "row 7")


@pytest.mark.parametrize("name", ["mistral", "mistral-sentencepiece"])
def test_a_completion_keeps_its_leading_space_only_after_text(name):
    format = format_of(name, use_chat_template=False)
    ids = [*format.tokenizer.encode("Paris 🧬"), 2]
    assert format.decode_completion(format.encode("It is", ""), ids) == " Paris 🧬"
    assert format.decode_completion(format.encode(chat("Where?"), ""), ids) == "Paris 🧬"


def test_the_config_wins_then_the_earlier_stage_then_the_rows():
    tokenizer, rows = tokenizer_of("plain"), as_rows([{"prompt": WRAPPED}])
    earlier = format_of("plain", prompt_template="A {prompt}", system_prompt="S", use_chat_template=False)
    saved = json.loads(json.dumps(earlier.settings()))
    assert choose_format(tokenizer, ModelConfig(), saved, rows) == earlier
    assert choose_format(tokenizer, ModelConfig(), {}, rows).template == ALPACA_TEMPLATE
    config = ModelConfig(prompt_template="", system_prompt="", use_chat_template=True)
    off = choose_format(tokenizer, config, saved, rows)
    assert off.render("Why?", "") == "<s>" + RENDERED
    assert choose_format(tokenizer, ModelConfig(), off.settings(), rows) == off


@pytest.mark.parametrize(
    ("rows", "template"),
    [
        ([{"text": WRAPPED + "So."}, {"text": WRAPPED + "No."}, {"text": WITH_INPUT}], ALPACA_TEMPLATE),
        ([{"instruction": "Why?", "input": "", "output": "So."}], ALPACA_TEMPLATE),
        ([{"chosen": WRAPPED + "So.", "rejected": WRAPPED + "No."}], ALPACA_TEMPLATE),
        ([{"text": WITH_INPUT + "So."}], "Read this first.\n\n" + ALPACA_TEMPLATE),
        ([{"text": f"Context {n}\n{WRAPPED}So."} for n in range(3)], ALPACA_TEMPLATE),
        ([{"text": "### Instruction: a\n### Response: b"}], "### Instruction: {prompt}\n### Response:"),
        ([{"prompt": WRAPPED}, {"prompt": "Why?"}, {"prompt": chat("Why?")}], None),
    ],
)
def test_the_alpaca_form_is_recognised_and_announced(rows, template, capsys):
    assert format_of("plain", as_rows(rows)).settings()["prompt_template"] == template
    assert (repr(template) in capsys.readouterr().err) == bool(template)


def test_a_setting_without_effect_is_not_passed_over(capsys):
    format = format_of("plain", prompt_template="Q: {prompt}", use_chat_template=True, system_prompt="S")
    assert "'Q: {prompt}'" in format.describe()
    warnings = capsys.readouterr().err
    assert "before use_chat_template" in warnings and "system_prompt is for chats" in warnings
    with pytest.raises(UserError, match="has no chat template"):
        format_of("base", use_chat_template=True)
    with pytest.raises(UserError, match="saved with system_prompt: 3"):
        choose_format(tokenizer_of("plain"), ModelConfig(), {"system_prompt": 3})


@pytest.mark.parametrize("written", ["false", "no", "False"])
def test_chat_template_kwargs_are_typed_handed_on_and_yield_to_a_rows_own(written, tmp_path):
    (path := tmp_path / "job.yaml").write_text(f"chat_template_kwargs: {{enable_thinking: {written}, n: 0}}")
    config = load_config(GenerateConfig, [str(path), "model_name=x"])
    assert repr(config.chat_template_kwargs) == "{'enable_thinking': False, 'n': 0}"
    saved = choose_format(tokenizer_of("thinking"), config, {}).settings()
    later = choose_format(tokenizer_of("thinking"), ModelConfig(), saved)
    assert later.render("a", "").endswith("<think></think>")
    assert "<think>" not in later.for_row(Row({"enable_thinking": True})).render("a", "")
    switched_off = choose_format(tokenizer_of("thinking"), ModelConfig(chat_template_kwargs={}), saved)
    assert "<think>" not in switched_off.render("a", "")
