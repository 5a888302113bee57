"""Weights that are stored smaller than they are used, and are expanded for each use.

In NF4, W[i] = table[code i] * scales[i // 64], as bitsandbytes lays it out. A bf16 checkpoint that is
computed on in fp32 stays in bf16, which loses nothing and halves what a decoding step has to read.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 64


class Nf4(NamedTuple):
    codes: Tensor  # uint8 [out, in / 2], the first of two values in the high half; `in` is whole blocks
    scales: Tensor  # fp32 [out * in / BLOCK]
    table: Tensor  # fp32 [16]


Stored = Tensor | Nf4
Matmul = Callable[[Tensor, Stored, bool, Tensor, bool], Tensor]


def shape(weight: Stored) -> tuple[int, ...]:
    return weight.shape if isinstance(weight, Tensor) else (len(weight.codes), 2 * weight.codes.shape[1])


def expand(weight: Stored, dtype: torch.dtype) -> Tensor:
    """Where a backend has no kernel for NF4, the model uses bitsandbytes' own instead."""
    if isinstance(weight, Tensor):
        return weight.to(dtype)
    codes = torch.stack([weight.codes >> 4, weight.codes & 15], dim=-1).view(-1, BLOCK)
    return (weight.table[codes.long()] * weight.scales[:, None]).view(len(weight.codes), -1).to(dtype)


def matmul(x: Tensor, weight: Stored, transposed: bool, out: Tensor, add: bool) -> Tensor:
    """The formula: `out` becomes x W, or x W^T, plus its old self with `add`."""
    dense = expand(weight, x.dtype)
    return out.addmm_(x, dense.T if transposed else dense, beta=int(add))
