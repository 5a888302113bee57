"""Tokenizers in each call format, and a stand-in for the engine that says what a test tells it to."""

import functools
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from minirlhf.config import GenerateConfig
from minirlhf.data.prompts import choose_format
from minirlhf.data.rows import as_rows
from minirlhf.data.tokenizer import load_tokenizer
from minirlhf.sampling.completion import Completion
from minirlhf.sampling.request import Asked, Request
from minirlhf.sampling.settings import Sampling
from minirlhf.turns.episodes import load_turns
from tests.data.chat_models import format_of
from tests.tiny_tokenizer import byte_level

QWEN_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
QWEN_WORDS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
LLAMA_TOKENS = ["<|finetune_right_pad_id|>", "<|start_header_id|>", "<|eot_id|>", "<|end_header_id|>"]
MISTRAL_TOKENS = ["<s>", "[INST]", "</s>", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[TOOL_RESULTS]"]
GEMMA_TOKENS = ["<pad>", "<|turn>", "<turn|>", "<|tool_response>", "<tool_response|>", "<|tool_call>"]
# By how the names of their templates start in TRL: a tiny vocabulary, whose third token ends a turn.
FAMILIES = {
    ("qwen", "smollm"): (QWEN_TOKENS, QWEN_WORDS),
    ("llama3",): ([*LLAMA_TOKENS, "<|python_tag|>"], []),
    ("mistral",): ([*MISTRAL_TOKENS, "[/TOOL_RESULTS]", "[THINK]", "[/THINK]"], []),
    ("gemma3",): (["<pad>", "<start_of_turn>", "<end_of_turn>"], []),
    ("gemma4",): ([*GEMMA_TOKENS, "<tool_call|>", "<|channel>", "<channel|>", '<|"|>'], []),
    ("smolvlm", "idefics3"): (["<pad>", "<|im_start|>", "<end_of_utterance>"], []),
    ("deepseek_r1",): (["<pad>", "<｜User｜>", "<｜end▁of▁sentence｜>"], ["<think>", "</think>"]),
}
LOCAL = ("smollm2", "mistral", "mistral-sentencepiece", "plain", "base")  # whole tokenizers, not TRL's


def write_family(folder, name):
    """Writes the tokenizer of one of TRL's templates, and returns its vocabulary's size."""
    trl = pytest.importorskip("trl")
    special, words = next(tokens for starts, tokens in FAMILIES.items() if name.startswith(starts))
    tokenizer = byte_level(special)
    tokenizer.add_tokens(words)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        f'{{"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "{special[2]}", '
        f'"pad_token": "{special[0]}", "bos_token": "{special[0]}"}}'
    )
    if name.startswith("gemma4"):  # its calls end at the token that opens the result
        (folder / "generation_config.json").write_text('{"eos_token_id": [2, 3]}')
    template = Path(trl.__file__).with_name("chat_templates") / f"{name}.jinja"
    (folder / "chat_template.jinja").write_text(template.read_text())
    return tokenizer.get_vocab_size()


@functools.cache
def model_format(name):
    if name in LOCAL:
        return format_of(name)
    with tempfile.TemporaryDirectory() as folder:
        write_family(Path(folder), name)
        return choose_format(load_tokenizer(folder), GenerateConfig(), {})


def add(a: int, b: int = 0) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def echo(text: str) -> str:
    """Says it back.

    Args:
        text: Anything.
    """
    return text


def tagged(name, arguments="{}"):
    return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'


def scripted_engine(tokenizer, scripts, limit):
    """Keeps the engine's side of the contract. All rows take a turn before any reply is waited for."""

    def complete(conversations):
        rows = [SimpleNamespace(ids=[], sampled=[], truncated=False) for _ in conversations]
        live = dict(enumerate(map(iter, scripts)))
        while live:
            futures = {}
            for index, script in live.items():
                row, turn = rows[index], [*tokenizer.encode(next(script))]
                turn += [] if turn and turn[-1] in tokenizer.eos_ids else [tokenizer.eos_id]
                row.truncated = len(turn) > limit - len(row.ids)
                turn = turn[: limit - len(row.ids)]
                row.ids += turn
                row.sampled += [True] * len(turn)
                if not row.truncated:
                    futures[index] = conversations[index].respond(turn, limit - len(row.ids))
            going_on = []
            for index, future in futures.items():
                row, reply = rows[index], future.result().ids if future else []
                row.truncated = bool(reply) and len(reply) >= limit - len(row.ids)
                if reply and not row.truncated:
                    row.ids += reply
                    row.sampled += [False] * len(reply)
                    going_on.append(index)
            live = {index: live[index] for index in going_on}
        return [Completion(row.ids, [0.0] * sum(row.sampled), row.truncated, row.sampled) for row in rows]

    return complete


def answering(monkeypatch, answer):
    """Puts `answer(prompts, conversations)`, which returns the completions, in the scheduler's place."""

    def complete(model, adapters, prompts, *_, conversations, **__):
        return answer(prompts, conversations)

    monkeypatch.setattr("minirlhf.policy.complete", complete)


def play(
    scripts,
    rows=({"prompt": "Hi"},),
    model="plain",
    limit=2000,
    seed=1,
    turns=None,
    replace_result=None,
    **settings,
):
    """Plays one group for each row, with a script of the model's turns for each episode."""
    config, format = GenerateConfig(**settings), model_format(model)
    turns = turns or load_turns(config)
    prompts = turns.encode(as_rows(rows), format, config)
    seeds = [seed + 1000 * number for number in range(len(prompts))]
    sampling = Sampling(format.tokenizer, len(scripts) // len(prompts), limit)
    request = Request(format, sampling, [*map(Asked, prompts, seeds)], [])
    request.start_episodes(turns, replace_result)
    with request.watched(None):
        completions = scripted_engine(format.tokenizer, scripts, limit)(request.conversations)
    return [sample for group in request.groups(completions) for sample in group]


def results(outcome):
    return outcome.episode.transcript.results
