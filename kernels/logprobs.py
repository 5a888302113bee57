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

from .stored import Matmul, matmul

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
    matmul: Matmul = matmul,
) -> Tensor:
    """hidden: [N, width]; head: [V, width]; targets: [N]. Returns fp32 [N], `chunk` tokens at a time."""
    wants_gradient = torch.is_grad_enabled() and hidden.requires_grad
    return _Chunked.apply(hidden, head, targets, temperature, chunk, pick, matmul, wants_gradient)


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
        matmul: Matmul,
        wants_gradient: bool,
    ) -> Tensor:
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        slope = torch.empty_like(hidden) if wants_gradient else None
        buffer = hidden.new_empty(min(chunk, len(hidden)), len(head))
        for start in range(0, len(hidden), chunk):
            rows = slice(start, start + chunk)
            logits = matmul(hidden[rows], head, True, buffer[: len(hidden[rows])], False)
            logprobs[rows] = pick(logits, targets[rows], temperature, wants_gradient)
            if slope is not None:
                matmul(logits, head, False, slope[rows], False)
        ctx.save_for_backward(slope)
        ctx.temperature = temperature
        return logprobs

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor) -> Any:
        (slope,) = ctx.saved_tensors
        d_hidden = slope * (d_logprobs / ctx.temperature)[:, None]
        return d_hidden.to(slope.dtype), None, None, None, None, None, None, None
