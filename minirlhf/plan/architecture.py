"""A model's shape, read from its config.json. No torch, so a laptop can plan a run.

Each `model_type` has a file in families/, which says how it departs from the plain decoder.
Everything else works from the fields here, and knows no family by name.
"""

import importlib
import math
import pkgutil
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from minirlhf.config import PROJECTIONS
from minirlhf.config.policy import EXPERT_STACKS
from minirlhf.errors import UserError
from minirlhf.files import read_json
from minirlhf.plan.architecture_vision import Shapes, Vision
from minirlhf.plan.config_file import ConfigFile
from minirlhf.plan.experts import ExpertShape
from minirlhf.plan.rope import Llama3, Yarn

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# Projections that read the same input run as one product.
FUSED = {
    "qkv": ("q_proj", "k_proj", "v_proj"),
    "o": ("o_proj",),
    "gate_up": ("gate_proj", "up_proj"),
    "down": ("down_proj",),
}
DELTA_FUSED = {  # a Gated DeltaNet layer has these in place of the first two
    "delta_qkv": ("in_proj_qkv",),
    "delta_gates": ("in_proj_z", "in_proj_b", "in_proj_a"),
    "delta_o": ("out_proj",),
}


def fused_parts(kind: str) -> tuple[str, ...]:
    return (FUSED | DELTA_FUSED).get(kind, (kind,))  # a stack of experts is a kind of its own


class Names(NamedTuple):
    """How a family's tensors are named, where that is not as in a plain text model."""

    decoder: str = "model."  # its place among transformers' modules, which PEFT's names follow
    renamed: tuple[tuple[str, str], ...] = ()  # other prefixes in checkpoints, each with our own for it
    unused: tuple[str, ...] = ()  # prefixes of parts that never run here; an export carries them over
    respelled: tuple[tuple[str, str], ...] = ()  # other words within names, each with our own for it
    mlp: str = "mlp"  # among transformers' modules

    def plain(self, stored: str) -> str:
        for theirs, ours in self.respelled:
            stored = stored.replace(theirs, ours)
        if stored.endswith(EXPERT_STACKS):
            stored += ".weight"
        for theirs, ours in ((self.decoder, "model."), *self.renamed):
            if stored.startswith(theirs):
                return ours + stored.removeprefix(theirs)
        return stored

    def in_peft(self, module: str) -> str:
        return module.replace("model.", self.decoder, 1).replace(".mlp.", f".{self.mlp}.")


class QueryGrowth(NamedTuple):
    """Queries are multiplied by 1 + rate ln(1 + position // period), to keep long attention sharp."""

    rate: float
    period: int


class DeltaShape(NamedTuple):
    """The Gated DeltaNet layers, which keep a state of fixed size in place of keys and values."""

    layers: frozenset[int]
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    taps: int  # of the convolution

    @property
    def channels(self) -> int:
        """The width of a token's queries, keys and values, side by side."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    def projections(self, width: int) -> dict[str, tuple[int, int]]:
        values = self.value_heads * self.value_size
        return {
            "in_proj_qkv": (self.channels, width),
            "in_proj_z": (values, width),
            "in_proj_b": (self.value_heads, width),
            "in_proj_a": (self.value_heads, width),
            "out_proj": (width, values),
        }

    def tensors(self) -> Shapes:
        """What a layer holds beside its projections."""
        return {
            "conv1d.weight": (self.channels, 1, self.taps),
            "A_log": (self.value_heads,),
            "dt_bias": (self.value_heads,),
            "norm.weight": (self.value_size,),
        }


@dataclass(frozen=True)
class Architecture:
    family: str
    vocab: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_eps: float
    rope_theta: float
    rope_scaling: Llama3 | Yarn | None
    windows: tuple[int | None, ...]  # a layer's sliding window
    biased: frozenset[str]  # projections that have a bias
    tied: bool  # the output head is the embedding
    max_positions: int
    layer: str = ""  # the file in model/families/ that has its layer, where that is not Mistral's
    names: Names = field(default_factory=Names)
    vision: Vision | None = None
    bf16_weights: bool = False  # as config.json has it; only the memory plan relies on that
    stored_nf4: bool = False  # bitsandbytes has quantised the checkpoint already
    unquantised: tuple[str, ...] = ()  # the modules that it left alone then, as config.json names them
    qk_norm: bool = False  # each head's query and key are normalised
    norm_offset: float = 0.0  # is added to the stored weights of the norms
    unrotated_layers: frozenset[int] = frozenset()  # have no RoPE
    unrotated_size: int = 0  # values at the end of each head that RoPE leaves alone
    query_growth: QueryGrowth | None = None
    gated_attention: bool = False  # q_proj also gives a gate for each value of attention's output
    delta: DeltaShape | None = None
    experts: ExpertShape | None = None
    overflows_fp16: bool = False  # its activations exceed 65,504
    classifies: bool = False  # a reward model, whose head has one row

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.tensors().values()))

    def is_recurrent(self, layer: int) -> bool:
        return self.delta is not None and layer in self.delta.layers

    def cached(self, layer: int) -> tuple[int, int]:
        """Returns the number and the size of the key heads that this layer keeps of a token."""
        return 0 if self.is_recurrent(layer) else self.kv_heads, self.head_size

    @property
    def cached_values(self) -> int:
        """The size of a token's keys and values in all layers."""
        return 2 * sum(math.prod(self.cached(layer)) for layer in range(self.layers))

    def more_kept(self, layer: int) -> int:
        """Returns how many more values of a token this layer keeps for the backward pass than Mistral's."""
        if self.delta and self.is_recurrent(layer):  # the gate after its SiLU; the output around its norm
            return 3 * self.delta.value_heads * self.delta.value_size
        # The gate after its sigmoid, the gated output, and the norms' inputs.
        return (3 * self.heads + self.kv_heads) * self.head_size if self.gated_attention else 0

    def module_name(self, layer: int, projection: str) -> str:
        """As checkpoints and PEFT spell it."""
        if projection in EXPERT_STACKS:
            part = "mlp"
        elif projection in (*FUSED["gate_up"], *FUSED["down"]):
            part = "mlp.shared_expert" if self.stacks(layer) else "mlp"
        else:
            part = "self_attn" if projection in PROJECTIONS else "linear_attn"
        return f"model.layers.{layer}.{part}.{projection}"

    def stacks(self, layer: int) -> Shapes:
        """Returns the (E, out, in) of this layer's stacks of experts, which are not among its projections."""
        return self.experts.stacks(self.width) if self.experts and layer in self.experts.layers else {}

    def fused(self, layer: int, kind: str) -> Shapes:
        """Returns the (out, in) of each module that a layer's projection of this kind fuses, by its name."""
        sizes = self.projections(layer) | self.stacks(layer)
        return {self.module_name(layer, part): sizes[part] for part in fused_parts(kind) if part in sizes}

    def projections(self, layer: int | None = None) -> dict[str, tuple[int, int]]:
        """Returns the (out, in) of each projection in this layer, or by default the largest in any."""
        if layer is None:
            sizes = sorted(item for index in range(self.layers) for item in self.projections(index).items())
            return dict(sizes)  # the largest of each name comes last
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        attention = {
            "q_proj": (2 * queries if self.gated_attention else queries, self.width),
            "k_proj": (keys, self.width),
            "v_proj": (keys, self.width),
            "o_proj": (self.width, queries),
        }
        mlp = {
            "gate_proj": (self.mlp_width, self.width),
            "up_proj": (self.mlp_width, self.width),
            "down_proj": (self.width, self.mlp_width),
        }
        if self.experts and self.stacks(layer) and not self.experts.has_shared:
            mlp = {}
        if self.delta and self.is_recurrent(layer):
            return self.delta.projections(self.width) | mlp
        return attention | mlp

    def modules(self, targets: Collection[str] = PROJECTIONS) -> Shapes:
        """Returns the sizes of these targets in every layer. The usual seven stand for all but experts."""
        takes_all = set(targets) - set(EXPERT_STACKS) == set(PROJECTIONS)
        return {
            self.module_name(layer, name): size
            for layer in range(self.layers)
            for name, size in (self.projections(layer) | self.stacks(layer)).items()
            if name in targets or (takes_all and name not in EXPERT_STACKS)
        }

    def require_targets(self, targets: Collection[str]) -> None:
        """Raises if one of LoRA's targets names nothing in this model."""
        stand_for_all = PROJECTIONS if set(targets) >= set(PROJECTIONS) else ()
        for name in targets:
            if name not in stand_for_all and not self.modules([name]):
                remedy = "To train its experts, list experts" if self.experts else "Remove it from the list"
                raise UserError(f"lora_target_modules: this model has no {name}. {remedy}.")

    def tensors(self) -> Shapes:
        """Returns the name and shape of everything that a checkpoint must hold."""
        shapes: Shapes = {EMBEDDING: (self.vocab, self.width)}
        for layer in range(self.layers):
            shapes |= self.layer_tensors(layer)
        shapes["model.norm.weight"] = (self.width,)
        if not self.tied:
            shapes[HEAD] = (1 if self.classifies else self.vocab, self.width)
        return shapes | (self.vision.tensors() if self.vision else {})

    def layer_tensors(self, layer: int) -> Shapes:
        shapes: Shapes = {}
        prefix = f"model.layers.{layer}"
        for projection, size in (self.projections(layer) | self.stacks(layer)).items():
            shapes[f"{self.module_name(layer, projection)}.weight"] = size
            if projection in self.biased:
                shapes[f"{self.module_name(layer, projection)}.bias"] = size[:1]
        if self.experts and self.stacks(layer):
            shapes |= {f"{prefix}.{name}": size for name, size in self.experts.routers(self.width).items()}
        for norm in ("input_layernorm", "post_attention_layernorm"):
            shapes[f"{prefix}.{norm}.weight"] = (self.width,)
        if self.delta and self.is_recurrent(layer):
            shapes |= {f"{prefix}.linear_attn.{name}": size for name, size in self.delta.tensors().items()}
        elif self.qk_norm:
            shapes |= {f"{prefix}.self_attn.{part}_norm.weight": (self.head_size,) for part in "qk"}
        return shapes


def read_architecture(folder: Path, classifier: bool = False) -> Architecture:
    path = folder / "config.json"
    config = ConfigFile(path, read_json(path))
    family, classes = str(config.get("model_type")), config.get("architectures") or []
    known = [module.name for module in pkgutil.iter_modules([str(Path(__file__).with_name("families"))])]
    name = family.removesuffix("_text")
    file = importlib.import_module(f"minirlhf.plan.families.{name}") if name in known else None
    read = getattr(file, "read" if name == family else "read_text", None)
    endings = ("ForSequenceClassification",) if classifier else ("ForCausalLM", "ForConditionalGeneration")
    labels = len(config.get("id2label", ())) or config.get("num_labels", 2)
    is_of_kind = all(str(each).endswith(endings) for each in classes) and (labels == 1 or not classifier)
    if read is None or not is_of_kind:
        kind = "classifies sequences, with one label" if classifier else "generates text"
        raise UserError(
            f"{path}: {', '.join(map(str, classes or [family]))} is not supported. Use a model that "
            f"{kind}, of one of the families {', '.join(known)}."
        )
    shape: Architecture = read(config)
    if "bfloat16" in (config.get("dtype"), config.get("torch_dtype")):
        shape = replace(shape, bf16_weights=True)
    if classifier:
        names = shape.names._replace(renamed=(*shape.names.renamed, ("score.weight", HEAD)))
        shape = replace(shape, classifies=True, tied=False, names=names)
    if config.get("quantization_config"):
        shape = _as_quantised(shape, config.part("quantization_config"))
    return shape


def _as_quantised(shape: Architecture, settings: ConfigFile) -> Architecture:
    if not (settings.get("load_in_4bit") and settings.get("bnb_4bit_quant_type") == "nf4"):
        raise UserError(
            f"{settings.path}: this model is stored quantised, and not as bitsandbytes' NF4. "
            "Use its 16-bit original with use_4bit: true."
        )
    skipped = settings.get("llm_int8_skip_modules", [])
    settings.expect("llm_int8_skip_modules", isinstance(skipped, list), "a list")
    return replace(shape, stored_nf4=True, unquantised=tuple(map(str, skipped)))
