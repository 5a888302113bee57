"""What a family's layers add to the memory plan: their weights, their activations and their states."""

import math

from minirlhf.config.policy import EXPERT_STACKS
from minirlhf.plan.architecture import Architecture

CHUNK = 64  # the delta rule's
STATE_COPIES = 6  # of one layer's state for each sequence of a pass, with those of the backward pass
READ_TOKENS = 2048  # in a pass of a teacher, a judge or a reward model, unless one row has more
TEACHER_CHUNK = 64  # tokens whose divergence is worked out at once
CHUNK_COPIES = 14  # of that chunk's logits, in 16-bit values: six in fp32, and each model's own


def projection_weights(shape: Architecture) -> tuple[int, int]:
    """Returns the number of weights in all projections, and in those that an NF4 checkpoint left alone."""
    total = unquantised = 0
    for module, size in shape.modules().items():
        total += math.prod(size)
        if any(f".{skipped}." in f".{shape.names.in_peft(module)}." for skipped in shape.unquantised):
            unquantised += math.prod(size)
    return total, unquantised


def expert_weights(shape: Architecture) -> int:
    return sum(map(math.prod, shape.modules(EXPERT_STACKS).values()))


def kept_values(shape: Architecture) -> float:
    """Returns how many values of a token the average layer keeps for the backward pass."""
    total = 0
    for layer in range(shape.layers):
        sizes = shape.projections(layer)
        mixed = (sizes.get("o_proj") or sizes["out_proj"])[1]
        total += sum(outputs for outputs, _ in sizes.values()) + mixed + shape.more_kept(layer)
        if shape.experts and shape.stacks(layer):  # gate, up and their product in each; and a norm's input
            total += 3 * shape.experts.chosen * shape.experts.width + shape.width
    return total / shape.layers


def reading_values(shape: Architecture, row_tokens: int, taught_tokens: int) -> int:
    """Returns the values of a pass with no gradient, and for a teacher those that wait for the student."""
    running = 2 * kept_values(shape) * max(READ_TOKENS, row_tokens)  # one layer's
    waiting = taught_tokens and taught_tokens * shape.width + CHUNK_COPIES * TEACHER_CHUNK * shape.vocab
    return int(running + shape.cached_values * row_tokens + waiting)


def state_bytes(shape: Architecture, value_bytes: int) -> int:
    """Returns the size of one sequence's state, in all recurrent layers."""
    if not (delta := shape.delta):
        return 0
    matrices = 4 * delta.value_heads * delta.key_size * delta.value_size
    return len(delta.layers) * (matrices + value_bytes * (delta.taps - 1) * delta.channels)


def delta_scratch(shape: Architecture, tokens: int, sequences: int, training: bool) -> float:
    """Returns the bytes that one recurrent layer takes while it runs. The counts of tensors are measured."""
    if not (delta := shape.delta) or not delta.layers:
        return 0
    per_head = 14 * delta.value_size + 6 * CHUNK + delta.key_size * delta.value_size / CHUNK
    per_token = 4 * (3 * delta.channels + delta.value_heads * per_head) * (1 if training else 0.5)
    return tokens * per_token + STATE_COPIES * sequences * state_bytes(shape, 4) / len(delta.layers)
