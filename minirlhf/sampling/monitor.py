"""The progress bar of a call of the scheduler."""

from collections.abc import Sequence

from minirlhf.errors import ProgressBar
from minirlhf.sampling.completion import Completion


class Monitor:
    def __init__(self, max_tokens: int, earlier: Sequence[Completion | None]) -> None:
        """`earlier` has an entry for each completion that must finish: what it goes on from, if anything."""
        self.max_tokens = max_tokens
        self.before = [len(completion.ids) if completion else 0 for completion in earlier]
        self.lengths: dict[int, int] = {}  # of the completions that this call has added to
        self.finished = {at for at, completion in enumerate(earlier) if completion and completion.finished}
        self.bar = ProgressBar("sampling", len(earlier) - len(self.finished), "completion")

    def note_tokens(self, index: int, ids: list[int]) -> None:
        self.lengths[index] = len(ids)
        if self.bar.is_due:
            self.show()

    def show(self) -> None:
        """The time left assumes that completions go on ending at the same rate for each token."""
        lengths = [self.lengths.get(at, length) for at, length in enumerate(self.before)]
        tokens = sum(lengths) - sum(self.before)
        unfinished = [length for at, length in enumerate(lengths) if at not in self.finished]
        finished = self.bar.total - len(unfinished)
        tokens_left: float = sum(self.max_tokens - length for length in unfinished)
        if finished:
            tokens_left = min(tokens_left, len(unfinished) * tokens / finished)
        self.bar.show(finished, f"{tokens:,} tokens", tokens / max(1, tokens + tokens_left))
