"""The set of ops that a model runs on. Each is its plain formula unless a backend replaces it."""

from __future__ import annotations  # a field hides the module of its name

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from . import attention, delta_rule, experts, head, linear, rowwise, stored
from .linear import DecodeLinear, JoinedLinear, Linear, Update
from .stored import Stored

# These read the weights in the layout that the back end asked for, so they stand or fall together.
PRODUCTS = ("decode_linear", "matmul", "adapted_linear", "grouped_matmul")


class DecodeLayer(NamedTuple):
    """Everything that one layer of a decoding step reads."""

    norms: tuple[Tensor, Tensor | None, Tensor | None, Tensor]  # of the input, q, k, and after attention
    linears: list[tuple[Stored, Tensor | None, linear.LowRank | None]]  # qkv, o, gate_up, down
    cache: attention.LayerCache
    window: int | None


# (embeddings, cos, sin, rows) -> the last block's output, and the residual stream that it is yet to join
AllLayers = Callable[[Tensor, Tensor, Tensor, attention.CachedRows], tuple[Tensor, Tensor]]
JoinLayers = Callable[[Sequence[DecodeLayer], int, float], AllLayers | None]  # with the heads, and eps


@dataclass(frozen=True)
class Backend:
    name: str = "PyTorch formulas"
    add_rms_norm: rowwise.AddRmsNorm = rowwise.add_rms_norm
    rope: rowwise.Rope = rowwise.rope
    swiglu: rowwise.SwiGlu = rowwise.swiglu
    logits: head.Logits = head.logits
    pick_logprobs: head.Pick = head.pick_logprobs
    segment_attention: attention.SegmentAttention = attention.segment_attention
    decode_attention: attention.DecodeAttention = attention.decode_attention
    delta_decode: delta_rule.DeltaDecode = delta_rule.delta_decode
    delta_rule: delta_rule.DeltaRule = delta_rule.delta_rule
    decode_linear: linear.DecodeLinear = linear.decode_linear
    matmul: stored.Matmul = stored.matmul
    adapted_linear: linear.AdaptedLinear = linear.adapted_linear
    grouped_matmul: experts.GroupedMatmul = experts.grouped_matmul
    draw: head.Draw = head.draw
    join_updates: type[linear.SideBySide] = linear.SideBySide
    join_layers: JoinLayers | None = None  # makes one call of a decoding step's layers
    # Rivals of `decode_linear`. model/products.py checks and times them on the model's own weights.
    nf4_linear: linear.FusedLinear | None = None
    dense_linear: linear.FusedLinear | None = None
    bitsandbytes_linear: DecodeLinear | None = None

    def rotate(self, q: Tensor, k: Tensor, rotation: rowwise.Rotation | None) -> tuple[Tensor, Tensor]:
        return rowwise.rotate(q, k, rotation, self.add_rms_norm, self.rope)

    def layer(
        self,
        weight: Stored,
        bias: Tensor | None,
        with_dropout: Sequence[Update],
        without: Sequence[Update],
        dtype: torch.dtype,
    ) -> Linear:
        """Returns the layer for many tokens. It is good until the adapters change."""
        if with_dropout or not self.reads_nf4:
            return JoinedLinear(weight, bias, with_dropout, without, dtype, self.matmul, self.join_updates)
        return lambda x, recompute, mask: self.adapted_linear(x, weight, bias, without, recompute)

    @property
    def reads_nf4(self) -> bool:
        """True if a layer is one call that reads NF4, bf16 and adapters as stored, so no copy is needed."""
        return self.adapted_linear is not linear.adapted_linear

    @property
    def keeps_more(self) -> bool:
        """True if a formula runs that takes more memory than its fused kernel, which the plan must know."""
        formulas = Backend()
        fused = ("add_rms_norm", "swiglu", "pick_logprobs", "decode_attention")
        return any(getattr(self, name) is getattr(formulas, name) for name in fused)
