"""On-policy distillation (Agarwal et al., 2024): the student samples, and a teacher corrects every token.

    p, q = the student's and the teacher's distributions over the vocabulary, at one sampled token
    m    = beta q + (1 - beta) p
    D    = KL(p || q)                                 for beta = 1, the reverse KL
           KL(q || p)                                 for beta = 0, the forward KL
           beta KL(q || m) + (1 - beta) KL(p || m)    between them
    loss = the mean of D over a step's tokens

The maths is TRL's. With no teacher named, q is the starting model's, given a hint that the student lacks.
"""

if __name__ == "__main__":  # first, so that a signal during the slow import of torch is a clean stop too
    from minirlhf.__main__ import main as command

    command("distill")

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minirlhf.config import DistillConfig
from minirlhf.config.loading import load_config
from minirlhf.data.examples import Prompt
from minirlhf.jobs.job import Job, Rows, load_job
from minirlhf.policy import Sample
from minirlhf.run import OnLog, Run
from minirlhf.run.held_out import evaluate
from minirlhf.run.machine import whole_machine
from minirlhf.run.rollouts import Group, Rollouts

__all__ = ["DistillConfig", "train"]

USAGE = "usage: minirlhf distill config.yaml [key=value ...]"
OF_GROUPS = ("equal_groups", "reward_std")  # what GRPO learns from; they say nothing here


def train(
    config: DistillConfig,
    rows: Rows | None = None,
    rewards: Sequence[Callable[..., Any]] | None = None,
    *,
    eval_rows: Rows | None = None,
    on_log: OnLog | None = None,
    restart: bool = False,
) -> Path:
    """Trains, or resumes, and returns the adapter's folder. Rewards only measure: none is learnt from."""
    machine = whole_machine(config)
    job = load_job(config, rows, rewards, eval_rows=eval_rows, hardware=machine, restart=restart)
    with Run(job, on_log=on_log, restart=restart) as run:
        if not run.is_finished:
            loop(run, job, config)
    return run.folder


def loop(run: Run, job: Job[Prompt], config: DistillConfig) -> None:
    assert job.teacher is not None
    policy, rollouts, size = run.policy, Rollouts(run, job, config), run.sizes.step
    teacher, hinted_ids = policy.with_model(job.teacher.model.source), job.teacher.prompt_ids
    steps_a_rollout = config.steps_a_rollout(run.sizes)

    def with_hints(groups: list[Group], prompts: list[Prompt]) -> list[Sample]:
        for group, prompt in zip(groups, prompts):
            for sample in group:
                sample.teacher_prompt_ids = hinted_ids.get(id(prompt.row))
                sample.temperature = config.temperature  # a held-out one was drawn at another
        return [sample for group in groups for sample in group]

    def held_out_loss(groups: list[Group]) -> dict[str, float]:
        divergences = policy.logprobs(with_hints(groups, job.held_out), teacher=teacher, beta=config.beta)
        return {"loss": torch.cat(divergences).mean().item()}

    for step in run.steps(partial(evaluate, rollouts, held_out_loss)):
        number, turn = divmod(step, steps_a_rollout)
        rollout = run.state.get("rollout")  # a resumed run goes on with the one that it saved
        if rollout is None:
            prompts, seeds = rollouts.prompts(number)
            groups = policy.sample(prompts, seed=seeds)
            rollouts.reward(groups, prompts, seeds)
            metrics = rollouts.log(number, groups, [])
            run.log({key: value for key, value in metrics.items() if key not in OF_GROUPS})
            rollout = with_hints(groups, prompts)

        samples = rollout[turn * size : (turn + 1) * size]
        tokens_a_step = sum(sample.length for sample in rollout) / steps_a_rollout
        policy.forward_backward(samples, partial(loss, tokens_a_step), teacher=teacher, beta=config.beta)
        run.log(policy.optim_step(run.learning_rate))
        run.state["rollout"] = rollout if turn + 1 < steps_a_rollout else None


def loss(tokens_a_step: float, samples: list[Sample], divergences: list[Tensor]) -> Tensor:
    """Returns a micro-batch's share of the step's loss."""
    return torch.cat(divergences).sum() / tokens_a_step


def main(argv: Sequence[str]) -> None:
    train(load_config(DistillConfig, argv, usage=USAGE))
