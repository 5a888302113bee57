"""A decoding step of Gated DeltaNet in Triton: from the convolution to the gated norm in one launch.

A step's time goes on the states, so each matrix is read once, kept in registers, and written once.
One program serves a sequence's key head, with the value heads that share it.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl
from torch import Tensor

from ..delta_rule import DeltaWeights, States
from .launch import launch, next_power_of_2, strided


@triton.jit
def _convolved(
    x, tails, conv, first, advances,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, TAP_ROWS: tl.constexpr,
    SIZE: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """Returns SiLU of the convolution for SIZE channels from `first` on, and moves their tails on."""
    tap = tl.arange(0, TAP_ROWS)[:, None]
    dim = tl.arange(0, DIMS)[None, :]
    place = tap * CHANNELS + first + dim
    inside = (tap < TAPS) & (dim < SIZE)
    earlier = tl.load(tails + place, mask=inside & (tap < TAPS - 1), other=0.0)
    window = tl.where(tap == TAPS - 1, tl.load(x + first + dim, mask=dim < SIZE, other=0.0), earlier)
    total = tl.sum(window.to(tl.float32) * tl.load(conv + place, mask=inside, other=0.0).to(tl.float32), 0)
    tl.debug_barrier()  # one thread overwrites what another has read
    tl.store(tails + place - CHANNELS, window, mask=inside & (tap * advances > 0))
    return total * tl.sigmoid(total)


@triton.jit
def _delta_decode(
    out, qkv, qkv_row, gates, gates_row, tails, matrices, advancing, conv, decay_rate, dt_bias, norm, eps,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr,
    TAP_ROWS: tl.constexpr, K_DIMS: tl.constexpr, V_DIMS: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    row = tl.program_id(0).to(tl.int64)
    key_head = tl.program_id(1)
    advances = tl.load(advancing + row).to(tl.int32)  # 1 or 0
    qkv += row * qkv_row
    gates += row * gates_row
    tails += row * (TAPS - 1) * CHANNELS
    q_first = key_head * K
    k_first = q_first + KEY_HEADS * K
    q = _convolved(qkv, tails, conv, q_first, advances, CHANNELS, TAPS, TAP_ROWS, K, K_DIMS)
    k = _convolved(qkv, tails, conv, k_first, advances, CHANNELS, TAPS, TAP_ROWS, K, K_DIMS)
    q = (q * tl.rsqrt(tl.sum(q * q, 0) + 1e-6) * K**-0.5)[:, None]
    k = (k * tl.rsqrt(tl.sum(k * k, 0) + 1e-6))[:, None]

    key_dim = tl.arange(0, K_DIMS)[:, None]
    dim = tl.arange(0, V_DIMS)
    inside = (key_dim < K) & (dim[None, :] < V)
    for sharer in tl.static_range(HEADS // KEY_HEADS):
        head = key_head * (HEADS // KEY_HEADS) + sharer
        places = matrices + (row * HEADS + head) * K * V + (key_dim * V + dim[None, :])
        state = tl.load(places, mask=inside, other=0.0)
        v_first = 2 * KEY_HEADS * K + head * V
        v = _convolved(qkv, tails, conv, v_first, advances, CHANNELS, TAPS, TAP_ROWS, V, V_DIMS)
        beta = tl.sigmoid(tl.load(gates + HEADS * V + head).to(tl.float32))
        decay = tl.load(gates + HEADS * V + HEADS + head).to(tl.float32) + tl.load(dt_bias + head)
        softplus = tl.maximum(decay, 0.0) + tl.log(1 + tl.exp(-tl.abs(decay)))

        state *= tl.exp(-tl.load(decay_rate + head) * softplus * advances)
        state += k * (beta * advances * (v - tl.sum(k * state, 0)))[None, :]
        tl.store(places, state, mask=inside & (key_dim < K * advances))

        mixed = tl.sum(q * state, 0)
        mixed *= tl.rsqrt(tl.sum(mixed * mixed, 0) / V + eps)
        mixed *= tl.load(norm + dim, mask=dim < V, other=0.0).to(tl.float32)
        gate = tl.load(gates + head * V + dim, mask=dim < V, other=0.0).to(tl.float32)
        tl.store(out + (row * HEADS + head) * V + dim, mixed * gate * tl.sigmoid(gate), mask=dim < V)


def delta_decode(
    qkv: Tensor, gates: Tensor, weights: DeltaWeights, states: States, advances: Tensor
) -> Tensor:
    count, heads, key_size, value_size = states[1].shape
    out = qkv.new_empty(count, heads * value_size)
    launch(
        _delta_decode, (count, weights.key_heads), out, *strided(qkv), *strided(gates), *states, advances,
        weights.conv, weights.decay_rate, weights.dt_bias, weights.norm, weights.eps,
        KEY_HEADS=weights.key_heads, HEADS=heads, K=key_size, V=value_size, TAPS=len(weights.conv),
        TAP_ROWS=next_power_of_2(len(weights.conv)), K_DIMS=next_power_of_2(key_size),
        V_DIMS=next_power_of_2(value_size), num_warps=8,
    )  # fmt: skip
    return out
