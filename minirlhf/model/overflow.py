"""What the trainer does about numbers that are not finite: in fp16 it scales the loss, else it skips."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from minirlhf.errors import UserError, warn

if TYPE_CHECKING:
    from minirlhf.model.trainer import Backward, Trainer

FP16_SCALE = 2.0**14
SCALE_GROWTH_STEPS = 200


def scaled(trainer: "Trainer", step: int, backward_at: Callable[[float], "Backward"]) -> "Backward":
    """Runs the backward pass in fp16, and again at a lower loss scale while its gradient overflows."""
    assert trainer.loss_scale is not None
    grows = (step + 1) % SCALE_GROWTH_STEPS == 0
    scale = trainer.trial_scale or min(trainer.loss_scale * (2 if grows else 1), FP16_SCALE)
    while True:
        backward = backward_at(scale)
        trainer.adapter.gradient /= scale
        is_finite = all(trainer.processes.gather(math.isfinite(trainer.gradient_norm())))
        if is_finite or scale <= 1 or not math.isfinite(trainer.summed(backward)["loss"]):
            trainer.trial_scale = scale
            return backward
        scale /= 4


def report_skip(trainer: "Trainer", what: str, pending: list["Backward"]) -> None:
    """Names the rows of a step that is skipped. Too many such steps in a row end the run."""
    mine = [row for backward in pending for row in _suspects(backward)]
    rows = list(dict.fromkeys(row for part in trainer.processes.gather(mine) for row in part))
    places = f" on {', '.join(rows[:16])}{' and more' * (len(rows) > 16)}" if rows else ""
    if trainer.skips >= trainer.most_skips:
        raise UserError(
            f"the {what} is not finite{places}, for the {trainer.skips} latest steps. The weights are "
            "unharmed. Check those rows and their rewards; resume with bf16: false; or start a run with "
            "a lower learning_rate from an earlier checkpoint, as its sft_model_path."
        )
    warn(f"the {what} is not finite{places}, so this step is skipped.")


def _suspects(backward: "Backward") -> list[str]:
    """Returns the rows whose log-probs are not finite; or else those of each such micro-batch; or all."""
    scored = backward.logprobs()
    by_logprobs = [sample for sample, own in scored.items() if not own.isfinite().all()]
    by_loss = [s for batch, _, metrics in backward.batches if not metrics["loss"].isfinite() for s in batch]
    return [sample.where for sample in by_logprobs or by_loss or scored if sample.where]
