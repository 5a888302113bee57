"""Residual add and RMSNorm in Triton. With r = 1 / sqrt(mean(s^2) + eps) and g = dy * weight:

    y = weight * s * r        dx = ds + r * (g - s * r^2 * mean(g * s))

Inputs are read as [tokens, heads, width], which covers a view of the heads of a fused projection.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import differentiable
from .launch import cdiv, launch, next_power_of_2, strided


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
    ADD: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, inside = _tile(count, WIDTH, ROWS, COLUMNS)
    s = _read(x, x_token, x_head, heads, row, column, inside)
    if ADD:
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


def _run(
    kernel: Any, outputs: list[Tensor], inputs: list[Tensor], weight: Tensor, eps: float, **constants: bool
) -> None:
    shape = outputs[0].shape
    count, width, heads = shape[:-1].numel(), shape[-1], shape[1:-1].numel()
    columns = next_power_of_2(width)
    rows = max(1, 1024 // columns)  # one head is too little work for a program
    views = [part for x in inputs for part in strided(x.reshape(count // heads, heads, width))]
    launch(
        kernel, (cdiv(count, rows),), *outputs, *views, weight.contiguous(), float(eps), count, heads,
        **constants, WIDTH=width, ROWS=rows, COLUMNS=columns, num_warps=min(16, max(4, columns // 512)),
    )  # fmt: skip


def _forward(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    normed = x.new_empty(x.shape)
    if residual is None:
        _run(_norm_forward, [normed, normed], [x, x], weight, eps, ADD=False)
        return normed, x
    total = x.new_empty(x.shape, dtype=torch.result_type(x, residual))
    _run(_norm_forward, [normed, total], [x, residual], weight, eps, ADD=True)
    return normed, total


def _backward(dy: Tensor, ds: Tensor, total: Tensor, weight: Tensor, eps: float) -> Tensor:
    dx = total.new_empty(total.shape)
    _run(_norm_backward, [dx], [dy, ds, total], weight, eps)
    return dx


add_rms_norm = differentiable.add_rms_norm(_forward, _backward)
