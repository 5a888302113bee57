"""Llama, and models in its form such as SmolLM2: the plain decoder, with biases if the config asks."""

from dataclasses import replace

from minirlhf.plan.architecture import Architecture
from minirlhf.plan.config_file import ConfigFile
from minirlhf.plan.families import attention_biases, mlp_biases, read_decoder
from minirlhf.plan.gguf_form import GgufForm, Tensor


def read(config: ConfigFile) -> Architecture:
    shape = read_decoder(config.with_defaults(max_position_embeddings=2048), "llama")
    return replace(shape, biased=attention_biases(config) | mlp_biases(config))


def gguf(shape: Architecture) -> GgufForm:
    return GgufForm("llama", convert=_with_neighbouring_pairs, has_llama3_rope=True)


def _with_neighbouring_pairs(shape: Architecture, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Reorders each head's rows: our RoPE turns i with i + D/2, and llama.cpp's Llama 2i with 2i + 1."""
    if ".q_proj." in name or ".k_proj." in name:
        halves = tensor.unflatten(0, (-1, 2, shape.head_size // 2))  # [H, 2, D/2, ...]
        tensor = halves.transpose(1, 2).flatten(0, 2)
    return {name: tensor}
