"""The defaults that follow from the model and the group. docs/benchmarks.md has the measurements."""

import math

RATE_CONSTANT = 400
NARROWEST = 256  # only toy models are narrower, and their rate would have no bound
LATER_STAGE = 1 / 4  # of the rate, from an adapter or from a model that was trained here
LEAST_PROMPTS, LEAST_COMPLETIONS = 8, 64  # in a step
FAR_OFF = 10  # times the usual learning rate, or a tenth of it


def usual_rate(width: int, alpha: float, share_of_step: float = 1.0, is_later_stage: bool = False) -> float:
    """Returns the learning rate for LoRA in GRPO and DPO:  400 / (alpha x the model's width ^ 1.5).

    An Adam step moves each of B's r columns by about the rate, and LoRA scales their sum by alpha / r. So
    the output moves with alpha, whatever the rank. The width's power joins what small models were measured
    to need with what the field uses for large ones.

    A step that has only a share of the usual completions has a noisier gradient, and gets a lower rate.
    So does a later stage: at the full rate, its first steps undo what the earlier one has taught.
    """
    rate = RATE_CONSTANT / (alpha * max(width, NARROWEST) ** 1.5)
    rate *= math.sqrt(share_of_step) * (LATER_STAGE if is_later_stage else 1)
    return float(f"{rate:.2g}")


def usual_completions(group_size: int) -> int:
    """Returns the completions in a step. A decode step reads all the weights, however few rows it serves."""
    return group_size * max(LEAST_PROMPTS, math.ceil(LEAST_COMPLETIONS / group_size))
