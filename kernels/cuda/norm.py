"""Residual add and RMSNorm in Triton. With r = 1 / sqrt(mean(s^2) + eps) and g = dy * weight:

    y = weight * s * r        dx = ds + r * (g - s * r^2 * mean(g * s))

Inputs are [tokens, width] or [tokens, heads, width], such as a view of the heads of a fused projection.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import functools
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .. import differentiable
from .launch import cdiv, dense_like, launch, next_power_of_2, strided


@triton.jit
def _tile(count, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < count) & (column < WIDTH)


@triton.jit
def _read(x, token_stride, head_stride, heads, row, column, inside):
    start = row // heads * token_stride + row % heads * head_stride
    return tl.load(x + start + column, mask=inside, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["count", "heads"])
def _norm_forward(
    normed, total, x, x_token, x_head, residual, residual_token, residual_head, weight, eps, count, heads,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, inside = _tile(count, WIDTH, ROWS, COLUMNS)
    s = _read(x, x_token, x_head, heads, row, column, inside)
    if residual is not None:
        s += _read(residual, residual_token, residual_head, heads, row, column, inside)
        rounded = s.to(total.dtype.element_ty)
        tl.store(total + row * WIDTH + column, rounded, mask=inside)
        s = rounded.to(tl.float32)  # the sum that the backward pass will see
    r = tl.rsqrt(tl.sum(s * s, 1) / WIDTH + eps)[:, None]
    scale = tl.load(weight + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    tl.store(normed + row * WIDTH + column, s * r * scale, mask=inside)


@triton.jit(do_not_specialize=["count", "heads"])
def _norm_backward(
    dx, dy, dy_token, dy_head, ds, ds_token, ds_head, total, total_token, total_head,
    weight, eps, count, heads, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, inside = _tile(count, WIDTH, ROWS, COLUMNS)
    s = _read(total, total_token, total_head, heads, row, column, inside)
    g = _read(dy, dy_token, dy_head, heads, row, column, inside)
    g *= tl.load(weight + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    r = tl.rsqrt(tl.sum(s * s, 1) / WIDTH + eps)[:, None]
    gradient = r * (g - s * (r * r * tl.sum(g * s, 1)[:, None] / WIDTH))
    gradient += _read(ds, ds_token, ds_head, heads, row, column, inside)
    tl.store(dx + row * WIDTH + column, gradient, mask=inside)


@functools.cache
def _sizes(width: int) -> dict[str, int]:
    columns = next_power_of_2(width)
    rows = max(1, 1024 // columns)  # one head is too little work for a program
    return {"WIDTH": width, "ROWS": rows, "COLUMNS": columns, "num_warps": min(16, max(4, columns // 512))}


def _run(kernel: Any, out: Tensor, *arguments: Any) -> None:
    shape = out.shape
    heads = shape[1] if len(shape) == 3 else 1
    count, sizes = shape[0] * heads, _sizes(shape[-1])
    launch(kernel, (cdiv(count, sizes["ROWS"]),), out, *arguments, count, heads, **sizes)


def _by_head(x: Tensor | None) -> tuple[Any, ...]:
    """Returns x and the strides of its tokens and heads, as kernel arguments."""
    return (None, 0, 0) if x is None else (*strided(x), 0)[:3]


def _forward(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    normed = dense_like(x)
    total = x if residual is None else dense_like(x)
    _run(_norm_forward, normed, total, *_by_head(x), *_by_head(residual), weight.contiguous(), float(eps))
    return normed, total


def _backward(dy: Tensor, ds: Tensor, total: Tensor, weight: Tensor, eps: float) -> Tensor:
    dx = dense_like(total)
    _run(_norm_backward, dx, *_by_head(dy), *_by_head(ds), *_by_head(total), weight.contiguous(), float(eps))
    return dx


add_rms_norm = differentiable.add_rms_norm(_forward, _backward)
