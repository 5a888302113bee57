"""Log-probs of given tokens through the frozen output head, with no [N, V] tensor kept.

    log p = log_softmax(hidden @ head.T / temperature)[target]
    d log p / d hidden = (onehot(target) - p) @ head / temperature

The head is frozen, so that slope is all the backward pass needs. It is worked out while a chunk's
logits are still at hand, which takes two products with the head where recomputing them takes three.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .stored import Expand, expand

HEAD_PIECE = 2**20  # values that are expanded at once, of a head that is stored in fewer bits
Pick = Callable[[Tensor, Tensor, float, bool], Tensor]


def token_logprobs_formula(hidden: Tensor, head: Tensor, targets: Tensor, temperature: float) -> Tensor:
    logits = (hidden @ head.T).float() / temperature  # [N, V]
    return logits.log_softmax(-1).gather(1, targets[:, None])[:, 0]


def pick_logprobs(logits: Tensor, targets: Tensor, temperature: float, slope: bool) -> Tensor:
    """fp32 [n] log-probs from one chunk's [n, V] logits. With `slope`, logits become onehot - p in place."""
    logprobs = (logits.float() / temperature).log_softmax(-1)
    picked = logprobs.gather(1, targets[:, None])
    if slope:
        logits.copy_(logprobs.exp_().neg_().scatter_(1, targets[:, None], -picked.expm1()))
    return picked[:, 0]


def token_logprobs(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    temperature: float,
    chunk: int,
    pick: Pick = pick_logprobs,
    expand: Expand = expand,
) -> Tensor:
    """hidden: [N, width]; head: [V, width]; targets: [N]. Returns fp32 [N], `chunk` tokens at a time."""
    wants_gradient = torch.is_grad_enabled() and hidden.requires_grad
    return _Chunked.apply(hidden, head, targets, temperature, chunk, pick, expand, wants_gradient)


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        temperature: float,
        chunk: int,
        pick: Pick,
        expand: Expand,
        wants_gradient: bool,
    ) -> Tensor:
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        slope = torch.zeros_like(hidden) if wants_gradient else None
        buffer = hidden.new_empty(min(chunk, len(hidden)), len(head))
        piece = len(head) if head.dtype == hidden.dtype else max(1, HEAD_PIECE // head.shape[1])
        for start in range(0, len(hidden), chunk):
            rows = slice(start, start + chunk)
            logits = buffer[: len(hidden[rows])]
            pieces = list(zip(logits.split(piece, dim=1), head.split(piece)))
            for columns, weight in pieces:
                torch.mm(hidden[rows], expand(weight, hidden.dtype).T, out=columns)
            logprobs[rows] = pick(logits, targets[rows], temperature, wants_gradient)
            if slope is not None:
                for columns, weight in pieces:
                    slope[rows].addmm_(columns, expand(weight, hidden.dtype))
        ctx.save_for_backward(slope)
        ctx.temperature = temperature
        return logprobs

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor) -> Any:
        (slope,) = ctx.saved_tensors
        d_hidden = slope * (d_logprobs / ctx.temperature)[:, None]
        return d_hidden.to(slope.dtype), None, None, None, None, None, None, None
