"""In a real llama.cpp and a real Ollama, a GGUF export gets our prompt ids and writes our greedy tokens."""

import json
import os
import re
import runpy
from pathlib import Path

import pytest
import torch

from minirlhf import grpo, sft
from minirlhf.config import ModelConfig
from minirlhf.data.prompts import ALPACA_TEMPLATE, choose_format
from minirlhf.data.source import find_source
from minirlhf.data.tool_format import with_tools
from minirlhf.model.adapter_files import load_adapter
from minirlhf.spec import Spec
from tests import tiny
from tests.data.chat_models import folder_of
from tests.exporting.servers import AWKWARD, llama_server, ollama_server, program, tiny_run, to_gguf
from tests.model import plain
from tests.tiny_tokenizer import CHAT_TEMPLATE

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
BRIEF = {"system_prompt": 'Be {{ brief }}, """or\\else""".\u00a0\n'}
JSON, SENTENCEPIECE = (
    ["tokenizer.json", "tokenizer_config.json"],
    ["tokenizer.model", "tokenizer_config.json"],
)
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No system turns.') }}{% endif %}"
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
CASES = {
    "llama": {"family": "llama", "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "llama3": {"family": "llama", "tokenizer": "llama3", "rope_scaling": LLAMA3_ROPE, "record": BRIEF},
    "qwen2": {"family": "qwen2", "tokenizer": "qwen", "record": {"prompt_template": ALPACA_TEMPLATE}},
    "qwen3": {"family": "qwen3", "tokenizer": "qwen", "head_dim": 32, "tie_word_embeddings": True},
    "llama 3.1's template": {"family": "llama", "tokenizer": "llama3", "template": "llama3_1"},
    "qwen2.5's template": {"family": "qwen2", "tokenizer": "qwen", "template": "qwen2_5"},
    "qwen3's template": {"family": "qwen3", "tokenizer": "qwen", "template": "qwen3"},
    "nemo": {"family": "mistral", "tokenizer": "nemo", "head_dim": 8},
    "no system": {"family": "llama", "record": {"chat_template": NO_SYSTEM + CHAT_TEMPLATE}},
    "plain tools": {"family": "llama", "record": {"used_for": ["tools"]}},
    "qwen2.5's tools": {"family": "qwen2", "template": "qwen2_5", "record": {"used_for": ["episodes"]}},
    "alpaca and tools": {
        "family": "llama",
        "record": {"used_for": ["tools"], "prompt_template": ALPACA_TEMPLATE},
    },
    "no thinking": {"family": "qwen3", "tokenizer": "qwen", "template": "qwen3", "record": NO_THINKING},
    "mistral chat": {"family": "mistral", "tokenizer": JSON},
    "mistral system": {"family": "mistral", "tokenizer": SENTENCEPIECE, "record": BRIEF},
    "mistral alpaca": {
        "family": "mistral",
        "tokenizer": JSON,
        "record": {"prompt_template": ALPACA_TEMPLATE},
    },
    "mistral plain": {"family": "mistral", "tokenizer": JSON, "record": {"use_chat_template": False}},
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
MSCALE = YARN | {"rope_theta": 100.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
# llama.cpp alone is given these.
NEWER = {
    "yarn": {"family": "qwen2", "tokenizer": "qwen", "rope_scaling": YARN},
    "ministral": {"family": "ministral", "sliding_window": 512},
    "ministral3": {"family": "ministral3", "tokenizer": "nemo"},
    "mistral3": {"family": "mistral3", "rope_parameters": MSCALE},
    "smollm3": {"family": "smollm3", "num_hidden_layers": 4, "no_rope_layer_interval": 4},
    "qwen3_5": {"family": "qwen3_5", "tokenizer": "qwen3.5", "linear_key_head_dim": 16},
    "mixtral": {"family": "mixtral"},
    "qwen3_moe": {"family": "qwen3_moe", "tokenizer": "qwen", "mlp_only_layers": [], "norm_topk_prob": True},
    "qwen3_5_moe": {"family": "qwen3_5_moe", "tokenizer": "qwen3.5", "linear_key_head_dim": 16},
    "granitemoe": {"family": "granitemoe"},
    "qwen2_5_vl": {"family": "qwen2_5_vl"},
    "qwen3_vl": {"family": "qwen3_vl"},
    "idefics3": {"family": "idefics3"},
    "gemma3": {"family": "gemma3", "tokenizer": "gemma"},
    "gemma4 small": {
        "family": "gemma4_text",
        "tokenizer": "gemma",
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
    },
    "gemma4 large": {"family": "gemma4", "tokenizer": "gemma"},
}
NEW_TOKENS = 12


def user(text):
    return {"role": "user", "content": text}


NUMBERS = {
    "a": {"type": "integer", "description": "One."},
    "b": {"type": "array", "items": {"type": "number"}},
}
PARAMETERS = {"type": "object", "properties": NUMBERS, "required": ["a"]}
ADD = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": PARAMETERS}}
CHOICES = {"way": {"type": "string", "enum": ["up", "down"]}, "a": NUMBERS["a"], "c": {"type": "number"}}
WORDS = ADD | {
    "function": ADD["function"]
    | {"parameters": PARAMETERS | {"properties": CHOICES, "required": ["way", "a"]}}
}
CALL = {"id": "call00001", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
CALLED = [
    user("Add."),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "1", "tool_call_id": "call00001"},
]


class Case:
    def __init__(self, name, folder, request):
        self.name, options = name, dict((CASES | NEWER)[name])
        if isinstance(options.get("tokenizer"), list):
            real = request.getfixturevalue("shared") / "mistral-7b-v0.3"
            options["tokenizer"] = [real / file for file in options["tokenizer"]]
        if published := options.pop("template", None):
            template = folder_of(published) / "chat_template.jinja"
            options["record"] = {"chat_template": template.read_text(), **options.get("record", {})}
        self.adapter = tiny_run(folder, **options)
        source = find_source(str(self.adapter), None)
        self.format = choose_format(source.tokenizer, ModelConfig(), source.inherited)
        self.is_chat = self.format.sends_chat
        self.gguf = to_gguf(self.adapter)

    def chats(self, text=AWKWARD):
        """Each chat, with the ids that training would give it."""
        yield [user(text)], self.format.encode(text, "")
        if self.is_chat:
            longer = [user("Hi."), {"role": "assistant", "content": " Hello."}, user("Why?")]
            yield longer, self.format.encode(longer, "")
            if self.name != "no system":
                longer = [{"role": "system", "content": "Be kind."}, *longer]
                yield longer, self.format.encode(longer, "")

    @torch.no_grad()
    def greedy(self, ids):
        """Our tokens, and their log-probs."""
        model = plain.load(self.adapter.parent / "model")
        adapters, tokens, logprobs = [load_adapter(str(self.adapter), model.shape)], [], []
        while len(tokens) < NEW_TOKENS and not self.format.tokenizer.eos_ids & set(tokens):
            best = plain.logits(model, ids + tokens, adapters)[-1].log_softmax(0).max(0)
            tokens.append(int(best.indices))
            logprobs.append(float(best.values))
        return tokens, logprobs


@pytest.mark.parametrize("name", CASES | NEWER)
def test_llama_cpp(name, tmp_path, request, capsys):
    program("llama-server")
    case = Case(name, tmp_path, request)
    assert "warning" not in capsys.readouterr().err
    with llama_server(case.gguf) as post:
        for chat, ids in case.chats():
            prompt = post("/apply-template", messages=chat)["prompt"]
            assert post("/tokenize", content=prompt, add_special=True)["tokens"] == ids
            tokens, logprobs = case.greedy(ids)
            asking = {"n_predict": NEW_TOKENS, "temperature": 0, "return_tokens": True, "n_probs": 1}
            answer = post("/completion", prompt=prompt, **asking)
            assert answer["tokens"] == tokens
            theirs = [step["logprob"] for step in answer["completion_probabilities"]]
            assert theirs == pytest.approx(logprobs, abs=1e-3)
            reply = post("/v1/chat/completions", messages=chat, max_tokens=NEW_TOKENS, temperature=0)
            assert reply["usage"]["prompt_tokens"] == len(ids)
            assert reply["choices"][0]["message"]["content"].strip() == answer["content"].strip()
        if name in ("plain tools", "qwen2.5's tools", "alpaca and tools", "mistral chat"):
            prompt = post("/apply-template", messages=CALLED, tools=[ADD])
            wanted = with_tools(case.format, [ADD]).encode(CALLED, "")
            assert post("/tokenize", content=prompt["prompt"], add_special=True)["tokens"] == wanted, prompt
        if name == "llama 3.1's template":
            dated = post("/apply-template", messages=chat, chat_template_kwargs={"date_string": "1 May 2001"})
            assert "Today Date: 1 May 2001" in dated["prompt"]
        if not case.is_chat:  # a raw prompt, as a completion endpoint takes it
            raw = case.format.render(AWKWARD, "")
            assert post("/tokenize", content=raw, add_special=True)["tokens"] == case.format.encode(
                AWKWARD, ""
            )


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with ollama_server(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.mark.parametrize("name", CASES)
def test_ollama(name, ollama, tmp_path, request):
    """Ollama shows no ids, so we compare the prompt's text and length, and the answer with its log-probs."""
    (post, create), case = ollama, Case(name, tmp_path, request)
    create("tiny", case.gguf)
    options = {"temperature": 0, "num_predict": NEW_TOKENS, "num_thread": 1, "num_ctx": 2048}
    asking = {"model": "tiny", "stream": False, "options": options, "logprobs": True}
    # For Qwen3, Ollama has a tokenizer of its own, which merges a long run of spaces in another order.
    text = re.sub(" {3,}", "  ", AWKWARD) if CASES[name]["family"] == "qwen3" else AWKWARD
    for chat, ids in case.chats(text):
        shown = post("/api/chat", messages=chat, _debug_render_only=True, **asking)
        added = case.format.tokenizer.bos_id is not None
        wanted = case.format.render(chat if chat[1:] else text, "").removeprefix("<s>" * added)
        assert shown["_debug_info"]["rendered_template"] == wanted
        answer = post("/api/chat", messages=chat, **asking)
        assert answer["prompt_eval_count"] == len(ids)
        if "template" in CASES[name]:
            continue  # these random models have near ties, which Ollama's fp16 cache breaks otherwise
        tokens, logprobs = case.greedy(ids)
        assert answer["message"]["content"].strip() == case.format.tokenizer.decode(tokens).strip()
        assert [step["logprob"] for step in answer["logprobs"]] == pytest.approx(logprobs, abs=0.02)
    if name in ("plain tools", "qwen2.5's tools"):
        for chat in (CALLED[:1], [{"role": "system", "content": "Be kind."}, *CALLED, *CALLED[1:]]):
            shown = post("/api/chat", messages=chat, tools=[WORDS], _debug_render_only=True, **asking)
            text, wanted = (
                shown["_debug_info"]["rendered_template"],
                with_tools(case.format, [WORDS]).render(chat, ""),
            )
            if name != "plain tools":  # Ollama writes a schema with no spaces, and in an order of its own
                text, wanted = (re.sub(r'\n\{"type": ?"function".*', "", each) for each in (text, wanted))
            assert text == wanted.removeprefix("<s>")
    if name == "no system":
        refused = post("/api/chat", messages=[{"role": "system", "content": "Hi."}, user("Why?")], **asking)
        assert "without a system turn" in refused["error"]
    post("/api/chat", model="tiny", keep_alive=0)


def test_both_servers_stop_where_training_did(ollama, tmp_path, request):
    case = Case("llama", tmp_path / "endless", request)
    chat, ids = next(case.chats("Why?"))
    tokens = case.greedy(ids)[0]
    texts = [case.format.tokenizer.decode([token]) for token in tokens]
    at = next(at for at in range(1, len(texts)) if texts[at] not in "".join(texts[:at]))
    others = ["a,\\n \n", "-x"]
    for number, stops in enumerate([{"stop_strings": [*others, texts[at]]}, {"eos_token_ids": [tokens[at]]}]):
        file = to_gguf(tiny_run(tmp_path / str(number), **CASES["llama"], record=stops))
        with llama_server(file) as post:
            reply = post("/v1/chat/completions", messages=chat, max_tokens=NEW_TOKENS, temperature=0)
            settings = post("/completion", prompt="Hi", n_predict=1)["generation_settings"]
        assert reply["usage"]["completion_tokens"] == at + 1 < NEW_TOKENS
        assert settings["stop"] == stops.get("stop_strings", [])
        post, create = ollama
        create("stops", file)
        options = {"temperature": 0, "num_predict": NEW_TOKENS, "num_thread": 1, "num_ctx": 512}
        answer = post("/api/chat", model="stops", messages=chat, stream=False, options=options, keep_alive=0)
        assert answer["message"]["content"].strip() == "".join(texts[:at]).strip()


@pytest.mark.skipif(not os.environ.get("MINIRLHF_REAL_MODELS"), reason="set MINIRLHF_REAL_MODELS=1")
def test_the_calculator_example_answers_with_its_tool(tmp_path, monkeypatch):
    program("llama-server")
    (tmp_path / "examples").symlink_to(Path(__file__).parents[2] / "examples")
    monkeypatch.chdir(tmp_path)
    calculate = runpy.run_path("examples/calculator.py", run_name="__main__")["calculate"]
    sft.main(["examples/calculator-sft.yaml"])
    grpo.main(["examples/calculator.yaml", "max_steps=1", "batch_size=4", "num_generations=4", "test_size=0"])
    run = tmp_path / "runs/calculator"
    file = to_gguf(run, None)
    spec = Spec.find(run, {"tools": ["examples/calculator.py:calculate"]})
    tools = spec.turns.schemas(spec.as_row("?"))
    format = with_tools(spec.format, tools)
    rows = tiny.read_lines("runs/calculator.jsonl")[-5:]

    with llama_server(file) as post:

        def ask(chat, ids):
            prompt = post("/apply-template", messages=chat, tools=tools)["prompt"]
            assert post("/tokenize", content=prompt, add_special=True)["tokens"] == ids
            reply = post("/v1/chat/completions", messages=chat, tools=tools, temperature=0, max_tokens=80)
            assert reply["usage"]["prompt_tokens"] == len(ids)
            return reply["choices"][0]["message"]

        for row in rows:
            chat = [user(row["prompt"])]
            chat.append(ask(chat, spec.encode([spec.as_row(row["prompt"])])[0].ids))
            (call,) = chat[-1]["tool_calls"]
            result = calculate(**json.loads(call["function"]["arguments"]))
            chat.append({"role": "tool", "tool_call_id": call["id"], "content": str(result)})
            trained = [chat[0], *row["completion"][:2]]
            assert ask(chat, format.encode(trained, ""))["content"] == f"It is {row['answer']}."
