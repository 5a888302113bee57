"""RoPE's frequencies, and how models with a lengthened context stretch them."""

import math

import torch
from torch import Tensor

from minirlhf.plan.architecture import Architecture
from minirlhf.plan.rope import Llama3, Yarn


def rope_frequencies(shape: Architecture) -> Tensor:
    """Returns radians per position, one for each pair of a head's values that RoPE turns."""
    size = shape.head_size - shape.unrotated_size
    frequencies = 1.0 / shape.rope_theta ** (torch.arange(0, size, 2).float() / size)
    scaling = shape.rope_scaling
    if scaling is None:
        return frequencies
    # Waves that turn rarely within the first context are slowed, quick ones kept, and the rest blended.
    if isinstance(scaling, Llama3):
        turns = scaling.context * frequencies / (2 * math.pi)
        kept = (turns - scaling.low) / (scaling.high - scaling.low)
    else:
        first, last = _blended_waves(scaling, size, shape.rope_theta)
        kept = 1 - (torch.arange(size // 2) - first) / ((last - first) or 1e-3)
    return torch.lerp(frequencies / scaling.factor, frequencies, kept.clamp(0, 1))


def _blended_waves(yarn: Yarn, size: int, theta: float) -> tuple[float, float]:
    """Returns the indices of the waves that turn `fast` and `slow` times within the first context."""
    first, last = (
        size / 2 * math.log(yarn.context / (2 * math.pi * turns), theta) for turns in (yarn.fast, yarn.slow)
    )
    if yarn.truncate:
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, size - 1)


def rope_magnitude(shape: Architecture) -> float:
    """Returns the factor on the cosines and sines, by which YaRN sharpens attention."""
    return shape.rope_scaling.magnitude if isinstance(shape.rope_scaling, Yarn) else 1.0
