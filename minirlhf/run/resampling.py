"""Dynamic sampling (Yu et al., 2025): a group whose rewards are all equal gives way to a further prompt's."""

from minirlhf.run.rollouts import Group, Rollouts
from minirlhf.seeds import derive_seed, rollout_rows


def replace_equal_groups(rollouts: Rollouts, number: int, groups: list[Group]) -> list[Group]:
    """Replaces those of a rollout's groups that teach nothing, and returns them.

    The further prompts come in an order of their own, so a rollout's first ones never depend on rewards.
    """
    replaced, train, times = [], rollouts.job.train, rollouts.passes.resamplings
    for draw in range(number * times, (number + 1) * times):
        rewards = [{sample.info["reward"] for sample in group} - {None} for group in groups]
        equal = [at for at, distinct in enumerate(rewards) if len(distinct) < 2]
        if not equal:
            break
        order = derive_seed(rollouts.config.seed, "further prompts")
        rows = rollout_rows(len(train), len(groups), order, draw)
        prompts = [train[rows[at]] for at in equal]
        seeds = [derive_seed(order, draw, at) for at in equal]
        sampled = rollouts.run.policy.sample(prompts, seed=seeds)
        rollouts.reward(sampled, prompts, seeds)
        for at, group in zip(equal, sampled):
            replaced.append(groups[at])
            groups[at] = group
    return replaced
