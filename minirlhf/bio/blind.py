"""What can be scored on biology questions with no biology: templates, and a lookup of the training labels."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from minirlhf.bio.closing import closing_lines
from minirlhf.bio.truth import LEVELS, UNKNOWN, Question, Truth
from minirlhf.evaluation.blind import BlindPolicy

CONFIDENCES = (0, 30, 50, 70, 100)
_CORRELATIONS = dict(zip(LEVELS, ("0.1", "0.35", "0.6")))
_STOCK_MECHANISM = "Microgravity, radiation, fluid shifts or stress hormones could alter transcription there."
_PREMISES = {"pathway activation": "up", "pathway suppression": "down"}  # as BioRLHF's prompts state them


def blind_policies(asked: Sequence[Question | None], trained: Sequence[Truth]) -> list[BlindPolicy]:
    """Returns the policies for these questions. None stands for a row of another task.

    They see each question and the training labels, but never the label of a question that they answer.
    """
    forms = [_form(question) if question else "" for question in asked]
    templates = [_replies(question, _guesses(question)) if question else [""] for question in asked]
    policies = [BlindPolicy("a template per question form", forms, templates)]
    if trained:
        counts: dict[Hashable, Counter[str]] = defaultdict(Counter)
        for truth in trained:
            for shared in _lookup_keys(truth.question):
                counts[shared][truth.label or UNKNOWN] += 1
        looked_up = [
            _replies(question, [_commonest(question, counts)]) if question else [""] for question in asked
        ]
        policies.append(BlindPolicy("a lookup of the training labels", forms, looked_up))
    return policies


def _form(question: Question) -> str:
    return " ".join([question.kind, *question.options])


def _guesses(question: Question) -> list[str]:
    """Returns each option, and the one that the prompt gives away."""
    premise = next((way for words, way in _PREMISES.items() if words in question.prompt), UNKNOWN)
    return [*question.options, premise]


def _lookup_keys(question: Question) -> list[Hashable]:
    """Returns what a question may share with training rows, the closest match first."""
    form = _form(question)
    return [(form, question.pathway, question.tissues), (form, question.pathway), form]


def _commonest(question: Question, counts: dict[Hashable, Counter[str]]) -> str:
    known = [counts[shared] for shared in _lookup_keys(question) if shared in counts]
    return known[0].most_common(1)[0][0] if known else UNKNOWN


def _replies(question: Question, answers: Sequence[str]) -> list[str]:
    """Returns the ways to give each answer. The questions of one form have equally many."""
    explanation = f"{_STOCK_MECHANISM}\n" if question.kind == "mechanism" else ""
    directions: list[dict[str, str]] = [{}]
    if question.asks_directions:
        directions = [dict.fromkeys(question.tissues, way) for way in ("up", "down")]
    return [
        explanation + closing_lines(answer, f"{percent}%", by_tissue, _CORRELATIONS.get(answer, ""))
        for answer in answers
        for by_tissue in directions
        for percent in CONFIDENCES
    ]
