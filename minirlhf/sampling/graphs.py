"""Decode steps as CUDA graphs, one for each of a few batch sizes. A replay costs one launch, not hundreds."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from minirlhf.errors import warn
from minirlhf.model.device import is_out_of_memory
from minirlhf.sampling.batch import Batch
from minirlhf.sampling.settings import Sampling

Replay = Callable[[], None]
Capture = Callable[[Replay], Replay]  # records a step without running it, and returns its replay


def cuda_capture() -> Capture:
    pool = torch.cuda.graph_pool_handle()  # one for all sizes: no step's scratch outlives the step

    def capture(step: Replay) -> Replay:
        graph = torch.cuda.CUDAGraph()
        recording = torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local")  # NCCL has threads
        try:
            with torch.cuda.stream(torch.cuda.current_stream()), recording:  # a failure would not restore it
                step()
        except RuntimeError:
            _end_allocating_to(pool)
            raise
        return graph.replay

    return capture


def _end_allocating_to(pool: object) -> None:
    """A failed capture leaves the allocator capturing (pytorch#180395), which breaks `empty_cache`."""
    # The second is torch 2.5's name for the first.
    for name in ("_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool"):
        with contextlib.suppress(AttributeError, RuntimeError):  # it raises if the capture did end
            getattr(torch._C, name)(torch.cuda.current_device(), pool)


def padded_size(count: int, most: int) -> int:
    """Powers of two from 4 to 32, then multiples of 32: a small batch costs no less than a larger one."""
    if count <= 32:
        return min(most, max(4, 1 << (count - 1).bit_length()))
    return min(most, count + -count % 32)


@dataclass
class Graphs:
    """Runs a batch's steps: as graphs while there is a `capture` that works, and else plainly."""

    batch: Batch
    capture: Capture | None
    has_failed: bool = False
    replays: dict[tuple[float, ...], Replay] = field(default_factory=dict)

    def size(self, count: int) -> int:
        """Returns the number of slots on which a step for `count` rows runs."""
        return padded_size(count, len(self.batch.tokens)) if self.capture else count

    def step(self, size: int, width: int, sampling: Sampling) -> None:
        filters = (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)
        key = (self.batch.cache_capacity, size, width, *filters)
        if self.capture is None:
            self.batch.step(size, width, sampling)
        elif key in self.replays:
            self.replays[key]()
        elif replay := self._record(
            lambda: self.batch.step(size, width, sampling, static=True), self.capture
        ):
            self.replays[key] = replay

    def _record(self, step: Replay, capture: Capture) -> Replay | None:
        """Takes one step, and returns its replay if that does what a plain step does from the same state."""
        batch = self.batch
        counters = (batch.lengths, batch.positions, batch.next_columns)
        buffers = (*batch.drawn, batch.tokens, *counters)  # a repeated step rewrites the cache itself

        def restore(saved: list[torch.Tensor]) -> None:
            for buffer, values in zip(buffers, saved):
                buffer.copy_(values)

        # Padding rows race to write KV slot 0, so their results may differ from one call to the next.
        is_live = batch.kv_slots[:, 0] != 0
        advances = batch.advances.clone()
        batch.advances.zero_()  # recurrent states are too large to save, so they stand still in the trial
        before = [buffer.clone() for buffer in buffers]
        step()  # also compiles the kernels, which cannot happen during a capture
        after = [buffer.clone() for buffer in buffers]
        replay: Replay | None
        try:
            replay = capture(step)
            restore(before)
            replay()
            # A running sum on a GPU may round differently each call, and so pick a neighbouring token.
            tipped = is_live & (batch.drawn.tokens != after[0]).any(1)
            same = is_live & ~tipped
            close = torch.allclose(batch.drawn.logprobs[same], after[1][same], atol=1e-2, equal_nan=True)
            moved = all(map(torch.equal, counters, after[-len(counters) :]))
            if not (close and moved and int(tipped.sum()) <= len(tipped) // 32):
                raise RuntimeError("a replay differs from the plain step")
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            self.capture = None
            self.has_failed = True
            warn(
                f"CUDA graphs failed their self-check, so decoding is slower ({str(error).strip()[:200]}). "
                "cuda_graphs: false skips the attempt."
            )
            replay = None
        restore(before)
        batch.advances.copy_(advances)
        (replay or step)()  # the step that counts, which also overwrites what the trial left in the cache
        return replay
