"""Mixtral: Mistral with experts in place of each MLP. Here too is what the other mixtures share with it."""

from collections.abc import Iterable
from dataclasses import replace

from minirlhf.plan.architecture import Architecture, Names
from minirlhf.plan.config_file import ConfigFile
from minirlhf.plan.experts import ExpertShape
from minirlhf.plan.families import llama, mistral
from minirlhf.plan.gguf_form import GgufForm, Setting, Tensor

DEFAULTS = {"sliding_window": None, "rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_key_value_heads": 8}
NAMES = Names(
    respelled=(
        (".block_sparse_moe.", ".mlp."),
        (".w1.", ".gate_proj."),
        (".w3.", ".up_proj."),
        (".w2.", ".down_proj."),
    )
)


def read(config: ConfigFile) -> Architecture:
    config = config.with_defaults(**DEFAULTS, max_position_embeddings=131072)
    shape = mistral.read(config)
    experts = read_experts(config, range(shape.layers), shape.mlp_width, usual=(8, 2))
    return replace(shape, family="mixtral", layer="mixtral", names=NAMES, experts=experts)


def read_experts(
    config: ConfigFile, layers: Iterable[int], width: int, usual: tuple[int, int]
) -> ExpertShape:
    """`usual` is the number of experts, and of those chosen, where the config leaves them out."""
    number = config.count("num_local_experts" if config.get("num_local_experts") else "num_experts", usual[0])
    chosen = config.count("num_experts_per_tok", usual[1])
    config.expect("num_experts_per_tok", chosen <= number, f"at most the number of experts, {number}")
    return ExpertShape(frozenset(layers), number, chosen, width)


def gguf(shape: Architecture) -> GgufForm:
    return with_experts(llama.gguf(shape), shape, "llama")


def with_experts(dense: GgufForm, shape: Architecture, architecture: str, **more: Setting) -> GgufForm:
    """Returns the GGUF form of a mixture, from that of the dense model that it is built on."""
    assert shape.experts is not None

    def convert(shape: Architecture, name: str, tensor: Tensor) -> dict[str, Tensor]:
        if not name.endswith("experts.gate_up_proj.weight"):
            return dense.convert(shape, name, tensor)
        halves = zip(("gate_proj", "up_proj"), tensor.chunk(2, dim=1))
        return {name.replace("gate_up_proj", part): half for part, half in halves}

    settings = {
        "expert_count": shape.experts.number,
        "expert_used_count": shape.experts.chosen,
        "expert_feed_forward_length": shape.experts.width,
    }
    return replace(
        dense,
        architecture=architecture,
        settings={**dense.settings, **settings, **more},
        convert=convert,
        in_fp32=(*dense.in_fp32, "ffn_gate_inp.weight", "ffn_gate_inp_shexp.weight"),  # the routers
    )
