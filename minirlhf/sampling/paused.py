"""The sequences that have left their slots to wait for a tool's reply.

On a GPU a reply is due when it has come. On a CPU it is due at a step that token counts fix, so that the
batches, and with them the rounding, are the same in every run.
"""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, wait

from minirlhf.sampling.sequence import Sequence

REJOIN_STEPS = 8  # on a CPU, sequences rejoin together at multiples of this, to share one prefill


class Paused(list[Sequence]):
    def __init__(self, poll: Callable[[], None], has_fixed_schedule: bool) -> None:
        self.poll = poll
        self.has_fixed_schedule = has_fixed_schedule

    def add(self, sequence: Sequence, step: int) -> None:
        sequence.rejoin_step = (step // REJOIN_STEPS + 2) * REJOIN_STEPS
        self.append(sequence)

    def take_due(self, step: int) -> list[Sequence]:
        """Returns the sequences whose replies are due, the latest first, each with its reply appended."""
        if self.has_fixed_schedule:
            due = [sequence for sequence in self if sequence.rejoin_step <= step]
        else:
            due = [sequence for sequence in self if sequence.reply and sequence.reply.done()]
        for sequence in due:
            self._take(sequence)
        return due[::-1]

    def take_all(self) -> None:
        while self:
            self._take(self[0])

    def await_first_reply(self, step: int) -> int:
        """Returns the step at which a reply is due, for when there is nothing to decode until then."""
        if self.has_fixed_schedule:
            return min(sequence.rejoin_step for sequence in self)
        self._wait_for_any(self)
        return step

    def _take(self, sequence: Sequence) -> None:
        self._wait_for_any([sequence])
        self.remove(sequence)
        sequence.take_reply()

    def _wait_for_any(self, sequences: list[Sequence]) -> None:
        replies = [sequence.reply for sequence in sequences if sequence.reply]
        while not wait(replies, timeout=0.1, return_when=FIRST_COMPLETED).done:
            self.poll()
