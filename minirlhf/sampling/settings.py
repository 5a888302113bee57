"""What to sample and where to stop. Each token's uniform number is drawn beforehand.

So, but for rounding, a completion depends on its own seed alone, not on which rows share its batch,
and a CUDA graph holds no random state.
"""

from dataclasses import dataclass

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
    min_p: float = 0.0
    draft_tokens: int | None = None  # guesses a row and step; None leaves it to `DraftRule`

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
            config.min_p,
            config.draft_tokens,
        )

    def ends_in_stop(self, ids: list[int]) -> bool:
        """True if the last of `ids` completes a stop string, given that no earlier one did."""
        reach = max(len(text.encode()) for text in self.stop_strings) + 4  # a token has a byte or more
        tail = self.tokenizer.decode_after(ids[-reach:], skip_special=False)
        return any(text in tail for text in self.stop_strings)
