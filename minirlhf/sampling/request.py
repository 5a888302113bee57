"""One process's part of `Policy.sample`: from its prompts to the scheduler's, and back to samples."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from minirlhf.data.examples import Prompt
from minirlhf.data.prompts import PromptFormat
from minirlhf.errors import UserError
from minirlhf.model.lora import Adapter
from minirlhf.model.runtime import NOT_FINITE_REMEDY
from minirlhf.model.sample import Sample
from minirlhf.rewards.isolation import Isolation
from minirlhf.sampling.completion import Completion
from minirlhf.sampling.journal import Journal
from minirlhf.sampling.monitor import Monitor
from minirlhf.sampling.settings import Sampling
from minirlhf.turns.conversation import Conversation
from minirlhf.turns.episodes import ReplaceResult, Turns

OnTokens = Callable[[int, list[int]], None]  # gets a completion's index, and its ids so far


class Asked(NamedTuple):
    prompt: Prompt
    seed: int


class Request:
    def __init__(
        self, format: PromptFormat, sampling: Sampling, asked: list[Asked], ahead: list[Asked]
    ) -> None:
        self.format = format
        self.sampling = sampling
        self.group_size = sampling.count
        self.asked = asked + ahead
        self.prompts = [prompt.ids for prompt, _ in self.asked]  # this and the next three are the scheduler's
        self.seeds = [seed for _, seed in self.asked]
        self.conversations: list[Conversation] = []
        self.earlier: list[Completion | None] = [None] * (len(self.asked) * sampling.count)
        self.needed = len(asked) * sampling.count  # completions
        self.ages = [0] * len(self.earlier)  # calls since each completion's first token
        self.journal: Journal | None = None
        self.journal_keys: list[str] = []

    def start_episodes(self, turns: Turns, replace_result: ReplaceResult | None) -> None:
        prompts = [prompt for prompt, _ in self.asked]
        count, eos_ids = self.group_size, self.sampling.eos_ids
        self.conversations = turns.start(self.format, prompts, self.seeds, count, replace_result, eos_ids)
        ids = [conversation.prompt.ids for conversation in self.conversations]
        members_differ = any(own != ids[index - index % count] for index, own in enumerate(ids))
        if members_differ:  # then each is a prompt of its own
            self.seeds = [seed + member for seed in self.seeds for member in range(count)]
            self.sampling = replace(self.sampling, count=1)
        self.prompts = ids[:: self.sampling.count]

    def keep_in(self, journal: Journal, adapters: list[Adapter]) -> None:
        """Takes the completions that the journal holds, and will add the others as they finish."""
        if not self.conversations:  # a tool's state cannot be kept, so episodes run again
            self.journal = journal
            self.journal_keys = journal.keys(adapters, self.prompts, self.seeds, self.sampling)

    @contextmanager
    def watched(self, on_tokens: OnTokens | None) -> Iterator[Mapping[str, Any]]:
        """Surrounds one attempt, and yields the scheduler's keyword arguments for it."""
        for conversation in self.conversations:
            conversation.restart()
        if self.journal:
            self.earlier = self.journal.find(self.journal_keys)
        monitor = Monitor(self.sampling.max_tokens, self.earlier[: self.needed])
        # Tools run in threads of their own meanwhile, and may change what the process shares.
        with closing(monitor.bar), Isolation() if self.conversations else nullcontext():
            yield {
                "conversations": self.conversations,
                "earlier": self.earlier,
                "needed": self.needed // self.sampling.count,
                "on_tokens": on_tokens or monitor.note_tokens,  # whoever streams has the screen alone
                "on_finished": partial(self._note_finished, monitor),
            }

    def groups(self, completions: list[Completion]) -> list[list[Sample]]:
        samples = [self._sample(index, done) for index, done in enumerate(completions[: self.needed])]
        return [samples[at : at + self.group_size] for at in range(0, len(samples), self.group_size)]

    def _note_finished(self, monitor: Monitor, index: int, completion: Completion) -> None:
        # NaN logits give equal completions, which have no advantage, so no training pass would see them.
        if not math.isfinite(sum(completion.logprobs)):
            raise UserError(f"the model's logits are not finite in sampling. {NOT_FINITE_REMEDY}")
        monitor.finished.add(index)
        if self.journal:
            self.journal.add(self.journal_keys[index], completion)

    def _sample(self, index: int, completion: Completion) -> Sample:
        prompt, episode = self.asked[index // self.group_size].prompt, None
        if self.conversations:
            episode, text = self.conversations[index].finish(completion.ids, completion.sampled)
        else:
            text = self.format.read(prompt.ids, completion.ids, self.sampling.eos_ids, prompt.prompt)
        return Sample(
            list((episode or prompt).ids),
            completion.ids,
            text,
            completion.logprobs,
            completion.truncated,
            mask=completion.sampled,
            temperature=self.sampling.temperature or 1.0,
            entropy=completion.entropy,
            staleness=self.ages[index],
            episode=episode,
            where=prompt.row.where,
        )
