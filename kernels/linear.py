"""A frozen linear layer with low-rank updates:  y = x W^T + sum_i (x * mask_i) A_i^T B_i^T + bias.

W arrives as a function, so that a quantised weight is expanded when it is used, in both passes,
and never saved. The same goes for a dropout mask.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class LowRank(NamedTuple):
    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank], with LoRA's scale folded in
    mask: Callable[[], Tensor] | None = None  # dropout: [T, in] of zeros and ones


def lora_linear_formula(x: Tensor, weight: Tensor, bias: Tensor | None, terms: Sequence[LowRank]) -> Tensor:
    y = F.linear(x, weight, bias)
    for a, b, mask in terms:
        y = y + (x * mask() if mask else x) @ a.T @ b.T
    return y


def lora_linear(
    x: Tensor, weight: Callable[[], Tensor], bias: Tensor | None, terms: Sequence[LowRank]
) -> Tensor:
    """Put the smallest term first: each product joins the sum so far in fp32 and is rounded once,
    whereas a small update that is added to a rounded 16-bit result vanishes."""
    factors = [factor for term in terms for factor in (term.a, term.b)]
    return _LoraLinear.apply(x, weight, bias, [term.mask for term in terms], *factors)


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    return left @ right if total is None else total.addmm_(left, right)


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Any, bias: Tensor | None, masks: Any, *factors: Tensor
    ) -> Tensor:
        y, saved = None, []
        for a, b, mask in zip(factors[::2], factors[1::2], masks):
            narrow = (mask().mul_(x) if mask else x) @ a.T  # [T, rank]
            y = _add_product(y, narrow, b.T)
            saved += [a, b, narrow if b.requires_grad else None]
        y = _add_product(y, x, weight().T)
        ctx.save_for_backward(x if any(factor.requires_grad for factor in factors) else None, *saved)
        ctx.weight, ctx.masks = weight, masks
        return y if bias is None else y.add_(bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, *saved = ctx.saved_tensors
        wants_dx = ctx.needs_input_grad[0]
        dx, d_factors = None, []
        for a, b, narrow, make_mask in zip(saved[::3], saved[1::3], saved[2::3], ctx.masks):
            d_narrow = dy @ b
            mask = make_mask() if make_mask else None
            if wants_dx and mask is not None:
                masked = (d_narrow @ a).mul_(mask)
                dx = masked if dx is None else dx.add_(masked)
            elif wants_dx:
                dx = _add_product(dx, d_narrow, a)
            if narrow is None:  # a frozen adapter
                d_factors += [None, None]
            else:
                d_factors += [d_narrow.T @ (x if mask is None else mask.mul_(x)), (narrow.T @ dy).T]
        return _add_product(dx, dy, ctx.weight()) if wants_dx else None, None, None, None, *d_factors


DecodeLinear = Callable[[Tensor, Tensor, Tensor | None, LowRank | None], Tensor]


def decode_linear(x: Tensor, weight: Tensor, bias: Tensor | None, term: LowRank | None) -> Tensor:
    """The same layer for a few rows and no gradient, with every adapter joined into one term."""
    y = _add_product(None if term is None else x @ term.a.T @ term.b.T, x, weight.T)
    return y if bias is None else y.add_(bias)
