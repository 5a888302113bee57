"""A frozen linear layer with low-rank updates:  y = x W^T + sum_i (x * mask_i) A_i^T B_i^T + bias.

W arrives as a function, so that a quantised weight is expanded when it is used, in both passes,
and never saved. The same goes for a dropout mask, and for an x that is cheap to make again.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .stored import Matmul, Stored, expand, matmul, shape


class LowRank(NamedTuple):
    a: Tensor  # [parts * rank, in]
    b: Tensor  # [out, rank], with LoRA's scale folded in
    mask: Callable[[], Tensor] | None = None  # dropout: [T, in] of zeros and ones
    parts: tuple[int, ...] = ()  # of fused projections: each one's rows of B, which go with its rows of A

    def whole_b(self) -> Tensor:
        """[out, parts * rank]"""
        return torch.block_diag(*self.b.split(self.parts)) if self.parts else self.b


class Recipe(NamedTuple):
    """x = make(source), where the backward pass has to keep `source` anyway."""

    make: Callable[[Tensor], Tensor]
    source: Tensor


def lora_linear_formula(x: Tensor, weight: Tensor, bias: Tensor | None, terms: Sequence[LowRank]) -> Tensor:
    y = F.linear(x, weight, bias)
    for term in terms:
        y = y + (x * term.mask() if term.mask else x) @ term.a.T @ term.whole_b().T
    return y


def lora_linear(
    x: Tensor,
    weight: Callable[[], Stored],
    bias: Tensor | None,
    terms: Sequence[LowRank],
    recipe: Recipe | None = None,
    matmul: Matmul = matmul,
) -> Tensor:
    """Put the smallest term first: each product joins the sum so far in fp32 and is rounded once,
    whereas a small update that is added to a rounded 16-bit result vanishes."""
    factors = [factor for term in terms for factor in (term.a, term.b)]

    def add_base(total: Tensor | None, x: Tensor, transposed: bool) -> Tensor:
        stored = weight()
        out = x.new_empty(len(x), shape(stored)[not transposed]) if total is None else total
        return matmul(x, stored, transposed, out, total is not None)

    return _LoraLinear.apply(x, add_base, bias, [(term.mask, term.parts) for term in terms], recipe, *factors)


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    return left @ right if total is None else total.addmm_(left, right)


def _by_part(parts: tuple[int, ...], wide: Tensor, narrow: Tensor, b: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Each projection's columns of [T, out] and of [T, parts * rank], and its rows of B."""
    if not parts:
        return iter([(wide, narrow, b)])
    return zip(wide.split(parts, dim=1), narrow.chunk(len(parts), dim=1), b.split(parts))


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, add_base: Any, bias: Tensor | None, layouts: Any, recipe: Any, *factors: Tensor
    ) -> Tensor:
        y = x.new_empty(len(x), len(factors[1])) if factors else None
        saved: list[Tensor | None] = []
        for a, b, (mask, parts) in zip(factors[::2], factors[1::2], layouts):
            assert y is not None
            narrow = (mask().mul_(x) if mask else x) @ a.T  # [T, parts * rank]
            for columns, narrow_part, b_part in _by_part(parts, y, narrow, b):
                columns.addmm_(narrow_part, b_part.T, beta=1 if saved else 0)
            saved += [a, b, narrow if b.requires_grad else None]
        y = add_base(y, x, True)
        ctx.make, source = recipe or (None, x)
        ctx.save_for_backward(source if any(factor.requires_grad for factor in factors) else None, *saved)
        ctx.add_base, ctx.layouts = add_base, layouts
        return y if bias is None else y.add_(bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        source, *saved = ctx.saved_tensors
        x = ctx.make(source) if ctx.make and source is not None else source
        wants_dx = ctx.needs_input_grad[0]
        dx = None
        d_factors: list[Tensor | None] = []
        for a, b, narrow, (make_mask, parts) in zip(saved[::3], saved[1::3], saved[2::3], ctx.layouts):
            d_narrow = dy.new_empty(len(dy), len(a))
            for columns, d_part, b_part in _by_part(parts, dy, d_narrow, b):
                d_part.addmm_(columns, b_part, beta=0)
            mask = make_mask() if make_mask else None
            if wants_dx and mask is not None:
                masked = (d_narrow @ a).mul_(mask)
                dx = masked if dx is None else dx.add_(masked)
            elif wants_dx:
                dx = _add_product(dx, d_narrow, a)
            if narrow is None:  # a frozen adapter
                d_factors += [None, None]
                continue
            db = torch.empty_like(b)
            for columns, narrow_part, db_part in _by_part(parts, dy, narrow, db):
                db_part.addmm_(columns.T, narrow_part, beta=0)
            d_factors += [d_narrow.T @ (x if mask is None else mask.mul_(x)), db]
        return ctx.add_base(dx, dy, False) if wants_dx else None, None, None, None, None, *d_factors


class Update(NamedTuple):
    """An adapter's own tensors for one of the fused projections, with no copy made of them."""

    a: Tensor  # [rank, in]
    b: Tensor  # [that projection's out, rank]
    scale: float
    start: int  # its first column of y


AdaptedLinear = Callable[
    [Tensor, Callable[[], Stored], Tensor | None, Sequence[Update], Recipe | None], Tensor
]


def adapted_linear(
    x: Tensor,
    weight: Callable[[], Stored],
    bias: Tensor | None,
    updates: Sequence[Update],
    recipe: Recipe | None,
) -> Tensor:
    """The formula for a backend that does the whole layer in one call. Others use `lora_linear`."""
    y = F.linear(x, expand(weight(), x.dtype), bias)
    for a, b, scale, start in updates:
        y = y + F.pad(scale * x @ a.T.to(x.dtype) @ b.T.to(x.dtype), (start, y.shape[1] - start - len(b)))
    return y


DecodeLinear = Callable[[Tensor, Stored, Tensor | None, LowRank | None], Tensor]


def decode_linear(x: Tensor, weight: Stored, bias: Tensor | None, term: LowRank | None) -> Tensor:
    """The same layer for a few rows and no gradient, with every adapter joined into one term."""
    y = _add_product(None if term is None else x @ term.a.T @ term.whole_b().T, x, expand(weight, x.dtype).T)
    return y if bias is None else y.add_(bias)
