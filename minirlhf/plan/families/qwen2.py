"""Qwen2 and Qwen2.5: biases on queries, keys and values, and perhaps a window in the later layers."""

from dataclasses import replace

from minirlhf.plan.architecture import FUSED, Architecture
from minirlhf.plan.config_file import ConfigFile
from minirlhf.plan.families import read_decoder, sliding_windows
from minirlhf.plan.gguf_form import GgufForm


def read(config: ConfigFile) -> Architecture:
    shape = replace(read_decoder(config, "qwen2"), biased=frozenset(FUSED["qkv"]))
    if not config.get("use_sliding_window"):
        return shape
    first = config.get("max_window_layers", 28)
    config.expect("max_window_layers", type(first) is int, "a whole number")
    config = config.with_defaults(sliding_window=4096)
    return replace(shape, windows=sliding_windows(config, usual=range(first, shape.layers)))


def gguf(shape: Architecture) -> GgufForm:
    return GgufForm("qwen2")
