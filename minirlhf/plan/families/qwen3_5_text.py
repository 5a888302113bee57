"""Qwen3.5's text model. Three layers in four are Gated DeltaNet (model/families/qwen3_5.py).

The others are Qwen3's, with a gate on attention's output and RoPE on a quarter of each head.
"""

from dataclasses import replace

from minirlhf.plan.architecture import Architecture, DeltaShape
from minirlhf.plan.config_file import ConfigFile
from minirlhf.plan.families import attention_biases, layers_of_kind, read_decoder


def read(config: ConfigFile) -> Architecture:
    config = config.with_defaults(head_dim=256, num_key_value_heads=4, partial_rotary_factor=0.25)
    shape = read_decoder(config, "qwen3_5", partial_rope=True)
    interval = config.count("full_attention_interval", 4)
    usual = [layer for layer in range(shape.layers) if (layer + 1) % interval]
    delta = DeltaShape(
        layers=layers_of_kind(config, "linear_attention", usual),
        key_heads=config.count("linear_num_key_heads", 16),
        key_size=config.count("linear_key_head_dim", 128),
        value_heads=config.count("linear_num_value_heads", 32),
        value_size=config.count("linear_value_head_dim", 128),
        taps=config.count("linear_conv_kernel_dim", 4),
    )
    in_groups = delta.value_heads % delta.key_heads == 0
    config.expect("linear_num_value_heads", in_groups, "a multiple of linear_num_key_heads")
    return replace(
        shape,
        layer="qwen3_5",
        delta=delta,
        gated_attention=True,
        qk_norm=True,
        norm_offset=1.0,
        biased=attention_biases(config),
    )
