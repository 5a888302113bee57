"""A frozen projection, or several fused, stored as the back end reads it best."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from minirlhf.kernels import nf4
from minirlhf.kernels.backend import Backend
from minirlhf.kernels.experts import Groups
from minirlhf.kernels.nf4 import BLOCK, Quantised, bitsandbytes
from minirlhf.kernels.stored import Stored, expand
from minirlhf.model.quantise import quantise
from minirlhf.plan.architecture import Architecture

__all__ = [
    "LayerWeights",
    "Nf4Weight",
    "Products",
    "Projection",
    "Routed",
    "bitsandbytes",
    "kept_dtype",
    "load_projection",
]


class Nf4Weight:
    """Matrices stacked by row. Each is quantised alone, so they equal what transformers would load."""

    def __init__(self, matrices: Iterable[Tensor | Quantised], dtype: torch.dtype) -> None:
        self.dtype = dtype  # what it expands to
        parts = [nf4.quantise(matrix) if isinstance(matrix, Tensor) else matrix for matrix in matrices]
        self.stored: Stored
        if parts[0].state.shape[1] % BLOCK == 0:
            self.stored = nf4.stack(parts)
        else:  # no kernel reads blocks that straddle rows, which only toy models have
            for part in parts:
                part.state.dtype = dtype
            self.stored = torch.cat([bitsandbytes().functional.dequantize_4bit(*part) for part in parts])

    def expand(self) -> Tensor:
        return expand(self.stored, self.dtype)


@dataclass(eq=False)
class Projection:
    layer: int
    kind: str  # which of the layer's projections it is
    ready: Stored | None  # [out, in], as the products read it; with `nf4`, only while that is held expanded
    nf4: Nf4Weight | None  # where the products for many tokens have to expand NF4
    bias: Tensor | None

    def weight(self) -> Stored:
        if self.ready is not None:
            return self.ready
        assert self.nf4 is not None
        return self.nf4.stored

    def hold_expanded(self, hold: bool) -> None:
        """Keeps a 16-bit copy of an NF4 weight, or lets it go."""
        if self.nf4 is None:
            return
        if not hold:
            self.ready = None
        elif self.ready is None:
            self.ready = self.nf4.expand()


@dataclass(eq=False)
class Routed(Projection):
    """A stack of experts, [E out, in], for one pass: with the rows that go to each."""

    groups: Groups

    @staticmethod
    def of(stack: Projection, groups: Groups) -> "Routed":
        return Routed(**vars(stack), groups=groups)


@dataclass
class Products:
    """What model/products.py has found out about the ways to multiply a few rows, by their names."""

    fastest: dict[Hashable, str] = field(default_factory=dict)  # by the sizes of the product
    failed: set[str] = field(default_factory=set)


@dataclass
class LayerWeights:
    """Where a layer takes its weights from, as it is built."""

    shape: Architecture
    index: int
    ops: Backend
    dtype: torch.dtype
    read: Callable[[str], Tensor]  # by its name in `Architecture.tensors`, on the model's device
    load: Callable[[int, str], Projection]  # by the layer's index, and a kind that `fused_parts` knows
    projections: list[Projection] = field(default_factory=list)  # those that have been taken

    def tensor(self, name: str) -> Tensor:
        return self.read(f"model.layers.{self.index}.{name}")

    def norm(self, name: str) -> Tensor:
        return norm_weight(self.shape, self.tensor(f"{name}.weight"), self.dtype)

    def projection(self, kind: str) -> Projection:
        self.projections.append(self.load(self.index, kind))
        return self.projections[-1]


def norm_weight(shape: Architecture, stored: Tensor, dtype: torch.dtype) -> Tensor:
    return (stored.float() + shape.norm_offset).to(dtype)


def kept_dtype(matrix: Tensor, ops: Backend, dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype in which to keep a checkpoint's matrix, for a model that computes in `dtype`."""
    return torch.bfloat16 if matrix.dtype == torch.bfloat16 and ops.reads_nf4 else dtype


def load_projection(
    layer: int,
    kind: str,
    matrices: Iterable[Tensor | Quantised],
    bias: Tensor | None,
    ops: Backend,
    dtype: torch.dtype,
    use_nf4: bool,
) -> Projection:
    """Returns the projection that fuses a checkpoint's matrices, which are on the model's device."""
    matrices = list(matrices)
    plain = [matrix for matrix in matrices if isinstance(matrix, Tensor)]
    quantised = [matrix for matrix in matrices if isinstance(matrix, Quantised)]
    if plain and (quantised or not use_nf4):  # a checkpoint may have left only some matrices in 16 bits
        values = [m if isinstance(m, Tensor) else Nf4Weight([m], dtype).expand() for m in matrices]
        kept = kept_dtype(plain[0], ops, dtype) if not quantised else dtype
        return Projection(layer, kind, torch.cat([matrix.to(kept) for matrix in values]), None, bias)

    width = plain[0].shape[1] if plain else quantised[0].state.shape[1]
    if ops.reads_nf4 and width % BLOCK == 0:
        weight = quantise(plain) if plain else nf4.with_fp32_scales(quantised)
        return Projection(layer, kind, weight, None, bias)
    return Projection(layer, kind, None, Nf4Weight(matrices, dtype), bias)
