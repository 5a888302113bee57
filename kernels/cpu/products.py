"""The native products with a stored weight: for many tokens, and for the few rows of a decoding step."""

import struct
import threading
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .. import linear, stored
from ..linear import LowRank, Recipe, Update
from ..stored import Nf4, Stored
from .call import Field, as_struct, call, weight_fields

_UPDATE = struct.Struct("8qd")  # the C++ `Update`
_scratch = threading.local()


def matmul(x: Tensor, weight: Stored, transposed: bool, out: Tensor, add: bool) -> Tensor:
    assert out.is_contiguous() and x.dtype == out.dtype
    call(
        "matmul",
        x.contiguous(),
        as_struct(weight_fields(weight)),
        out,
        *x.shape,
        out.shape[1],
        transposed,
        add,
    )
    return out


def _expand(weight: Stored, dtype: torch.dtype) -> Tensor:
    """Valid until this thread's next call. A new tensor each time would leave the heap full of gaps."""
    if not isinstance(weight, Nf4):
        return weight.to(dtype)
    rows, width = stored.shape(weight)
    size = rows * width * dtype.itemsize
    if len(getattr(_scratch, "bytes", ())) < size:
        with torch.inference_mode(False):  # it outlives the caller's mode
            _scratch.bytes = torch.empty(size, dtype=torch.uint8)
    dense = _scratch.bytes[:size].view(dtype).view(rows, width)
    call("expand", dense, as_struct(weight_fields(weight)), dense.numel())
    return dense


def adapted_linear(
    x: Tensor,
    weight: Callable[[], Stored],
    bias: Tensor | None,
    updates: Sequence[Update],
    recipe: Recipe | None,
) -> Tensor:
    if not x.shape[0]:  # the gradients would be sums of nothing
        return linear.adapted_linear(x, weight, bias, updates, recipe)
    factors = [factor.float().contiguous() for update in updates for factor in update[:2]]
    return _AdaptedLinear.apply(x, weight, bias, [update[2:] for update in updates], recipe, *factors)


def _updates(
    factors: Sequence[Tensor], layouts: Sequence[tuple[float, int]], gradients: Sequence[Tensor | None]
) -> bytes:
    packed, first = b"", 0
    for a, b, da, db, (scale, start) in zip(
        factors[::2], factors[1::2], gradients[::2], gradients[1::2], layouts
    ):
        rows, rank = b.shape
        pointers = [0 if x is None else x.data_ptr() for x in (a, b, da, db)]
        packed += _UPDATE.pack(*pointers, rank, start, start + rows, first, scale)
        first += rank
    return packed


class _AdaptedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Any, bias: Tensor | None, layouts: Any, recipe: Any, *factors: Tensor
    ) -> Tensor:
        base, rows = weight(), x.shape[0]
        out, width = stored.shape(base)
        y, narrow = x.new_empty(rows, out), x.new_empty(rows, sum(a.shape[0] for a in factors[::2]))
        inputs = (
            as_struct(weight_fields(base)),
            _updates(factors, layouts, [None] * len(factors)),
            len(layouts),
        )
        call("adapted_linear", x.contiguous(), *inputs, narrow, y, rows, width, out)
        ctx.make, source = recipe or (None, x)
        ctx.save_for_backward(source if any(ctx.needs_input_grad[5:]) else None, narrow, *factors)
        ctx.weight, ctx.layouts = weight, layouts
        return y if bias is None else y.add_(bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        source, narrow, *factors = ctx.saved_tensors
        x = None if source is None else (ctx.make(source) if ctx.make else source).contiguous()
        base, rows, wanted = ctx.weight(), dy.shape[0], ctx.needs_input_grad
        out, width = stored.shape(base)
        dx = dy.new_empty(rows, width) if wanted[0] else None
        gradients = [
            torch.empty_like(factor) if wants else None for factor, wants in zip(factors, wanted[5:])
        ]
        inputs = (
            x,
            as_struct(weight_fields(base)),
            _updates(factors, ctx.layouts, gradients),
            len(ctx.layouts),
        )
        call(
            "adapted_linear_backward",
            dy.contiguous(),
            *inputs,
            narrow,
            torch.empty_like(narrow),
            dx,
            rows,
            width,
            out,
        )
        return dx, None, None, None, None, *gradients


def in_whole_packs(weight: Stored, term: LowRank | None, dtype: torch.dtype) -> bool:
    """The bf16 build takes values in pairs."""
    return dtype is torch.float32 or not (stored.shape(weight)[1] % 2 or (term and term.b.shape[1] % 2))


def linear_fields(weight: Stored, bias: Tensor | None, term: LowRank | None) -> list[Field]:
    """The C++ `Linear`."""
    out, width = stored.shape(weight)
    a, b, rank = (term.a, term.b, term.b.shape[1]) if term else (None, None, 0)
    parts = term.parts if term and term.parts else (out,)
    return [
        *weight_fields(weight),
        bias,
        a,
        b,
        width,
        out,
        rank,
        len(parts),
        *[*accumulate(parts), out, out][:3],
    ]


def decode_linear(x: Tensor, weight: Stored, bias: Tensor | None, term: LowRank | None) -> Tensor:
    if not in_whole_packs(weight, term, x.dtype):
        return linear.decode_linear(x, _expand(weight, x.dtype), bias, term)
    y = x.new_empty(x.shape[0], stored.shape(weight)[0])
    call("decode_linear", x.contiguous(), as_struct(linear_fields(weight, bias, term)), y, x.shape[0])
    return y
