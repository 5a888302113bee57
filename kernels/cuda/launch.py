"""What every Triton op does on the host: describe a strided tensor, and start a kernel."""

from typing import Any

import torch
from torch import Tensor


def strided(x: Tensor) -> tuple[Any, ...]:
    """x and its strides but the last, as kernel arguments. Copies only if the last stride is not 1."""
    if x.stride(-1) != 1:
        x = x.contiguous()
    return x, *x.stride()[:-1]


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, /, *arguments: Any, **constants: Any) -> None:
    if all(grid):
        with torch.cuda.device_of(first):  # Triton runs on the current device, wherever the tensors are
            kernel[grid](first, *arguments, **constants)
