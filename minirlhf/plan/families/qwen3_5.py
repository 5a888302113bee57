"""Qwen3.5 as it is released: the text model, beside a tower and a draft head that are not run here."""

from dataclasses import replace

from minirlhf.plan.architecture import Architecture, Names
from minirlhf.plan.config_file import ConfigFile
from minirlhf.plan.families import qwen3_5_text

NAMES = Names(decoder="model.language_model.", unused=("model.visual.", "mtp."))


def read(config: ConfigFile) -> Architecture:
    shape = qwen3_5_text.read(config.part("text_config"))
    return replace(shape, names=NAMES, tied=bool(config.get("tie_word_embeddings")))


gguf = qwen3_5_text.gguf
