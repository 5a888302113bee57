"""Gemma 3 as it is released from 4B on: the text model, beside a tower that is not run here."""

from dataclasses import replace

from minirlhf.plan.architecture import Architecture
from minirlhf.plan.config_file import ConfigFile
from minirlhf.plan.families import gemma3_text, mistral3


def read(config: ConfigFile) -> Architecture:
    shape = gemma3_text.read(config.part("text_config"))
    return replace(shape, names=mistral3.NAMES, tied=bool(config.get("tie_word_embeddings", True)))


gguf = gemma3_text.gguf
