"""A frozen projection, or several fused, over plain or NF4 weights.

bitsandbytes' `Linear4bit` is avoided: on some CPUs one call in eval mode repacks its weight for a
kernel that has no backward pass, and GRPO generates before it trains.
"""

import functools
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from minirlhf.kernels.stored import BLOCK, Stored

PIECE = 2**18  # values, in whole blocks of 64


@functools.cache
def bitsandbytes() -> Any:
    """Imported on first use, without its hint to install `kernels`, which concerns `Linear4bit` alone."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    import bitsandbytes

    return bitsandbytes


def _quantise(weight: Tensor) -> tuple[Tensor, Any]:
    """`quantize_4bit` with double quantisation, in pieces: on a CPU it needs 20 bytes of scratch a value."""
    functional = bitsandbytes().functional
    pieces = weight.flatten().split(weight.numel() if weight.is_cuda else PIECE)
    codes, states = zip(
        *(functional.quantize_4bit(piece, blocksize=64, quant_type="nf4") for piece in pieces)
    )
    scales, state = torch.cat([state.absmax for state in states]), states[0]
    state.shape, state.offset, state.nested = weight.shape, scales.mean(), True
    state.absmax, state.state2 = functional.quantize_blockwise(scales - state.offset, blocksize=256)
    return torch.cat(codes), state


class Nf4Weight:
    """Weights stacked by row. Each is quantised alone, so they equal what transformers would load."""

    def __init__(self, weights: Iterable[Tensor], dtype: torch.dtype) -> None:
        parts = [_quantise(weight) for weight in weights]
        self.dtype = dtype
        self.states = [state for _, state in parts]
        self.packed = torch.cat([packed for packed, _ in parts])
        self.parts = self.packed.split([len(packed) for packed, _ in parts])
        for state in self.states:
            state.dtype = dtype  # what it expands to

    def _scales(self) -> Tensor:
        expand = bitsandbytes().functional.dequantize_blockwise
        return torch.cat([expand(state.absmax, state.state2) + state.offset for state in self.states]).float()

    def expand(self) -> Tensor:
        functional, states = bitsandbytes().functional, self.states
        if any(state.shape.numel() % BLOCK for state in states):  # blocks would straddle two weights
            return torch.cat([functional.dequantize_4bit(*part) for part in zip(self.parts, states)])
        shape = torch.Size((sum(state.shape[0] for state in states), states[0].shape[1]))
        whole = functional.QuantState(self._scales(), shape, blocksize=64, quant_type="nf4", dtype=self.dtype)
        return functional.dequantize_4bit(self.packed, whole)

    def multiply(self, x: Tensor) -> Tensor:
        """x W^T by bitsandbytes' own product, which on CUDA does not expand W for a small batch."""
        product = bitsandbytes().matmul_4bit  # before 0.50 it needs the `t()`
        return torch.cat([product(x, part.t(), state) for part, state in zip(self.parts, self.states)], 1)


@dataclass(eq=False)
class Projection:
    layer: int
    kind: str  # a key of FUSED
    ready: Stored | None  # [out, in], as the kernels read it; with `nf4`, only while that is held expanded
    nf4: Nf4Weight | None  # for kernels that cannot read NF4
    bias: Tensor | None

    def weight(self) -> Stored:
        if self.ready is not None:
            return self.ready
        assert self.nf4 is not None
        return self.nf4.expand()

    def hold_expanded(self, hold: bool) -> None:
        if self.nf4 is not None:
            self.ready = self.weight() if hold else None
