"""Comparisons of made-up answers, with no model."""

from minirlhf.config import EvalConfig
from minirlhf.evaluation.results import Answers, Comparison
from minirlhf.rewards.score import Score


def judged(answers, labels, kinds=None, confidence=None):
    return [
        Score(
            float(answer == label),
            {"match": float(answer == label)},
            {"match": f"said {answer}"},
            confidence,
            answer == label,
            answer,
            label,
            kind,
        )
        for answer, label, kind in zip(answers, labels, kinds or [None] * len(labels), strict=True)
    ]


def compare(models, constants=None, truncated=False, **settings):
    """`models` and `constants` map a name to its scores. A completion's text is its answer."""
    answers = {
        name: Answers(
            [score.answer or f"text {index}" for index, score in enumerate(scores)],
            scores,
            [3] * len(scores),
            [truncated] * len(scores),
        )
        for name, scores in models.items()
    }
    return Comparison(EvalConfig(**settings), answers, constants or {})
