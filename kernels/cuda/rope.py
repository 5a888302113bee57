"""Rotary position embedding in Triton: one program turns all the query and key heads of one token."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl
from torch import Tensor

from .. import differentiable
from .launch import dense_like, launch, next_power_of_2, strided


@triton.jit
def _rotate(out, x, head_stride, cos, sin, pair, HALF: tl.constexpr, HEADS: tl.constexpr, ROWS: tl.constexpr):
    head = tl.arange(0, ROWS).to(tl.int64)[:, None]  # a gradient may be laid out head by head
    inside = (head < HEADS) & (pair < HALF)
    source, target = x + head * head_stride + pair, out + head * (2 * HALF) + pair
    a = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    b = tl.load(source + HALF, mask=inside, other=0.0).to(tl.float32)
    tl.store(target, a * cos - b * sin, mask=inside)
    tl.store(target + HALF, b * cos + a * sin, mask=inside)


@triton.jit
def _rope(
    q_out, k_out, q, q_token, q_head, k, k_token, k_head, cosines, sines,
    HALF: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    PAIRS: tl.constexpr, Q_ROWS: tl.constexpr, K_ROWS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    pair = tl.arange(0, PAIRS)[None, :]
    cos = tl.load(cosines + token * HALF + pair, mask=pair < HALF, other=0.0)
    sin = tl.load(sines + token * HALF + pair, mask=pair < HALF, other=0.0)
    q_out += token * HEADS * 2 * HALF
    k_out += token * KV_HEADS * 2 * HALF
    _rotate(q_out, q + token * q_token, q_head, cos, sin, pair, HALF, HEADS, Q_ROWS)
    _rotate(k_out, k + token * k_token, k_head, cos, sin, pair, HALF, KV_HEADS, K_ROWS)


def _forward(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    (count, heads, size), kv_heads = q.shape, k.shape[1]
    q_out, k_out = dense_like(q), dense_like(k)
    launch(
        _rope, (count,), q_out, k_out, *strided(q), *strided(k), cos.contiguous(), sin.contiguous(),
        HALF=size // 2, HEADS=heads, KV_HEADS=kv_heads, PAIRS=next_power_of_2(size // 2),
        Q_ROWS=next_power_of_2(heads), K_ROWS=next_power_of_2(kv_heads),
    )  # fmt: skip
    return q_out, k_out


rope = differentiable.rope(_forward)
