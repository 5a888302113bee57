"""Log-probs from a chunk of logits in Triton, with no copy of the chunk.

One program a row. It finds the maximum and the sum of exponentials in one sweep (the online softmax of
Milakov and Gimelshein, arXiv:1805.02867); a second sweep, if wanted, writes onehot - p.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import head
from .launch import launch


def logits(hidden: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    """As the formula, in one product: since torch 2.8, cuBLAS can leave its sums in fp32."""
    if hidden.dtype == out.dtype or hidden.is_cpu or torch.__version__ < "2.8":
        return head.logits(hidden, weight, out)
    return torch.mm(hidden, weight.T, out_dtype=out.dtype, out=out)


@triton.jit
def _pick(
    picked, logits, gradient, targets, vocabulary, scale,
    GRADIENT: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * vocabulary
    target = tl.load(targets + row)
    known = (target >= 0) & (target < vocabulary)  # a kernel cannot raise, but it need not read astray
    chosen = tl.load(logits + target, mask=known, other=0.0)

    peak = tl.full([], -1e30, tl.float32)  # finite, so that -inf minus it is not NaN
    mass = tl.full([], 0.0, tl.float32)
    for start in range(0, vocabulary, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        x = tl.load(logits + column, mask=column < vocabulary, other=-float("inf"))
        higher = tl.maximum(peak, tl.max(x, 0))
        mass = mass * tl.exp((peak - higher) * scale) + tl.sum(tl.exp((x - higher) * scale), 0)
        peak = higher
    tl.store(picked + row, tl.where(known, (chosen - peak) * scale - tl.log(mass), float("nan")))

    if GRADIENT:
        for start in range(0, vocabulary, COLUMNS):
            column = start + tl.arange(0, COLUMNS)
            x = tl.load(logits + column, mask=column < vocabulary, other=-float("inf"))
            p = tl.exp((x - peak) * scale) / mass
            place = gradient + row * vocabulary + column
            tl.store(place, tl.where(column == target, 1 - p, -p), mask=column < vocabulary)


def pick_logprobs(logits: Tensor, targets: Tensor, temperature: float, gradient: Tensor | None) -> Tensor:
    """As the formula, but a target outside the vocabulary gives NaN."""
    assert logits.is_contiguous() and (gradient is None or gradient.is_contiguous())
    count, vocabulary = logits.shape
    picked = logits.new_empty(count)
    launch(
        _pick, (count,), picked, logits, logits if gradient is None else gradient, targets.contiguous(),
        vocabulary, 1 / temperature, GRADIENT=gradient is not None, COLUMNS=4096, num_warps=8,
    )  # fmt: skip
    return picked
