"""Qwen3.5 with experts as it is released: beside a tower and a draft head that are not run here."""

from dataclasses import replace

from minirlhf.plan.architecture import Architecture
from minirlhf.plan.config_file import ConfigFile
from minirlhf.plan.families import qwen3_5, qwen3_5_moe_text


def read(config: ConfigFile) -> Architecture:
    shape = qwen3_5_moe_text.read(config.part("text_config"))
    return replace(shape, names=qwen3_5.NAMES, tied=bool(config.get("tie_word_embeddings")))


gguf = qwen3_5_moe_text.gguf
