"""A prompt with one completion: what the sampler returns, and what a loss is computed on."""

from dataclasses import dataclass, field
from typing import Any

from minirlhf.rewards.played import Played


@dataclass(eq=False)
class Sample:
    prompt_ids: list[int]
    completion_ids: list[int]  # with the EOS or stop string that ended it, and any tool results in between
    text: str = ""  # of the completion; of an episode, its last turn
    logprobs: list[float] | None = None  # the sampler's, one for each scored token
    truncated: bool = False  # by the length limit
    info: dict[str, Any] = field(default_factory=dict)  # the caller's own
    mask: list[bool] | None = None  # which of completion_ids are scored; None is all
    temperature: float | None = None  # at which it is scored: the sampler's, or else the policy's
    entropy: float = 0.0  # of the sampler's distributions, summed over the tokens
    staleness: int = 0  # how many calls of `sample` ago it was begun
    episode: Played | None = None  # its turns and its environment, if there were tools
    where: str = ""  # its row, for messages
    teacher_prompt_ids: list[int] | None = None  # what a teacher reads in place of prompt_ids

    @property
    def length(self) -> int:
        """The number of scored tokens, and so of its log-probs."""
        return len(self.completion_ids) if self.mask is None else sum(self.mask)

    @property
    def scored_ids(self) -> list[int]:
        if self.mask is None:
            return self.completion_ids
        return [token for token, is_scored in zip(self.completion_ids, self.mask) if is_scored]


Unit = tuple[Sample, ...]  # what one term of a loss needs, such as a pair. A micro-batch never splits it


def unit_tokens(unit: Unit) -> int:
    """Returns the tokens in a unit. A prompt that its samples share counts once."""
    prompts = {tuple(sample.prompt_ids) for sample in unit}
    return sum(map(len, prompts)) + sum(len(sample.completion_ids) for sample in unit)
