"""Says what a run did to its reward, from the lines of its metrics.jsonl, and why if that did not move."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any

Line = Mapping[str, Any]
CLEAR = 2.5  # standard errors
ENOUGH_STEPS = 8  # at the usual learning rate; the measured tasks had all moved by then


def reward_verdict(lines: Sequence[Line], usual_rate: float | None = None) -> str | None:
    """Returns a sentence or two, or None for a run with no reward. `usual_rate` is its model's default."""
    rewarded = [line for line in lines if line.get("reward") is not None]
    if not rewarded:
        return None
    rewards = [line["reward"] for line in rewarded]
    window = max(1, len(rewards) // 5)
    first, last = fmean(rewards[:window]), fmean(rewards[-window:])
    # The noise comes from neighbouring lines' differences, which a trend hardly adds to.
    squares = [(after - before) ** 2 for before, after in pairwise(rewards)]
    standard_error = math.sqrt(fmean(squares) / window) if squares else math.inf
    span = f"from {first:.3g} to {last:.3g}{_held_out(lines)}"
    if last - first > CLEAR * standard_error:
        return f"The reward rose {span}."
    if first - last > CLEAR * standard_error:
        return f"The reward fell {span}. Lower learning_rate, and read completions.jsonl."
    return f"The reward did not clearly move: {span}. {_likeliest_cause(rewarded, usual_rate)}"


def _held_out(lines: Sequence[Line]) -> str:
    scores = [line["eval_reward"] for line in lines if line.get("eval_reward") is not None]
    return f", and on held-out prompts from {scores[0]:.3g} to {scores[-1]:.3g}" if scores[1:] else ""


def _likeliest_cause(lines: Sequence[Line], usual_rate: float | None) -> str:
    def mean(key: str) -> float:
        return fmean([line[key] for line in lines if line.get(key) is not None] or [0.0])

    steps = lines[-1]["step"]
    if mean("equal_groups") > 0.9 and mean("truncated") <= 0.5:
        return (
            f"In {mean('equal_groups'):.0%} of the groups all rewards were equal, which teaches nothing. "
            "If the answers are wrong, raise num_generations, give partial credit or run SFT first; if they "
            "are right, use harder prompts."
        )
    if usual_rate and mean("learning_rate") < usual_rate / 10:
        return (
            f"The policy hardly changed: learning_rate averaged {mean('learning_rate'):.2g}, where "
            f"{usual_rate:.2g} suits this model and adapter. Raise learning_rate, or leave it unset."
        )
    if mean("truncated") > 0.5:
        return f"{mean('truncated'):.0%} of the answers were cut off. Raise max_completion_length."
    if steps < 2 * ENOUGH_STEPS:
        return f"The policy hardly changed in {steps} step{'s' * (steps > 1)}. Raise num_epochs or max_steps."
    return (
        "The rewards differ within groups, so they may be noise: read completions.jsonl. If they are sound, "
        "raise batch_size or num_epochs."
    )
