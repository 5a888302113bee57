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


Expand = Callable[[Tensor | Nf4, torch.dtype], Tensor]


def expand(weight: Tensor | Nf4, dtype: torch.dtype) -> Tensor:
    """The formula. Where a backend has no kernel for NF4, the model uses bitsandbytes' own instead."""
    if isinstance(weight, Tensor):
        return weight.to(dtype)
    codes = torch.stack([weight.codes >> 4, weight.codes & 15], dim=-1).view(-1, BLOCK)
    return (weight.table[codes.long()] * weight.scales[:, None]).view(len(weight.codes), -1).to(dtype)
