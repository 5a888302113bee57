"""SwiGLU in Triton. With s = sigmoid(gate):

y = gate * s * up        d gate = dy * up * s * (1 + gate * (1 - s))        d up = dy * gate * s
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl
from torch import Tensor

from .. import differentiable
from .launch import cdiv, dense_like, launch, strided

_COLUMNS = 1024  # to a program


@triton.jit
def _read(gate_up, stride, width, COLUMNS: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    source = gate_up + token * stride + column
    gate = tl.load(source, mask=column < width, other=0.0).to(tl.float32)
    up = tl.load(source + width, mask=column < width, other=0.0).to(tl.float32)
    return token, column, gate, up


@triton.jit
def _swiglu_forward(out, gate_up, stride, width, COLUMNS: tl.constexpr):
    token, column, gate, up = _read(gate_up, stride, width, COLUMNS)
    tl.store(out + token * width + column, gate * tl.sigmoid(gate) * up, mask=column < width)


@triton.jit
def _swiglu_backward(d_gate_up, d_out, d_stride, gate_up, stride, width, COLUMNS: tl.constexpr):
    token, column, gate, up = _read(gate_up, stride, width, COLUMNS)
    dy = tl.load(d_out + token * d_stride + column, mask=column < width, other=0.0).to(tl.float32)
    s = tl.sigmoid(gate)
    target = d_gate_up + token * 2 * width + column
    tl.store(target, dy * up * s * (1 + gate * (1 - s)), mask=column < width)
    tl.store(target + width, dy * gate * s, mask=column < width)


def _forward(gate_up: Tensor) -> Tensor:
    count, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(count, width)
    grid = (count, cdiv(width, _COLUMNS))
    launch(_swiglu_forward, grid, out, *strided(gate_up), width, COLUMNS=_COLUMNS)
    return out


def _backward(dy: Tensor, gate_up: Tensor) -> Tensor:
    count, width = dy.shape
    gradient = dense_like(gate_up)
    grid = (count, cdiv(width, _COLUMNS))
    launch(_swiglu_backward, grid, gradient, *strided(dy), *strided(gate_up), width, COLUMNS=_COLUMNS)
    return gradient


swiglu = differentiable.swiglu(_forward, _backward)
