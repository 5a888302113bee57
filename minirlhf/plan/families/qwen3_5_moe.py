"""Qwen3.5's text model with experts, and beside them a shared one that every token passes through."""

from dataclasses import replace

from minirlhf.plan.architecture import Architecture
from minirlhf.plan.config_file import ConfigFile
from minirlhf.plan.families import mixtral, qwen3_5
from minirlhf.plan.gguf_form import GgufForm


def read(config: ConfigFile) -> Architecture:
    shape = read_text(config.part("text_config"))
    return replace(shape, names=qwen3_5.NAMES, tied=bool(config.get("tie_word_embeddings")))


def read_text(config: ConfigFile) -> Architecture:
    config = config.with_values(intermediate_size=config.count("shared_expert_intermediate_size", 512))
    shape = qwen3_5.read_text(config.with_defaults(num_key_value_heads=2))
    width = config.count("moe_intermediate_size", 512)
    experts = mixtral.read_experts(config, range(shape.layers), width, (256, 8))._replace(has_shared=True)
    return replace(shape, family="qwen3_5_moe", layer="qwen3_5_moe", experts=experts)


def gguf(shape: Architecture) -> GgufForm:
    dense = qwen3_5.gguf(shape)
    return mixtral.with_experts(dense, shape, "qwen35moe", expert_shared_feed_forward_length=shape.mlp_width)
