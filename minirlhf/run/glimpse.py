"""Shows a little of what the model writes, while it trains."""

from minirlhf.errors import notice
from minirlhf.pages.text import brief
from minirlhf.policy import Sample


def show_group(group: list[Sample]) -> None:
    """Prints a prompt with its best and its worst completion, each as a literal on one line."""
    ranked = sorted(group, key=lambda sample: sample.info["reward"] or 0.0)
    asked = ranked[0].info["prompt"].prompt
    lines = [f"prompt: {brief(asked if isinstance(asked, str) else str(asked[-1]['content']), 200)!r}"]
    shown = {"best": ranked[-1], "worst": ranked[0]} if len(group) > 1 else {"sample": group[0]}
    for label, sample in shown.items():
        scores = sample.info["score"].parts
        parts = [f"{name} {value:.3g}" for name, value in scores.items() if value is not None]
        text = sample.episode.transcript.summary() if sample.episode else sample.text
        lines.append(f"  {label} ({', '.join(parts)}): {brief(text, 200)!r}")
    notice("\n".join(lines))
