"""Tokenizers for the data tests: tiny ones with templates in the known styles, and the real ones."""

import functools
import importlib.util
import itertools
import json
import shutil
import tempfile
from pathlib import Path

import pytest

from minirlhf.config import ModelConfig, SFTConfig
from minirlhf.data.examples import encode_sft
from minirlhf.data.hub import model_folder
from minirlhf.data.prompts import choose_format
from minirlhf.data.rows import as_rows
from minirlhf.data.tokenizer import load_tokenizer
from minirlhf.errors import UserError
from tests.conftest import SHARED
from tests.tiny_tokenizer import CHAT_TEMPLATE, SPECIAL, byte_level, write_sentencepiece, write_tokenizer

REAL = ("smollm2", "mistral", "mistral-sentencepiece")
PIECES = "own-pieces"  # our own tokenizer of Mistral's kind, which needs no outside file
# Real templates that TRL ships, each with the token that ends a turn. Mistral's is in ../shared.
TURN_ENDS = {
    **dict.fromkeys(("qwen2_5", "qwen3", "qwen3_thinking_2507"), "<|im_end|>"),
    **dict.fromkeys(("llama3_1", "llama3_1_v2"), "<|eot_id|>"),
    **dict.fromkeys(("deepseek_r1_distill", "deepseek_r1_distill_v2"), "<｜end▁of▁sentence｜>"),
}
PUBLISHED = (*TURN_ENDS, "mistral")

# Our own templates, each with the habit of one family.
STYLES = {
    "plain": CHAT_TEMPLATE,
    # Llama 3: a dated system turn, trimmed content, tools as indented JSON.
    "dated": """{{- bos_token }}<|system|>Year: {{ strftime_now('%Y') }}
{% if tools is not none %}{{ tools | tojson(indent=4) }}{% endif %}
{% for m in messages %}
    {% if m.role == 'system' %}{{ m.content }}{% continue %}{% endif %}
    {{- '<|' + m.role + '|>\\n\\n' }}{% generation %}{{ m.content | trim }}
    {%- if m.tool_calls is defined %}{{ m.tool_calls | tojson }}{% endif %}{{ eos_token }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}{{ '<|assistant|>\\n\\n' }}{% endif %}""",
    # Mistral: the system prompt moves to the last user turn, and vanishes once that is answered.
    "moving": """{{- bos_token }}
{%- for m in messages if m.role != 'system' %}
    {%- if m.role == 'assistant' %}{{ ' ' + m.content | trim + eos_token }}
    {%- elif loop.last and messages[0].role == 'system' %}[Q] {{ messages[0].content }}: {{ m.content }}[/Q]
    {%- else %}[Q] {{ m.content }}[/Q]{% endif %}
{%- endfor %}""",
    # Qwen3: only the last answer keeps its thinking, and gets an empty block if it has none.
    "thinking": """{{- bos_token }}
{%- for m in messages %}
    {{- '<|' + m.role + '|>\\n' }}
    {%- if m.role == 'assistant' and loop.last and '</think>' not in m.content %}<think></think>{% endif %}
    {{- (m.content if loop.last else m.content.split('</think>')[-1]) + eos_token + '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|assistant|>\\n' }}
    {%- if enable_thinking is false %}<think></think>{% endif %}
{%- endif %}""",
    # DeepSeek-R1: the prompt opens the thinking, and no finished turn shows it.
    "opening": """{{- bos_token }}
{%- for m in messages %}<|{{ m.role }}|>{{ m.content.split('</think>')[-1] }}
    {%- if m.role == 'assistant' %}{{ eos_token }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|><think>{% endif %}""",
}


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]
    return [{"role": "system", "content": system}, *turns] if system else turns


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory()


@functools.cache
def folder_of(name):
    """A folder with one of REAL, PIECES, PUBLISHED or STYLES, or "base", which has no chat template."""
    if name == "smollm2":
        try:
            return model_folder("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
        except UserError as error:
            pytest.skip(str(error))
    mistral, folder = SHARED / "mistral-7b-v0.3", Path(_scratch().name) / name
    if name in REAL and not mistral.is_dir():
        pytest.skip("../shared/data is absent")
    if name == PIECES:
        return write_sentencepiece(folder, STYLES["moving"].replace("Q]", "INST]"))
    if name == "mistral":
        return mistral
    if name == "mistral-sentencepiece":
        folder.mkdir()
        for file in ("tokenizer.model", "tokenizer_config.json"):
            shutil.copyfile(mistral / file, folder / file)
        return folder
    write_tokenizer(folder, chat=False)
    if name in TURN_ENDS:
        trl = importlib.util.find_spec("trl") or pytest.skip("trl is not installed")
        shutil.copyfile(
            Path(trl.origin).parent / f"chat_templates/{name}.jinja", folder / "chat_template.jinja"
        )
        byte_level([*SPECIAL, TURN_ENDS[name]]).save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(
            json.dumps({"bos_token": "<s>", "eos_token": TURN_ENDS[name]})
        )
    elif name != "base":
        (folder / "chat_template.jinja").write_text(STYLES[name])
    return folder


@functools.cache
def tokenizer_of(name):
    return load_tokenizer(folder_of(name))


@functools.cache
def reference_of(name):
    """transformers' tokenizer. SentencePiece alone must give the ids of tokenizer.json."""
    transformers = pytest.importorskip("transformers")
    if name == "smollm2":  # transformers 5's AutoTokenizer drops the digit splitting of its tokenizer.json
        return transformers.PreTrainedTokenizerFast.from_pretrained(folder_of(name))
    return transformers.AutoTokenizer.from_pretrained(folder_of(name.removesuffix("-sentencepiece")))


def format_of(name, rows=(), **settings):
    return choose_format(tokenizer_of(name), ModelConfig(**settings), {}, rows)


def text_of(format, ids):
    return format.tokenizer.decode(ids, skip_special=False)


def marked(format, example):
    """The example's text, with «» around what is trained."""
    runs = itertools.groupby(zip(example.ids, example.trained), key=lambda token: token[1])
    return "".join(("«{}»" if on else "{}").format(text_of(format, [i for i, _ in run])) for on, run in runs)


def trained_text(name, *rows, **settings):
    """Each SFT example of these rows, marked."""
    rows, config = as_rows(rows), SFTConfig(max_length=10_000, **settings)
    format = choose_format(tokenizer_of(name), config, {}, rows, config.prompt_column)
    return [marked(format, example) for example in encode_sft(rows, format, config)]
