"""Ministral 3 as it is released, and Mistral Small 3.1: a text model beside a tower that is not run here."""

from dataclasses import replace

from minirlhf.plan.architecture import Architecture, Names
from minirlhf.plan.config_file import ConfigFile
from minirlhf.plan.families import ministral3, mistral
from minirlhf.plan.gguf_form import GgufForm

TEXT_MODELS = {"mistral": mistral.read, "ministral3": ministral3.read}
NAMES = Names(
    decoder="model.language_model.",
    renamed=(("language_model.model.", "model."), ("language_model.lm_head.", "lm_head.")),
    unused=("vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector."),
)


def read(config: ConfigFile) -> Architecture:
    text = config.part("text_config")
    shape = TEXT_MODELS[text.choice("model_type", *TEXT_MODELS)](text)
    # Mistral Small 3.1's file does not say, and its head is its own.
    tied = config.get("tie_word_embeddings", text.get("tie_word_embeddings", shape.family == "ministral3"))
    return replace(shape, names=NAMES, tied=bool(tied))


def gguf(shape: Architecture) -> GgufForm:
    return ministral3.gguf(shape) if shape.family == "ministral3" else mistral.gguf(shape)
