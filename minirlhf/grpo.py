"""GRPO (Shao et al., 2024): sample a group of completions, and favour those that beat their group.

    A     = (reward - group mean) / (group deviation + 1e-4)
    ratio = exp(log p - log p_old)
    loss  = -min(ratio A, clip(ratio, 1 - epsilon, 1 + epsilon_high) A) + beta KL,  for each token
    KL    = exp(d) - d - 1,  with d = log p_reference - log p

The maths is TRL's. docs/architecture.md is a guided reading of one step, which starts at `loop`.
"""

if __name__ == "__main__":  # first, so that a signal during the slow import of torch is a clean stop too
    from minirlhf.__main__ import main as command

    command("grpo")

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minirlhf.config import GRPOConfig
from minirlhf.config.loading import load_config
from minirlhf.data.examples import Prompt
from minirlhf.errors import warn
from minirlhf.jobs.hooks import Hooks
from minirlhf.jobs.job import Job, Rows, load_job
from minirlhf.policy import Policy, Sample
from minirlhf.run import OnLog, Run
from minirlhf.run.held_out import evaluate
from minirlhf.run.machine import whole_machine
from minirlhf.run.resampling import replace_equal_groups
from minirlhf.run.rollouts import Group, Rollouts

__all__ = ["GRPOConfig", "train"]

USAGE = "usage: minirlhf grpo config.yaml [key=value ...]"
LARGEST_LOG = 20.0  # of a ratio; far beyond any healthy run, and far below where fp32 overflows


def train(
    config: GRPOConfig,
    rows: Rows | None = None,
    rewards: Sequence[Callable[..., Any]] | None = None,
    *,
    eval_rows: Rows | None = None,
    on_log: OnLog | None = None,
    advantage_func: Callable[..., Any] | None = None,
    loss_func: Callable[..., Any] | None = None,
    restart: bool = False,
    tools: Sequence[Callable[..., Any]] | None = None,
    environment_factory: Callable[[], Any] | Mapping[str, Callable[[], Any]] | None = None,
) -> Path:
    """Trains, or resumes, and returns the adapter's folder. `rewards` come after `reward_funcs`."""
    config = dataclasses.replace(
        config,
        advantage_func=advantage_func or config.advantage_func,
        loss_func=loss_func or config.loss_func,
        tools=[*config.tools, *(tools or ())],
        environment_factory=environment_factory or config.environment_factory,
    )
    if config.loss_type == "cispo" and (config.epsilon_high or config.epsilon) < 1:
        warn("cispo caps the ratio itself, and a cap below 1 holds back every token. Try epsilon_high: 5.")
    machine = whole_machine(config)
    job = load_job(config, rows, rewards, eval_rows=eval_rows, hardware=machine, restart=restart)
    with Run(job, on_log=on_log, restart=restart) as run:
        if not run.is_finished:
            loop(run, job, config)
    return run.folder


def loop(run: Run, job: Job[Prompt], config: GRPOConfig) -> None:
    policy, rollouts = run.policy, Rollouts(run, job, config)
    steps_a_rollout = config.steps_a_rollout(run.sizes)

    for step in run.steps(partial(evaluate, rollouts)):  # logs, checkpoints and stops come between steps
        number, turn = divmod(step, steps_a_rollout)
        rollout = run.state.get("rollout")  # a resumed run goes on with the one that it saved
        if rollout is None or rollout["number"] != number:
            prompts, seeds = rollouts.prompts(number)
            groups = policy.sample(prompts, seed=seeds, ahead=rollouts.ahead(number))
            rollouts.reward(groups, prompts, seeds)
            replaced = replace_equal_groups(rollouts, number, groups)
            set_advantages(groups, config, job.hooks)
            samples = [sample for group in groups for sample in group]
            metrics = rollouts.log(number, groups, replaced)
            run.log(metrics)
            rollout = {"number": number, "samples": samples, "metrics": metrics}
        else:
            run.log_again(rollout["metrics"])

        minibatch = Minibatch.of(policy, config, job.hooks, rollout["samples"], run.sizes.step, turn)
        policy.forward_backward(minibatch.samples, minibatch.loss, entropies=minibatch.needs_entropies)
        minibatch.keep_old_logprobs()
        run.log({"kl": None} | policy.optim_step(run.learning_rate))  # kl stays null with no reference
        run.state["rollout"] = rollout if turn + 1 < steps_a_rollout else None


def set_advantages(groups: list[Group], config: GRPOConfig, hooks: Hooks) -> None:
    """Gives each sample its advantage. One whose reward is None is left out of its group, and gets 0."""
    all_rewards = [s.info["reward"] for group in groups for s in group if s.info["reward"] is not None]
    for group in groups:
        for sample in group:
            is_masked = sample.truncated and config.mask_truncated_completions
            old = sample.logprobs if config.trusts_sampler else None
            sample.info |= {"advantage": 0.0, "counted": not is_masked, "old": old, "reference": None}
        rewarded = [sample for sample in group if sample.info["reward"] is not None]
        rewards = [sample.info["reward"] for sample in rewarded]
        if len(rewards) < 2:
            continue
        if hooks.advantage_func:
            advantages = hooks.advantages(rewards, [sample.length for sample in rewarded])
        else:
            advantages = group_advantages(rewards, all_rewards, config)
        for sample, advantage in zip(rewarded, advantages):
            sample.info["advantage"] = advantage


def group_advantages(rewards: list[float], all_rewards: list[float], config: GRPOConfig) -> list[float]:
    """Returns how far each of a group's rewards lies from their mean. `all_rewards` are the rollout's."""
    if len(set(rewards)) == 1:  # their mean may be a rounding error away from them
        return [0.0] * len(rewards)
    scale = 1.0
    if config.scale_rewards == "group":
        scale = stdev(rewards) + 1e-4
    elif config.scale_rewards == "batch":
        scale = stdev(all_rewards) + 1e-4
    mean = fmean(rewards)
    return [(reward - mean) / scale for reward in rewards]


class Tokens(NamedTuple):
    """What the loss knows of a micro-batch's N tokens, besides their log-probs. Each tensor is [N]."""

    old: Tensor
    reference: Tensor | None
    advantages: Tensor
    lengths: list[int]  # of the completions that they belong to, in order


@dataclass
class Minibatch:
    """The completions of one optimizer step that have a gradient. No weight depends on a micro-batch."""

    policy: Policy
    config: GRPOConfig
    hooks: Hooks
    samples: list[Sample]
    size: int  # completions in a step, counting those that have no gradient
    tokens_a_step: float  # likewise, as the mean over the rollout's steps
    is_on_policy: bool  # no update has come between the sampling and this step

    @staticmethod
    def of(
        policy: Policy, config: GRPOConfig, hooks: Hooks, rollout: list[Sample], size: int, turn: int
    ) -> "Minibatch":
        """Returns a rollout's step number `turn`, with its old and reference log-probs filled in."""
        # Without these terms a completion with no advantage has no gradient, and its pass is saved.
        trains_on_all = config.beta or config.entropy_coef or hooks.loss_func

        def has_gradient(sample: Sample) -> bool:
            return sample.info["counted"] and bool(sample.info["advantage"] or trains_on_all)

        parts = [list(filter(has_gradient, rollout[at : at + size])) for at in range(0, len(rollout), size)]
        samples = parts[turn % len(parts)]
        if turn == 0:  # its own old log-probs come from its training pass; the others need theirs before it
            for later in parts[1:]:
                fill_in(policy, later, "old")
        if config.beta or hooks.loss_reads("ref_logprobs"):
            fill_in(policy, samples, "reference")
        tokens = sum(sample.length for sample in rollout if sample.info["counted"])
        is_on_policy = turn == 0 and not any(sample.staleness for sample in rollout)
        return Minibatch(policy, config, hooks, samples, size, tokens / len(parts), is_on_policy)

    @property
    def needs_entropies(self) -> bool:
        return bool(self.config.entropy_coef) or self.hooks.loss_reads("entropies")

    def loss(
        self, samples: list[Sample], logprobs: list[Tensor], entropies: list[Tensor] | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns a micro-batch's share of the step's loss, and of the step's mean of each metric."""
        flat = torch.cat(logprobs)  # [N]
        flat_entropies = torch.cat(entropies) if entropies else None
        old = self._joined([sample.info["old"] for sample in samples])
        tokens = Tokens(
            old=flat.detach() if old is None else old,  # before any update, the two policies are one
            reference=self._joined([sample.info["reference"] for sample in samples]),
            advantages=self.policy.tensor([s.info["advantage"] for s in samples for _ in range(s.length)]),
            lengths=[sample.length for sample in samples],
        )
        losses, metrics = grpo_loss(flat, flat_entropies, tokens, self.config, self.hooks)
        weights = [weight for s in samples for weight in [1 / self._denominator(s)] * s.length]
        loss = (losses * self.policy.tensor(weights)).sum()
        if self.config.entropy_coef and flat_entropies is not None:  # a mean over tokens, in any loss_type
            loss = loss - self.config.entropy_coef * flat_entropies.sum() / self.tokens_a_step
        if self.is_on_policy:  # rounding alone should set the sampler and the training pass apart
            sampled = self._joined([sample.logprobs for sample in samples])
            metrics["sampler_gap"] = (flat.detach() - sampled).abs()
        count = sum(sample.length for sample in self.samples)
        return loss, {name: values.detach().sum() / count for name, values in metrics.items()}

    def keep_old_logprobs(self) -> None:
        """Keeps the log-probs of a minibatch's first pass, where later iterations will need them."""
        if self.config.num_iterations > 1 and any(sample.info["old"] is None for sample in self.samples):
            for sample, logprobs in zip(self.samples, self.policy.trained_logprobs()):
                sample.info["old"] = logprobs.tolist()

    def _denominator(self, sample: Sample) -> float:
        if self.config.loss_type == "grpo":  # the mean of each completion's mean
            return self.size * sample.length
        if self.config.loss_type == "dr_grpo":  # a constant (Liu et al., 2025)
            return self.size * self.config.max_completion_length
        return self.tokens_a_step  # dapo and cispo: the mean over all tokens (Yu et al., 2025)

    def _joined(self, lists: list[Any]) -> Any:
        """Returns the samples' lists of numbers as one [N] tensor, or None if they have none."""
        return None if None in lists else self.policy.tensor([value for values in lists for value in values])


def fill_in(policy: Policy, samples: list[Sample], key: str) -> None:
    """Fills in `old` or `reference` by a pass of their own, in the micro-batches that training uses."""
    if any(sample.info[key] is None for sample in samples):
        for sample, logprobs in zip(samples, policy.logprobs(samples, reference=key == "reference")):
            sample.info[key] = logprobs.tolist()


def grpo_loss(
    logprobs: Tensor, entropies: Tensor | None, tokens: Tokens, config: GRPOConfig, hooks: Hooks
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns each token's loss, and its metrics. Every tensor is [N]."""
    metrics = {}
    if tokens.reference is not None:
        metrics["kl"] = kl_penalty(logprobs, tokens.old, tokens.reference, config)
    if hooks.loss_func:
        loss = hooks.loss(
            logprobs=logprobs,
            old_logprobs=tokens.old,
            ref_logprobs=tokens.reference,
            advantages=tokens.advantages,
            entropies=entropies,
        )
        return loss, metrics

    log_ratio = logprobs - tokens.old
    if config.importance_sampling_level == "sequence":  # GSPO (Zheng et al., 2025): the completion's mean
        log_ratio = torch.cat([own.mean().expand_as(own) for own in log_ratio.split(tokens.lengths)])
    ratio = log_ratio.clamp(max=LARGEST_LOG).exp()
    epsilon_high = config.epsilon if config.epsilon_high is None else config.epsilon_high

    if config.loss_type == "cispo":  # MiniMax (2025): the weight is capped, and every token keeps a gradient
        weight = ratio.clamp(max=epsilon_high).detach()
        loss = -weight * tokens.advantages * logprobs
        is_clipped = (ratio > epsilon_high) & (tokens.advantages != 0)
    else:
        unclipped = ratio * tokens.advantages
        clipped = ratio.clamp(1 - config.epsilon, 1 + epsilon_high) * tokens.advantages
        loss = -torch.minimum(unclipped, clipped)
        is_clipped = clipped < unclipped
    metrics["clip_ratio"] = is_clipped.float()

    if config.beta:
        loss = loss + config.beta * metrics["kl"]
    return loss, metrics


def kl_penalty(logprobs: Tensor, old: Tensor, reference: Tensor, config: GRPOConfig) -> Tensor:
    """Returns exp(d) - d - 1 for each token, an estimate of the KL that is never negative."""
    gap = reference - logprobs
    d = gap.clamp(max=LARGEST_LOG)
    kl = d.expm1() - d
    # Past the limit, exp would overflow. The penalty goes on along its tangent, so it still pulls back.
    beyond_limit = gap - d
    kl = kl + d.expm1() * beyond_limit
    if config.use_bias_correction_kl:
        kl = kl * (logprobs - old).clamp(max=LARGEST_LOG).exp()
    return kl


def main(argv: Sequence[str]) -> None:
    train(load_config(GRPOConfig, argv, usage=USAGE))
