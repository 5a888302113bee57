"""One process's part in a call of `Policy.sample`: from its prompts to the scheduler's, and back to samples.

Prompts that are `ahead` take only the slots that the others leave free, and stop where they are when those
have finished. A later call goes on with them, prefilled again under its own weights (APRIL, arXiv
2509.18521). No long answer is dropped, and a token keeps the log-prob of the policy that sampled it.
"""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from minirlhf.data.examples import Prompt
from minirlhf.data.prompts import PromptFormat
from minirlhf.model.lora import Adapter
from minirlhf.model.sample import Sample
from minirlhf.model.sample_checks import rounded
from minirlhf.rewards.isolation import Isolation
from minirlhf.sampling.completion import Completion
from minirlhf.sampling.journal import Journal
from minirlhf.sampling.monitor import Monitor, OnTokens
from minirlhf.sampling.settings import Sampling
from minirlhf.seeds import derive_seed
from minirlhf.turns.conversation import Conversation
from minirlhf.turns.episodes import ReplaceResult, Turns

Begun = dict[str, dict[str, Any]]  # unfinished completions as JSON holds them, by their seed and member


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

    def go_on_from(self, begun: Begun) -> None:
        for index, (key, checksum) in enumerate(self._keys()):
            if (saved := begun.get(key)) and saved["prompt"] in (checksum, None):
                self.earlier[index] = Completion(**saved["completion"])
                self.ages[index] = saved["age"]
                if self.conversations:
                    self.conversations[index].restore(saved["conversation"])

    def keep_in(self, journal: Journal, adapters: list[Adapter]) -> None:
        """Takes the completions that the journal holds, and will add the others as they finish."""
        if not self.conversations:  # a tool's state cannot be kept, so episodes run again
            self.journal = journal
            self.journal_keys = journal.keys(adapters, self.prompts, self.seeds, self.sampling)

    def memory_needs(self) -> dict[str, int]:
        """Returns the fields of `Workload` for this call."""
        return {
            "prompt_tokens": rounded(max(map(len, self.prompts), default=1)),
            "answer_tokens": self.sampling.max_tokens,
            "group_size": self.sampling.count,
            "decode_rows": self.needed,
            "later_rows": len(self.earlier) - self.needed,
            "lone_prompts": self.needed if self.sampling.count == 1 else 0,
        }

    @contextmanager
    def watched(self, on_tokens: OnTokens | None) -> Iterator[Mapping[str, Any]]:
        """Surrounds one attempt, and yields the scheduler's keyword arguments for it."""
        for conversation in self.conversations:
            conversation.restart()
        if self.journal:
            self.earlier = self.journal.find(self.journal_keys)
        monitor = Monitor(self.needed, self.sampling.max_tokens, self.earlier, on_tokens, self._note_finished)
        # Tools run in threads of their own meanwhile, and may change what the process shares.
        with closing(monitor.bar), Isolation() if self.conversations else nullcontext():
            yield {
                "conversations": self.conversations,
                "earlier": self.earlier,
                "needed": self.needed // self.sampling.count,
                "on_tokens": monitor.note_tokens,
                "on_finished": monitor.note_finished,
            }

    def groups(self, completions: list[Completion]) -> list[list[Sample]]:
        samples = [self._sample(index, done) for index, done in enumerate(completions[: self.needed])]
        return [samples[at : at + self.group_size] for at in range(0, len(samples), self.group_size)]

    def begun(self, completions: list[Completion]) -> Begun:
        """Returns what this call has written for the prompts that are ahead."""
        return {
            key: {
                "prompt": checksum,
                "completion": asdict(completions[index]),
                "conversation": self.conversations[index].state() if self.conversations else None,
                "age": self.ages[index] + 1,
            }
            for index, (key, checksum) in enumerate(self._keys())
            if index >= self.needed and completions[index].ids
        }

    def _keys(self) -> list[tuple[str, int]]:
        """Returns each completion's key among the begun ones, with a checksum of its prompt."""
        return [
            (f"{seed}/{member}", derive_seed(prompt.ids))
            for prompt, seed in self.asked
            for member in range(self.group_size)
        ]

    def _note_finished(self, index: int, completion: Completion) -> None:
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
