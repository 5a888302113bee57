"""SmolLM3: Llama, but every fourth layer has no RoPE. Those layers may have a sliding window."""

from dataclasses import replace

from minirlhf.plan.architecture import Architecture
from minirlhf.plan.config_file import ConfigFile
from minirlhf.plan.families import attention_biases, llama, mlp_biases, read_decoder, sliding_windows
from minirlhf.plan.gguf_form import GgufForm, refuse_if


def read(config: ConfigFile) -> Architecture:
    config = config.with_defaults(rope_theta=2e6, num_key_value_heads=4, tie_word_embeddings=True)
    shape = read_decoder(config, "smollm3")
    interval = config.count("no_rope_layer_interval", 4)
    usual = [int((layer + 1) % interval != 0) for layer in range(shape.layers)]
    has_rope = config.indices("no_rope_layers", usual)  # despite its name, 1 means that a layer has RoPE
    config.expect("no_rope_layers", len(has_rope) >= shape.layers, f"{shape.layers} numbers")
    unrotated = frozenset(layer for layer in range(shape.layers) if not has_rope[layer])
    return replace(
        shape,
        layer="smollm3",
        unrotated_layers=unrotated,
        windows=sliding_windows(config, unrotated) if config.get("use_sliding_window") else shape.windows,
        biased=attention_biases(config) | mlp_biases(config),
    )


def gguf(shape: Architecture) -> GgufForm:
    refuse_if(shape.biased, "biases in SmolLM3")
    refuse_if(shape.unrotated_layers != set(range(3, shape.layers, 4)), "other no_rope_layers than each 4th")
    return GgufForm("smollm3", convert=llama.gguf(shape).convert)
