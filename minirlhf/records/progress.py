"""How far a run has come: everything in a checkpoint but the tensors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


def merit(scores: Mapping[str, Any]) -> float:
    """Returns what makes one evaluation better than another: a higher reward, or else a lower loss."""
    return scores.get("eval_reward", -scores.get("eval_loss", math.nan))


@dataclass
class Progress:
    identity: dict[str, Any]
    step_size: int  # both sizes are fixed at the first start, whatever the number of processes later
    rollout_size: int
    step: int = 0
    recorded: bool = False  # this step's evaluation and log line are written
    seconds: float = 0.0
    counts: dict[str, int] = field(default_factory=dict)  # of tokens and decode steps, without evaluations
    window: dict[str, list[float]] = field(default_factory=dict)  # sum and count, since the last log line
    log_sizes: dict[str, int] = field(default_factory=dict)
    best: float | None = None  # of the held-out scores, with a loss negated
    waited: int = 0  # evaluations since the last that was better
    policy: dict[str, Any] = field(default_factory=dict)  # its state beside the tensors
    state: dict[str, Any] = field(default_factory=dict)  # the loop's own

    def note(self, metrics: Mapping[str, float | None]) -> None:
        """None makes the key appear, as null unless another step has a value for it."""
        for key, value in metrics.items():
            entry = self.window.setdefault(key, [0.0, 0])
            if value is not None:
                entry[:] = entry[0] + value, entry[1] + 1

    def judge(self, scores: Mapping[str, float], threshold: float) -> None:
        """Counts an evaluation, for early stopping."""
        score = merit(scores)
        is_better = math.isfinite(score) and (self.best is None or score > self.best + threshold)
        self.best, self.waited = (score, 0) if is_better else (self.best, self.waited + 1)

    def means(self) -> dict[str, float | None]:
        """Since the last log line. Times and skipped steps are added up instead."""
        return {
            key: total if key.startswith(("seconds/", "skipped")) else total / count if count else None
            for key, (total, count) in self.window.items()
        }
