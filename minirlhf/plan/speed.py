"""Estimates the seconds that a GPU needs for one decoding step, or one pass over tokens.

Work takes as long as its bytes at the card's bandwidth and its operations at the card's rate. The counts of
ops and of bytes come from `python -m benchmarks.trace`. No GPU has checked the result.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from minirlhf.plan.gpus import Gpu
from minirlhf.plan.memory import Plan, Planner

KERNEL_SECONDS = 3e-6  # of the GPU's time for each kernel in a graph
HOST_SECONDS = 22e-6  # of the host's time for each op outside a graph
FP32_SLOWDOWN = 6  # of products, which then do not use the tensor cores


class Counts(NamedTuple):
    """What a layer asks of the GPU. Traffic is for a token, in multiples of its projections' ins and outs."""

    decode_ops: int
    forward_ops: int
    training_ops: int  # forward and backward
    decode_traffic: float
    forward_traffic: float  # beside that of the large products, whose operations hide it
    training_traffic: float


TUNED = Counts(16, 21, 84, 8.3, 2.0, 7.0)
FORMULAS = Counts(97, 150, 500, 120.0, 11.0, 35.0)  # for 8 answers; each further one adds ops


@dataclass(frozen=True)
class Speed:
    planner: Planner
    plan: Plan
    gpu: Gpu

    def decode_step(self, rows: float, context: float, width: int = 1) -> float:
        """Returns the seconds for `rows` rows to feed `width` tokens each, after `context` of their own."""
        work, layers = self.planner.work, self.planner.shape.layers
        tokens = rows * width
        dense = self._value_bytes * (self._weights + self._adapters) / self.gpu.bandwidth
        reading = dense
        if work.nf4:
            ways = [dense if self.plan.hold_expanded else dense + self._expansion()]
            if not self.planner.hardware.formulas:
                ways.append(self._stored_bytes / (self.gpu.nf4_share * self.gpu.bandwidth))
            reading = min(ways)
        products = max(reading, 2 * tokens * (self._weights + self._adapters) / self._rate)
        other_bytes = self._value_bytes * (
            self._head + tokens * self._counts.decode_traffic * self._activations
        )
        other_bytes += rows * context * self._cache_bytes
        ops = layers * self._counts.decode_ops
        seconds = products + other_bytes / self.gpu.bandwidth + ops * KERNEL_SECONDS
        return seconds if self.plan.cuda_graphs else max(seconds, ops * HOST_SECONDS)

    def decode_roofline(self, rows: float, context: float) -> float:
        """Returns the seconds that it takes only to read the weights, the adapters and the cache."""
        read = self._stored_bytes + self._value_bytes * self._head + rows * context * self._cache_bytes
        return read / self.gpu.bandwidth

    def forward(self, tokens: float, context: float) -> float:
        """Returns the seconds for a pass with no gradient. A token sees `context` others on average."""
        counts = self._counts
        operations = self._operations(tokens, context, training=False)
        return self._passes(tokens, operations, counts.forward_traffic, counts.forward_ops, self._expansion())

    def training(self, tokens: float, context: float) -> float:
        """Returns the seconds for a forward and a backward pass."""
        counts = self._counts
        operations = self._operations(tokens, context, training=True)
        seconds = self._passes(
            tokens, operations, counts.training_traffic, counts.training_ops, 2 * self._expansion()
        )
        recomputed = self.plan.recompute_layers / self.planner.shape.layers
        return seconds + recomputed * self.forward(tokens, context)

    def training_roofline(self, tokens: float, context: float) -> float:
        """Returns the seconds that only the operations of a forward and a backward pass take."""
        return self._operations(tokens, context, training=True) / self._rate

    def update(self) -> float:
        """Returns the seconds for AdamW, which passes over fp32 values 20 times, and for the next cast."""
        return (80 * self.planner.work.trained_parameters + 8 * self._adapters) / self.gpu.bandwidth

    def _passes(self, tokens: float, operations: float, traffic: float, ops: int, expansion: float) -> float:
        passes = math.ceil(tokens / self.plan.micro_batch_tokens)
        moved = tokens * traffic * self._activations * self._value_bytes
        on_gpu = operations / self._rate + moved / self.gpu.bandwidth + passes * expansion
        return max(on_gpu, passes * self.planner.shape.layers * ops * HOST_SECONDS)

    def _operations(self, tokens: float, context: float, training: bool) -> float:
        """A product takes two operations a weight. A gradient takes one more, for inputs and for weights."""
        shape = self.planner.shape
        attention = 4 * shape.layers * shape.heads * shape.head_size * context
        forward = 2 * (self._weights + self._head + self._adapters)
        if not training:
            return tokens * (forward + attention)
        return tokens * (2 * forward + 2 * self.planner.work.trained_parameters + 3.5 * attention)

    def _expansion(self) -> float:
        """Returns the seconds that a pass spends on expanding NF4."""
        if not self.planner.work.nf4 or self.plan.hold_expanded:
            return 0.0
        return self._weights * (self.planner.hardware.nf4_bytes + self._value_bytes) / self.gpu.bandwidth

    @property
    def _counts(self) -> Counts:
        return FORMULAS if self.planner.hardware.formulas else TUNED

    @property
    def _value_bytes(self) -> int:
        return self.planner.hardware.value_bytes

    @property
    def _rate(self) -> float:
        return self.gpu.rate / (FP32_SLOWDOWN if self._value_bytes == 4 else 1)

    @cached_property
    def _weights(self) -> int:
        return sum(outputs * inputs for outputs, inputs in self.planner.shape.modules().values())

    @cached_property
    def _activations(self) -> int:
        return sum(outputs + inputs for outputs, inputs in self.planner.shape.modules().values())

    @property
    def _adapters(self) -> int:
        return self.planner.work.trained_parameters + self.planner.work.frozen_parameters

    @property
    def _head(self) -> int:
        return self.planner.shape.vocab * self.planner.shape.width

    @property
    def _stored_bytes(self) -> float:
        """Of the projections and their adapters."""
        each = self.planner.hardware.nf4_bytes if self.planner.work.nf4 else self._value_bytes
        return each * self._weights + self._value_bytes * self._adapters

    @cached_property
    def _cache_bytes(self) -> int:
        """Of one token's keys and values."""
        return self.planner.shape.cached_values * self._value_bytes
