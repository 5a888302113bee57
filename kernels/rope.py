"""Rotary position embedding, halves layout:  (a, b) -> (a cos - b sin, b cos + a sin)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Rope = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The formula. q: [T, H, D] and k: [T, Hkv, D], often views of one tensor; cos, sin: fp32 [T, D/2]."""
    cos, sin = cos[:, None], sin[:, None]

    def rotate(x: Tensor) -> Tensor:
        a, b = x.float().chunk(2, dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)

    return rotate(q), rotate(k)


def tuned(forward: Rope) -> Rope:
    """Add the gradient to a backend's kernel: it is the opposite rotation."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
            ctx.save_for_backward(cos, sin)
            return forward(q, k, cos, sin)

        @staticmethod
        def backward(ctx: Any, dq: Tensor, dk: Tensor) -> Any:
            cos, sin = ctx.saved_tensors
            return *forward(dq, dk, cos, -sin), None, None

    return lambda *inputs: Function.apply(*inputs) if torch.is_grad_enabled() else forward(*inputs)
