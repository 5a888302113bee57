"""Real llama.cpp and Ollama servers on loopback, and models to give them. Tests skip without the programs."""

import json
import os
import re
import shlex
import shutil
import socket
import string
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress

import pytest
from safetensors.torch import load_file, save_file
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from minirlhf.config.policy import EXPERT_STACKS, PROJECTIONS
from minirlhf.data.tokenizer import load_tokenizer
from minirlhf.export import ExportConfig, export
from tests import tiny, tiny_vision
from tests.tiny_families import FAMILIES, write_family
from tests.tiny_smolvlm import write_smolvlm
from tests.tiny_tokenizer import SPECIAL

AWKWARD = (
    "It's 12345 or 3.14159, I'LL say: camelCaseWord, HTTPServer's and a/b.\n\n/Größe 猫 🙂?\r\n"
    "def f(x):\n        return  x\t+ 1" + " " * 21 + "end!"
)
_START = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_END = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# As in these models' tokenizer.json files.
PATTERNS = {
    "llama3": _START + r"\p{N}{1,3}" + _END,
    "qwen": _START + r"\p{N}" + _END,
    "qwen3.5": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "nemo": r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
}


def write_splitting_tokenizer(folder, pattern, adds_bos):
    """Its merges are learnt on unsplit text, so a server that splits by another rule gets other ids."""
    tokenizer = Tokenizer(models.BPE())
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = as_bytes, decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    pieces = [AWKWARD[start : start + 4] for start in range(len(AWKWARD))]
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(pieces, trainer)
    split = pre_tokenizers.Split(Regex(PATTERNS.get(pattern, pattern)), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    tokenizer.model.ignore_merges = not pattern.startswith("qwen")
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))


def write_gemma_tokenizer(folder):
    """In the form of Gemma's: SentencePiece as merges, no space in front, and runs of spaces added too."""
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "\n", *string.ascii_letters]
    merges = [
        tuple(pair.split(" ")) for pair in ["▁ ▁", "▁▁ ▁▁", "\n \n", "▁ a", "e r", "n d", "▁a nd", "▁ s"]
    ]
    vocab = {piece: index for index, piece in enumerate([*pieces, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("▁▁", "▁▁▁▁", "\n", "\n\n")])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))


def tiny_run(folder, family, tokenizer=None, record=None, **overrides):
    """An adapter on a tiny model. `tokenizer` is one of PATTERNS, or a list of real files."""
    if tokenizer:
        overrides["vocab_size"] = 416 if isinstance(tokenizer, str) else 32768
    if family in tiny_vision.FAMILIES:
        model = tiny_vision.write_vision_model(folder / "model", family)
    elif family == "idefics3":
        model = write_smolvlm(folder / "model")
    else:
        model = (write_family if family in FAMILIES else tiny.write_model)(
            folder / "model", family, **overrides
        )
    if tokenizer == "gemma":
        write_gemma_tokenizer(model)
    elif isinstance(tokenizer, str):
        write_splitting_tokenizer(model, tokenizer, adds_bos=not tokenizer.startswith("qwen"))
    elif tokenizer:
        (model / "tokenizer.json").unlink()
        for path in tokenizer:
            shutil.copyfile(path, model / path.name)
    _keep_to_text(model)
    adapter = tiny.write_adapter(folder / "adapter", model, alpha=16, targets=PROJECTIONS + EXPERT_STACKS)
    (adapter / "minirlhf.json").write_text(json.dumps({"use_4bit": False, **(record or {})}))
    return adapter


def _keep_to_text(model):
    """A server fails on output that is no UTF-8, so tokens of stray bytes get logits near zero."""
    tokenizer, tensors = load_tokenizer(model), load_file(model / "model.safetensors")
    head = tensors[max(name for name in tensors if name.endswith("embed_tokens.weight"))]
    head = next((tensor for name, tensor in tensors.items() if name.endswith("lm_head.weight")), head)
    texts = [tokenizer.decode([index]) for index in range(len(head))]
    head[[index for index, text in enumerate(texts) if not text or {"\ufffd", "\0"} & set(text)]] /= 10
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, model / "model.safetensors")


def to_gguf(adapter, dtype="f32", name="model.gguf"):
    return export(ExportConfig(sft_model_path=adapter, output_dir=adapter.parent / name, dtype=dtype))


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(command, port, ready, log, environment=None):
    """Yields a function that posts JSON to the server, and returns its answer, which may be an error."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **body):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", json.dumps(body).encode(), headers)
        try:
            return json.load(opener.open(request, timeout=300))
        except urllib.error.HTTPError as error:
            return json.load(error)

    with open(log, "wb") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
    try:
        for _ in range(1200):
            assert server.poll() is None, log.read_text(errors="replace")[-3000:]
            with suppress(OSError):
                opener.open(f"http://127.0.0.1:{port}{ready}", timeout=5)
                break
            time.sleep(0.1)
        else:
            pytest.fail(f"{command[0]} never answered: {log.read_text(errors='replace')[-3000:]}")
        yield post
    finally:
        server.terminate()
        server.wait()


def llama_server(path):
    """Runs the card's command, with fp32 keys and values, so that only the file can differ from us."""
    port, card = free_port(), path.with_suffix(".README.md").read_text()
    _, *words = shlex.split(re.search("^llama-server .*", card, re.MULTILINE)[0])
    command = [program("llama-server"), *(path if word == path.name else word for word in words)]
    command += (
        f"--host 127.0.0.1 --port {port} -t 1 -c 1024 -np 1 -ctk f32 -ctv f32 -fa off --no-warmup".split()
    )
    return serving(command, port, "/health", path.with_suffix(".log"))


@contextmanager
def ollama_server(home):
    """Yields `post`, and a function that creates a model from a GGUF export's Modelfile."""
    ollama, port = program("ollama"), free_port()
    settings = {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    environment = {"PATH": os.environ["PATH"], **settings}

    def create(name, path):
        command = [ollama, "create", name, "-f", path.with_suffix(".Modelfile")]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    with serving([ollama, "serve"], port, "/", home / "ollama.log", environment) as post:
        yield post, create
