"""The ops that work on one token at a time: RMSNorm, RoPE and SwiGLU."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

AddRmsNorm = Callable[[Tensor, Tensor | None, Tensor, float], tuple[Tensor, Tensor]]
Rope = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
SwiGlu = Callable[[Tensor], Tensor]


def add_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Adds the residual and normalises, in one pass. x, residual: [..., width]. Returns (y, s), where

    s = x + residual  and  y = weight * s / sqrt(mean(s^2) + eps).
    """
    total = x if residual is None else x + residual
    wide = total.float()  # fp32: squares overflow fp16
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (normed * weight).to(x.dtype), total


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Turns each head's halves by their position's angles:  (a, b) -> (a cos - b sin, b cos + a sin).

    q: [T, H, D] and k: [T, Hkv, D], often views of one tensor; cos, sin: fp32 [T, D/2].
    """
    cos = cos[:, None]  # the same for every head
    sin = sin[:, None]

    def turn(x: Tensor) -> Tensor:
        a, b = x.float().chunk(2, dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)

    return turn(q), turn(k)


class Rotation(NamedTuple):
    """What queries and keys go through before attention: in some families a norm of each head, then RoPE."""

    cos: Tensor  # fp32 [T, pairs]. A head's values after the first 2 * pairs are not turned.
    sin: Tensor
    q_norm: Tensor | None = None  # [D]
    k_norm: Tensor | None = None
    eps: float = 0.0


def rotate(
    q: Tensor, k: Tensor, rotation: Rotation | None, norm: AddRmsNorm = add_rms_norm, turn: Rope = rope
) -> tuple[Tensor, Tensor]:
    """Returns q and k after the rotation, by these two ops."""
    if rotation is None:
        return q, k
    cos, sin, q_norm, k_norm, eps = rotation
    if q_norm is not None and k_norm is not None:
        q = norm(q, None, q_norm, eps)[0]
        k = norm(k, None, k_norm, eps)[0]
    size = 2 * cos.shape[1]
    if size == q.shape[2]:
        return turn(q, k, cos, sin)
    turned_q, turned_k = turn(q[..., :size], k[..., :size], cos, sin)
    return torch.cat([turned_q, q[..., size:]], 2), torch.cat([turned_k, k[..., size:]], 2)


def swiglu(gate_up: Tensor) -> Tensor:
    """Returns the MLP's gated activation, [T, width], from the fused projection, [T, 2 * width]."""
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up
