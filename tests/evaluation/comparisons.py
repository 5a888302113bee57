"""Comparisons of made-up answers, with no model."""

from minirlhf.config import EvalConfig
from minirlhf.evaluation.blind import BlindAnswers
from minirlhf.evaluation.findings import flags, verdict
from minirlhf.evaluation.results import Answers, Comparison
from minirlhf.rewards.score import Score


def judged(answers, labels, kinds=None, confidence=None):
    return [
        Score(
            float(answer == label),
            {"match": float(answer == label)},
            {"match": f"said {answer}"},
            confidence,
            correct=answer == label,
            judged_by="match",
            answer=answer,
            label=label,
            kind=kind,
        )
        for answer, label, kind in zip(answers, labels, kinds or [None] * len(labels), strict=True)
    ]


def answers_of(scores, truncated=False, **more):
    """A completion's text is its answer."""
    texts = [score.answer or f"text {index}" for index, score in enumerate(scores)]
    return Answers(texts, scores, [3] * len(scores), [truncated] * len(scores), **more)


def compare(models, constants=None, blind=(), **settings):
    """`models` maps a name to its scores or its Answers, and `constants` a text to its scores."""
    answers = {name: own if isinstance(own, Answers) else answers_of(own) for name, own in models.items()}
    constants = [BlindAnswers(f"always {text}", scores, text) for text, scores in (constants or {}).items()]
    return Comparison(EvalConfig(**settings), answers, [*constants, *blind])


def results_of(models, *others, starts=None, weight=1, **settings):
    """What results.json would hold. Every model is trained from the first, unless `starts` says otherwise."""
    first, *rest = models
    starts = dict.fromkeys(rest, first) | (starts or {})
    results = compare(models, *others, **settings).results(starts, {}, {"match": weight})
    results["settings"] = {"temperature": 0, "num_generations": 1, "reward_weights": {"match": weight}}
    return results | {"verdict": verdict(results), "flags": list(flags(results)), "run_differences": {}}
