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
        self.total = total
        self.earlier = {at: completion for at, completion in enumerate(earlier[:total]) if completion}
        self.finished = {at for at, completion in self.earlier.items() if completion.finished}
        self.lengths: dict[int, int] = {}  # of the completions that this call has added to
        self.bar = ProgressBar("sampling", total - len(self.finished), "completion")

    def note_tokens(self, index: int, ids: list[int]) -> None:
        self.lengths[index] = len(ids)
        if self.on_tokens:  # a caller that streams the text has the screen to itself
            self.on_tokens(index, ids)
        elif self.bar.is_due:
            self.show()

    def note_finished(self, index: int, completion: Completion) -> None:
        # NaN logits give equal completions, which have no advantage, so no training pass would see them.
        if not math.isfinite(sum(completion.logprobs)):
            raise UserError(f"the model's logits are not finite in sampling. {NOT_FINITE_REMEDY}")
        self.finished.add(index)
        if self.on_finished:
            self.on_finished(index, completion)

    def show(self) -> None:
        """The time left assumes that completions go on ending at the same rate for each token."""
        before = [len(self.earlier[at].ids) if at in self.earlier else 0 for at in range(self.total)]
        lengths = [self.lengths.get(at, length) for at, length in enumerate(before)]
        tokens = sum(lengths) - sum(before)
        unfinished = [length for at, length in enumerate(lengths) if at not in self.finished]
        finished = self.bar.total - len(unfinished)
        tokens_left: float = sum(self.max_tokens - length for length in unfinished)
        if finished:
            tokens_left = min(tokens_left, len(unfinished) * tokens / finished)
        self.bar.show(finished, f"{tokens:,} tokens", tokens / max(1, tokens + tokens_left))
