"""Ministral 3's text model: Mistral with YaRN, and with queries that grow past the first context."""

from dataclasses import replace

from minirlhf.plan.architecture import Architecture, QueryGrowth
from minirlhf.plan.config_file import ConfigFile
from minirlhf.plan.families import mistral
from minirlhf.plan.gguf_form import GgufForm
from minirlhf.plan.rope import rope_settings

DEFAULTS = {"head_dim": 128, "rms_norm_eps": 1e-5, "sliding_window": None, "max_position_embeddings": 262144}


def read(config: ConfigFile) -> Architecture:
    shape, rope = mistral.read(config.with_defaults(**DEFAULTS)), rope_settings(config)
    period = rope.count("original_max_position_embeddings")
    if not rope.get("llama_4_scaling_beta"):
        return replace(shape, family="ministral3")
    growth = QueryGrowth(rope.number("llama_4_scaling_beta"), period)
    return replace(shape, family="ministral3", layer="ministral3", query_growth=growth)


def gguf(shape: Architecture) -> GgufForm:
    form = replace(mistral.gguf(shape), architecture="mistral3")
    if shape.query_growth is None:
        return form
    rate, period = shape.query_growth
    settings = {"attention.temperature_scale": float(rate), "rope.scaling.original_context_length": period}
    return replace(form, settings=settings)
