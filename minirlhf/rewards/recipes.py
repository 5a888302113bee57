"""The rewards that configs for TRL and open-r1 name, scored as those projects define them."""

from collections.abc import Callable, Sequence

from minirlhf.config import TaskConfig
from minirlhf.data.turn import as_turn
from minirlhf.rewards.answers import Judge, MakeJudge, Splits
from minirlhf.rewards.maths import accuracy_reward
from minirlhf.rewards.score import Score

_TAGS = ("<think>\n", "\n</think>\n", "\n<answer>\n", "\n</answer>")
_OVERLONG_FROM, _OVERLONG_AT = 1024, 1280  # tokens; what TRL's command sets


def _think_format(text: str, ids: Sequence[int]) -> float:
    """1 if the text opens a think block at its start, closes it, and opens no other."""
    return float(text.startswith("<think>") and text.count("<think>") == 1 and "</think>" in text)


def _think_then_answer(text: str, ids: Sequence[int]) -> float:
    """1 for a think block and then an answer block, with each tag on a line of its own."""
    if not text.startswith("<think>\n"):
        return 0.0
    _, _, answer = text.removeprefix("<think>\n").partition("\n</think>\n<answer>\n")
    return float("\n</answer>\n" in answer + "\n")


def _tag_count(text: str, ids: Sequence[int]) -> float:
    """A quarter for each of the four tags that is there exactly once."""
    return sum(text.count(tag) == 1 for tag in _TAGS) / len(_TAGS)


def _overlong(text: str, ids: Sequence[int]) -> float:
    """DAPO's penalty (Yu et al., 2025), which falls from 0 to -1 as a completion nears the limit."""
    share = (_OVERLONG_FROM - len(ids)) / (_OVERLONG_AT - _OVERLONG_FROM)
    return min(max(share, -1.0), 0.0)


def _of_text(score: Callable[[str, Sequence[int]], float]) -> MakeJudge:
    return lambda config, splits: lambda row, text, ids: Score(score(as_turn(text).in_tags(), ids))


def _reasoning_accuracy(config: TaskConfig, splits: Splits) -> Judge:
    """As `accuracy_reward`, but a turn with no thought has no answer."""
    judge = accuracy_reward(config, splits)
    return lambda row, text, ids: judge(row, "" if as_turn(text).thinking is None else text, ids)


TRL_REWARDS: dict[str, MakeJudge] = {
    "accuracy_reward": accuracy_reward,
    "reasoning_accuracy_reward": _reasoning_accuracy,
    "think_format_reward": _of_text(_think_format),
    "get_soft_overlong_punishment": _of_text(_overlong),
}
OPEN_R1_REWARDS: dict[str, MakeJudge] = {
    "accuracy": accuracy_reward,
    "format": _of_text(_think_then_answer),
    "tag_count": _of_text(_tag_count),
}
