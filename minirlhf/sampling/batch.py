"""One decoding step for the live rows, on static buffers and with no wait for the device.

The host loads the buffers, runs one step or several, and reads what was drawn. A step may run on more rows
than are live, since a CUDA graph has a fixed size; those rows write to KV slot 0 and are never read.

R rows feed W tokens each: the latest one, and then any drafts.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from minirlhf.kernels import stored
from minirlhf.kernels.attention import CachedRows, SharedRun
from minirlhf.kernels.backend import AllLayers
from minirlhf.kernels.head import Drawn
from minirlhf.kernels.linear import Joined, LowRank, Recompute
from minirlhf.kernels.rowwise import Rotation
from minirlhf.model.decoder import Decoder
from minirlhf.model.forward import updates_of
from minirlhf.model.lora import Adapter, apply_experts, copy_for_experts
from minirlhf.model.products import fastest_product
from minirlhf.model.projection import Projection, Routed
from minirlhf.sampling.cache import Cache, KvSlots
from minirlhf.sampling.one_call import one_call_layers
from minirlhf.sampling.recurrent_cache import RecurrentCache
from minirlhf.sampling.settings import Sampling

WORTH_SHARING = 512  # KV slots that a run of rows must save reading, to be attended to as a run


class Feed(NamedTuple):
    """What one row brings to the next steps."""

    tokens: list[int]  # W of them
    length: int  # of the row's tokens in the cache
    position: int  # of the first token; images put it behind `length`
    kv_slots: KvSlots  # enough for every token of these steps
    uniforms: NDArray[numpy.float32]  # one for each token to draw


class Decoding:
    """Applies a projection with its adapters to a few rows, many times over, with no gradient."""

    @torch.inference_mode()
    def __init__(self, model: Decoder, adapters: Sequence[Adapter]) -> None:
        self.model = model
        self.joined: dict[Projection, Joined] = {}
        self.terms: dict[Projection, LowRank | None] = dict.fromkeys(model.projections())
        for projection in model.projections():
            if updates := updates_of(model, projection, adapters):
                outputs = stored.shape(projection.weight())[0]
                self.joined[projection] = Joined(updates, outputs, model.dtype)
                self.terms[projection] = self.joined[projection].term
        self.for_experts = [copy_for_experts(adapter, model.dtype) for adapter in adapters]

    @torch.inference_mode()
    def refresh(self, adapters: Sequence[Adapter]) -> None:
        """Copies the adapters again after an update. No tensor moves, so a captured graph stays right."""
        for projection, joined in self.joined.items():
            joined.copy_from(updates_of(self.model, projection, adapters))
        for copy, adapter in zip(self.for_experts, adapters):
            for name, (a, b, _) in copy.items():
                a.copy_(adapter[name].a)
                b.copy_(adapter[name].b)

    def __call__(
        self, projection: Projection, x: Tensor, again: Recompute | None, gated: bool = False
    ) -> Tensor:
        if isinstance(projection, Routed):
            return apply_experts(self.model, projection, x, self.for_experts)
        ops, term = self.model.ops, self.terms[projection]
        if ops.nf4_linear or ops.dense_linear or ops.bitsandbytes_linear:  # a GPU has a choice
            return fastest_product(self.model, projection, x, term, gated)
        y = ops.decode_linear(x, projection.weight(), projection.bias, term)
        return ops.swiglu(y) if gated else y

    def gated(self, projection: Projection, x: Tensor, again: Recompute | None) -> tuple[Tensor, None]:
        return self(projection, x, again, gated=True), None


class Batch:
    def __init__(
        self, model: Decoder, project: Decoding, cache: Cache, slots: int, span: int, columns: int
    ) -> None:
        """`span` is the most tokens that a row holds, and `columns` the most that it draws between loads."""
        self.model = model
        self.project = project
        self.cache = cache
        self.slots: Sequence[int] = ()  # of each row that was last loaded
        self.repeats = 0  # of them, that are an earlier one's twin
        self.twins: Tensor | None = None  # if there are any: the slot that computes for each row

        def zeros(*size: int, dtype: torch.dtype = torch.long) -> Tensor:
            return torch.zeros(size, dtype=dtype, device=model.device)

        self.tokens = zeros(slots, columns)
        self.positions = zeros(slots, columns)
        self.uniforms = zeros(slots, columns, dtype=torch.float32)
        self.lengths = zeros(slots)
        self.advances = zeros(slots, dtype=torch.bool)  # whether a step changes a row's recurrent states
        self.kv_slots = zeros(slots, span, dtype=torch.int32)
        self.run_of_row = zeros(slots, 3)
        self.next_columns = zeros(columns)  # where the next step finds its uniforms and puts its tokens
        self.drawn = Drawn(zeros(slots, columns), *zeros(2, slots, columns, dtype=torch.float32))
        self.runs: list[SharedRun] = []
        self.span = span  # of the rows as they were last loaded
        self.all_layers: AllLayers | None = None
        self.cache_capacity = -1  # the one-call step and the graphs point into the pool of this size

    def load(self, feeds: Sequence[Feed], count: int) -> None:
        """Fills the first `count` slots with these rows, and then with padding rows."""
        if self.cache_capacity != self.cache.capacity:
            self.all_layers = one_call_layers(self.model, self.project.terms, self.cache.layers)
            self.cache_capacity = self.cache.capacity
        columns = len(self.next_columns)
        self.span = max(len(feed.kv_slots) for feed in feeds)
        tokens = numpy.zeros((count, columns), numpy.int64)
        uniforms = numpy.zeros((count, columns), numpy.float32)
        lengths, positions = numpy.zeros((2, count), numpy.int64)
        kv_slots = numpy.zeros((count, self.span), numpy.int32)
        self.slots = range(len(feeds))
        if isinstance(self.cache, RecurrentCache):  # a row stays where its state is
            self.slots = self.cache.place([(feed.kv_slots, feed.length) for feed in feeds])
        for slot, feed in zip(self.slots, feeds):
            uniforms[slot, : len(feed.uniforms)] = feed.uniforms

        # Rows that write to the same KV slot are twins. The model reads one of them, and each draws its own.
        distinct = {feed.kv_slots[-1]: feed for feed in feeds}
        order = {kv_slot: slot for slot, kv_slot in enumerate(distinct)}
        self.repeats = len(feeds) - len(distinct)
        self.twins = self.model.tensor([order[feed.kv_slots[-1]] for feed in feeds]) if self.repeats else None
        for slot, feed in zip(self.slots, distinct.values()):
            tokens[slot, : len(feed.tokens)] = feed.tokens
            lengths[slot] = feed.length
            positions[slot] = feed.position
            kv_slots[slot, : len(feed.kv_slots)] = feed.kv_slots
        computed = count - self.repeats
        self.runs = shared_runs(kv_slots[: len(distinct)], computed)
        run_lengths = [end - first for first, end, _ in self.runs]
        for buffer, values in (
            (self.tokens[:count], tokens),
            (self.uniforms[:count], uniforms),
            (self.lengths[:count], lengths),
            (self.advances[:count], numpy.arange(count) < len(feeds)),
            (self.positions[:count], positions[:, None] + numpy.arange(columns)),
            (self.kv_slots[:count, : self.span], kv_slots),
            (self.run_of_row[:computed], numpy.repeat(self.runs, run_lengths, 0)),
            (self.next_columns, numpy.arange(columns)),
        ):
            buffer.copy_(torch.from_numpy(values), non_blocking=True)

    def step(self, count: int, width: int, sampling: Sampling, static: bool = False) -> None:
        """Draws the token after each of `width` fed tokens, for `count` rows.

        A `static` step uses nothing that the host knows of the rows, so that a graph can replay it.
        """
        model, cache = self.model, self.cache
        computed = count - self.repeats
        kv_slots = self.kv_slots[:computed] if static else self.kv_slots[:computed, : self.span]
        runs = [SharedRun(0, computed, 0)] if static else self.runs
        rows = CachedRows(kv_slots, self.lengths[:computed], runs, self.run_of_row[:computed])

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation | None) -> Tensor:
            in_window = rows._replace(window=model.shape.windows[layer])
            return model.ops.decode_attention(q, k, v, cache.layers[layer], in_window, rotation)

        @functools.cache  # the layers share it
        def written() -> Tensor:
            places = rows.lengths[:, None] + torch.arange(width, device=model.device)
            return kv_slots.gather(1, places).flatten().long()

        def choose(layer: int, experts: Tensor) -> Tensor:
            return cache.note_choice(written(), layer, experts)

        tokens = self.tokens[:computed, :width].flatten()  # [R * W]
        positions = self.positions[:computed, :width].flatten()
        if self.all_layers:
            x, residual = self.all_layers(model.embed(tokens), *model.rope_angles(positions), rows)
            hidden = model.final_norm(x, residual)
        else:
            recur = None
            if isinstance(cache, RecurrentCache):
                recur = functools.partial(cache.step, self.advances[:count])
            context = model.context(positions, attend, self.project, recur, self.project.gated, choose)
            hidden = model(tokens, context)
        logits = model.logits(hidden)  # [R * W, V]
        if self.twins is not None:
            logits = logits.index_select(0, self.twins)

        columns = self.next_columns[:width]
        uniform = self.uniforms[:count].index_select(1, columns).view(-1, 1)
        drawn = model.ops.draw(
            logits, uniform, sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p
        )
        for kept, new in zip(self.drawn, drawn):
            kept[:count].index_copy_(1, columns, new.view(count, width))
        if width == 1:  # another step may follow before the host looks
            self.tokens[:count, :1] = drawn.tokens
            self.lengths += 1
            self.positions += 1
            self.next_columns += 1

    def read(self, count: int, columns: int) -> list[tuple[list[int], list[float], list[float]]]:
        """Returns each row's drawn tokens, their log-probs and their entropies. This waits for the device."""
        tokens, logprobs, entropies = (buffer[:count, :columns].tolist() for buffer in self.drawn)
        return [(tokens[slot], logprobs[slot], entropies[slot]) for slot in self.slots]


def shared_runs(kv_slots: KvSlots, count: int) -> list[SharedRun]:
    """Cuts `count` slots into runs of neighbours with a common prefix. `kv_slots` are the live rows'."""
    # What each row shares with the one before it. Two rows differ in their last KV slot at least.
    with_previous = (kv_slots[1:] != kv_slots[:-1]).argmax(1).tolist()
    longest = max(with_previous, default=0)
    cuts = [row for row, shared in enumerate(with_previous, 1) if 2 * shared <= longest]
    firsts = [0, *cuts, len(kv_slots)]
    runs: list[SharedRun] = []
    for first, end in zip(firsts, [*firsts[1:], count]):
        shared = min(with_previous[first : end - 1], default=0)
        if shared * (end - first - 1) >= WORTH_SHARING:
            runs.append(SharedRun(first, end, shared))
        elif runs and not runs[-1].shared:
            runs[-1] = SharedRun(runs[-1].first, end, 0)
        elif first < end:
            runs.append(SharedRun(first, end, 0))
    return runs
