"""The native products with a stored weight: for many tokens, and for the few rows of a decoding step."""

import struct
import threading
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .. import linear, stored
from ..linear import LowRank, Recompute, Update
from ..stored import Nf4, Stored
from .call import Field, as_struct, call, weight_fields

FEW_ROWS = 128  # up to which a decoding step's kernel is the faster
_scratch = threading.local()


def matmul(x: Tensor, weight: Stored, transposed: bool, out: Tensor, add: bool) -> Tensor:
    assert out.is_contiguous() and x.dtype == out.dtype
    base = as_struct(weight_fields(weight))
    call("matmul", x.contiguous(), base, out, *x.shape, out.shape[1], transposed, add)
    return out


def grouped_matmul(
    x: Tensor, stack: Stored, ends: Tensor, transposed: bool, out: Tensor, add: bool
) -> Tensor:
    assert out.is_contiguous() and x.dtype == out.dtype and ends.dtype == torch.int32
    base, sizes = as_struct(weight_fields(stack)), (len(ends), x.shape[1], out.shape[1])
    call("grouped_matmul", x.contiguous(), base, ends, out, *sizes, transposed, add, FEW_ROWS)
    return out


def logits(hidden: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    hidden = hidden.contiguous()
    if len(hidden) <= FEW_ROWS and in_whole_packs(weight, None, hidden.dtype):
        call("decode_logits", hidden, as_struct(linear_fields(weight, None, None)), out, len(hidden))
    else:
        call("logits", hidden, as_struct(weight_fields(weight)), out, *hidden.shape, len(weight))
    return out


def _expand(weight: Stored, dtype: torch.dtype) -> Tensor:
    """Returns the weight's values, in a buffer that this thread's next call overwrites."""
    if not isinstance(weight, Nf4):
        return stored.expand(weight, dtype)
    rows, width = stored.shape(weight)
    size = rows * width * dtype.itemsize
    if len(getattr(_scratch, "bytes", ())) < size:  # a new one each time would leave the heap full of gaps
        with torch.inference_mode(False):  # it outlives the caller's mode
            _scratch.bytes = torch.empty(size, dtype=torch.uint8)
    dense = _scratch.bytes[:size].view(dtype).view(rows, width)
    call("expand", dense, as_struct(weight_fields(weight)), dense.numel())
    return dense


def adapted_linear(
    x: Tensor, weight: Stored, bias: Tensor | None, updates: Sequence[Update], recompute: Recompute | None
) -> Tensor:
    if not x.shape[0]:  # the gradients would be sums of nothing
        return linear.adapted_linear(x, weight, bias, updates, recompute)
    factors = [factor.float().contiguous() for update in updates for factor in (update.a, update.b)]
    return _AdaptedLinear.apply(weight, bias, updates, recompute, x, *factors)


def _update_structs(
    updates: Sequence[Update], factors: Sequence[Tensor], gradients: Sequence[Tensor | None]
) -> bytes:
    """Returns the C++ `Update`s. `factors` and `gradients` hold each update's A and then its B."""
    structs = b""
    first_rank = 0  # the update's first column of x A^T
    for index, update in enumerate(updates):
        own = slice(2 * index, 2 * index + 2)
        outputs, rank = update.b.shape
        sizes = [rank, update.start, update.start + outputs, first_rank]
        structs += as_struct([*factors[own], *gradients[own], *sizes]) + struct.pack("d", update.scale)
        first_rank += rank
    return structs


class _AdaptedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weight: Stored,
        bias: Tensor | None,
        updates: Sequence[Update],
        recompute: Recompute | None,
        x: Tensor,
        *factors: Tensor,
    ) -> Tensor:
        rows = x.shape[0]
        outputs, width = stored.shape(weight)
        y = x.new_empty(rows, outputs)
        narrow = x.new_empty(rows, sum(update.a.shape[0] for update in updates))  # x A^T
        base = as_struct(weight_fields(weight))
        structs = _update_structs(updates, factors, [None] * len(factors))
        call("adapted_linear", x.contiguous(), base, structs, len(updates), narrow, y, rows, width, outputs)

        ctx.weight = weight
        ctx.updates = updates
        ctx.make = recompute.make if recompute else None
        is_trained = any(ctx.needs_input_grad[5:])
        source = recompute.source if recompute else x
        ctx.save_for_backward(source if is_trained else None, narrow, *factors)
        return y if bias is None else y.add_(bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        source, narrow, *factors = ctx.saved_tensors
        x = None
        if source is not None:
            x = (ctx.make(source) if ctx.make else source).contiguous()
        rows = dy.shape[0]
        outputs, width = stored.shape(ctx.weight)
        wants_dx, *wanted = ctx.needs_input_grad[4:]
        dx = dy.new_empty(rows, width) if wants_dx else None
        d_narrow = torch.empty_like(narrow)
        gradients = [torch.empty_like(factor) if wants else None for factor, wants in zip(factors, wanted)]
        base = as_struct(weight_fields(ctx.weight))
        structs = _update_structs(ctx.updates, factors, gradients)
        inputs = (dy.contiguous(), x, base, structs, len(ctx.updates), narrow)
        call("adapted_linear_backward", *inputs, d_narrow, dx, rows, width, outputs)
        return None, None, None, None, dx, *gradients


def in_whole_packs(weight: Stored, term: LowRank | None, dtype: torch.dtype) -> bool:
    """True if the decoding kernel can take these sizes: the bf16 build takes values in pairs."""
    width = stored.shape(weight)[1]
    rank = term.b.shape[1] if term else 0
    return dtype is torch.float32 or (width % 2 == 0 and rank % 2 == 0)


def linear_fields(weight: Stored, bias: Tensor | None, term: LowRank | None) -> list[Field]:
    """Returns the fields of the C++ `Linear`, which has room for three parts."""
    outputs, width = stored.shape(weight)
    a, b, rank = (term.a, term.b, term.b.shape[1]) if term else (None, None, 0)
    parts = term.parts if term and term.parts else (outputs,)
    ends = [*accumulate(parts), outputs, outputs][:3]
    return [*weight_fields(weight), bias, a, b, width, outputs, rank, len(parts), *ends]


def decode_linear(x: Tensor, weight: Stored, bias: Tensor | None, term: LowRank | None) -> Tensor:
    if not in_whole_packs(weight, term, x.dtype):
        return linear.decode_linear(x, _expand(weight, x.dtype), bias, term)
    y = x.new_empty(x.shape[0], stored.shape(weight)[0])
    call("decode_linear", x.contiguous(), as_struct(linear_fields(weight, bias, term)), y, x.shape[0])
    return y
