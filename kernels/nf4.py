"""A weight in 4 bits:  W[i] = table[code i] * scales[i // 64], as bitsandbytes lays it out."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 64


class Nf4(NamedTuple):
    codes: Tensor  # uint8 [out, in / 2], the first of two values in the high half; `in` is whole blocks
    scales: Tensor  # fp32 [out * in / BLOCK]
    table: Tensor  # fp32 [16]


ExpandNf4 = Callable[[Nf4, torch.dtype], Tensor]


def expand_nf4(weight: Nf4, dtype: torch.dtype) -> Tensor:
    """The formula. Where a backend has no kernel for it, the model uses bitsandbytes' own instead."""
    codes = torch.stack([weight.codes >> 4, weight.codes & 15], dim=-1).view(-1, BLOCK)
    return (weight.table[codes.long()] * weight.scales[:, None]).view(len(weight.codes), -1).to(dtype)
