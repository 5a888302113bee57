"""GRPO as your own loop:  python examples/own_grpo.py [MODEL [FOLDER]]

It gives the adapter that `minirlhf grpo` does. Stop it at any time, and the same command resumes it.
Under torchrun it uses every GPU.
"""

import sys
from functools import partial
from statistics import fmean, stdev

import torch

from minirlhf.policy import Policy
from minirlhf.run import Run

NOUNS = "sea sky forest city river desert moon garden storm island bridge market".split()  # noqa: SIM905
QUESTIONS = [f"Describe the {noun} in a few words." for noun in NOUNS]
PROMPTS, GROUP = 8, 8  # in a step


def brevity(text):
    return -len(text) / 100


def policy_gradient(tokens, samples, logprobs):
    """One micro-batch's share of the loss. `tokens` counts the whole step's, so that the shares add up."""
    weights = [-sample.info["advantage"] / tokens for sample in samples]
    return torch.stack([weight * own.sum() for weight, own in zip(weights, logprobs)]).sum()


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", folder="runs/own-grpo", steps=10, **keys):
    policy = Policy.load(model, **{"max_completion_length": 24} | keys)

    with Run(policy, folder, max_steps=steps) as run:
        for _ in run.steps():
            prompts = [policy.encode(question) for question in run.batch(QUESTIONS, PROMPTS)]
            groups = policy.sample(prompts, num_generations=GROUP)
            samples = [sample for group in groups for sample in group]

            for group in groups:
                rewards = [brevity(sample.text) for sample in group]
                for sample, reward in zip(group, rewards):
                    is_varied = len(set(rewards)) > 1
                    advantage = (reward - fmean(rewards)) / (stdev(rewards) + 1e-4)
                    sample.info["advantage"] = advantage if is_varied else 0.0

            tokens = sum(sample.length for sample in samples)
            useful = [sample for sample in samples if sample.info["advantage"]]  # the rest have no gradient
            policy.forward_backward(useful, partial(policy_gradient, tokens))
            metrics = policy.optim_step(run.learning_rate)
            run.log(metrics, reward=fmean(brevity(sample.text) for sample in samples))
    return run.folder


if __name__ == "__main__":
    main(*sys.argv[1:])
