"""Direct preference optimisation (Rafailov et al., 2023).

    gain   = log p(answer) - log p_reference(answer)
    margin = beta (gain of the chosen answer - gain of the rejected one)
    loss   = -log sigmoid(margin)

A pair's prompt is computed once for both answers, and its reference log-probs once for the run.
"""

if __name__ == "__main__":  # first, so that a signal during the slow import of torch is a clean stop too
    from minirlhf.__main__ import main as command

    command("dpo")

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from minirlhf.config import DPOConfig
from minirlhf.config.loading import load_config
from minirlhf.data.examples import Pair
from minirlhf.jobs.job import Job, Rows, load_job
from minirlhf.policy import Policy, Sample
from minirlhf.run import OnLog, Run
from minirlhf.run.machine import whole_machine
from minirlhf.seeds import derive_seed, step_rows

__all__ = ["DPOConfig", "train"]

USAGE = """usage: minirlhf dpo config.yaml [key=value ...]
       minirlhf dpo --model NAME [--adapter DIR] --dataset FILE --output DIR [--epochs N]"""

Preference = tuple[Sample, Sample]  # the chosen answer, and the rejected one


def train(
    config: DPOConfig,
    rows: Rows | None = None,
    *,
    eval_rows: Rows | None = None,
    on_log: OnLog | None = None,
    restart: bool = False,
) -> Path:
    """Trains, or resumes, and returns the adapter's folder."""
    job = load_job(config, rows, eval_rows=eval_rows, hardware=whole_machine(config), restart=restart)
    with Run(job, on_log=on_log, restart=restart) as run:
        for step in run.steps(lambda: evaluate(run, job, config)):  # logs and checkpoints come between steps
            indices = step_rows(len(job.train), run.sizes.step, job.config.order_seed, step)
            pairs = with_reference(run, [job.train[index] for index in indices])
            run.policy.forward_backward(pairs, partial(step_loss, run.policy, config, pairs))
            run.log(run.policy.optim_step(run.learning_rate))
    return run.folder


def step_loss(
    policy: Policy, config: DPOConfig, step: list[Preference], samples: list[Sample], logprobs: list[Tensor]
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns these pairs' share of the loss of all of `step`'s, and their share of its metrics."""
    totals = sums(logprobs).view(-1, 2)  # [pairs, 2]: chosen, rejected
    gains = totals - policy.tensor([sample.info["reference"] for sample in samples]).view(-1, 2)
    lengths = policy.tensor([sample.length for sample in samples]).view(-1, 2)
    loss = dpo_loss(gains, lengths, config).sum() / len(step)
    if config.sft_weight:
        chosen_tokens = sum(chosen.length for chosen, _ in step)
        loss = loss - config.sft_weight * totals[:, 0].sum() / chosen_tokens

    chosen, rejected = (config.beta * gains.detach()).unbind(-1)
    metrics = {
        "margin": chosen - rejected,
        "accuracy": (chosen > rejected).float(),
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
    }
    return loss, {name: values.sum() / len(step) for name, values in metrics.items()}


def dpo_loss(gains: Tensor, lengths: Tensor, config: DPOConfig) -> Tensor:
    """Returns each pair's loss. gains, lengths: [pairs, 2], of the chosen and the rejected answer."""
    if config.loss_type == "ipo":  # Azar et al., 2023; by the token, as in TRL
        chosen, rejected = (gains / lengths).unbind(-1)
        return (chosen - rejected - 1 / (2 * config.beta)).square()
    chosen, rejected = gains.unbind(-1)
    margin = config.beta * (chosen - rejected)
    if config.loss_type == "hinge":  # SLiC (Zhao et al., 2023)
        return F.relu(1 - margin)
    smoothing = config.label_smoothing  # conservative DPO (Mitchell, 2023)
    return -(1 - smoothing) * F.logsigmoid(margin) - smoothing * F.logsigmoid(-margin)


def sums(logprobs: list[Tensor]) -> Tensor:
    """Returns each answer's log-prob. It adds in fp64, since a long sum loses digits in fp32."""
    return torch.stack([own.sum(dtype=torch.float64) for own in logprobs]).float()


def with_reference(run: Run, rows: Sequence[Pair]) -> list[Preference]:
    """Returns the pairs with the reference's log-prob of each answer. Checkpoints keep those seen so far."""
    known = run.state.setdefault("reference", {})
    keyed = [(key_of(row), as_samples(row)) for row in sorted(rows, key=lambda row: row.prompt)]
    if unseen := {key: pair for key, pair in keyed if key not in known}:
        totals = sums(run.policy.logprobs(list(unseen.values()), reference=True))
        known.update(zip(unseen, totals.view(-1, 2).tolist()))
    for key, pair in keyed:
        for sample, total in zip(pair, known[key]):
            sample.info["reference"] = total
    return [pair for _, pair in keyed]


def evaluate(run: Run, job: Job[Pair], config: DPOConfig) -> dict[str, float]:
    if not job.held_out:
        return {}
    pairs = with_reference(run, job.held_out)
    samples = [sample for pair in pairs for sample in pair]
    loss, metrics = step_loss(run.policy, config, pairs, samples, run.policy.logprobs(pairs))
    return {name: value.item() for name, value in {"loss": loss, **metrics}.items()}


def as_samples(pair: Pair) -> Preference:
    cut = len(pair.chosen)
    chosen = Sample(pair.prompt, pair.chosen, mask=pair.scored and pair.scored[:cut], where=pair.row.where)
    rejected = Sample(
        pair.prompt, pair.rejected, mask=pair.scored and pair.scored[cut:], where=pair.row.where
    )
    return chosen, rejected


def key_of(pair: Pair) -> str:
    return (
        f"{derive_seed(pair.prompt, pair.chosen, pair.rejected, *([pair.scored] if pair.scored else [])):x}"
    )


def main(argv: Sequence[str]) -> None:
    train(load_config(DPOConfig, argv, usage=USAGE))
