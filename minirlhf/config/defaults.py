"""The defaults that follow from the model and the group. docs/benchmarks.md has the measurements."""

import math

RATE_CONSTANT = 7.4
LEAST_PROMPTS, LEAST_COMPLETIONS = 8, 64  # in a step
FAR_OFF = 10  # times the usual learning rate, or a tenth of it


def usual_rate(width: int, alpha: float) -> float:
    """Returns the learning rate for LoRA in GRPO and DPO:  7.4 / (alpha x the model's width).

    An Adam step moves each of B's r columns by about the rate, and LoRA scales their sum by alpha / r. So
    the output moves with alpha, whatever the rank. The width's part is fitted.
    """
    return float(f"{RATE_CONSTANT / (alpha * width):.2g}")


def usual_completions(group_size: int) -> int:
    """Returns the completions in a step. A decode step reads all the weights, however few rows it serves."""
    return group_size * max(LEAST_PROMPTS, math.ceil(LEAST_COMPLETIONS / group_size))
