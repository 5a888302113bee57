"""Rejection sampling: draw several answers, and fine-tune on the best of each group.

Run it as  python examples/rejection_sampling.py [MODEL [FOLDER]]
It uses the policy alone, with no `Run`, so it keeps no checkpoints.
"""

import sys
from functools import partial
from statistics import fmean

import torch

from minirlhf.policy import Policy

NOUNS = "sea sky forest city river desert moon garden".split()  # noqa: SIM905


def brevity(sample):
    return -len(sample.text) / 100


def cross_entropy(tokens, samples, logprobs):
    return -torch.cat(logprobs).sum() / tokens


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", folder="runs/rejection-sampling", rounds=8, **keys):
    policy = Policy.load(model, **{"lora_r": 16, "learning_rate": 3e-4} | keys)
    prompts = [policy.encode(f"Describe the {noun} in a few words.") for noun in NOUNS]

    rewards = []
    for number in range(rounds):
        groups = policy.sample(prompts, num_generations=8, max_completion_length=24)
        rewards.append(fmean(brevity(sample) for group in groups for sample in group))
        print(f"round {number}: reward {rewards[-1]:.3f}")

        best = [max(group, key=brevity) for group in groups]
        policy.forward_backward(best, partial(cross_entropy, sum(sample.length for sample in best)))
        policy.optim_step()
    policy.save(folder)
    return rewards


if __name__ == "__main__":
    main(*sys.argv[1:])
