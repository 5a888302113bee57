"""The frozen output head: drawing a token from its logits, and the log-probs of given tokens.

Logits are fp32 in any model: bf16 would round a logit of 20 to an eighth, and so a chance by up to 6%.
ScaleRL (Khatri et al., 2025) found that this matters in RL.

A token is drawn by inverting the distribution at a given uniform number. Log-probs keep no [N, V] tensor:

    log p = log_softmax(hidden @ head.T / temperature)[target]
    d log p / d hidden   = (onehot(target) - p) @ head / temperature
    d entropy / d hidden = -p (log p + entropy) @ head / temperature

The head is frozen, so these gradients are all that the backward pass needs. They are worked out while a
chunk's logits are still at hand, which takes two products with the head where recomputing takes three.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .stored import Matmul, matmul

Logits = Callable[[Tensor, Tensor, Tensor], Tensor]


def logits(hidden: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    """Returns `out`, fp32 [N, V], which becomes hidden @ weight.T."""
    if hidden.dtype == torch.float32:
        return matmul(hidden, weight, True, out, False)
    # A product sums in fp32 and then rounds. A second one finds what that lost, with no fp32 head.
    rounded = hidden @ weight.T
    out.copy_(rounded)
    return out.add_(rounded.addmm_(hidden, weight.T, beta=-1))


class Drawn(NamedTuple):
    """Each is [R, 1]. The log-prob and the entropy are those of the whole distribution, with no filter."""

    tokens: Tensor
    logprobs: Tensor
    entropies: Tensor


Draw = Callable[[Tensor, Tensor, float, int, float, float], Drawn]


def draw(
    logits: Tensor, uniform: Tensor, temperature: float, top_k: int, top_p: float, min_p: float = 0.0
) -> Drawn:
    """Returns a token for each row of [R, V] logits, at its uniform number, [R, 1]. Both are fp32.

    A temperature of 0 takes the likeliest token.
    """
    scaled = logits if temperature in (0, 1) else logits / temperature
    if temperature == 0:
        best, tokens = scaled.max(-1, keepdim=True)
        return Drawn(tokens, best - scaled.logsumexp(-1, keepdim=True), torch.zeros_like(best))

    chances = scaled.softmax(-1)
    weights = chances
    order = None  # the token that each weight belongs to, once they are sorted
    if top_k or top_p < 1:
        weights, order = chances.topk(min(top_k or logits.shape[1], logits.shape[1]))
    if top_p < 1:  # keep the fewest tokens that reach top_p of what top_k left
        mass = weights.cumsum(-1)
        last = torch.searchsorted(mass, top_p * mass[:, -1:])
        weights = weights * (torch.arange(weights.shape[1], device=logits.device) <= last)
    if min_p:
        weights = weights * (weights >= min_p * weights.amax(-1, keepdim=True))
    mass = weights.cumsum(-1)
    tokens = torch.searchsorted(mass, uniform * mass[:, -1:], right=True)
    tokens.clamp_(max=mass.shape[1] - 1)  # for NaN logits, which are reported later, by their log-probs
    if order is not None:
        tokens = order.gather(1, tokens)

    logprobs = chances.gather(1, tokens).log_()
    # The entropy is log(sum of exp(logits)) less the mean logit, which needs no [R, V] log-probs.
    log_normaliser = scaled.gather(1, tokens) - logprobs
    mean_logit = torch.linalg.vecdot(chances, scaled)[:, None]
    return Drawn(tokens, logprobs, log_normaliser - mean_logit)


Pick = Callable[[Tensor, Tensor, float, Tensor | None], Tensor]


def pick_logprobs(logits: Tensor, targets: Tensor, temperature: float, gradient: Tensor | None) -> Tensor:
    """Returns [n] log-probs from one chunk's [n, V] logits, both fp32.

    `gradient`, which may be the logits themselves, is overwritten with onehot - p.
    """
    logprobs = (logits / temperature).log_softmax(-1)
    picked = logprobs.gather(1, targets[:, None])
    if gradient is not None:
        exact = logprobs.exp_().neg_()
        exact.scatter_(1, targets[:, None], -picked.expm1())  # 1 - p, without losing a p near 1
        gradient.copy_(exact)
    return picked[:, 0]


class TokenScores(NamedTuple):
    logprobs: Tensor  # fp32 [N]
    entropies: Tensor | None  # fp32 [N], of the whole distribution at each token


class Head(NamedTuple):
    """The output head, and how to run it."""

    weight: Tensor  # [V, width]
    temperature: float
    chunk: int  # tokens whose logits exist at one time
    pick: Pick = pick_logprobs
    matmul: Matmul = matmul
    logits: Logits = logits


def token_logprobs(hidden: Tensor, head: Head, targets: Tensor, with_entropies: bool = False) -> TokenScores:
    """Returns the log-prob of each target. hidden: [N, width]; targets: [N]."""
    with_gradient = torch.is_grad_enabled() and hidden.requires_grad
    logprobs, entropies = _Chunked.apply(hidden, head, targets, with_gradient, with_entropies)
    return TokenScores(logprobs, entropies)


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Head, targets: Tensor, with_gradient: bool, with_entropies: bool
    ) -> tuple[Tensor, Tensor | None]:
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        entropies = torch.empty_like(logprobs) if with_entropies else None
        logprob_gradient = torch.empty_like(hidden) if with_gradient else None
        entropy_gradient = torch.empty_like(hidden) if with_gradient and with_entropies else None
        buffer = logprobs.new_empty(min(head.chunk, len(hidden)), len(head.weight))
        in_place = hidden.dtype == buffer.dtype or not with_gradient
        gradient_buffer = buffer if in_place else torch.empty_like(buffer, dtype=hidden.dtype)
        for start in range(0, len(hidden), head.chunk):
            rows = slice(start, start + head.chunk)
            logits = head.logits(hidden[rows], head.weight, buffer[: len(hidden[rows])])
            if entropies is not None:
                entropies[rows], exact = _entropy_and_gradient(logits, head.temperature)
                if entropy_gradient is not None:
                    head.matmul(exact.to(hidden.dtype), head.weight, False, entropy_gradient[rows], False)
            by_logit = gradient_buffer[: len(logits)] if with_gradient else None
            logprobs[rows] = head.pick(logits, targets[rows], head.temperature, by_logit)
            if logprob_gradient is not None and by_logit is not None:
                head.matmul(by_logit, head.weight, False, logprob_gradient[rows], False)
        ctx.save_for_backward(logprob_gradient, entropy_gradient)
        ctx.temperature = head.temperature
        return logprobs, entropies

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor, d_entropies: Tensor) -> Any:
        logprob_gradient, entropy_gradient = ctx.saved_tensors
        d_hidden = logprob_gradient * (d_logprobs / ctx.temperature)[:, None]
        if entropy_gradient is not None:
            d_hidden += entropy_gradient * (d_entropies / ctx.temperature)[:, None]
        return d_hidden.to(logprob_gradient.dtype), None, None, None, None


def _entropy_and_gradient(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Returns fp32 [n] entropies, and their gradient by the scaled logits, [n, V]."""
    logprobs = (logits / temperature).log_softmax(-1)
    chances = logprobs.exp()
    entropy = -torch.linalg.vecdot(chances, logprobs)
    return entropy, logprobs.add_(entropy[:, None]).mul_(chances).neg_()
