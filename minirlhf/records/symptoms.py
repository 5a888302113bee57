"""What looks wrong in a run's curves, each with what to try."""

from collections.abc import Iterator

from minirlhf.records.history import Curves, Trend, trend


def symptoms(curves: Curves) -> Iterator[str]:
    trends = {key: trend([*curve.values()]) for key, curve in curves.items()}
    if "reward" in trends:
        yield from _of_rewards(curves, trends)
    elif "loss" in trends and trends["loss"].direction > 0:
        yield "The loss rose from {:.3g} to {:.3g}. Lower learning_rate.".format(*trends["loss"])
    for key, (first, last, _) in trends.items():
        yield from _of_answers(key, first, last)
    for key, sign in (("eval_reward", 1), ("eval_loss", -1)):
        if curve := curves.get(key):
            step, best = max(curve.items(), key=lambda point: sign * point[1])
            if sign * (best - (last := curve[max(curve)])) > 0.1 * abs(best):
                yield (
                    f"The held-out {key.removeprefix('eval_')} was best at step {step}, with {best:.3g}, and "
                    f"is {last:.3g} at step {max(curve)}. best/ holds that adapter."
                )
    if skipped := sum(curves.get("skipped", {}).values()):
        yield f"{skipped:.0f} step(s) were skipped, as their loss or gradient was not finite."
    for step in curves.get("code_changed", ()):
        yield f"A function was changed before step {step}, so the figures on its two sides may not compare."


def _of_answers(key: str, first: float, last: float) -> Iterator[str]:
    span = f"from {first:.3g} to {last:.3g}"
    if key == "truncated" and last > 0.25:
        yield f"{last:.0%} of the late answers are cut off. Raise max_completion_length, or reward an ending."
    if key == "equal_groups" and last > 0.8:
        yield (
            f"In {last:.0%} of the late groups all rewards are equal, which teaches nothing. If the answers "
            "are right, use harder prompts; if not, give partial credit or run SFT first."
        )
    if key == "entropy" and last < first / 5:
        yield f"Entropy collapsed {span}, so little is explored. If unsolved, lower learning_rate."
    if key == "entropy" and last > max(2 * first, 2):
        yield f"Entropy grew {span}, so the text may be falling apart. Lower learning_rate."
    if key == "kl" and last > 1:
        yield f"The KL to the reference is {last:.3g} a token. Lower learning_rate, or raise beta."
    if key == "completion_length" and not first / 3 < last < first * 3:
        yield f"Answers went from {first:.0f} to {last:.0f} tokens. Check that length alone earns no reward."


def _of_rewards(curves: Curves, trends: dict[str, Trend]) -> Iterator[str]:
    total = trends["reward"]
    rose = f" while the total rose from {total.first:.3g} to {total.last:.3g}" * (total.last > total.first)
    parts = {key.removeprefix("rewards/"): key for key in curves if key.startswith("rewards/")}
    for name, key in parts.items():
        first, last, direction = trends[key]
        if max(abs(first), abs(last)) <= 0.01 * abs(total.last):
            yield f"The reward {name} stayed at 0{rose}. Unless it is a penalty, hardly an answer earns it."
        elif total.direction > 0 and direction < 0:
            yield f"The reward {name} fell from {first:.3g} to {last:.3g}{rose}. Check reward_weights."
        elif total.direction > 0 and direction == 0 and parts.keys() - {name} and 0 <= last < 0.5:
            yield f"The reward {name} stayed near {last:.2g}{rose}, so the gain comes from the others."
    held_out = [*curves.get("eval_reward", {}).values()]
    if total.direction > 0 and held_out[1:] and held_out[-1] <= held_out[0]:
        yield "The reward rose on the training prompts, but not on the held-out ones. Use more prompts."
    blind = curves.get("eval_best_constant_reward", {})
    if held_out[1:] and blind and held_out[-1] <= (constant := blind[max(blind)]):
        yield f"A constant answer earns {constant:.3g} on the held-out prompts, and the model no more."
