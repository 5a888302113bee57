"""Supervised fine-tuning:  loss = the mean of -log p over a step's answer tokens.

Rows are packed end to end with no attention across them, and logits exist only where there is a loss.
"""

if __name__ == "__main__":  # first, so that a signal during the slow import of torch is a clean stop too
    from minirlhf.__main__ import main as command

    command("sft")

from collections.abc import Sequence
from pathlib import Path

import torch

from minirlhf.config import SFTConfig
from minirlhf.config.loading import load_config
from minirlhf.data.examples import Example
from minirlhf.data.image_tokens import shared_lengths
from minirlhf.jobs.job import Job, Rows, load_job
from minirlhf.policy import Policy, Sample
from minirlhf.run import OnLog, Run
from minirlhf.run.machine import whole_machine
from minirlhf.seeds import step_rows

__all__ = ["SFTConfig", "train"]

USAGE = """usage: minirlhf sft config.yaml [key=value ...]
       minirlhf sft --model NAME --dataset FILE --output DIR [--epochs N]
       minirlhf sft --parquet FILE | --capture DIR --output DIR [--model NAME] [--epochs N] [--use-som]"""


def train(
    config: SFTConfig,
    rows: Rows | None = None,
    *,
    eval_rows: Rows | None = None,
    on_log: OnLog | None = None,
    restart: bool = False,
) -> Path:
    """Trains, or resumes, and returns the adapter's folder."""
    job = load_job(config, rows, eval_rows=eval_rows, hardware=whole_machine(config), restart=restart)
    with Run(job, on_log=on_log, restart=restart) as run:
        for step in run.steps(lambda: evaluate(run.policy, job)):  # logs and checkpoints come between steps
            indices = step_rows(len(job.train), run.sizes.step, job.config.order_seed, step)
            learn(run.policy, as_samples([job.train[index] for index in indices]))
            run.log(run.policy.optim_step(run.learning_rate))
    return run.folder


def learn(policy: Policy, samples: list[Sample]) -> None:
    tokens = count_targets(samples)  # over all micro-batches and processes
    policy.forward_backward(samples, lambda _, logprobs: -torch.cat(logprobs).sum() / tokens)


def evaluate(policy: Policy, job: Job[Example]) -> dict[str, float]:
    if not job.held_out:
        return {}
    logprobs = torch.cat(policy.logprobs(as_samples(job.held_out)))
    return {"loss": -logprobs.double().mean().item()}


def count_targets(samples: Sequence[Sample]) -> int:
    return sum(sample.length for sample in samples)


def as_samples(examples: Sequence[Example]) -> list[Sample]:
    """Sorted, so that rows with the same prompt, or the same text before their images, share it."""
    samples = []
    starts = shared_lengths([example.ids[: example.trained.index(True)] for example in examples])
    for example, start in zip(examples, starts):
        ids = example.ids
        samples.append(
            Sample(ids[:start], ids[start:], mask=example.trained[start:], where=example.row.where)
        )
    return sorted(samples, key=lambda sample: sample.prompt_ids)


def main(argv: Sequence[str]) -> None:
    train(load_config(SFTConfig, argv, usage=USAGE))
