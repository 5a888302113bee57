"""From logits to a token, by inverting the distribution at a uniform number that was drawn beforehand.

So a completion depends on its own seed alone, not on which rows share its batch, and a CUDA graph
holds no random state.
"""

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor

from minirlhf.config import SamplingConfig
from minirlhf.data.tokenizer import Tokenizer


@dataclass(frozen=True)
class Sampling:
    tokenizer: Tokenizer
    count: int  # completions a prompt
    max_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    stop_strings: tuple[str, ...] = ()
    eos_ids: frozenset[int] = frozenset()

    @staticmethod
    def of(config: SamplingConfig, tokenizer: Tokenizer) -> "Sampling":
        return Sampling(
            tokenizer,
            config.num_generations,
            config.max_completion_length,
            config.temperature,
            config.top_k,
            config.top_p,
            tuple(config.stop_strings),
            tokenizer.eos_ids | set(config.eos_token_ids),
        )

    def draw(self, logits: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """[R, V] and [R, 1] -> tokens and their log-probs, [R, 1]. As in training, no filter alters those."""
        scaled = logits.float() if self.temperature in (0, 1) else logits.float() / self.temperature
        if self.temperature == 0:
            best, tokens = scaled.max(-1, keepdim=True)
            return tokens, best - scaled.logsumexp(-1, keepdim=True)
        weights, order = scaled.softmax(-1), None
        chances = weights
        if self.top_k or self.top_p < 1:
            weights, order = weights.topk(min(self.top_k or logits.shape[1], logits.shape[1]))
        mass = weights.cumsum(-1)
        if self.top_p < 1:  # the fewest tokens that reach top_p of what top_k left
            last = torch.searchsorted(mass, self.top_p * mass[:, -1:]).clamp_(max=mass.shape[1] - 1)
            total = mass.gather(1, last)
        else:
            total = mass[:, -1:]
        # The clamp is for NaN logits, which are reported later, by their log-probs.
        tokens = torch.searchsorted(mass, uniform * total, right=True).clamp_(max=mass.shape[1] - 1)
        tokens = tokens if order is None else order.gather(1, tokens)
        return tokens, chances.gather(1, tokens).log_()

    def stop_length(self, ids: list[int], checked: int) -> int | None:
        """How many ids it takes to complete a stop string, of which the first `checked` hold none."""
        reach = max(len(text.encode()) for text in self.stop_strings) + 4  # a token has a byte or more
        for end in range(checked + 1, len(ids) + 1):
            tail = self.tokenizer.decode_after(ids[max(0, end - reach) : end], skip_special=False)
            if any(text in tail for text in self.stop_strings):
                return end
        return None


def derive_seed(*parts: object) -> int:
    """A seed for one purpose, step or row, unrelated to every other."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "big")
