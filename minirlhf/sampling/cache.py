"""The paged cache: one pool of KV slots, each with a token's keys and values in every layer.

A sequence holds a list of KV slots, and each counts its holders. So the cache takes memory only for tokens
that exist, and a prefix that sequences share is stored once. KV slot 0 takes what padding rows write.
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from minirlhf.data.forms import common_length
from minirlhf.kernels.attention import LayerCache
from minirlhf.model.decoder import Decoder
from minirlhf.model.forward import ForwardPass
from minirlhf.model.layout import Packed, Path, fill
from minirlhf.model.routing import Choices

KvSlots = NDArray[numpy.int32]
GROWTH = 1.5  # of the pool, when it is full


class Prefill(NamedTuple):
    """Tokens whose keys and values are to be computed: ids[start:], into kv_slots[start:]."""

    ids: list[int]
    kv_slots: KvSlots
    start: int


class Cache:
    def __init__(self, model: Decoder, capacity: int, limit: int = 0) -> None:
        """The pool grows from `capacity` KV slots, and past a `limit` only by what it must."""
        self.model = model
        self.limit = limit
        self.layers = [
            LayerCache(self._zeros(index, capacity + 1), self._zeros(index, capacity + 1))
            for index in range(model.shape.layers)
        ]
        self.capacity = capacity
        k = model.shape.experts.chosen if model.shape.experts else 0
        self.chosen = model.norm.new_zeros(len(self.layers), capacity + 1, k, dtype=torch.int16)  # experts
        self.clear()

    def clear(self) -> None:
        """Forgets everything, as it must when the weights have changed."""
        self.holders = numpy.zeros(self.capacity + 1, numpy.int32)
        self.free = list(range(self.capacity, 0, -1))  # taken from the end, so that KV slots come in runs
        self.prompts: list[list[int]] = []  # those that are in the cache, sorted
        self.prompt_kv_slots: list[KvSlots] = []

    @property
    def used(self) -> int:
        return self.capacity - len(self.free)

    def allocate(self, count: int) -> KvSlots:
        if count > len(self.free):
            roomy = int(GROWTH * self.capacity)
            self._grow(max(self.used + count, min(roomy, self.limit or roomy)))
        kv_slots = numpy.array([self.free.pop() for _ in range(count)], numpy.int32)
        self.holders[kv_slots] = 1
        return kv_slots

    def hold(self, kv_slots: KvSlots) -> None:
        self.holders[kv_slots] += 1

    def release(self, kv_slots: KvSlots) -> None:
        self.holders[kv_slots] -= 1
        self.free += kv_slots[self.holders[kv_slots] == 0][::-1].tolist()

    def find_prefix(self, ids: list[int]) -> KvSlots:
        """Returns the KV slots of the longest prefix of `ids` that a cached prompt has too."""
        at = bisect_left(self.prompts, ids)  # in sorted order, the closest prompt is a neighbour
        best = numpy.zeros(0, numpy.int32)
        for index in range(max(0, at - 1), min(at + 1, len(self.prompts))):
            length = common_length(self.prompts[index], ids)
            if length > len(best):
                best = self.prompt_kv_slots[index][:length]
        return best

    def has_prompt(self, ids: list[int]) -> bool:
        at = bisect_left(self.prompts, ids)
        return self.prompts[at : at + 1] == [ids]

    def add_prompt(self, ids: list[int], kv_slots: KvSlots) -> None:
        """Lets later sequences share these KV slots."""
        at = bisect_left(self.prompts, ids)
        self.prompts.insert(at, ids)
        self.prompt_kv_slots.insert(at, kv_slots.copy())
        self.hold(kv_slots)

    def drop_unused_prompts(self) -> None:
        """Forgets each prompt whose last KV slot nobody else holds. A prefix that others share stays."""
        for at in reversed(range(len(self.prompts))):
            if self.holders[self.prompt_kv_slots[at][-1]] == 1:
                self.prompts.pop(at)
                self.release(self.prompt_kv_slots.pop(at))

    def note_choice(self, kv_slots: Tensor, layer: int, experts: Tensor) -> Tensor:
        """Files the experts, [T, k], beside their tokens' keys, so that training can use the same."""
        self.chosen[layer].index_copy_(0, kv_slots, experts.short())
        return experts

    def choices(self, tokens: list[int], kv_slots: KvSlots) -> Choices:
        """Returns the experts of as many of the tokens as have these KV slots, if the model has experts."""
        if not self.chosen.numel():
            return {}
        return {tuple(tokens[: len(kv_slots)]): self.chosen[:, self.model.tensor(kv_slots.tolist())].cpu()}

    def prefill(self, forward: ForwardPass, work: Sequence[Prefill]) -> None:
        """Computes keys and values. An item may attend to KV slots that an earlier item fills."""
        # Each item's past is copied out of the pool, which takes about a sixteenth of a token's memory.
        sizes = [len(item.ids) - item.start + item.start // 16 for item in work]
        for items in fill(work, sizes, forward.plan.micro_batch_tokens):
            forward.hidden(self._pack(items), [0])

    def _pack(self, items: list[Prefill]) -> Packed:
        """Returns a pass over the items that stores their keys and values as it runs."""
        packed = Packed(self.model)
        pasts = {
            int(item.kv_slots[item.start - 1]): item.kv_slots[: item.start] for item in items if item.start
        }
        parents = {last_kv_slot: packed.add_past(len(kv_slots)) for last_kv_slot, kv_slots in pasts.items()}
        for item in items:
            parent = parents[int(item.kv_slots[item.start - 1])] if item.start else None
            packed.add_segment(Path(item.ids, [], []), item.start, len(item.ids), parent)
        past_kv_slots = self.model.tensor(
            [kv_slot for kv_slots in pasts.values() for kv_slot in kv_slots.tolist()]
        )
        new_kv_slots = self.model.tensor(
            [kv_slot for item in items for kv_slot in item.kv_slots[item.start :].tolist()]
        )

        def store_and_join(pool: Tensor, new: Tensor) -> Tensor:
            pool.index_copy_(1, new_kv_slots, new.transpose(0, 1))
            return torch.cat([pool.index_select(1, past_kv_slots).transpose(0, 1), new]) if pasts else new

        def join_past(layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            return store_and_join(self.layers[layer].keys, k), store_and_join(self.layers[layer].values, v)

        packed.join_past = join_past
        packed.choose = partial(self.note_choice, new_kv_slots)
        return packed

    def _grow(self, capacity: int) -> None:
        more = capacity - self.capacity
        for index, (keys, values) in enumerate(self.layers):  # layer by layer, so no whole copy is made
            extra = self._zeros(index, more)
            self.layers[index] = LayerCache(torch.cat([keys, extra], 1), torch.cat([values, extra], 1))
        self.chosen = torch.nn.functional.pad(self.chosen, (0, 0, 0, more))
        self.holders = numpy.pad(self.holders, (0, more))
        self.free[:0] = range(capacity, self.capacity, -1)
        self.capacity = capacity

    def _zeros(self, layer: int, kv_slots: int) -> Tensor:
        heads, size = self.model.shape.cached(layer)
        return self.model.norm.new_zeros(heads, kv_slots, size)
