"""Batched generation. A step reads every weight however few sequences it serves, so its slots are kept full.

A sequence waits, then takes a slot and is prefilled, then decodes until it ends. It leaves its slot early to
wait for a tool's reply, keeping its cache; or it is preempted when the cache is full, and prefilled again.
Whatever prefix it shares with a prompt in the cache is neither computed nor stored again.
"""

from collections import deque
from collections.abc import Callable

import numpy
import torch

from minirlhf.data.forms import common_length
from minirlhf.model.decoder import Decoder
from minirlhf.model.forward import ForwardPass
from minirlhf.model.lora import Adapter
from minirlhf.plan.memory import MOST_DRAFTS, Plan
from minirlhf.sampling.batch import Feed
from minirlhf.sampling.cache import Prefill
from minirlhf.sampling.completion import Completion, Counts
from minirlhf.sampling.drafts import DraftRule
from minirlhf.sampling.graphs import Graphs
from minirlhf.sampling.paused import Paused
from minirlhf.sampling.sequence import Group, Sequence
from minirlhf.sampling.settings import Sampling
from minirlhf.sampling.workspace import Workspace
from minirlhf.turns.conversation import Conversation

GRAPH_STEPS = 8  # replays between two looks at the sequences
PAGE = 16  # KV slots that a sequence takes at a time


def complete(
    model: Decoder,
    adapters: list[Adapter],
    prompts: list[list[int]],
    seeds: list[int],
    sampling: Sampling,
    plan: Plan,
    poll: Callable[[], None] = lambda: None,
    *,
    workspace: Workspace | None = None,
    conversations: list[Conversation] | None = None,
    earlier: list[Completion | None] | None = None,
    needed: int | None = None,
    on_tokens: Callable[[int, list[int]], None] | None = None,
    on_finished: Callable[[int, Completion], None] | None = None,
) -> list[Completion]:
    """Returns `sampling.count` completions of the first prompt, then of the second, and so on.

    Each prompt has a seed. `conversations` and `earlier`, completions to go on from, have an entry for each
    completion. Only the first `needed` prompts must finish: the rest fill free slots, and may be unfinished.
    """
    sequences: list[Sequence] = []
    for prompt, seed in zip(prompts, seeds, strict=True):
        group = Group(prompt, seed, sampling)
        for index in range(len(sequences), len(sequences) + sampling.count):
            sequences.append(Sequence(index, group, conversations[index] if conversations else None))
    for sequence, completion in zip(sequences, earlier or []):
        if completion:
            sequence.restore(completion)
    needed_sequences = len(sequences) if needed is None else needed * sampling.count
    if not all(sequence.finished for sequence in sequences[:needed_sequences]):
        workspace = workspace or Workspace()
        slots = min(plan.decode_rows, len(sequences))
        columns = max(GRAPH_STEPS, 1 + (sampling.draft_tokens or MOST_DRAFTS))
        span = max(map(len, prompts)) + sampling.max_tokens + columns
        with torch.inference_mode(), workspace.in_use(plan):
            graphs = workspace.prepare(model, adapters, plan, slots, span, columns)
            forward = ForwardPass(model, adapters, plan, poll=poll)
            scheduler = Scheduler(forward, graphs, sampling, slots, workspace.counts, on_tokens, on_finished)
            scheduler.run(sequences, needed_sequences)
    return [sequence.completion() for sequence in sequences]


class Scheduler:
    """The host's side of decoding: which sequences wait, which have a slot, and which wait for a reply."""

    def __init__(
        self,
        forward: ForwardPass,
        graphs: Graphs,
        sampling: Sampling,
        slots: int,
        counts: Counts,
        on_tokens: Callable[[int, list[int]], None] | None,
        on_finished: Callable[[int, Completion], None] | None,
    ) -> None:
        self.forward = forward
        self.graphs = graphs
        self.cache = graphs.batch.cache
        self.sampling = sampling
        self.slots = slots
        self.counts = counts
        self.on_tokens = on_tokens
        self.on_finished = on_finished
        # A recurrent state cannot take back a wrong guess.
        drafts = 0 if forward.model.shape.delta else sampling.draft_tokens
        self.draft_rule = DraftRule(drafts, forward.model.device.type)
        self.waiting: deque[Sequence] = deque()
        self.live: list[Sequence] = []
        self.paused = Paused(forward.poll, has_fixed_schedule=forward.model.device.type == "cpu")
        self.unfinished: set[int] = set()  # of the sequences that are needed
        self.steps = 0

    def run(self, sequences: list[Sequence], needed: int) -> None:
        """Decodes until the first `needed` sequences have finished."""
        self.unfinished = {sequence.index for sequence in sequences[:needed] if not sequence.finished}
        # Sorted, so that prompts with the same prefix are in the cache at the same time.
        ordered = sorted(sequences[:needed], key=lambda sequence: sequence.group.prompt) + sequences[needed:]
        self.waiting.extend(sequence for sequence in ordered if not sequence.finished)
        while self.unfinished:
            self.forward.poll()
            self._admit()
            if self.live:
                self._decode()
            else:
                self.steps = self.paused.await_first_reply(self.steps)
            for sequence in self.paused.take_due(self.steps) if self.paused else ():
                if sequence.finished:
                    self._finish(sequence)
                else:
                    self.waiting.appendleft(sequence)
        self.paused.take_all()  # a sequence can be saved only with its reply

    def _admit(self) -> None:
        """Gives free slots to waiting sequences, and prefills all but the latest token of each."""
        work: list[Prefill] = []
        while self.waiting and len(self.live) < self.slots:
            sequence = self.waiting[0]
            inputs = sequence.tokens[:-1]
            prompt = sequence.group.prompt[:-1]
            if not len(sequence.kv_slots) and (
                self.forward.plan.share_prefixes or self.cache.has_prompt(prompt)
            ):
                sequence.kv_slots = self.cache.find_prefix(prompt)
                sequence.cached = len(sequence.kv_slots)
                self.cache.hold(sequence.kv_slots)
            headroom = 2 * PAGE * (len(self.live) + 1)  # so that the sequences can grow for a while
            if not self._has_room(len(inputs) - len(sequence.kv_slots) + headroom) and (
                self.live or self.paused
            ):
                break
            self._reserve(sequence, len(inputs))
            if sequence.cached < len(inputs):
                work.append(Prefill(inputs, sequence.kv_slots[: len(inputs)], sequence.cached))
                self.counts.prefill_tokens += len(inputs) - sequence.cached
                sequence.cached = len(inputs)
            if prompt and not self.cache.has_prompt(prompt):
                self.cache.add_prompt(prompt, sequence.kv_slots[: len(prompt)])
            self.live.append(self.waiting.popleft())
        if work:
            self.cache.prefill(self.forward, work)
            # Neighbours read their shared KV slots together.
            self.live.sort(key=lambda sequence: sequence.group.prompt)

    def _decode(self) -> None:
        """Runs one wide step with drafts, or some plain steps, and hands each sequence its new tokens."""
        drafts = self.draft_rule.drafts(self.graphs.size(len(self.live)), self.steps)
        # A recurrent state must not run past the end of a turn, if the sequence is to go on from there.
        may_overrun = not (self.forward.model.shape.delta and self.live[0].conversation)
        steps = GRAPH_STEPS if self.graphs.capture and may_overrun and not drafts else 1
        columns = steps + drafts
        self._reserve_for_live_sequences(columns)
        if not (self.graphs.capture or drafts or self.forward.model.shape.delta):
            self._join_twins()
        feeds = [self._feed(sequence, drafts, columns) for sequence in self.live]
        size = self.graphs.size(len(feeds))
        self.graphs.batch.load(feeds, size)
        for _ in range(steps):
            self.graphs.step(size, 1 + drafts, self.sampling)
        drawn = self.graphs.batch.read(len(feeds), columns)
        self.steps += steps
        self.counts.decode_steps += steps
        self.counts.slots_offered += steps * self.slots

        accepted = []
        for sequence, feed, (tokens, logprobs, entropies) in zip(self.live, feeds, drawn):
            # What follows a wrong guess was drawn from the wrong context.
            right = common_length(feed.tokens[1:], tokens)
            accepted.append(right)
            before = len(sequence.ids)
            sequence.extend(tokens[: steps + right], logprobs, entropies)
            self.counts.slots_taken += min(steps, len(sequence.ids) - before)
            if self.on_tokens:
                self.on_tokens(sequence.index, sequence.ids)
            if sequence.finished:
                self._finish(sequence)
            elif sequence.reply:
                self.paused.add(sequence, self.steps)
        if drafts:
            self.draft_rule.note(accepted, self.steps)
        self.live = [sequence for sequence in self.live if not (sequence.finished or sequence.reply)]

    def _join_twins(self) -> None:
        """Gives sequences that are equal so far the same KV slot for their latest token, to compute it once.

        A graph's step costs the same for fewer rows, and rows may part within it.
        """
        firsts: dict[tuple[int, ...], Sequence] = {}
        for sequence in self.live:
            at = sequence.cached
            first = firsts.setdefault((sequence.latest, *sequence.kv_slots[at - 1 : at]), sequence)
            if first is not sequence:
                self.cache.release(sequence.kv_slots[at : at + 1])
                self.cache.hold(first.kv_slots[at : at + 1])
                sequence.kv_slots[at] = first.kv_slots[at]

    def _feed(self, sequence: Sequence, drafts: int, columns: int) -> Feed:
        group = sequence.group
        tokens = [sequence.latest]
        if drafts:
            group.phrases.update(sequence.index, sequence.tokens)
            tokens += group.phrases.guess(sequence.tokens, drafts)
        uniforms = group.uniforms[
            sequence.index % self.sampling.count, len(sequence.ids) : len(sequence.ids) + columns
        ]
        return Feed(
            tokens,
            sequence.cached,
            sequence.cached - group.lag,
            sequence.kv_slots[: sequence.cached + columns],
            uniforms,
        )

    def _finish(self, sequence: Sequence) -> None:
        self.counts.routing.add(self.cache.choices(sequence.tokens, sequence.kv_slots[: sequence.cached]))
        self._evict(sequence)
        self.unfinished.discard(sequence.index)
        if self.on_finished:
            self.on_finished(sequence.index, sequence.completion())

    def _reserve_for_live_sequences(self, columns: int) -> None:
        """Gives each live sequence KV slots for `columns` more tokens. A full cache preempts others."""
        while True:
            short = [sequence for sequence in self.live if len(sequence.kv_slots) < sequence.cached + columns]
            if not short or self._has_room(len(short) * (columns + PAGE)):
                break
            idle = [sequence for sequence in (*self.waiting, *self.paused) if len(sequence.kv_slots)]
            if idle:
                self._evict(idle[-1])
            elif len(self.live) > 1:  # the youngest has the least to compute again
                youngest = min(self.live, key=lambda sequence: len(sequence.ids))
                self.live.remove(youngest)
                self._evict(youngest)
                self.waiting.appendleft(youngest)
            else:
                break
        for sequence in short:
            self._reserve(sequence, sequence.cached + max(columns, PAGE))

    def _has_room(self, kv_slots: int) -> bool:
        """True if the plan allows this many more KV slots. Idle prompts go before the pool has to grow."""
        if kv_slots > len(self.cache.free):
            self.cache.drop_unused_prompts()
        limit = self.forward.plan.cache_tokens
        return not limit or self.cache.used + kv_slots <= limit

    def _reserve(self, sequence: Sequence, length: int) -> None:
        if length > len(sequence.kv_slots):
            sequence.kv_slots = numpy.concatenate(
                [sequence.kv_slots, self.cache.allocate(length - len(sequence.kv_slots))]
            )

    def _evict(self, sequence: Sequence) -> None:
        self.cache.release(sequence.kv_slots)
        sequence.kv_slots = sequence.kv_slots[:0]
        sequence.cached = 0
