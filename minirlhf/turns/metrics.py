"""What a run says about its episodes' calls. The first two names are TRL's."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from minirlhf.errors import warn
from minirlhf.rewards.played import Transcript
from minirlhf.turns.tools import FAILURES

ENOUGH_CALLS = 8  # to judge by
NEARLY_ALL = 0.9
# A run stops once so many calls in a row have failed: in code that has never worked, and in any way.
HOPELESS_AT_FIRST, HOPELESS = 16, 100
WARN_EVERY = 200  # times that the same thing is wrong


class Streak:
    """The calls that have failed since one last worked."""

    def __init__(self) -> None:
        self.has_worked = False
        self.failures: list[str | None] = []

    def is_hopeless_after(self, failures: Sequence[str | None]) -> bool:
        """`failures` are those of calls made together, with None for each that worked."""
        self.has_worked |= None in failures
        self.failures = [] if None in failures else [*self.failures, *failures]
        in_code = self.failures.count("raised") + self.failures.count("timed_out")  # not the model's doing
        return len(self.failures) >= HOPELESS or (in_code >= HOPELESS_AT_FIRST and not self.has_worked)


class Warnings(Counter[str]):
    """Gives each topic's warning the first time, and then seldom."""

    def give(self, topic: str, message: str) -> None:
        if self[topic] % WARN_EVERY == 0:
            warn(message)
        self[topic] += 1


def call_metrics(transcripts: Sequence[Transcript]) -> dict[str, float]:
    """Returns the calls and the model's turns in an episode, and the share of calls that fail in each way."""
    outcomes = Counter(failure for transcript in transcripts for failure in transcript.failures)
    calls = outcomes.total()
    return {
        "tools/call_frequency": calls / len(transcripts),
        "tools/failure_frequency": (calls - outcomes[None]) / max(calls, 1),
        **{f"tools/{failure}": outcomes[failure] / max(calls, 1) for failure in FAILURES},
        "turns": fmean(sum(m["role"] == "assistant" for m in t.messages) for t in transcripts),
    }


def failure_warning(transcripts: Sequence[Transcript]) -> str | None:
    """Returns a warning if nearly every call failed."""
    outcomes = [pair for transcript in transcripts for pair in zip(transcript.failures, transcript.results)]
    failed = Counter((failure, text) for failure, text in outcomes if failure)
    if len(outcomes) < ENOUGH_CALLS or failed.total() < NEARLY_ALL * len(outcomes):
        return None
    (failure, text), _ = failed.most_common(1)[0]
    remedies = {
        "timed_out": "Speed the tool up, or raise tool_timeout.",
        "raised": "Check the tool and its docstring. If it needs the main thread, set tool_threads: 0.",
    }
    remedy = remedies.get(failure, "Teach the model to call these tools with a short SFT first.")
    return f"{failed.total()} of {len(outcomes)} tool calls failed, most often with {text[:200]!r}. {remedy}"
