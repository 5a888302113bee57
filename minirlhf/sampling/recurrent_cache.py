"""The cache of a model with Gated DeltaNet layers, which have one state for a sequence and no keys.

A state is filed under the KV slot of the last token that it has seen. Only the end of a prompt and the end of
each row have one. So rows fork from a whole prompt but not from part of one, and no step can be undone.
"""

from collections.abc import Sequence

import numpy
import torch
from torch import Tensor

from minirlhf.model.decoder import Decoder, Recur
from minirlhf.model.families.qwen3_5 import DeltaInputs, DeltaLayer, States
from minirlhf.model.forward import ForwardPass
from minirlhf.model.layout import Packed
from minirlhf.sampling.cache import Cache, KvSlots, Prefill

State = dict[int, States]  # one sequence's, by layer


class RecurrentCache(Cache):
    def __init__(self, model: Decoder, capacity: int, limit: int = 0) -> None:
        self.deltas = {layer.index: layer for layer in model.layers if isinstance(layer, DeltaLayer)}
        super().__init__(model, capacity, limit)

    def clear(self) -> None:
        super().clear()
        self.states: dict[int, State] = {}  # by KV slot
        self.active: list[State] = []  # those of the latest step's rows, which are views of `stacked`
        self.stacked: dict[int, States] = {}  # by layer

    def release(self, kv_slots: KvSlots) -> None:
        super().release(kv_slots)
        for kv_slot in kv_slots[self.holders[kv_slots] == 0].tolist():
            self.states.pop(kv_slot, None)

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

    def activate(self, rows: Sequence[tuple[KvSlots, int]]) -> Recur:
        """Returns how to feed one token to each of these rows, given their KV slots and cached lengths."""
        states = self._take([int(kv_slots[length - 1]) if length else None for kv_slots, length in rows])
        if [*map(id, states)] != [*map(id, self.active)]:
            self._restack(states)
        for (kv_slots, length), state in zip(rows, states):
            self.states[int(kv_slots[length])] = state

        def recur(layer: int, inputs: DeltaInputs) -> Tensor:
            return self.deltas[layer].step(inputs, self.stacked[layer])

        return recur

    def _restack(self, states: list[State]) -> None:
        """Copies the states side by side. It goes layer by layer, so that no whole second copy exists."""
        were_active = set(map(id, self.active))
        paused = [state for state in self.states.values() if id(state) in were_active]
        self.active = states
        for layer in self.deltas:
            for state in paused:
                state[layer] = _joined([state], layer)  # or its view would keep all the old rows alive
            self.stacked[layer] = tails, matrices = _joined(states, layer)
            for state, tail, matrix in zip(states, tails.split(1), matrices.split(1)):
                state[layer] = tail, matrix

    def _pack(self, items: list[Prefill]) -> Packed:
        packed = super()._pack(items)
        if starts := dict.fromkeys(int(item.kv_slots[item.start - 1]) for item in items if item.start):
            past = self._take(list(starts))
            packed.past_states = {layer: _joined(past, layer) for layer in self.deltas}
        ends: list[State] = [{} for _ in items]
        self.states.update((int(item.kv_slots[-1]), end) for item, end in zip(items, ends))

        def keep_states(layer: int, states: States) -> None:
            tails, matrices = (part[packed.past_segments :].split(1) for part in states)
            for end, tail, matrix in zip(ends, tails, matrices):
                end[layer] = tail.clone(), matrix.clone()

        packed.keep_states = keep_states
        return packed

    def _take(self, kv_slots: Sequence[int | None]) -> list[State]:
        """Returns the states to go on from after these KV slots; None is a sequence's start.

        A row's own state leaves its KV slot. A prompt's stays for the other rows, and is copied when stacked.
        """
        prompt_ends = self._prompt_ends()
        states = []
        for kv_slot in kv_slots:
            if kv_slot is None:
                states.append({layer: delta.empty_states(1) for layer, delta in self.deltas.items()})
            else:
                states.append(
                    dict(self.states[kv_slot]) if kv_slot in prompt_ends else self.states.pop(kv_slot)
                )
        return states

    def _prompt_ends(self) -> set[int]:
        return {int(kv_slots[-1]) for kv_slots in self.prompt_kv_slots}


def _joined(states: Sequence[State], layer: int) -> States:
    tails, matrices = zip(*(state[layer] for state in states))
    return torch.cat(tails), torch.cat(matrices)
