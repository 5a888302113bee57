"""Decode steps as CUDA graphs, one for each of a few batch sizes. A replay costs one launch, not hundreds."""

from collections.abc import Callable

import torch

from minirlhf.errors import warn
from minirlhf.model.device import is_out_of_memory
from minirlhf.rollout.batch import Batch

Step = Callable[[], None]
Capture = Callable[[Step], Step]  # records a step without running it, and returns its replay


def cuda_capture() -> Capture:
    pool = torch.cuda.graph_pool_handle()  # one for all sizes: no step's scratch outlives the step

    def capture(step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        recording = torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local")  # NCCL has threads
        with torch.cuda.stream(torch.cuda.current_stream()), recording:  # a failure would not restore it
            step()
        return graph.replay

    return capture


def padded_size(count: int, most: int) -> int:
    """Powers of two from 4 to 32, then multiples of 32: a small batch costs no less than a larger one."""
    return min(most, max(4, 1 << (count - 1).bit_length()) if count <= 32 else -(-count // 32) * 32)


class Graphs:
    def __init__(self, batch: Batch, capture: Capture) -> None:
        self.batch = batch
        self.capture: Capture | None = capture
        self.replays: dict[int, Step] = {}

    def step(self, count: int, span: int) -> None:
        if self.capture is None:
            return self.batch.step(count, span)
        size = padded_size(count, len(self.batch.tokens))
        if size in self.replays:
            return self.replays[size]()
        self._record(size, self.capture)

    def _record(self, size: int, capture: Capture) -> None:
        """Takes one plain step, then checks that a replay from the same state does the same."""
        batch = self.batch
        buffers = (batch.state, batch.tokens, batch.logprobs)  # a repeated step rewrites the cache itself

        def step() -> None:
            batch.step(size, batch.sampling.max_tokens)

        def restore(saved: list[torch.Tensor]) -> None:
            for buffer, values in zip(buffers, saved):
                buffer.copy_(values)

        before = [buffer.clone() for buffer in buffers]
        step()  # also compiles the kernels, which cannot happen during a capture
        after = [buffer.clone() for buffer in buffers]
        try:
            replay = capture(step)
            restore(before)
            replay()
            # A running sum on a GPU may round differently each call, and so pick a neighbouring token.
            same = (batch.tokens == after[1]).all(1)
            close = torch.allclose(batch.logprobs[same], after[2][same], atol=1e-2, equal_nan=True)
            moved = torch.equal(batch.state[1:, same], after[0][1:, same])
            if not (close and moved and int((~same).sum()) <= size // 32):
                raise RuntimeError("a replay differs from the plain step")
            self.replays[size] = replay
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            self.capture = None
            warn(f"CUDA graphs failed their self-check, so decoding is slower ({str(error).strip()[:200]}).")
            restore(before)
            return step()  # a faulty replay may have left wrong keys in the cache
        restore(after)
