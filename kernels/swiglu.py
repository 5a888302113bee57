"""The gated activation of the MLP:  silu(gate) * up, from one fused projection."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

SwiGlu = Callable[[Tensor], Tensor]


def swiglu(gate_up: Tensor) -> Tensor:
    """The formula. [T, 2 * width] -> [T, width]."""
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


def tuned(forward: SwiGlu, backward: Callable[[Tensor, Tensor], Tensor]) -> SwiGlu:
    """Join a backend's kernels; `backward(dy, gate_up)` works out the SiLU again, so it is not saved."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, gate_up: Tensor) -> Tensor:
            ctx.save_for_backward(gate_up)
            return forward(gate_up)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Tensor:
            return backward(dy, *ctx.saved_tensors)

    return lambda gate_up: Function.apply(gate_up) if torch.is_grad_enabled() else forward(gate_up)
