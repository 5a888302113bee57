"""What the scheduler returns: completions, and counts of its work."""

from dataclasses import dataclass, field

from minirlhf.model.routing import Routing


@dataclass(frozen=True)
class Completion:
    ids: list[int]  # with the EOS or the stop string that ended it, and any replies between its turns
    logprobs: list[float]  # of the sampled tokens
    truncated: bool  # by the length limit
    sampled: list[bool] | None = None  # which of `ids` the model wrote; None is all
    entropy: float = 0.0  # summed over the sampled tokens
    finished: bool = True  # false for one that is to go on in a later call


@dataclass
class Counts:
    """The work that sampling took, and the experts that did it."""

    decode_steps: int = 0
    prefill_tokens: int = 0
    slots_taken: int = 0  # summed over the decode steps
    slots_offered: int = 0
    routing: Routing = field(default_factory=Routing)
