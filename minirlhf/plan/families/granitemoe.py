"""Granite's mixture of experts: Mixtral with four constant factors (model/families/granitemoe.py)."""

from dataclasses import dataclass, replace
from typing import Any

from minirlhf.plan.architecture import Architecture, Names
from minirlhf.plan.config_file import ConfigFile
from minirlhf.plan.families import attention_biases, llama, mixtral, read_decoder
from minirlhf.plan.gguf_form import GgufForm

NAMES = Names(
    mlp="block_sparse_moe",
    respelled=(
        (".block_sparse_moe.", ".mlp."),
        (".input_linear.", ".experts.gate_up_proj."),
        (".output_linear.", ".experts.down_proj."),
        (".router.layer.", ".gate."),
        (".router.", ".gate."),
    ),
)


@dataclass(frozen=True, kw_only=True)
class GraniteShape(Architecture):
    embedding_multiplier: float
    attention_multiplier: float  # of the scores, in place of 1 / sqrt(D)
    residual_multiplier: float  # of what attention and the experts add to the stream
    logits_scaling: float  # divides them


def read(config: ConfigFile) -> Architecture:
    shape = read_decoder(config.with_defaults(max_position_embeddings=2048), "granitemoe")
    experts = mixtral.read_experts(config, range(shape.layers), shape.mlp_width, usual=(8, 2))
    shape = replace(shape, layer="granitemoe", names=NAMES, experts=experts, biased=attention_biases(config))
    factors: dict[str, Any] = {key: float(config.number(key, 1)) for key in GraniteShape.__annotations__}
    return GraniteShape(**vars(shape) | factors)


def gguf(shape: GraniteShape) -> GgufForm:
    factors = {
        "embedding_scale": shape.embedding_multiplier,
        "attention.scale": shape.attention_multiplier,
        "residual_scale": shape.residual_multiplier,
        "logit_scale": shape.logits_scaling,
    }
    return mixtral.with_experts(llama.gguf(shape), shape, "granitemoe", **factors)
