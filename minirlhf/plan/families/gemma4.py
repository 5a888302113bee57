"""Gemma 4 as it is released: the text model, beside parts for images and sound that are not run here."""

from dataclasses import replace

from minirlhf.plan.architecture import Architecture, Names
from minirlhf.plan.config_file import ConfigFile
from minirlhf.plan.families import gemma4_text

UNUSED = ("vision_tower", "audio_tower", "embed_vision", "embed_audio", "vision_embedder")
NAMES = Names(decoder="model.language_model.", unused=tuple(f"model.{part}." for part in UNUSED))


def read(config: ConfigFile) -> Architecture:
    shape = gemma4_text.read(config.part("text_config"), NAMES)
    return replace(shape, tied=bool(config.get("tie_word_embeddings", True)))


gguf = gemma4_text.gguf
