"""Passes tensors to the C++ as pointers, alone or in structs."""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from ..stored import Nf4, Stored
from .build import library

NO_WINDOW = 2**31 - 1
Field = Tensor | int | None


def call(
    name: str, first: Tensor, *arguments: Tensor | bytes | float | None, build: torch.dtype | None = None
) -> None:
    """Calls a C function, in the `build` for a dtype: by default, the first tensor's."""
    function = getattr(library((build or first.dtype) is torch.bfloat16), name)
    # `arguments` keeps temporary copies alive until the call returns.
    function(first.data_ptr(), *[x.data_ptr() if isinstance(x, Tensor) else x for x in arguments])


def as_struct(fields: Sequence[Field]) -> bytes:
    """Returns a C struct of pointers and int64s. The caller keeps the tensors alive."""
    numbers = [field.data_ptr() if isinstance(field, Tensor) else field or 0 for field in fields]
    return struct.pack(f"{len(numbers)}q", *numbers)


def weight_fields(weight: Stored) -> list[Field]:
    """Returns the fields of the C++ `Weight`: its values, their bits, and NF4's scales and table."""
    if isinstance(weight, Nf4):
        return [weight.codes, 4, weight.scales, weight.table]
    assert isinstance(weight, Tensor)  # this back end asks for NF4 with fp32 scales
    return [weight, 8 * weight.itemsize, None, None]
