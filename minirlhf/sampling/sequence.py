"""A completion while it is being written: its tokens, its KV slots in the cache, and how it ends."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property

import numpy
import torch
from numpy.typing import NDArray

from minirlhf.data.image_tokens import places
from minirlhf.sampling.cache import KvSlots
from minirlhf.sampling.completion import Completion
from minirlhf.sampling.drafts import Phrases
from minirlhf.sampling.settings import Sampling
from minirlhf.turns.conversation import Conversation, Reply


@dataclass(eq=False)
class Group:
    """What the sequences of one prompt share. Each part is made when the first sequence needs it."""

    prompt: list[int]
    seed: int
    sampling: Sampling

    @cached_property
    def uniforms(self) -> NDArray[numpy.float32]:
        """[G, max_tokens]: the number that picks each token of each sequence."""
        generator = torch.Generator().manual_seed(self.seed)
        return torch.rand(self.sampling.count, self.sampling.max_tokens, generator=generator).numpy()

    @cached_property
    def lag(self) -> int:
        """How far images put the positions after the prompt behind its length. It ends in text."""
        return len(self.prompt) - 1 - places(self.prompt)[-1][0] if min(self.prompt) < 0 else 0

    @cached_property
    def phrases(self) -> Phrases:
        return Phrases(self.prompt)


@dataclass(eq=False)
class Sequence:
    index: int  # among all the completions
    group: Group
    conversation: Conversation | None = None
    ids: list[int] = field(default_factory=list)  # after the prompt
    logprobs: list[float] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)
    entropy: float = 0.0
    kv_slots: KvSlots = field(default_factory=lambda: numpy.zeros(0, numpy.int32))  # some may still be empty
    cached: int = 0  # tokens whose keys and values are in `kv_slots`
    reply: Future[Reply] | None = None  # the one that it waits for
    rejoin_step: int = 0
    finished: bool = False
    truncated: bool = False

    @property
    def tokens(self) -> list[int]:
        return self.group.prompt + self.ids

    @property
    def latest(self) -> int:
        return (self.ids or self.group.prompt)[-1]

    @property
    def length(self) -> int:
        return len(self.group.prompt) + len(self.ids)

    @property
    def room(self) -> int:
        return self.group.sampling.max_tokens - len(self.ids)

    def restore(self, earlier: Completion) -> None:
        """Goes on from what an earlier call returned."""
        self.ids = list(earlier.ids)
        self.logprobs = list(earlier.logprobs)
        self.sampled = list(earlier.sampled or [True] * len(earlier.ids))
        self.entropy = earlier.entropy
        self.finished = earlier.finished
        self.truncated = earlier.truncated

    def extend(self, tokens: list[int], logprobs: list[float], entropies: list[float]) -> None:
        """Takes drawn tokens, up to the one that ends the turn or reaches the length limit."""
        sampling = self.group.sampling
        for token, logprob, entropy in zip(tokens, logprobs, entropies):
            self.cached = self.length
            self.ids.append(token)
            self.logprobs.append(logprob)
            self.sampled.append(True)
            self.entropy += entropy
            if token in sampling.eos_ids or (sampling.stop_strings and sampling.ends_in_stop(self._turn())):
                if self.conversation:
                    self.reply = self.conversation.respond(self._turn(), self.room)
                self.finished = self.reply is None
                return
            if not self.room:
                self.finished = self.truncated = True
                return

    def take_reply(self) -> None:
        """Appends the reply, which has come. One that leaves no room to answer it cuts the episode off."""
        assert self.reply is not None
        ids = self.reply.result().ids
        self.reply = None
        if not ids:
            self.finished = True
        elif len(ids) >= self.room:
            self.finished = self.truncated = True
        else:
            self.ids += ids
            self.sampled += [False] * len(ids)

    def completion(self) -> Completion:
        sampled = None if all(self.sampled) else self.sampled
        return Completion(self.ids, self.logprobs, self.truncated, sampled, self.entropy, self.finished)

    def _turn(self) -> list[int]:
        """Returns the ids that the model has written since the latest reply."""
        if len(self.logprobs) == len(self.ids):
            return self.ids[:]
        return self.ids[len(self.ids) - self.sampled[::-1].index(False) :]
