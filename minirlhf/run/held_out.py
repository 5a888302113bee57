"""The held-out scores of a method that samples."""

from collections.abc import Callable
from statistics import fmean

from minirlhf.evaluation.summary import best_constant, training_metrics
from minirlhf.rewards.isolation import seeded
from minirlhf.run.rollouts import Group, Rollouts
from minirlhf.seeds import held_out_seeds


def evaluate(
    rollouts: Rollouts, more: Callable[[list[Group]], dict[str, float]] = lambda _: {}
) -> dict[str, float]:
    """Scores the held-out prompts as `minirlhf eval` would, with seeds apart from training's."""
    run, prompts, config = rollouts.run, rollouts.job.held_out, rollouts.config
    if not prompts:
        return {}
    seeds = held_out_seeds(config.seed, len(prompts))
    groups = run.policy.sample(prompts, seed=seeds, num_generations=1, temperature=config.eval_temperature)
    rollouts.reward(groups, prompts, seeds)
    samples = [sample for (sample,) in groups]
    texts = [sample.text for sample in samples]
    metrics = training_metrics(texts, [sample.info["score"] for sample in samples])
    metrics |= {"truncated": fmean(sample.truncated for sample in samples), **rollouts.turn_metrics(samples)}
    metrics |= more(groups)  # a method's own figures
    processes = run.policy.processes
    at_an_end = run.step in (0, run.total_steps)  # only then, as it calls the rewards many times
    if processes.is_rank_zero and at_an_end and rollouts.rewards.functions:
        tokenizer = rollouts.job.source.tokenizer
        with seeded(config.seed):
            constant = best_constant(rollouts.rewards, prompts, texts, tokenizer, processes.poll)
        metrics["best_constant_reward"] = constant[1]
    return metrics
