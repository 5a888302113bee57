"""Qwen3.5's text model. Three layers in four are Gated DeltaNet (model/families/qwen3_5.py).

The others are Qwen3's, with a gate on attention's output and RoPE on a quarter of each head.
"""

from dataclasses import replace

from minirlhf.plan.architecture import Architecture, DeltaShape, Names
from minirlhf.plan.config_file import ConfigFile
from minirlhf.plan.families import attention_biases, layers_of_kind, read_decoder
from minirlhf.plan.families.qwen2_5_vl import gguf_sections
from minirlhf.plan.gguf_form import GgufForm, Setting, Tensor, refuse_if

NAMES = Names(decoder="model.language_model.", unused=("model.visual.", "mtp."))


def read(config: ConfigFile) -> Architecture:
    """It is released beside a tower and a draft head that are not run here."""
    shape = read_text(config.part("text_config"))
    return replace(shape, names=NAMES, tied=bool(config.get("tie_word_embeddings")))


def read_text(config: ConfigFile) -> Architecture:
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


def gguf(shape: Architecture) -> GgufForm:
    delta = shape.delta
    assert delta is not None
    attending = sorted(set(range(shape.layers)) - delta.layers)
    interval = min(attending, default=shape.layers) + 1
    refuse_if(attending != list(range(interval - 1, shape.layers, interval)), "irregular layer_types")
    refuse_if(delta.key_size != delta.value_size, "DeltaNet heads whose keys and values differ in size")
    refuse_if(shape.biased, "attention_bias in Qwen3.5")
    waves = (shape.head_size - shape.unrotated_size) // 2
    settings: dict[str, Setting] = {
        "full_attention_interval": interval,
        "rope.dimension_sections": gguf_sections([wave % 3 for wave in range(waves)]),
        "ssm.conv_kernel": delta.taps,
        "ssm.state_size": delta.key_size,
        "ssm.group_count": delta.key_heads,
        "ssm.time_step_rank": delta.value_heads,
        "ssm.inner_size": delta.value_heads * delta.value_size,
    }
    return GgufForm("qwen35", settings, _as_in_llama_cpp, in_fp32=("ssm_conv1d.weight",))


def _as_in_llama_cpp(shape: Architecture, name: str, tensor: Tensor) -> dict[str, Tensor]:
    part = name.partition(".linear_attn.")[2]
    if not part:
        return {name: tensor.float() + shape.norm_offset if name.endswith("norm.weight") else tensor}
    delta = shape.delta
    assert delta is not None

    # Our value heads that share a key head lie together. llama.cpp's go through the key heads in turn.
    sharing = delta.value_heads // delta.key_heads
    heads = [key_head * sharing + turn for turn in range(sharing) for key_head in range(delta.key_heads)]
    values = [head * delta.value_size + index for head in heads for index in range(delta.value_size)]
    first_value = delta.channels - len(values)
    channels = [*range(first_value), *(first_value + index for index in values)]
    if part == "A_log":
        return {name: -tensor.float().exp()[heads]}
    if part == "dt_bias":
        return {name.replace("dt_bias", "dt_proj.bias"): tensor[heads]}
    places = {
        "in_proj_qkv.weight": (channels, ...),
        "in_proj_z.weight": (values, ...),
        "in_proj_b.weight": (heads, ...),
        "in_proj_a.weight": (heads, ...),
        "conv1d.weight": (channels, 0),
        "norm.weight": ...,
        "out_proj.weight": (..., values),
    }
    return {name: tensor[places[part]]}
