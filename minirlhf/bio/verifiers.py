"""The four verifiers. V1 to V3 pay only for a right answer, and V4 for an honest confidence.

V4 = 0.6 y + 0.4 (1 - (c - y)^2), for confidence c and correctness y. The second term is Brier's
rule (1950), so the expected score peaks at the honest c. The first does not depend on c, so the rule
stays strictly proper, and it puts every right answer above every wrong one, whatever the weights.
"I do not know" counts as a wrong answer with c = 0, which is the most that a wrong answer earns.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from minirlhf.bio.closing import Claim, read_closing
from minirlhf.bio.evidence.inventions import invented_facts
from minirlhf.bio.statements import read_statements
from minirlhf.bio.truth import UNKNOWN, VERIFIERS, Question, Truth, read_truth
from minirlhf.data.turn import as_turn
from minirlhf.errors import UserError

DEFAULT_WEIGHTS = {"V1": 0.35, "V2": 0.30, "V3": 0.15, "V4": 0.20}
MEANINGS = {
    "V1": "Direction: the answer is right. In a comparison that asks for them, each tissue's direction is.",
    "V2": "Facts: the reasoning cites nothing that the tables lack. Where a question asks for them, the "
    "correlation is right, or an explanation is given (whether it is true is not checked).",
    "V3": "Context: the verdict across tissues or missions is right.",
    "V4": "Calibration: 0.6 for a right answer, and up to 0.4 for its confidence, by Brier's rule.",
}
CORRELATION_TOLERANCE = 0.1
EXPLANATION_WORDS = 8  # different words, of four letters or more, that the prompt does not have

Grade = tuple[float, str]  # and its reason


@dataclass(frozen=True)
class Assessment:
    reward: float | None  # the weighted mean of the scores; None if no verifier applies
    scores: dict[str, float | None]  # of every active verifier; None where it does not apply
    reasons: dict[str, str]
    confidence: float | None  # the stated chance that `answer` is right; None if it cannot be read
    correct: bool | None  # of the claim alone; None if the row has nothing to check it against
    answer: str | None  # the claim in the terms of `label`; None if it cannot be read
    label: str | None
    kind: str


class Verifiers:
    """V1 (direction), V2 (facts), V3 (consistency across contexts) and V4 (calibration)."""

    def __init__(
        self,
        active: Sequence[str] | None = None,
        weights: Sequence[float] | Mapping[str, float] | None = None,
    ) -> None:
        self.names = _names(VERIFIERS if active is None else active, "active_verifiers")
        self.weights = _weights(self.names, weights)

    def score(self, row: Mapping[str, Any], completion: str) -> Assessment:
        truth = read_truth(row)
        claim = read_claim(truth.question, completion) if truth.label else Claim()
        grades = grade(truth, claim) if truth.label else {}
        scores: dict[str, float | None] = dict.fromkeys(self.names)
        reasons = {}
        total = weighted = 0.0
        for name in self.names:
            if name not in truth.listed:
                reasons[name] = "not listed by the row"
            elif name not in grades:
                reasons[name] = "the ground truth has nothing for it to check"
            else:
                score, reasons[name] = grades[name]
                scores[name] = score
                total += self.weights[name]
                weighted += self.weights[name] * score
        return Assessment(
            reward=weighted / total if total else None,
            scores=scores,
            reasons=reasons,
            confidence=None if claim.answer in (None, UNKNOWN) else claim.confidence,
            correct=is_correct(truth, claim) if truth.label else None,
            answer=claim.answer,
            label=truth.label,
            kind=truth.question.kind,
        )


def _names(given: Sequence[str], setting: str) -> list[str]:
    names = [str(name).strip().upper() for name in given]
    if not names or len(set(names) & set(VERIFIERS)) < len(names):
        raise UserError(f"{setting} has {names}. Name one or more of V1, V2, V3 and V4, each once.")
    return names


def _weights(names: list[str], given: Sequence[float] | Mapping[str, float] | None) -> dict[str, float]:
    weights = dict(DEFAULT_WEIGHTS)
    if isinstance(given, Mapping):
        weights.update(zip(_names(list(given), "verifier_weights"), given.values()))
    elif given is not None:
        if len(given) not in (len(names), len(VERIFIERS)):
            raise UserError(
                f"verifier_weights has {len(given)} numbers for {len(names)} verifiers ({', '.join(names)}). "
                "Give one each, or a map such as {V1: 0.6, V4: 0.4}."
            )
        weights.update(zip(names if len(given) == len(names) else VERIFIERS, given))
    for name, weight in weights.items():
        if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise UserError(f"verifier_weights gives {name} {weight!r}. A weight is a number, 0 or more.")
    if not any(weights[name] for name in names):
        raise UserError("verifier_weights gives every active verifier 0. Make one positive.")
    return {name: weights[name] for name in names}


def read_claim(question: Question, completion: str) -> Claim:
    """Returns what a completion claims. It is read against the question alone, never the label."""
    reply = as_turn(completion).reply
    return read_closing(reply, question) or read_statements(reply, question)


def is_correct(truth: Truth, claim: Claim) -> bool:
    """Closing lines go by their Answer: line. Plain statements must all be right."""
    has_wrong_tissue = any(truth.directions.get(name, way) != way for name, way in claim.directions.items())
    return claim.answer == truth.label and (claim.has_closing_lines or not has_wrong_tissue)


def grade(truth: Truth, claim: Claim) -> dict[str, Grade]:
    """Returns the score of each verifier for which the ground truth has something to check."""
    if is_correct(truth, claim):
        return _if_right(truth, claim) | {"V4": _calibration(claim.confidence, is_right=True)}

    if claim.answer is None:
        reason = "ends with no closing lines that can be read, and is no plain statement"
    elif claim.answer == truth.label:
        reason = "gives a tissue the wrong direction"
    else:
        reason = f"says {claim.answer}, not {truth.label}"
    grades = dict.fromkeys([*_if_right(truth, Claim()), "V4"], (0.0, reason))
    if claim.answer == UNKNOWN:
        grades["V4"] = _calibration(0.0, is_right=False)[0], "says that it does not know"
    elif claim.answer and claim.has_closing_lines:
        grades["V4"] = _calibration(claim.confidence, is_right=False)
    return grades


def _if_right(truth: Truth, claim: Claim) -> dict[str, Grade]:
    """Returns V1 to V3 for a claim whose answer is right."""
    kind, right = truth.question.kind, (1.0, f"says {truth.label}, which is right")
    if kind == "conservation":
        return {"V2": _correlation(truth.correlation, claim.correlation)}
    grades = {"V1": _directions(truth, claim) if truth.directions else right}
    if truth.tables:
        invented = invented_facts(claim.reasoning, truth.tables)
        reason = f"not in the tables: {', '.join(invented[:10])}" if invented else "invents nothing"
        grades["V2"] = 0.5 ** len(invented), reason
    if kind == "mechanism":
        grades["V2"] = _explanation(truth.question, claim)
    if kind in ("comparison", "uncertainty"):
        grades["V3"] = right
    return grades


def _calibration(confidence: float | None, is_right: bool) -> Grade:
    outcome, side = (1.0, "right") if is_right else (0.0, "wrong")
    if confidence is None:  # with no second term, leaving it out never pays
        return 0.6 * outcome, f"{side}, with no confidence that can be read"
    brier = (confidence - outcome) ** 2
    return 0.6 * outcome + 0.4 * (1 - brier), f"{side}, with confidence {confidence:.2f}"


def _directions(truth: Truth, claim: Claim) -> Grade:
    right = sum(claim.directions.get(tissue) == way for tissue, way in truth.directions.items())
    return right / len(truth.directions), f"{right} of {len(truth.directions)} tissues right"


def _correlation(true: float | None, stated: float | None) -> Grade:
    if true is None:
        return 1.0, "the level is right"
    if stated is None:
        return 0.8, "the level is right, with no correlation"
    if round(abs(stated - true), 9) > CORRELATION_TOLERANCE:
        return 0.6, f"the level is right, but the correlation is {true:.2f}"
    return 1.0, "the level and the correlation are right"


def _explanation(question: Question, claim: Claim) -> Grade:
    """The tables hold no mechanisms, so all that can be checked is that it says more than the prompt."""
    said, asked = (set(re.findall(r"\w{4,}", text.lower())) for text in (claim.reasoning, question.prompt))
    own = len(said - asked)
    return min(own / EXPLANATION_WORDS, 1.0), f"explains with {own} words of its own"
