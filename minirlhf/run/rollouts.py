"""What the methods that sample share: a rollout's prompts, its rewards and its log."""

from collections.abc import Sequence
from statistics import fmean, pstdev
from typing import Any

from minirlhf.config import RolloutConfig
from minirlhf.data.examples import Prompt
from minirlhf.errors import UserError
from minirlhf.evaluation.summary import mean
from minirlhf.jobs.job import Job
from minirlhf.policy import Sample
from minirlhf.rewards.by_model import load_models
from minirlhf.rewards.isolation import seeded
from minirlhf.rewards.score import Score
from minirlhf.run import Run
from minirlhf.run.glimpse import show_group
from minirlhf.seeds import derive_seed, rollout_rows, rollout_seeds

SHOWN_EVERY = 10  # rollouts between two samples on the screen
ENOUGH_PROMPTS = 256  # to tell that no reward applies
Group = list[Sample]  # one prompt's


class Rollouts:
    def __init__(self, run: Run, job: Job[Prompt], config: RolloutConfig) -> None:
        assert job.rewards is not None
        self.run, self.job, self.config, self.rewards = run, job, config, job.rewards
        self.size = run.sizes.rollout // config.num_generations  # prompts
        self.passes = config.passes
        load_models(job.reward_models, run.policy)
        completions_an_epoch = len(job.train) * config.num_generations * self.passes.iterations
        self.rewards.state.begin(job.config, run.total_steps, completions_an_epoch / run.sizes.step)

    def prompts(self, number: int) -> tuple[list[Prompt], list[int]]:
        """Returns a rollout's prompts, and a seed for each."""
        train, seed = self.job.train, self.config.seed
        rows = rollout_rows(len(train), self.size, self.job.config.order_seed, number)
        return [train[row] for row in rows], rollout_seeds(seed, number, self.size)

    def ahead(self, number: int) -> list[tuple[Prompt, int]] | None:
        """Returns the later rollouts' prompts that may begin in this one's free slots, with their seeds."""
        later = range(number + 1, number + 1 + self.passes.rollouts_ahead)
        return [pair for number in later for pair in zip(*self.prompts(number))] or None

    def reward(self, groups: list[Group], prompts: Sequence[Prompt], seeds: Sequence[int]) -> None:
        """Gives each sample its `info["reward"]`. The process that sampled it has its environment."""
        run, processes = self.run, self.run.policy.processes
        self.rewards.state.global_step = run.step
        for group, prompt in zip(groups, prompts):
            for sample in group:
                sample.info["prompt"] = sample.episode or prompt
        mine = [sample for group in processes.mine(groups) for sample in group]
        seen = [sample.info["prompt"] for sample in mine]
        with run.timed("reward"), seeded(derive_seed(processes.mine(seeds)[:1], run.step)):
            texts, ids = [sample.text for sample in mine], [sample.scored_ids for sample in mine]
            scores = iter(self.rewards.score(seen, texts, ids, processes.poll))
        by_group = processes.interleave([[next(scores) for _ in group] for group in processes.mine(groups)])
        for group, group_scores in zip(groups, by_group):
            for sample, score in zip(group, group_scores):
                sample.info |= {"score": score, "reward": score.reward}

    def log(self, number: int, kept: list[Group], replaced: list[Group]) -> dict[str, float | None]:
        """Writes a rollout's completions, and returns its metrics.

        They cover the `replaced` groups too, or dynamic sampling would bend the reward's curve.
        """
        samples = [sample for group in kept + replaced for sample in group]
        metrics = _group_metrics(kept + replaced) | self.turn_metrics(samples)
        if self.passes.rollouts_ahead:
            metrics["staleness"] = fmean(sample.staleness for sample in samples)
            metrics["staleness_max"] = max(sample.staleness for sample in samples)
        if self.passes.resamplings:
            metrics["replaced_groups"] = len(replaced)
        lines = [_log_line(sample) for group in kept for sample in group]
        lines += [_log_line(sample) | {"replaced": True} for group in replaced for sample in group]
        self.run.log_completions(lines)
        self.run.guards.watch_scores([sample.info["score"] for sample in samples])
        if metrics["reward"] is None and self.config.needs_rewards:
            self._count_unrewarded(number)
        if self.config.log_completions and number % SHOWN_EVERY == 0:
            show_group(kept[0])
        for sample in samples:  # no checkpoint needs these
            del sample.info["prompt"], sample.info["score"]
            sample.episode = None
        return metrics

    def _count_unrewarded(self, number: int) -> None:
        """Ends a run in which no reward has ever applied, once it has tried enough of its prompts."""
        run = self.run
        run.state["unrewarded"] = count = run.state.get("unrewarded", 0) + 1
        is_last = run.step + self.config.steps_a_rollout(run.sizes) >= run.total_steps
        if count == number + 1 and (is_last or count * self.size >= min(len(self.job.train), ENOUGH_PROMPTS)):
            raise UserError(
                f"no reward has applied to any completion of {count * self.size} prompts: "
                f"{', '.join(self.rewards.names)} returned None each time, so nothing can be learnt. "
                "Check the columns that they read, and see completions.jsonl."
            )

    def turn_metrics(self, samples: list[Sample]) -> dict[str, float]:
        transcripts = [sample.episode.transcript for sample in samples if sample.episode]
        return self.job.turns.metrics(transcripts) if self.job.turns else {}


def _group_metrics(groups: list[Group]) -> dict[str, float | None]:
    samples = [sample for group in groups for sample in group]
    scores: list[Score] = [sample.info["score"] for sample in samples]
    rewards = [[s.info["reward"] for s in group if s.info["reward"] is not None] for group in groups]
    metrics = {}
    for name in dict.fromkeys(name for score in scores for name in score.metrics):
        metrics[name] = mean(score.metrics.get(name) for score in scores)
    for name in dict.fromkeys(name for score in scores for name in score.parts):
        metrics[f"rewards/{name}"] = mean(score.parts.get(name) for score in scores)
    return metrics | {
        "reward": mean(score.reward for score in scores),
        "reward_std": mean(pstdev(group) for group in rewards if group),
        "equal_groups": fmean(len(set(group)) <= 1 for group in rewards),
        "completion_length": fmean(sample.length for sample in samples),
        "truncated": fmean(sample.truncated for sample in samples),
        "entropy": sum(sample.entropy for sample in samples) / sum(sample.length for sample in samples),
    }


def _log_line(sample: Sample) -> dict[str, Any]:
    score = sample.info["score"]
    return {
        "row": sample.where,
        "prompt": sample.info["prompt"].prompt,
        "completion": sample.text,
        **({"turns": sample.episode.transcript.messages} if sample.episode else {}),
        "truncated": sample.truncated,
        "reward": score.reward,
        "rewards": score.parts,
        "reasons": score.reasons,
    }
