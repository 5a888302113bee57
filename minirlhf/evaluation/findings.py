"""What the figures amount to, in words: the verdict that opens a report, and the flags that follow it."""

from collections.abc import Iterator, Mapping
from typing import Any

from minirlhf.evaluation.statistics import ROUNDING

BASE = "base"
CONSTANT = "constant"  # stands for the best constant answer where a model's name would
BLIND = "best blind"  # likewise for the best blind policy, which may be a constant answer
RESERVED = (BASE, CONSTANT, BLIND)
Results = Mapping[str, Any]

_AGAINST_MODEL = {
    "higher": "improves on",
    "lower": "is worse than",
    "unclear": "does not clearly differ from",
}
_AGAINST_BLIND = {"higher": "beats", "lower": "loses to", "unclear": "does not clearly beat"}
_COUNTED = {"unreadable": "No readable answer", "cut_off": "Cut off", "unscored": "No reward applies"}


def title(key: str) -> str:
    """Returns a key of results.json as a heading."""
    return key.replace("rewards/", "reward: ", 1) if "/" in key else key.replace("_", " ")


def floor_of(results: Results) -> str:
    """Returns the name under which the differences hold the best blind policy."""
    return BLIND if results["blind_policies"] else CONSTANT


def verdict(results: Results) -> str:
    """Returns a line on each adapter that no other was trained from, and one on what went unanswered."""
    models = results["models"]
    starts = {figures["started_from"] for figures in models.values()}
    last = [name for name in models if name not in (BASE, *starts)] or list(models)
    lines = [" ".join(_findings(results, name)) for name in last]
    return "\n".join(filter(None, [*lines, " ".join(_omissions(results))]))


def _findings(results: Results, name: str) -> Iterator[str]:
    figures, key = results["models"][name], results["main_figure"]
    if figures[key] is None:
        yield f"No reward applies to any completion of {name}."
        return
    against = figures["started_from"] or BASE
    if not (main := _difference(results, name, against, key)):
        yield f"{name} scores {figures[key]:.3f} in {title(key)}."
    else:
        yield f"{name} {_against_model(results, main)}."
        reward = _difference(results, name, against, "reward")
        if reward and reward["reading"] not in (main["reading"], "unclear"):
            yield f"It {_against_model(results, reward)}."
        if not figures["started_from"]:
            yield "It was trained from another adapter, which is not among these."

    controls = []
    if gap := _difference(results, name, floor_of(results), key):
        blind = f"the best blind policy, at {results['blind'][key]['value']:.3f}"
        controls.append(f"{_AGAINST_BLIND[gap['reading']]} {blind} ({_gap(gap)})")
    if swap := figures.get("swapped"):
        use = "uses" if swap["uses_them"] else "shows no clear use of"
        controls.append(f"{use} its {swap['what']}: given another row's, it scores {swap['value']:.3f}")
    if controls:
        yield f"It {', and '.join(controls)}."


def _omissions(results: Results) -> Iterator[str]:
    """A gain may be no more than the learning of a format or a length, so these stand beside it."""
    if left_out := results.get("left_out"):
        yield f"{left_out} prompts were trained on, and are left out."
    counts = {name: figures["counts"] for name, figures in results["models"].items()}
    for key, words in _COUNTED.items():
        if any(own[key] for own in counts.values()):
            listed = ", ".join(f"{name} {own[key]}" for name, own in counts.items())
            yield f"{words}: {listed} of {next(iter(counts.values()))['completions']}."


def _difference(results: Results, model: str, against: str, key: str) -> Results | None:
    wanted = (model, against, key)
    found = (e for e in results["differences"] if (e["model"], e["against"], e["figure"]) == wanted)
    return next(found, None)


def _against_model(results: Results, entry: Results) -> str:
    key, against = entry["figure"], entry["against"]
    after, before = (results["models"][name][key] for name in (entry["model"], against))
    values = f"{after:.3f} against {before:.3f} ({_gap(entry)})"
    return f"{_AGAINST_MODEL[entry['reading']]} {against} in {title(key)}: {values}"


def _gap(entry: Results) -> str:
    if entry["interval"] is None:
        return f"{entry['difference']:+.3f}, on too few questions to tell"
    low, high = entry["interval"]
    rests_on_few = entry["reading"] == "unclear" and (low > ROUNDING or high < -ROUNDING)
    doubt = ", but a permutation test cannot rule out chance" if rests_on_few else ""
    return f"{entry['difference']:+.3f}, 95% interval {low:+.3f} to {high:+.3f}{doubt}"


def flags(results: Results) -> Iterator[str]:
    """Yields the reasons to distrust the scores. The base is expected to do badly, so its own come last."""
    for name in sorted(results["models"], key=lambda name: name == BASE):
        figures = results["models"][name]
        # One answer overall says it all; otherwise a model may still have one for a kind of question.
        scopes = {f" to {kind} questions": scope for kind, scope in results["by_kind"].items()}
        for where, scope in ({"": results} if figures["one_answer"] else scopes).items():
            if one := scope["models"][name]["one_answer"]:
                often = f"in {one['count']} of {one['of']} answers"
                yield f"{name} gives one answer{where}: {one['answer'][:80]!r}, {often}."

        blind = results["blind"].get("reward")
        if blind and figures["reward"] is not None and figures["reward"] <= blind["value"] + ROUNDING:
            yield f"{name} scores no higher than a blind policy: {blind['policy'][:100]}."
        if (swap := figures.get("swapped")) and not swap["uses_them"]:
            yield (
                f"{name} may ignore its {swap['what']}: given another row's, its {title(swap['figure'])} is "
                f"{swap['value']:.3f} against {figures[swap['figure']]:.3f}, and "
                f"{swap['answers_changed']:.0%} of its answers change."
            )
        if (share := figures["truncated"]) > 0.5:
            yield f"{share:.0%} of {name}'s completions were cut off. Raise max_completion_length."
