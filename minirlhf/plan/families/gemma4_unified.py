"""Gemma 4 12B, which has no towers. Its text model is Gemma 4's under other defaults."""

from minirlhf.plan.architecture import Architecture
from minirlhf.plan.config_file import ConfigFile
from minirlhf.plan.families import gemma4


def read(config: ConfigFile) -> Architecture:
    text = config.part("text_config").with_defaults(sliding_window=1024, max_position_embeddings=262144)
    return gemma4.read(config.with_values(text_config={**text.values, "hidden_size_per_layer_input": 0}))


gguf = gemma4.gguf
