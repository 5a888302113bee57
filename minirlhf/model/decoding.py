"""Projections for the few rows of a decoding step, where reading the weights takes all the time.

On a GPU there are three ways to multiply by an NF4 weight. Which is fastest depends on the card, the
number of rows and bitsandbytes' version, so each is timed once for each batch size.
"""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from minirlhf.errors import notice
from minirlhf.kernels import stored
from minirlhf.kernels.linear import Joined, LowRank, Recompute
from minirlhf.model.decoder import Decoder
from minirlhf.model.lora import Adapter, updates_of
from minirlhf.model.projection import Projection

EXPANDED = "expanded weights"
TIMINGS = 5  # of each way
CACHE_BYTES = 2**28  # more than any GPU's L2 cache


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

    @torch.inference_mode()
    def refresh(self, adapters: Sequence[Adapter]) -> None:
        """Copies the adapters again after an update. No tensor moves, so a captured graph stays right."""
        for projection, joined in self.joined.items():
            joined.copy_from(updates_of(self.model, projection, adapters))

    def __call__(self, projection: Projection, x: Tensor, recompute: Recompute | None) -> Tensor:
        if projection.nf4 is None or not self.model.ops.nf4_products:
            return self._multiply(EXPANDED, projection, x)
        rows = _batch_size(len(x))
        key = (rows, projection.ready is not None)
        if key not in projection.nf4.fastest:
            choices = self._choose(rows)
            for other in self.model.projections():
                if other.nf4:
                    other.nf4.fastest[key] = choices[other.kind]
        return self._multiply(projection.nf4.fastest[key], projection, x)

    def _multiply(self, way: str, projection: Projection, x: Tensor) -> Tensor:
        ops, term = self.model.ops, self.terms[projection]
        if way == EXPANDED or projection.nf4 is None:
            return ops.decode_linear(x, projection.weight(), projection.bias, term)
        return ops.nf4_products[way](x, projection.nf4.stored, projection.bias, term)

    def _choose(self, rows: int) -> dict[str, str]:
        """Returns the fastest way for each kind of projection, and says so."""
        model = self.model
        ways = [*model.ops.nf4_products, EXPANDED]
        examples = {projection.kind: projection for projection in model.projections() if projection.nf4}
        if not can_time(model.device):
            return dict.fromkeys(examples, ways[0])
        choices = {}
        for kind, projection in examples.items():
            x = model.norm.new_ones(rows, stored.shape(projection.weight())[1])
            seconds = {way: gpu_seconds(partial(self._multiply, way, projection, x)) for way in ways}
            choices[kind] = min(ways, key=seconds.__getitem__)
        described = ", ".join(f"{kind} by {way}" for kind, way in choices.items())
        notice(f"NF4 products for up to {rows} rows: {described}.")
        return choices


def _batch_size(rows: int) -> int:
    """Returns the size whose timing stands for this many rows: the next power of two."""
    return 1 << max(rows - 1, 0).bit_length()


def can_time(device: torch.device) -> bool:
    """False in Triton's interpreter and in a trace, which then take our kernel."""
    return device.type == "cuda"


def gpu_seconds(work: Callable[[], object]) -> float:
    """Returns the GPU's time for `work`, with a cold cache and without the host's time, as in a graph."""
    work()  # compiles it
    filler = torch.empty(CACHE_BYTES, dtype=torch.uint8, device="cuda")
    pairs = []
    for _ in range(TIMINGS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for _ in range(8):  # empties the cache, and keeps the GPU busy until the host has queued `work`
            filler.zero_()
        start.record()
        work()
        end.record()
        pairs.append((start, end))
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairs) / 1000
