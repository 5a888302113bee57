"""From logits to a token, by inverting the distribution at a given uniform number."""

from collections.abc import Callable

import torch
from torch import Tensor

Draw = Callable[[Tensor, Tensor, float, int, float], tuple[Tensor, Tensor]]


def draw(
    logits: Tensor, uniform: Tensor, temperature: float, top_k: int, top_p: float
) -> tuple[Tensor, Tensor]:
    """[R, V] and fp32 [R, 1] -> tokens and their log-probs, [R, 1]. No filter alters those."""
    scaled = logits.float() if temperature in (0, 1) else logits.float() / temperature
    if temperature == 0:
        best, tokens = scaled.max(-1, keepdim=True)
        return tokens, best - scaled.logsumexp(-1, keepdim=True)
    weights, order = scaled.softmax(-1), None
    chances = weights
    if top_k or top_p < 1:
        weights, order = weights.topk(min(top_k or logits.shape[1], logits.shape[1]))
    mass = weights.cumsum(-1)
    if top_p < 1:  # the fewest tokens that reach top_p of what top_k left
        last = torch.searchsorted(mass, top_p * mass[:, -1:]).clamp_(max=mass.shape[1] - 1)
        total = mass.gather(1, last)
    else:
        total = mass[:, -1:]
    # The clamp is for NaN logits, which are reported later, by their log-probs.
    tokens = torch.searchsorted(mass, uniform * total, right=True).clamp_(max=mass.shape[1] - 1)
    tokens = tokens if order is None else order.gather(1, tokens)
    return tokens, chances.gather(1, tokens).log_()
