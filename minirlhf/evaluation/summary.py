"""Sums up scored completions, for an evaluation and for a training log."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any

from minirlhf.data.examples import Prompt
from minirlhf.data.tokenizer import Tokenizer
from minirlhf.evaluation.blind import BlindPlayer
from minirlhf.evaluation.calibration import calibration
from minirlhf.rewards.combined import Rewards
from minirlhf.rewards.score import Score

MAX_CLASSES = 20  # with more labels than this, answers are values rather than classes


def mean(values: Iterable[float | None]) -> float | None:
    """None means "does not apply", so it is left out."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def given_answer(text: str, score: Score) -> str:
    """Returns the claim where a reward reads one out, else the text. Empty if there is no answer."""
    return (score.answer or "") if score.label is not None else " ".join(text.split())


def summarise(texts: Sequence[str], scores: Sequence[Score], group: int = 1) -> dict[str, Any]:
    """Returns the figures of `group` completions a question. Those that do not apply are None."""
    names = dict.fromkeys(name for score in scores for name in score.parts)
    by_label: dict[str, list[bool]] = {}
    for score in scores:
        if score.label is not None:  # with no verdict it is wrong: left out, it would raise the figure
            by_label.setdefault(score.label, []).append(bool(score.correct))
    # Resampling cannot vary a class of one question, so such classes would give an interval of no width.
    sizes = [len(verdicts) // group for verdicts in by_label.values()]
    are_classes = 2 <= len(by_label) <= MAX_CLASSES and 2 * sizes.count(1) < sum(sizes)
    stated = [(s.confidence, s.correct) for s in scores if s.brier is not None]
    answer, count = Counter(map(given_answer, texts, scores)).most_common(1)[0]
    return {
        "reward": mean(score.reward for score in scores),
        "rewards": {name: mean(score.parts.get(name) for score in scores) for name in names},
        "accuracy": mean(score.correct for score in scores),
        "balanced_accuracy": mean(map(fmean, by_label.values())) if are_classes else None,
        "calibration": calibration(*zip(*stated)) if stated else None,
        "commonest_answer": answer,
        "commonest_answer_share": count / len(scores),
    }


def flatten(figures: dict[str, Any]) -> dict[str, float]:
    """Returns the scores that apply and are better when higher, each under one name."""
    flat = {"reward": figures["reward"]}
    flat |= {f"rewards/{name}": value for name, value in figures["rewards"].items()}
    flat |= {key: figures[key] for key in ("accuracy", "balanced_accuracy")}
    return {key: value for key, value in flat.items() if value is not None}


def training_metrics(texts: Sequence[str], scores: Sequence[Score]) -> dict[str, float]:
    """Returns the `eval_*` keys of a training log. One that does not apply is absent."""
    if not scores:
        return {}
    summary = summarise(texts, scores)
    logged = dict.fromkeys(name for score in scores for name in score.metrics)
    figures = {name: mean(score.metrics.get(name) for score in scores) for name in logged}
    figures |= flatten(summary) | {"commonest_answer_share": summary["commonest_answer_share"]}
    if summary["calibration"]:
        figures |= {key: summary["calibration"][key] for key in ("ece", "mce", "brier")}
        figures["confidence_stated"] = summary["calibration"]["count"] / len(scores)
    return {f"eval_{key}": value for key, value in figures.items() if value is not None}


def best_constant(
    rewards: Rewards,
    prompts: Sequence[Prompt],
    texts: Sequence[str],
    tokenizer: Tokenizer,
    poll: Callable[[], None] = lambda: None,
) -> tuple[str, float]:
    """Returns the constant answer with the highest mean reward, and that reward; ("", 0) if none has one."""
    tried = BlindPlayer(rewards, prompts, tokenizer, poll).constants(texts)
    means = {one.text or "": mean(score.reward for score in one.scores) for one in tried}
    known = [(text, value) for text, value in means.items() if value is not None]
    return max(known, key=lambda pair: pair[1], default=("", 0.0))
