"""Gemma 3's text model. Five layers in six have a sliding window, and a RoPE of their own.

model/families/gemma3.py has its layer. Gemma 4 builds on both files.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from minirlhf.plan.architecture import Architecture
from minirlhf.plan.architecture_vision import Shapes
from minirlhf.plan.config_file import ConfigFile
from minirlhf.plan.families import FULL, SLIDING, attention_biases, mistral3, read_decoder, sliding_windows
from minirlhf.plan.gguf_form import GgufForm, Setting, Tensor, refuse_if

DEFAULTS = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


class Heads(NamedTuple):
    """The attention of the sliding layers, or that of the others."""

    kv_heads: int
    size: int
    query_scale: float  # beside the usual 1 / sqrt(size)
    theta: float
    slowdown: float  # divides RoPE's frequencies
    waves: int  # how many of them turn at all


@dataclass(frozen=True, kw_only=True)
class Gemma3Shape(Architecture):
    sliding: Heads
    full: Heads

    def heads_of(self, layer: int) -> Heads:
        return self.sliding if self.windows[layer] else self.full

    def more_kept(self, layer: int) -> int:
        """The two further norms keep their inputs, as do those of the heads."""
        return 2 * self.width + self.heads * self.heads_of(layer).size + math.prod(self.cached(layer))

    def layer_tensors(self, layer: int) -> Shapes:
        norms = (f"model.layers.{layer}.{place}_feedforward_layernorm.weight" for place in ("pre", "post"))
        return super().layer_tensors(layer) | dict.fromkeys(norms, (self.width,))


def read(config: ConfigFile) -> Architecture:
    """From 4B on, it is released beside a tower that is not run here."""
    shape = read_text(config.part("text_config"))
    return replace(shape, names=mistral3.NAMES, tied=bool(config.get("tie_word_embeddings", True)))


def read_text(config: ConfigFile) -> Architecture:
    config = config.with_defaults(**DEFAULTS)
    for key in ("use_bidirectional_attention", "attn_logit_softcapping", "final_logit_softcapping"):
        config.choice(key, False)
    shape = read_gemma(config, "gemma3")
    query_scale = math.sqrt(shape.head_size / config.number("query_pre_attn_scalar", 256))

    def heads(rope: ConfigFile) -> Heads:
        slowdown = rope.number("factor") if rope.choice("rope_type", "default", "linear") == "linear" else 1
        theta = rope.number("rope_theta")
        return Heads(shape.kv_heads, shape.head_size, query_scale, theta, slowdown, shape.head_size // 2)

    # The first releases have these keys at the top level.
    sliding = rope_of(config, SLIDING).with_defaults(rope_theta=config.get("rope_local_base_freq", 1e4))
    full = rope_of(config, FULL).with_defaults(rope_theta=config.get("rope_theta", 1e6))
    if config.get("rope_scaling"):
        full = full.with_values(**config.part("rope_scaling").values)
    return Gemma3Shape(**vars(replace(shape, norm_offset=1.0)), sliding=heads(sliding), full=heads(full))


def read_gemma(config: ConfigFile, family: str) -> Architecture:
    """Returns what Gemma 3 and 4 have in common."""
    config.choice("hidden_activation", "gelu_pytorch_tanh")
    shape = read_decoder(config.with_values(hidden_act=None, rope_parameters=None, rope_scaling=None), family)
    period = config.count("sliding_window_pattern", 6)
    return replace(
        shape,
        layer=family,
        windows=sliding_windows(config, [layer for layer in range(shape.layers) if (layer + 1) % period]),
        biased=attention_biases(config),
        qk_norm=True,
        overflows_fp16=True,
    )


def rope_of(config: ConfigFile, kind: str) -> ConfigFile:
    """Returns RoPE's settings for one kind of layer."""
    both = config.part("rope_parameters") if config.get("rope_parameters") else ConfigFile(config.path, {})
    return both.with_defaults(**{kind: {}}).part(kind)


def gguf(shape: Gemma3Shape) -> GgufForm:
    full = [layer for layer, window in enumerate(shape.windows) if not window]
    period = min(full, default=shape.layers) + 1
    refuse_if(full != list(range(period - 1, shape.layers, period)), "irregular layer_types")
    settings = gguf_settings(shape) | {"attention.sliding_window_pattern": period}
    if shape.full.slowdown != 1:
        settings |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(shape.full.slowdown)}
    return GgufForm("gemma3", settings, _as_in_llama_cpp, has_windows=True)


def gguf_settings(shape: Gemma3Shape) -> dict[str, Setting]:
    refuse_if(shape.biased, "attention_bias in Gemma")
    refuse_if(shape.sliding.slowdown != 1, "a stretched RoPE in Gemma's sliding layers")
    return {
        "attention.sliding_window": max(filter(None, shape.windows), default=0),
        "rope.freq_base": float(shape.full.theta),
        "rope.freq_base_swa": float(shape.sliding.theta),
    }


def _as_in_llama_cpp(shape: Gemma3Shape, name: str, tensor: Tensor) -> dict[str, Tensor]:
    if name.endswith("norm.weight"):
        tensor = tensor.float() + shape.norm_offset
    if name.endswith("q_norm.weight"):
        # llama.cpp has no key for the queries' scale. It takes that of the 27B model for any with 62 layers.
        assumed = shape.width // shape.heads if shape.layers == 62 else shape.head_size
        tensor = tensor * shape.full.query_scale * math.sqrt(assumed / shape.head_size)
    return {name: tensor}
