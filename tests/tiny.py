"""Tiny random models and adapters on disk, as transformers and PEFT would save them."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from minirlhf.config import PROJECTIONS
from minirlhf.model.adapter_files import adapter_files
from minirlhf.model.lora import TrainedAdapter, fresh_adapter
from minirlhf.plan.architecture import read_architecture
from tests.tiny_tokenizer import write_tokenizer


def write_model(folder, family="llama", chat=True, seed=0, **overrides):
    """`overrides` go into config.json."""
    folder = Path(folder)
    config = {
        "model_type": family,
        "architectures": [f"{family.capitalize()}ForCausalLM"],
        "vocab_size": write_tokenizer(folder, chat),
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "sliding_window": None,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
        **overrides,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, size in read_architecture(folder).tensors().items():
        values = torch.randn(size, generator=generator)
        tensors[name] = 1 + values / 10 if "norm" in name else values * size[-1] ** -0.5
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def random_adapter(shape, rank=4, alpha=8, seed=0, targets=PROJECTIONS):
    """Unlike a fresh one, it changes the model: B is not zero."""
    adapter = TrainedAdapter(fresh_adapter(shape, targets, rank, alpha, seed), torch.device("cpu"))
    generator = torch.Generator().manual_seed(seed + 1)
    for factors in adapter.factors.values():
        factors.b.detach().normal_(0, 0.05, generator=generator)
    return adapter


def write_adapter(folder, model, **options):
    folder, shape = Path(folder), read_architecture(Path(model))
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in adapter_files(random_adapter(shape, **options).factors, shape, str(model)).items():
        (folder / name).write_bytes(content)
    return folder


def edit_json(path, **changes):
    """A value of `...` removes its key."""
    content = json.loads(Path(path).read_text()) | changes
    Path(path).write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]
