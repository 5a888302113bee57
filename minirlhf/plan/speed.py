"""Estimates the seconds that a GPU needs for one decoding step, or one pass over tokens.

Work takes as long as its bytes at the card's bandwidth and its operations at the card's rate. The counts of
ops and of bytes come from `python -m benchmarks.trace`. No GPU has checked the result.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from minirlhf.config.policy import EXPERT_STACKS
from minirlhf.plan import layer_memory
from minirlhf.plan.architecture import Architecture
from minirlhf.plan.gpus import Gpu
from minirlhf.plan.memory import Plan, Planner

KERNEL_SECONDS = 3e-6  # of the GPU's time for each kernel in a graph
# Of the host's time for each op outside a graph, as measured on a busy CPU with the launches stubbed.
HOST_SECONDS = 35e-6  # in a pass over many tokens
EAGER_SECONDS = 60e-6  # in a decoding step, whose ops are all Triton's
RECORDING_STEPS = 20  # eager ones, that take as long as recording a rollout's graphs
NF4_RATE_SHARE = 0.75  # of the card's rate, for a product that also expands its weights
FP32_SLOWDOWN = 6  # of products, which then do not use the tensor cores
LOGIT_BYTES = {"decode": 40, "forward": 8, "training": 14}  # that are moved for each logit


class Counts(NamedTuple):
    """What a layer asks of the GPU. Traffic is for a token, in multiples of its projections' ins and outs."""

    decode_ops: float
    forward_ops: float
    training_ops: float  # forward and backward
    decode_traffic: float
    forward_traffic: float  # beside that of the large products, whose operations hide it
    training_traffic: float


TUNED = Counts(12, 18, 71, 7.9, 2.0, 7.0)
FORMULAS = Counts(90, 246, 700, 189.0, 13.0, 43.0)  # for 8 answers; each further one adds ops
# A Gated DeltaNet layer. The traffic of its states in decoding is counted apart.
RECURRENT = Counts(13, 77, 283, 7.6, 10.2, 44.0)
RECURRENT_FORMULAS = Counts(85, 220, 824, 84.0, 22.0, 95.0)
ROUTING = Counts(17, 12, 0, 0, 0, 0)  # beyond an MLP's; the traffic is counted with the activations
NORM = Counts(2, 1, 3, 0.2, 0.2, 0.5)  # each beyond Mistral's two, but for those of q and k in decoding


def count_layers(shape: Architecture, formulas: bool) -> Counts:
    """Returns the counts of all the layers together."""
    parts = []
    for layer in range(shape.layers):
        parts += [ROUTING] if shape.stacks(layer) else []
        if shape.is_recurrent(layer):
            parts.append(RECURRENT_FORMULAS if formulas else RECURRENT)
            continue
        parts.append(FORMULAS if formulas else TUNED)
        norms = [name for name in shape.layer_tensors(layer) if "norm" in name]
        parts += [NORM._replace(decode_ops=0) if "attn" in name else NORM for name in norms[2:]]
    return Counts(*map(sum, zip(*parts)))


@dataclass
class Speed:
    planner: Planner
    plan: Plan
    gpu: Gpu

    def __post_init__(self) -> None:
        shape, work, hardware = self.planner.shape, self.planner.work, self.planner.hardware
        self._counts = count_layers(shape, hardware.formulas)
        self._rate = self.gpu.rate / (FP32_SLOWDOWN if hardware.value_bytes == 4 else 1)

        # Numbers of weights, and of the values that a token's projections take and give.
        self._weights, _ = layer_memory.projection_weights(shape)
        self._expert_weights = layer_memory.expert_weights(shape)
        self._adapters = work.trained_parameters + work.frozen_parameters
        self._head = shape.vocab * shape.width
        self._activations = sum(map(sum, shape.modules().values()))
        if shape.experts:
            stacks = shape.modules(EXPERT_STACKS).values()
            self._activations += shape.experts.chosen * sum(outputs + inputs for _, outputs, inputs in stacks)

        self._value_bytes = hardware.value_bytes
        self._weight_bytes = hardware.nf4_bytes if work.nf4 else hardware.value_bytes
        self._stored_bytes = self._weight_bytes * self._weights + hardware.value_bytes * self._adapters
        self._cache_bytes = shape.cached_values * hardware.value_bytes  # of one token's keys and values

        self._expansion = 0.0  # the seconds that a pass spends on expanding NF4
        if work.nf4 and not self.plan.hold_expanded:
            self._expansion = self._weights * (hardware.nf4_bytes + hardware.value_bytes) / self.gpu.bandwidth

    def decode_step(self, rows: float, context: float, width: int = 1) -> float:
        """Returns the seconds for `rows` rows to feed `width` tokens each, after `context` of their own."""
        work, tokens = self.planner.work, rows * width
        arithmetic = 2 * tokens * (self._weights + self._adapters) / self._rate
        dense = self._value_bytes * (self._weights + self._adapters) / self.gpu.bandwidth
        products = max(dense, arithmetic) + self._expansion
        if work.nf4 and not self.planner.hardware.formulas:
            reading = self._stored_bytes / (self.gpu.nf4_share * self.gpu.bandwidth)
            products = min(products, max(reading, arithmetic / NF4_RATE_SHARE))
        other_bytes = tokens * self._bytes_a_token(self._counts.decode_traffic, "decode")
        other_bytes += self._value_bytes * self._head + self._past_bytes(rows, context)
        ops = self._counts.decode_ops
        products += self._experts_seconds(tokens)
        seconds = products + other_bytes / self.gpu.bandwidth + ops * KERNEL_SECONDS
        return seconds if self.plan.cuda_graphs else max(seconds, ops * EAGER_SECONDS)

    def recording(self) -> float:
        """Returns the seconds that a rollout spends on its graphs, where there is no room to keep them."""
        records = self.plan.cuda_graphs and not self.plan.keep_cache
        return records * RECORDING_STEPS * self._counts.decode_ops * EAGER_SECONDS

    def decode_roofline(self, rows: float, context: float) -> float:
        """Returns the seconds that it takes only to read the weights, the adapters and the cache."""
        read = self._stored_bytes + self._value_bytes * self._head + self._past_bytes(rows, context)
        return (read + self._weight_bytes * self._chosen_weights(rows)) / self.gpu.bandwidth

    def forward(self, tokens: float, context: float) -> float:
        """Returns the seconds for a pass with no gradient. A token sees `context` others on average."""
        operations = self._operations(tokens, context, training=False)
        traffic = self._bytes_a_token(self._counts.forward_traffic, "forward")
        return self._passes(tokens, operations, traffic, self._counts.forward_ops, self._expansion)

    def training(self, tokens: float, context: float) -> float:
        """Returns the seconds for a forward and a backward pass."""
        operations = self._operations(tokens, context, training=True)
        traffic = self._bytes_a_token(self._counts.training_traffic, "training")
        seconds = self._passes(tokens, operations, traffic, self._counts.training_ops, 2 * self._expansion)
        recomputed = self.plan.recompute_layers / self.planner.shape.layers
        return seconds + recomputed * self.forward(tokens, context)

    def training_roofline(self, tokens: float, context: float) -> float:
        """Returns the seconds that only the operations of a forward and a backward pass take."""
        return self._operations(tokens, context, training=True) / self._rate

    def update(self) -> float:
        """Returns the seconds for AdamW, which passes over fp32 values 20 times, and for the next cast."""
        return (80 * self.planner.work.trained_parameters + 8 * self._adapters) / self.gpu.bandwidth

    def _passes(
        self, tokens: float, operations: float, traffic: float, ops: float, expansion: float
    ) -> float:
        passes = math.ceil(tokens / self.plan.micro_batch_tokens)
        expansion += self._weight_bytes * self._chosen_weights(tokens / max(passes, 1)) / self.gpu.bandwidth
        on_gpu = operations / self._rate + tokens * traffic / self.gpu.bandwidth + passes * expansion
        return max(on_gpu, passes * ops * HOST_SECONDS)

    def _operations(self, tokens: float, context: float, training: bool) -> float:
        """A product takes two operations a weight. A gradient takes one more, for inputs and for weights."""
        shape = self.planner.shape
        attending = shape.layers - len(shape.delta.layers if shape.delta else ())
        attention = 4 * attending * shape.heads * shape.head_size * context
        forward = 2 * (self._weights + self._chosen_weights(1) + self._head + self._adapters)
        if not training:
            return tokens * (forward + attention)
        return tokens * (2 * forward + 2 * self.planner.work.trained_parameters + 3.5 * attention)

    def _chosen_weights(self, tokens: float) -> float:
        """Returns the weights in the experts that this many tokens choose."""
        experts = self.planner.shape.experts
        return experts.share_read(tokens) * self._expert_weights if experts else 0

    def _experts_seconds(self, tokens: float) -> float:
        """Returns a decoding step's seconds in the experts. The formula copies all of them, twice over."""
        if self.planner.hardware.formulas:
            return 6 * self._value_bytes * self._expert_weights / self.gpu.bandwidth
        share = self.gpu.nf4_share if self.planner.work.nf4 else 1
        reading = self._weight_bytes * self._chosen_weights(tokens) / (share * self.gpu.bandwidth)
        return max(reading, 2 * tokens * self._chosen_weights(1) / (NF4_RATE_SHARE * self._rate))

    def _bytes_a_token(self, traffic: float, phase: str) -> float:
        shape = self.planner.shape
        in_layers = traffic * self._activations / shape.layers * self._value_bytes
        return in_layers + LOGIT_BYTES[phase] * shape.vocab

    def _past_bytes(self, rows: float, context: float) -> float:
        """Returns a step's bytes of keys and values, and of recurrent states, which it also writes."""
        state = layer_memory.state_bytes(self.planner.shape, self._value_bytes)
        return rows * (context * self._cache_bytes + 2 * state)
