"""Weights that are stored smaller than they are used, and are expanded for each use.

That is NF4, or a bf16 checkpoint that is computed on in fp32. The latter stays in bf16, which loses
nothing and halves what a decoding step has to read.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .nf4 import BLOCK, DoubleNf4, Nf4, expand_double

__all__ = ["BLOCK", "Matmul", "Nf4", "Stored", "expand", "matmul", "shape"]

Stored = Tensor | Nf4 | DoubleNf4
Matmul = Callable[[Tensor, Stored, bool, Tensor, bool], Tensor]


def shape(weight: Stored) -> tuple[int, ...]:
    """Returns (out, in)."""
    if isinstance(weight, Tensor):
        return weight.shape
    out, pairs = weight.codes.shape
    return out, 2 * pairs


def expand(weight: Stored, dtype: torch.dtype) -> Tensor:
    """Returns the weight's values, [out, in]."""
    if isinstance(weight, Tensor):
        return weight if weight.dtype is dtype else weight.to(dtype)
    if isinstance(weight, DoubleNf4):
        return expand_double(weight, dtype)
    codes = torch.stack([weight.codes >> 4, weight.codes & 15], dim=-1).view(-1, BLOCK)
    values = weight.table[codes.long()] * weight.scales[:, None]
    return values.view(shape(weight)).to(dtype)


def matmul(x: Tensor, weight: Stored, transposed: bool, out: Tensor, add: bool) -> Tensor:
    """The formula: `out` becomes x W, or x W^T, plus its old self with `add`."""
    dense = expand(weight, x.dtype)
    return out.addmm_(x, dense.t() if transposed else dense, beta=int(add))
