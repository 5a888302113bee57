"""Qwen3 with experts in place of its MLPs, or of some of them."""

from dataclasses import replace

from minirlhf.plan.architecture import Architecture
from minirlhf.plan.config_file import ConfigFile
from minirlhf.plan.families import mixtral, qwen3
from minirlhf.plan.gguf_form import GgufForm, refuse_if


def read(config: ConfigFile) -> Architecture:
    head_size = config.count("head_dim", config.count("hidden_size") // config.count("num_attention_heads"))
    config = config.with_defaults(num_key_value_heads=4, intermediate_size=6144)
    shape = qwen3.read(config.with_values(head_dim=head_size, max_window_layers=0))  # all slide, or none
    step, dense = config.count("decoder_sparse_step", 1), config.indices("mlp_only_layers", [])
    layers = [layer for layer in range(step - 1, shape.layers, step) if layer not in dense]
    experts = mixtral.read_experts(config, layers, config.count("moe_intermediate_size", 768), (128, 8))
    experts = experts._replace(normalised=bool(config.get("norm_topk_prob")))
    if len(layers) == shape.layers:
        shape = replace(shape, mlp_width=experts.width)
    return replace(shape, family="qwen3_moe", layer="qwen3_moe", experts=experts)


def gguf(shape: Architecture) -> GgufForm:
    assert shape.experts is not None
    refuse_if(len(shape.experts.layers) < shape.layers, "dense layers among Qwen3's experts")
    refuse_if(not shape.experts.normalised, "norm_topk_prob: false in Qwen3")
    return mixtral.with_experts(qwen3.gguf(shape), shape, "qwen3moe")
