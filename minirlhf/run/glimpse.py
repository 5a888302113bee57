"""Shows a little of what the model writes, while it trains."""

from minirlhf.errors import notice
from minirlhf.policy import Sample


def show_group(group: list[Sample]) -> None:
    """Prints a prompt with its best and its worst completion."""
    ranked = sorted(group, key=lambda sample: sample.info["reward"] or 0.0)
    asked = ranked[0].info["prompt"].prompt
    lines = [f"prompt: {_brief(asked if isinstance(asked, str) else asked[-1]['content'])}"]
    shown = {"best": ranked[-1], "worst": ranked[0]} if len(group) > 1 else {"sample": group[0]}
    for label, sample in shown.items():
        scores = sample.info["score"].parts
        parts = [f"{name} {value:.3g}" for name, value in scores.items() if value is not None]
        text = sample.episode.transcript.summary() if sample.episode else sample.text
        lines.append(f"  {label} ({', '.join(parts)}): {_brief(text)}")
    notice("\n".join(lines))


def _brief(text: object) -> str:
    """As a literal, so that a model's escape codes never reach the terminal."""
    return repr(str(text)[:200] + "..." * (len(str(text)) > 200))
