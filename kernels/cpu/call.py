"""Passes tensors to the C++ as pointers, alone or in structs."""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from ..stored import Nf4, Stored
from .build import library

NO_WINDOW = 2**31 - 1
Field = Tensor | int | None


def call(name: str, first: Tensor, *arguments: Tensor | bytes | float | None) -> None:
    """The first tensor picks the build. The arguments keep temporary copies alive until the call returns."""
    function = getattr(library(first.dtype is torch.bfloat16), name)
    function(first.data_ptr(), *[x.data_ptr() if isinstance(x, Tensor) else x for x in arguments])


def as_struct(fields: Sequence[Field]) -> bytes:
    """Of pointers and int64s. The caller keeps the tensors alive."""
    return struct.pack(
        f"{len(fields)}q", *[x.data_ptr() if isinstance(x, Tensor) else x or 0 for x in fields]
    )


def weight_fields(weight: Stored) -> list[Field]:
    """The C++ `Weight`."""
    if isinstance(weight, Nf4):
        return [weight.codes, 4, weight.scales, weight.table]
    return [weight, 8 * weight.itemsize, None, None]
