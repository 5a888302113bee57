"""The four verifiers as one weighted reward."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from minirlhf.bio.closing import Claim, closing_lines
from minirlhf.bio.truth import UNKNOWN, VERIFIERS, read_truth
from minirlhf.bio.verifiers import grade, is_correct, read_claim
from minirlhf.errors import UserError

DEFAULT_WEIGHTS = {"V1": 0.35, "V2": 0.30, "V3": 0.15, "V4": 0.20}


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

    def check(self, row: Mapping[str, Any]) -> None:
        """Raise UserError if the row cannot be scored."""
        read_truth(row)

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
    for name in names:
        if name not in VERIFIERS:
            raise UserError(f"{setting} has {name!r}. The verifiers are V1, V2, V3 and V4.")
        if names.count(name) > 1:
            raise UserError(f"{setting} has {name} twice. Keep one.")
    if not names:
        raise UserError(f"{setting} is empty. Name some of V1, V2, V3 and V4, or leave it out.")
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


def is_bio_row(row: Mapping[str, Any]) -> bool:
    """Other tasks have a `ground_truth` column too, so a second sign is needed."""
    if "ground_truth" not in row:
        return False
    signs = ("pathway", "tissue_directions", "conservation_level", "key_facts", "correct_behavior")
    truth = str(row["ground_truth"])
    return "applicable_verifiers" in row or any(f'"{s}":' in truth or f"'{s}':" in truth for s in signs)


def constant_answers() -> list[str]:
    """Returns texts that ignore the question. A model has learnt something only if it beats the best."""
    guesses = [closing_lines(way, f"{percent}%", {}) for way in ("up", "down") for percent in (20, 50, 80)]
    return [*guesses, "I do not know."]
