"""What every Triton op does on the host: describe a strided tensor, size a grid, and start a kernel."""

import functools
from typing import Any

import torch
from torch import Tensor


def strided(x: Tensor) -> tuple[Any, ...]:
    """x and its strides but the last, as kernel arguments. Copies only if the last stride is not 1."""
    strides = x.stride()
    if strides[-1] != 1:
        x = x.contiguous()
        strides = x.stride()
    return x, *strides[:-1]


def dense_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


# Triton has these two as well, but wraps them for its compiler, which costs the host microseconds a call.
def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def launch(kernel: Any, grid: tuple[int, ...], /, *arguments: Any, **constants: Any) -> None:
    """Starts a kernel on the current device, which each pass of the decoder sets."""
    if all(grid):
        kernel[grid](*arguments, **constants)


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    """Returns a GPU's compute capability. The interpreter and a trace stand for an A40."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (8, 6)


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 84


def on_tensor_cores(x: Tensor) -> bool:
    """True if `tl.dot` uses them for x. In fp32, or before Ampere, it needs small tiles not to spill."""
    return x.dtype != torch.float32 and capability(x.device) >= (8, 0)
