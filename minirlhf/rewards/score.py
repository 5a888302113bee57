"""What the rewards say about one completion."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Score:
    reward: float | None  # the weighted sum of the functions that apply; None if none does
    parts: dict[str, float | None] = field(default_factory=dict)  # by function, before weighting
    reasons: dict[str, str] = field(default_factory=dict)
    confidence: float | None = None  # the stated chance that the answer is right
    correct: bool | None = None  # None if no function judges that
    answer: str | None = None  # what the completion claims, in the terms of `label`
    label: str | None = None  # the right answer
    kind: str | None = None  # the type of question
    metrics: dict[str, float] = field(default_factory=dict)  # what functions gave to `log_metric`
    judged_by: str | None = None  # the function that `correct` comes from

    @property
    def brier(self) -> float | None:
        """The squared error of the confidence, where there is one and a verdict."""
        if self.confidence is None or self.correct is None:
            return None
        return (self.confidence - self.correct) ** 2
