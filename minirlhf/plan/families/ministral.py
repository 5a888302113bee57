"""Ministral 8B: Mistral, where layer_types gives some layers the window and others the whole text."""

from dataclasses import replace

from minirlhf.plan.architecture import Architecture
from minirlhf.plan.config_file import ConfigFile
from minirlhf.plan.families import mistral


def read(config: ConfigFile) -> Architecture:
    return replace(mistral.read(config.with_defaults(max_position_embeddings=131072)), family="ministral")


gguf = mistral.gguf
