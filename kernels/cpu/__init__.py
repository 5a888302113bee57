"""Native kernels for CPUs with AVX2, AVX-512 or AMX, in fp32 and bf16. The wrappers only pass pointers."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .. import attention, differentiable, head, rowwise
from ..attention import CachedRows, LayerCache, Segment
from ..backend import Backend
from . import layers, products
from .blocks import ByBlock
from .build import has_matrix_unit, instruction_set, library
from .call import NO_WINDOW, call


def backend(dtype: torch.dtype) -> Backend:
    """Returns the native ops. Raises OSError where they cannot be built."""
    bf16 = dtype == torch.bfloat16
    library(bf16)
    return Backend(
        name=f"native {'AMX' if bf16 and has_matrix_unit() else instruction_set()} kernels",
        add_rms_norm=differentiable.add_rms_norm(_add_rms_norm, _add_rms_norm_backward),
        rope=differentiable.rope(_rope),
        swiglu=differentiable.swiglu(_swiglu, _swiglu_backward),
        logits=products.logits,
        pick_logprobs=partial(_pick_logprobs, dtype),
        segment_attention=_segment_attention,
        decode_attention=_decode_attention,
        decode_linear=products.decode_linear,
        matmul=products.matmul,
        adapted_linear=products.adapted_linear,
        grouped_matmul=products.grouped_matmul,
        draw=partial(_draw, dtype),
        join_updates=ByBlock,
        join_layers=layers.join_layers,
    )


def _dense_heads(x: Tensor) -> Tensor:
    """Returns x [T, heads, D] with each token's values side by side. Tokens may lie at any stride."""
    return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()


def _add_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    width = x.shape[-1]
    y = torch.empty_like(x)
    total = x if residual is None else torch.empty_like(x)
    residual = None if residual is None else residual.contiguous()
    call("add_rms_norm", x, residual, weight, y, total, x.numel() // width, width, eps)
    return y, total


def _add_rms_norm_backward(dy: Tensor, ds: Tensor, total: Tensor, weight: Tensor, eps: float) -> Tensor:
    dx = torch.empty_like(total)
    width = total.shape[-1]
    inputs = dy.contiguous(), ds.contiguous(), total, weight
    call("add_rms_norm_backward", *inputs, dx, total.numel() // width, width, eps)
    return dx


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _turn(q, cos, sin), _turn(k, cos, sin)


def _turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    x = _dense_heads(x)
    y = x.new_empty(x.shape)
    call("rope", x, x.stride(0), cos.contiguous(), sin.contiguous(), y, *x.shape)
    return y


def _swiglu(gate_up: Tensor) -> Tensor:
    y = gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] // 2)
    call("swiglu", gate_up.contiguous(), y, *y.shape)
    return y


def _swiglu_backward(dy: Tensor, gate_up: Tensor) -> Tensor:
    dx = gate_up.new_empty(gate_up.shape)
    call("swiglu_backward", dy.contiguous(), gate_up.contiguous(), dx, *dy.shape)
    return dx


def _pick_logprobs(
    dtype: torch.dtype, logits: Tensor, targets: Tensor, temperature: float, gradient: Tensor | None
) -> Tensor:
    assert logits.is_contiguous()
    logprobs = logits.new_empty(len(logits))
    build = dtype if gradient is None else gradient.dtype
    call(
        "pick_logprobs",
        logits,
        targets.contiguous(),
        logprobs,
        gradient,
        *logits.shape,
        temperature,
        build=build,
    )
    return logprobs


def _draw(
    dtype: torch.dtype,
    logits: Tensor,
    uniform: Tensor,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float = 0.0,
) -> head.Drawn:
    if temperature == 0 or top_k or top_p < 1 or min_p:
        return head.draw(logits, uniform, temperature, top_k, top_p, min_p)
    tokens = uniform.new_empty(uniform.shape, dtype=torch.long)
    drawn = head.Drawn(tokens, *uniform.new_empty(2, *uniform.shape))
    call("draw", logits.contiguous(), uniform.contiguous(), *drawn, *logits.shape, temperature, build=dtype)
    return drawn


def _decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: LayerCache,
    rows: CachedRows,
    rotation: rowwise.Rotation | None = None,
) -> Tensor:
    q, k = rowwise.rotate(q, k, rotation, _add_rms_norm, _rope)
    v = _dense_heads(v)
    out = q.new_empty(q.shape)
    step = layers.step_fields(len(q), q.shape[1], cache.keys, rows)
    window = rows.window or NO_WINDOW
    call("decode_attention", q.contiguous(), k.contiguous(), v, v.stride(0), *cache, out, step, window)
    return out


def _segment_attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Sequence[Segment], past: int, window: int | None
) -> Tensor:
    if q.shape[2] % 16 or q.shape[2] > 256:
        return attention.segment_attention(q, k, v, segments, past, window)
    starts = [0, *accumulate(segment.length for segment in segments)]
    positions: list[int] = []
    table = []  # the C++ `Segment`s
    for index, (length, parent) in enumerate(segments):
        positions.append(0 if parent is None else positions[parent] + segments[parent].length)
        parent_back = 0 if parent is None else index - parent
        table.append((starts[index] - starts[past], starts[index], length, positions[index], parent_back))
    shape = [past, len(table), len(k), q.shape[1], k.shape[1], q.shape[2], window or NO_WINDOW]  # `Shape`
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    return _Attention.apply(q, k, v, torch.tensor(table), torch.tensor(shape))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, table: Tensor, shape: Tensor) -> Tensor:
        out = torch.empty_like(q)
        log_mass = q.new_empty(q.shape[:2], dtype=torch.float32)
        call("attention", q, k, v, out, log_mass, table, shape)
        ctx.save_for_backward(q, k, v, out, log_mass, table, shape)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        q, k, v, out, log_mass, table, shape = ctx.saved_tensors
        threads = torch.get_num_threads()
        keys, kv_heads, size = k.shape
        dq = torch.empty_like(q)
        sums = k.new_zeros(threads, 2, kv_heads, keys, size, dtype=torch.float32)  # each thread's dk and dv
        call(
            "attention_backward", q, k, v, out, log_mass, d_out.contiguous(), dq, sums, table, shape, threads
        )
        dk, dv = sums.sum(0).transpose(1, 2).to(k.dtype, memory_format=torch.contiguous_format)
        return dq, dk, dv, None, None
