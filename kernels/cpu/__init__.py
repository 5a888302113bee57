"""Native kernels for CPUs with AVX2 or AVX-512, in fp32 and bf16. The wrappers only pass pointers."""

import threading
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .. import attention, linear, norm, rope, stored, swiglu
from ..attention import Segment
from ..backend import Backend
from ..decode_attention import LayerCache, Rows
from ..linear import LowRank
from ..stored import Nf4, Stored
from .build import instruction_set, library

NO_WINDOW = 2**31 - 1
MOST_DECODE_ROWS = 192  # more would not stay in the cache
MOST_EXPANDED = 2**21  # values
_scratch = threading.local()


def backend(dtype: torch.dtype) -> Backend:
    """Raises OSError where the kernels cannot be built."""
    library(dtype == torch.bfloat16)
    return Backend(
        name=f"native {instruction_set()} kernels",
        add_rms_norm=norm.tuned(_add_rms_norm, _add_rms_norm_backward),
        rope=rope.tuned(lambda q, k, cos, sin: (_rotate(q, cos, sin), _rotate(k, cos, sin))),
        swiglu=swiglu.tuned(_swiglu, _swiglu_backward),
        pick_logprobs=_pick_logprobs,
        segment_attention=_segment_attention,
        decode_attention=_decode_attention,
        decode_linear=_decode_linear,
        # Ours is the faster as measured on AVX2. It has not been timed on AVX-512.
        matmul=_matmul if (dtype, instruction_set()) == (torch.float32, "AVX2") else _expand_and_matmul,
    )


def _call(name: str, first: Tensor, *arguments: Tensor | float | None) -> None:
    """The first tensor picks the build. The arguments keep temporary copies alive until the call returns."""
    function = getattr(library(first.dtype is torch.bfloat16), name)
    function(first.data_ptr(), *[x.data_ptr() if isinstance(x, Tensor) else x for x in arguments])


def _dense_heads(x: Tensor) -> Tensor:
    """[T, heads, D] with any stride between tokens."""
    return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()


def _add_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x, width = x.contiguous(), x.shape[-1]
    y, total = torch.empty_like(x), x if residual is None else torch.empty_like(x)
    residual = None if residual is None else residual.contiguous()
    _call("add_rms_norm", x, residual, weight, y, total, x.numel() // width, width, eps)
    return y, total


def _add_rms_norm_backward(dy: Tensor, ds: Tensor, total: Tensor, weight: Tensor, eps: float) -> Tensor:
    dx, width = torch.empty_like(total), total.shape[-1]
    inputs = dy.contiguous(), ds.contiguous(), total, weight
    _call("add_rms_norm_backward", *inputs, dx, total.numel() // width, width, eps)
    return dx


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    x, y = _dense_heads(x), x.new_empty(x.shape)
    _call("rope", x, x.stride(0), cos.contiguous(), sin.contiguous(), y, *x.shape)
    return y


def _swiglu(gate_up: Tensor) -> Tensor:
    y = gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] // 2)
    _call("swiglu", gate_up.contiguous(), y, *y.shape)
    return y


def _swiglu_backward(dy: Tensor, gate_up: Tensor) -> Tensor:
    dx = gate_up.new_empty(gate_up.shape)
    _call("swiglu_backward", dy.contiguous(), gate_up.contiguous(), dx, *dy.shape)
    return dx


def _pick_logprobs(logits: Tensor, targets: Tensor, temperature: float, slope: bool) -> Tensor:
    assert logits.is_contiguous()
    logprobs = logits.new_empty(len(logits), dtype=torch.float32)
    _call("pick_logprobs", logits, targets.contiguous(), logprobs, *logits.shape, slope, temperature)
    return logprobs


def _stored(weight: Stored) -> tuple[Tensor, int, Tensor | None, Tensor | None]:
    """The C++ `Stored`."""
    if isinstance(weight, Nf4):
        return weight.codes, 4, weight.scales, weight.table
    return weight, 8 * weight.itemsize, None, None


def _expand(weight: Stored, dtype: torch.dtype) -> Tensor:
    """Valid until this thread's next call. A new tensor each time would leave the heap full of gaps."""
    data, bits, *nf4 = _stored(weight)
    if data.dtype == dtype:
        return data
    size = data.nbytes * 8 // bits * dtype.itemsize
    if len(getattr(_scratch, "bytes", ())) < size:
        with torch.inference_mode(False):  # training uses it too
            _scratch.bytes = torch.empty(size, dtype=torch.uint8)
    dense = _scratch.bytes[:size].view(dtype).view(len(data), -1)
    _call("expand", dense, data, bits, *nf4, dense.numel())
    return dense


def _matmul(x: Tensor, weight: Stored, transposed: bool, out: Tensor, add: bool) -> Tensor:
    assert out.is_contiguous() and x.dtype == out.dtype == torch.float32
    _call("matmul", x.contiguous(), *_stored(weight), out, *x.shape, out.shape[1], transposed, add)
    return out


def _expand_and_matmul(x: Tensor, weight: Stored, transposed: bool, out: Tensor, add: bool) -> Tensor:
    """PyTorch's product. A head that is stored in fewer bits is too large to expand at once."""
    if isinstance(weight, Nf4) or weight.dtype == x.dtype:
        return stored.matmul(x, _expand(weight, x.dtype), transposed, out, add)
    step = max(1, MOST_EXPANDED // weight.shape[1])
    for at in range(0, len(weight), step):
        dense = _expand(weight[at : at + step], x.dtype)
        if transposed:
            stored.matmul(x, dense, True, out[:, at : at + step], add)
        else:
            stored.matmul(x[:, at : at + step], dense, False, out, add or at > 0)
    return out


def _decode_linear(x: Tensor, weight: Stored, bias: Tensor | None, term: LowRank | None) -> Tensor:
    (rows, width), out = x.shape, stored.shape(weight)[0]
    a, b, rank = (term.a, term.b, term.a.shape[0]) if term else (None, None, 0)
    if x.dtype is torch.bfloat16 and (width % 2 or rank % 2):  # not whole packs
        return linear.decode_linear(x, _expand(weight, x.dtype), bias, term)
    if rows > MOST_DECODE_ROWS:
        return torch.cat([_decode_linear(part, weight, bias, term) for part in x.split(MOST_DECODE_ROWS)])
    y = x.new_empty(rows, out)
    _call("decode_linear", x.contiguous(), *_stored(weight), bias, a, b, y, rows, width, out, rank)
    return y


def _decode_attention(q: Tensor, k: Tensor, v: Tensor, cache: LayerCache, rows: Rows) -> Tensor:
    (count, heads, size), v, out = q.shape, _dense_heads(v), q.new_empty(q.shape)
    sizes = count, heads, k.shape[1], size, cache.prompt_keys.shape[2], cache.keys.shape[2]
    inputs = (
        q.contiguous(),
        k.contiguous(),
        v,
        v.stride(0),
        *cache,
        rows.slot,
        rows.prompt_length,
        rows.length,
    )
    _call("decode_attention", *inputs, out, *sizes, rows.window or NO_WINDOW)
    return out


def _segment_attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Sequence[Segment], past: int, window: int | None
) -> Tensor:
    if q.shape[2] % 16 or q.shape[2] > 256:
        return attention.segment_attention(q, k, v, segments, past, window)
    starts = [0, *accumulate(segment.length for segment in segments)]
    table = [  # the C++ `Segment`s
        (start - starts[past], start, length)
        + ((0, 0) if parent is None else (starts[parent], segments[parent].length))
        for start, (length, parent) in zip(starts[past:], segments[past:])
    ]
    shape = [len(table), len(k), q.shape[1], k.shape[1], q.shape[2], window or NO_WINDOW]  # the C++ `Shape`
    return _Attention.apply(
        q.contiguous(), k.contiguous(), v.contiguous(), torch.tensor(table), torch.tensor(shape)
    )


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, table: Tensor, shape: Tensor) -> Tensor:
        out, log_mass = torch.empty_like(q), q.new_empty(q.shape[:2], dtype=torch.float32)
        _call("attention", q, k, v, out, log_mass, table, shape)
        ctx.save_for_backward(q, k, v, out, log_mass, table, shape)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        q, k, v, out, log_mass, table, shape = ctx.saved_tensors
        threads, (keys, kv_heads, size) = torch.get_num_threads(), k.shape
        dq, sums = torch.empty_like(q), k.new_zeros(threads, 2, kv_heads, keys, size, dtype=torch.float32)
        _call(
            "attention_backward", q, k, v, out, log_mass, d_out.contiguous(), dq, sums, table, shape, threads
        )
        dk, dv = sums.sum(0).transpose(1, 2).to(k.dtype, memory_format=torch.contiguous_format)
        return dq, dk, dv, None, None
