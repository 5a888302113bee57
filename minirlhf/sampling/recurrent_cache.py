"""The cache of a model with Gated DeltaNet layers, which have one state for a sequence and no keys.

A state is filed under the KV slot of the last token that it has seen. Only the end of a prompt and the end of
each row have one. So rows fork from a whole prompt but not from part of one, and no step can be undone.

The states of the rows that decode lie in fixed buffers, which a CUDA graph can point at.
"""

from collections.abc import Sequence

import numpy
import torch
from torch import Tensor

from minirlhf.kernels.delta_rule import States
from minirlhf.model.decoder import Decoder
from minirlhf.model.families.qwen3_5 import DeltaInputs, DeltaLayer
from minirlhf.model.forward import ForwardPass
from minirlhf.model.layout import Packed
from minirlhf.sampling.cache import Cache, KvSlots, Prefill

State = tuple[Tensor, ...]  # one sequence's tails and matrices, each with the recurrent layers first


class RecurrentCache(Cache):
    def __init__(self, model: Decoder, capacity: int, limit: int, slots: int) -> None:
        self.deltas = [layer for layer in model.layers if isinstance(layer, DeltaLayer)]
        self.numbers = {layer.index: number for number, layer in enumerate(self.deltas)}
        self.buffers = self.deltas[0].empty_states(len(self.deltas), slots)
        super().__init__(model, capacity, limit)

    def clear(self) -> None:
        super().clear()
        self.states: dict[int, State] = {}  # by KV slot
        self.slots: dict[int, int] = {}  # for those of them that are views of the buffers

    def release(self, kv_slots: KvSlots) -> None:
        super().release(kv_slots)
        for kv_slot in kv_slots[self.holders[kv_slots] == 0].tolist():
            self.states.pop(kv_slot, None)
            self.slots.pop(kv_slot, None)

    def find_prefix(self, ids: list[int]) -> KvSlots:
        if self.has_prompt(ids):
            return self.prompt_kv_slots[self.prompts.index(ids)]
        return numpy.zeros(0, numpy.int32)

    def add_prompt(self, ids: list[int], kv_slots: KvSlots) -> None:
        self.drop_unused_prompts()  # a state takes as much memory as the keys of a thousand tokens
        super().add_prompt(ids, kv_slots)

    def prefill(self, forward: ForwardPass, work: Sequence[Prefill]) -> None:
        """Computes new prompts first, so that each has a state at its end, and then what follows them."""
        prompt_ends = self._prompt_ends()
        prompts, rest = [], []
        for ids, kv_slots, start in work:
            if start == 0:
                start = next(
                    (at for at, kv_slot in enumerate(kv_slots.tolist(), 1) if kv_slot in prompt_ends), 0
                )
                if start:
                    prompts.append(Prefill(ids[:start], kv_slots[:start], 0))
            if start < len(ids):
                rest.append(Prefill(ids, kv_slots, start))
        super().prefill(forward, prompts)
        super().prefill(forward, rest)

    def place(self, rows: Sequence[tuple[KvSlots, int]]) -> list[int]:
        """Puts R rows' states in the first R slots, and returns each row's. As few as possible move.

        A row is given as its KV slots up to the last token that it will be fed, and its cached length.
        """
        lasts = [int(kv_slots[length - 1]) if length else None for kv_slots, length in rows]
        for paused in self.slots.keys() - lasts:
            self.states[paused] = tuple(part.clone() for part in self.states[paused])
        staying = {last: slot for last, slot in self.slots.items() if last in lasts and slot < len(rows)}
        free = iter(sorted(set(range(len(rows))) - set(staying.values())))
        slots = [staying[last] if last in staying else next(free) for last in lasts]

        states = self._take(lasts)
        self.slots = {int(kv_slots[-1]): slot for (kv_slots, _), slot in zip(rows, slots)}
        for (kv_slot, slot), last, state in zip(self.slots.items(), lasts, states):
            self.states[kv_slot] = tuple(buffer[:, slot] for buffer in self.buffers)
            if last not in staying:
                for target, source in zip(self.states[kv_slot], state):
                    target.copy_(source)
        return slots

    def step(self, advances: Tensor, layer: int, inputs: DeltaInputs) -> Tensor:
        """Feeds one token to each of the first slots. Only those that `advances` names keep it."""
        number = self.numbers[layer]
        tails, matrices = (buffer[number, : len(advances)] for buffer in self.buffers)
        return self.model.ops.delta_decode(*inputs, self.deltas[number].weights, (tails, matrices), advances)

    def _pack(self, items: list[Prefill]) -> Packed:
        packed = super()._pack(items)
        if starts := dict.fromkeys(int(item.kv_slots[item.start - 1]) for item in items if item.start):
            tails, matrices = (torch.stack(parts, 1) for parts in zip(*self._take(list(starts))))
            packed.past_states = {layer: (tails[at], matrices[at]) for layer, at in self.numbers.items()}
        ends = [self._empty_state() for _ in items]
        self.states.update((int(item.kv_slots[-1]), end) for item, end in zip(items, ends))

        def keep_states(layer: int, states: States) -> None:
            for (tails, matrices), tail, matrix in zip(
                ends, *(part[packed.past_segments :] for part in states)
            ):
                tails[self.numbers[layer]] = tail
                matrices[self.numbers[layer]] = matrix

        packed.keep_states = keep_states
        return packed

    def _take(self, kv_slots: Sequence[int | None]) -> list[State]:
        """Returns the states to go on from after these KV slots; None is a sequence's start.

        A row's own state leaves its KV slot. A prompt's stays for the other rows.
        """
        prompt_ends = self._prompt_ends()
        empty = self._empty_state() if None in kv_slots else ()
        states = [empty if kv_slot is None else self.states[kv_slot] for kv_slot in kv_slots]
        for kv_slot in kv_slots:
            if kv_slot is not None and kv_slot not in prompt_ends:
                del self.states[kv_slot]
                self.slots.pop(kv_slot, None)
        return states

    def _empty_state(self) -> State:
        return self.deltas[0].empty_states(len(self.deltas))

    def _prompt_ends(self) -> set[int]:
        return {int(kv_slots[-1]) for kv_slots in self.prompt_kv_slots}
