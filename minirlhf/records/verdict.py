"""Says what a run did to its reward, from its curves, and why if that did not move."""

from statistics import fmean

from minirlhf.records.history import Curves, trend

ENOUGH_STEPS = 8  # at the usual learning rate; the measured tasks had all moved by then


def reward_verdict(curves: Curves, usual_rate: float | None = None) -> str | None:
    """Returns a sentence or two, or None for a run with no reward. `usual_rate` is its model's default."""
    if "reward" not in curves:
        return None
    first, last, direction = trend([*curves["reward"].values()])
    span = f"from {first:.3g} to {last:.3g}"
    if (held_out := [*curves.get("eval_reward", {}).values()])[1:]:
        span += f", and on held-out prompts from {held_out[0]:.3g} to {held_out[-1]:.3g}"
    if direction > 0:
        return f"The reward rose {span}."
    if direction < 0:
        return f"The reward fell {span}. Lower learning_rate, and read completions.jsonl."
    return f"The reward did not clearly move: {span}. {_likeliest_cause(curves, usual_rate)}"


def _likeliest_cause(curves: Curves, usual_rate: float | None) -> str:
    def mean(key: str) -> float:
        return fmean(curves[key].values()) if key in curves else 0.0

    steps = max(curves["reward"])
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
        few = f"{steps} step{'s' * (steps > 1)}"
        return f"A policy hardly changes in {few}, or noise hides that it has. Raise num_epochs or max_steps."
    if "equal_groups" not in curves:  # it does not learn from groups, so the reward may only measure
        return "Read completions.jsonl, and check that what is taught would earn the reward."
    return (
        "The rewards differ within groups, so they may be noise: read completions.jsonl. If they are sound, "
        "raise batch_size or num_epochs."
    )
