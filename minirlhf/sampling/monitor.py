"""Watches a call of the scheduler: it shows the progress, keeps finished completions, and stops on a NaN."""

import math
from collections.abc import Callable, Sequence

from minirlhf.errors import ProgressBar, UserError
from minirlhf.model.runtime import NOT_FINITE_REMEDY
from minirlhf.sampling.completion import Completion

OnTokens = Callable[[int, list[int]], None]  # gets a completion's index, and its ids so far
OnFinished = Callable[[int, Completion], None]


class Monitor:
    """Counts the first `total` completions and their tokens for a progress bar."""

    def __init__(
        self,
        total: int,
        max_tokens: int,
        earlier: Sequence[Completion | None],
        on_tokens: OnTokens | None = None,
        on_finished: OnFinished | None = None,
    ) -> None:
        self.on_tokens = on_tokens
        self.on_finished = on_finished
        self.max_tokens = max_tokens
        self.lengths = dict.fromkeys(range(total), 0)  # of the unfinished completions, by index
        for index, completion in enumerate(earlier[:total]):
            if completion and completion.finished:
                del self.lengths[index]
            elif completion:
                self.lengths[index] = len(completion.ids)
        self.bar = ProgressBar("sampling", len(self.lengths), "completion")
        self.tokens = 0  # sampled in this call
        self.room = sum(max_tokens - length for length in self.lengths.values())  # the most that may follow

    def note_tokens(self, index: int, ids: list[int]) -> None:
        if index in self.lengths:
            self.tokens += len(ids) - self.lengths[index]
            self.room -= len(ids) - self.lengths[index]
            self.lengths[index] = len(ids)
        if self.on_tokens:  # a caller that streams the text has the screen to itself
            self.on_tokens(index, ids)
        elif self.bar.is_due:
            self.show()

    def note_finished(self, index: int, completion: Completion) -> None:
        # NaN logits give equal completions, which have no advantage, so no training pass would see them.
        if not math.isfinite(sum(completion.logprobs)):
            raise UserError(f"the model's logits are not finite in sampling. {NOT_FINITE_REMEDY}")
        if index in self.lengths:
            self.room -= self.max_tokens - self.lengths.pop(index)
        if self.on_finished:
            self.on_finished(index, completion)

    def show(self) -> None:
        """The time left assumes that completions go on ending at the same rate for each token."""
        finished = self.bar.total - len(self.lengths)
        tokens_left: float = self.room
        if finished:
            tokens_left = min(tokens_left, len(self.lengths) * self.tokens / finished)
        share = self.tokens / max(1, self.tokens + tokens_left)
        self.bar.show(finished, f"{self.tokens:,} tokens", share)
