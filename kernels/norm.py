"""Residual add and RMSNorm in one pass:  s = x + residual,  y = weight * s / sqrt(mean(s^2) + eps).

The weight is frozen, so it gets no gradient.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

AddRmsNorm = Callable[[Tensor, Tensor | None, Tensor, float], tuple[Tensor, Tensor]]


def add_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The formula. x, residual: [..., width]. Returns (y, s)."""
    total = x if residual is None else x + residual
    wide = total.float()  # fp32: squares overflow fp16
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (normed * weight).to(x.dtype), total


def tuned(
    forward: AddRmsNorm, backward: Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]
) -> AddRmsNorm:
    """Join a backend's kernels. `backward(dy, ds, s, weight, eps)` is the gradient of x and of residual."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Any:
            normed, total = forward(x, residual, weight, eps)
            ctx.save_for_backward(total, weight)
            ctx.eps = eps
            return normed, total

        @staticmethod
        def backward(ctx: Any, d_normed: Tensor, d_total: Tensor) -> Any:
            total, weight = ctx.saved_tensors
            gradient = backward(d_normed, d_total, total, weight, ctx.eps)
            return gradient, gradient if ctx.needs_input_grad[1] else None, None, None

    return lambda *inputs: Function.apply(*inputs) if torch.is_grad_enabled() else forward(*inputs)
