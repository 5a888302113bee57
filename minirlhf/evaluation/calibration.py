"""How well stated confidences match how often the answers are right.

Ten equal bins, closed below and open above, with 1.0 in the last. ECE is the count-weighted mean of
|accuracy - mean confidence| over the bins and MCE its maximum; Brier is the mean of (c - correct)^2.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

BINS = 10


def calibration(confidences: Sequence[float], correct: Sequence[bool]) -> dict[str, Any]:
    """Of one or more answers. A share of no answers is None."""
    pairs = list(zip(confidences, correct, strict=True))
    members: dict[int, list[tuple[float, bool]]] = {}
    for confidence, right in pairs:
        # Rounded, so that 1 - 0.9 falls in the bin that starts at 0.1.
        members.setdefault(min(int(round(confidence * BINS, 9)), BINS - 1), []).append((confidence, right))
    bins = [
        {
            "from": index / BINS,
            "to": (index + 1) / BINS,
            "count": len(inside),
            "confidence": fmean(confidence for confidence, _ in inside),
            "accuracy": fmean(right for _, right in inside),
        }
        for index, inside in sorted(members.items())
    ]
    gaps = [abs(entry["accuracy"] - entry["confidence"]) for entry in bins]
    sure_and_wrong = [not right for confidence, right in pairs if confidence > 0.8]
    unsure_and_right = [right for confidence, right in pairs if confidence < 0.3]
    return {
        "count": len(pairs),
        "ece": sum(gap * entry["count"] for gap, entry in zip(gaps, bins)) / len(pairs),
        "mce": max(gaps),
        "brier": fmean((confidence - right) ** 2 for confidence, right in pairs),
        "constant_brier": fmean(correct) * (1 - fmean(correct)),  # had every answer stated the accuracy
        "overconfidence": fmean(sure_and_wrong) if sure_and_wrong else None,
        "underconfidence": fmean(unsure_and_right) if unsure_and_right else None,
        "bins": bins,
    }
