"""Mistral: the plain decoder, whose attention may have a sliding window."""

from dataclasses import replace

from minirlhf.plan.architecture import Architecture
from minirlhf.plan.config_file import ConfigFile
from minirlhf.plan.families import llama, read_decoder, sliding_windows


def read(config: ConfigFile) -> Architecture:
    config = config.with_defaults(sliding_window=4096)
    shape = read_decoder(config, "mistral")
    return replace(shape, windows=sliding_windows(config, usual=range(shape.layers)))


gguf = llama.gguf
