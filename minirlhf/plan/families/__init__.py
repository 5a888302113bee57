"""One file for each `model_type`, whose `read` turns config.json into an `Architecture`.

Where a text model is also released without its tower, as MODEL_TYPE_text, `read_text` reads that.
Here is what they share. In all of them an absent key means what it means to transformers.
"""

from collections.abc import Container

from minirlhf.errors import UserError
from minirlhf.plan.architecture import FUSED, Architecture
from minirlhf.plan.config_file import ConfigFile
from minirlhf.plan.rope import read_scaling, rope_settings

FULL, SLIDING = "full_attention", "sliding_attention"


def read_decoder(config: ConfigFile, family: str, partial_rope: bool = False) -> Architecture:
    """Returns the plain decoder: full attention with RoPE, RMSNorm, a SwiGLU MLP, and no biases."""
    config.choice("hidden_act", "silu")
    config.choice("attention_dropout", 0)
    rope = rope_settings(config)
    layers = config.count("num_hidden_layers")
    width = config.count("hidden_size")
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise UserError(
            f"{config.path}: num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads})."
        )
    head_size = config.count("head_dim", width // heads)
    config.expect("head_dim", head_size % 2 == 0, f"even for RoPE, but is {head_size}")
    share = rope.number("partial_rotary_factor") if partial_rope else rope.choice("partial_rotary_factor", 1)
    rotated = int(head_size * share)
    rope.expect("partial_rotary_factor", rotated in range(2, head_size + 1, 2), "a share of whole pairs")
    max_positions = config.count("max_position_embeddings", 32768)
    return Architecture(
        family=family,
        vocab=config.count("vocab_size"),
        width=width,
        mlp_width=config.count("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        norm_eps=config.number("rms_norm_eps", 1e-6),
        rope_theta=rope.number("rope_theta", 1e4),
        rope_scaling=read_scaling(rope, max_positions),
        windows=(None,) * layers,
        biased=frozenset(),
        tied=bool(config.get("tie_word_embeddings")),
        max_positions=max_positions,
        bf16_weights=config.get("dtype") == "bfloat16",
        unrotated_size=head_size - rotated,
    )


def layers_of_kind(config: ConfigFile, kind: str, usual: Container[int]) -> frozenset[int]:
    """Returns the layers that layer_types gives this kind, or without that key the `usual` ones."""
    layers = range(config.count("num_hidden_layers"))
    kinds = config.get("layer_types") or [kind if layer in usual else FULL for layer in layers]
    is_valid = isinstance(kinds, list) and len(kinds) == len(layers) and all(k in (FULL, kind) for k in kinds)
    config.expect("layer_types", is_valid, f"{FULL} or {kind} for each of {len(layers)} layers")
    return frozenset(layer for layer in layers if kinds[layer] == kind)


def sliding_windows(config: ConfigFile, usual: Container[int]) -> tuple[int | None, ...]:
    """Returns each layer's window. The `usual` layers slide, unless layer_types names others."""
    window = config.count("sliding_window") if config.get("sliding_window") else None
    sliding = layers_of_kind(config, SLIDING, usual)
    return tuple(window if layer in sliding else None for layer in range(config.count("num_hidden_layers")))


def attention_biases(config: ConfigFile) -> frozenset[str]:
    return frozenset(FUSED["qkv"] + FUSED["o"] if config.get("attention_bias") else ())


def mlp_biases(config: ConfigFile) -> frozenset[str]:
    return frozenset(FUSED["gate_up"] + FUSED["down"] if config.get("mlp_bias") else ())
