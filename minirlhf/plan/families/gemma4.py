"""Gemma 4's dense text model: Gemma 3, with larger heads in the layers that see the whole text.

In those, the keys may serve as values too. In the small models, the last layers reuse the keys and values of
earlier ones, and every layer has an embedding of its own. model/families/gemma4.py has the layer.
"""

import math
from dataclasses import dataclass, replace

from minirlhf.errors import UserError
from minirlhf.plan.architecture import Architecture, Names
from minirlhf.plan.architecture_vision import Shapes
from minirlhf.plan.config_file import ConfigFile
from minirlhf.plan.families import FULL, SLIDING, gemma3
from minirlhf.plan.families.gemma3 import Gemma3Shape, Heads
from minirlhf.plan.gguf_form import GgufForm, Setting, Tensor, refuse_if

DEFAULTS = gemma3.DEFAULTS | {
    "vocab_size": 262144,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
}
FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
UNUSED = ("vision_tower", "audio_tower", "embed_vision", "embed_audio", "vision_embedder")
NAMES = Names(decoder="model.language_model.", unused=tuple(f"model.{part}." for part in UNUSED))
PLAIN_NAMES = Names()
NEVER_TURNS = 1e30  # llama.cpp divides a frequency by this


@dataclass(frozen=True, kw_only=True)
class Gemma4Shape(Gemma3Shape):
    sources: tuple[int, ...]  # for each layer, the one whose keys and values it attends to
    keys_as_values: bool  # in the layers without a window
    shared_mlp_width: int  # of the layers that have no keys of their own
    input_size: int  # of each layer's own embedding; 0 without
    logit_cap: float  # 0 without

    def cached(self, layer: int) -> tuple[int, int]:
        heads = self.heads_of(layer)
        return heads.kv_heads if self.sources[layer] == layer else 0, heads.size

    def projections(self, layer: int | None = None) -> dict[str, tuple[int, int]]:
        if layer is None:
            return super().projections()
        kv_heads, size = self.cached(layer)
        queries, keys = self.heads * size, kv_heads * size
        mlp_width = self.mlp_width if keys else self.shared_mlp_width
        outputs = {
            "q_proj": queries,
            "k_proj": keys,
            "v_proj": 0 if self.keys_as_values and not self.windows[layer] else keys,
            "gate_proj": mlp_width,
            "up_proj": mlp_width,
        }
        readers = {name: (count, self.width) for name, count in outputs.items() if count}
        return readers | {"o_proj": (self.width, queries), "down_proj": (self.width, mlp_width)}

    def more_kept(self, layer: int) -> int:
        own_input = 3 * self.input_size + self.width if self.input_size else 0
        return super().more_kept(layer) + math.prod(self.cached(layer)) + own_input

    def layer_tensors(self, layer: int) -> Shapes:
        prefix, (kv_heads, size) = f"model.layers.{layer}", self.cached(layer)
        shapes = super().layer_tensors(layer) | {f"{prefix}.layer_scalar": (1,)}
        shapes |= {f"{prefix}.self_attn.{norm}.weight": (size,) for norm in ("q_norm", "k_norm")}
        if not kv_heads:
            del shapes[f"{prefix}.self_attn.k_norm.weight"]
        if self.input_size:
            shapes[f"{prefix}.per_layer_input_gate.weight"] = (self.input_size, self.width)
            shapes[f"{prefix}.per_layer_projection.weight"] = (self.width, self.input_size)
            shapes[f"{prefix}.post_per_layer_input_norm.weight"] = (self.width,)
        return shapes

    def tensors(self) -> Shapes:
        shapes = super().tensors()
        if self.input_size:
            shapes["model.embed_tokens_per_layer.weight"] = (self.vocab, self.layers * self.input_size)
            shapes["model.per_layer_model_projection.weight"] = (self.layers * self.input_size, self.width)
            shapes["model.per_layer_projection_norm.weight"] = (self.input_size,)
        return shapes


def read(config: ConfigFile) -> Architecture:
    """It is released beside parts for images and sound that are not run here."""
    shape = read_text(config.part("text_config"), NAMES)
    return replace(shape, tied=bool(config.get("tie_word_embeddings", True)))


def read_text(config: ConfigFile, names: Names = PLAIN_NAMES) -> Architecture:
    config = config.with_defaults(**DEFAULTS)
    if config.get("enable_moe_block"):
        raise UserError(f"{config.path}: Gemma 4 with experts is not supported. Use a dense Gemma 4.")
    config.choice("use_bidirectional_attention", "vision")
    shape = gemma3.read_gemma(config, "gemma4")
    shape = replace(shape, windows=(*shape.windows[:-1], None))  # the last layer always sees the whole text

    first_shared = shape.layers - _count_or_zero(config, "num_kv_shared_layers")
    last_with_keys = {shape.windows[layer]: layer for layer in range(first_shared)}
    config.expect("num_kv_shared_layers", set(last_with_keys) == set(shape.windows), "smaller")
    sources = (*range(first_shared), *(last_with_keys[window] for window in shape.windows[first_shared:]))
    # The released files hold weights for keys and values in the layers that have none.
    idle = (f"{names.decoder}layers.{layer}.self_attn." for layer in range(first_shared, shape.layers))
    unused = (*names.unused, *(prefix + start for prefix in idle for start in ("k_", "v_")))

    full_rope = gemma3.rope_of(config, FULL)
    return Gemma4Shape(
        **vars(replace(shape, names=names._replace(unused=unused))),
        sliding=_read_heads(config, gemma3.rope_of(config, SLIDING)),
        full=_read_heads(
            _as_full_layers_see(config, shape),
            full_rope if full_rope.values else full_rope.with_values(**FULL_ROPE),
        ),
        sources=sources,
        keys_as_values=bool(config.get("attention_k_eq_v")),
        shared_mlp_width=shape.mlp_width * (2 if config.get("use_double_wide_mlp") else 1),
        input_size=_count_or_zero(config, "hidden_size_per_layer_input"),
        logit_cap=config.number("final_logit_softcapping") if config.get("final_logit_softcapping") else 0,
    )


def _as_full_layers_see(config: ConfigFile, shape: Architecture) -> ConfigFile:
    """Returns the config with the values that hold in the layers without a window."""
    if "per_layer_config" not in config.values:  # as in the released files
        kv_heads = config.get("attention_k_eq_v") and config.get("num_global_key_value_heads")
        size = config.count("global_head_dim", 512)
        return config.with_values(head_dim=size, num_key_value_heads=kv_heads or shape.kv_heads)
    listed = config.part("per_layer_config")
    own = {key.lstrip("0"): listed.part(key).values for key in listed.values}
    changes = [own.get(str(layer).lstrip("0"), {}) for layer in range(shape.layers)]
    is_usual = all(
        change == ({} if window else changes[-1]) for change, window in zip(changes, shape.windows)
    )
    config.expect("per_layer_config", is_usual, f"the same for all {FULL} layers, and for no other")
    return config.with_values(**changes[-1])


def _read_heads(config: ConfigFile, rope: ConfigFile) -> Heads:
    size, share, slowdown = config.count("head_dim"), 1.0, 1.0
    if rope.choice("rope_type", "default", "proportional") == "proportional":
        share, slowdown = rope.number("partial_rotary_factor", 1), rope.number("factor", 1)
    kv_heads, theta = config.count("num_key_value_heads"), rope.number("rope_theta", 1e4)
    # Its scores are not divided by sqrt(size), so the queries undo that.
    return Heads(kv_heads, size, math.sqrt(size), theta, slowdown, int(share * size // 2))


def _count_or_zero(config: ConfigFile, key: str) -> int:
    return config.count(key) if config.get(key) else 0


def gguf(shape: Gemma4Shape) -> GgufForm:
    layers, full = range(shape.layers), shape.full
    shared = [layer for layer in layers if shape.sources[layer] != layer]
    assumed = [shared[0] - (2 if shape.windows[layer] else 1) for layer in shared]
    refuse_if([shape.sources[layer] for layer in shared] != assumed, "this order of layers that share keys")
    settings: dict[str, Setting] = {
        **gemma3.gguf_settings(shape),
        "attention.sliding_window_pattern": [bool(window) for window in shape.windows],
        "attention.shared_kv_layers": len(shared),
        "attention.head_count_kv": [shape.heads_of(layer).kv_heads for layer in layers],
        "feed_forward_length": [shape.projections(layer)["up_proj"][0] for layer in layers],
        "embedding_length_per_layer_input": shape.input_size,
        "final_logit_softcapping": float(shape.logit_cap),
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        settings |= {key: full.size, f"{key}_swa": shape.sliding.size}
    divisors = [full.slowdown] * full.waves + [NEVER_TURNS] * (full.size // 2 - full.waves)
    return GgufForm("gemma4", settings, _as_in_llama_cpp, has_windows=True, rope_divisors=divisors)


def _as_in_llama_cpp(shape: Architecture, name: str, tensor: Tensor) -> dict[str, Tensor]:
    return {f"{name}.weight" if name.endswith("layer_scalar") else name: tensor}
