"""KTO (Ethayarajh et al., 2024), which learns from answers marked good or bad, with no pairs:

    gain     = log p(answer) - log p_reference(answer)
    baseline = max(0, the mean gain of answers put after other rows' prompts)
    loss     = 1 - sigmoid(beta (gain - baseline)) for a good answer, and the opposite sign for a bad one

Run it as  python examples/kto.py [MODEL [FOLDER]]
"""

import sys
from functools import partial

import torch

from minirlhf.policy import Policy, Sample
from minirlhf.run import Run

BETA, BATCH = 0.1, 8
SUMS = [(a, b) for a in range(2, 6) for b in range(2, 6)]
ROWS = [(f"What is {a} + {b}?", str(a + b), True) for a, b in SUMS]
ROWS += [(f"What is {a} + {b}?", "I would rather not say.", False) for a, b in SUMS]


def totals(logprobs):
    return torch.stack([own.sum() for own in logprobs])


def kto_loss(baseline, samples, logprobs):
    gains = totals(logprobs) - torch.stack([sample.info["reference"] for sample in samples])
    signs = gains.new_tensor([1 if sample.info["good"] else -1 for sample in samples])
    losses = 1 - torch.sigmoid(BETA * signs * (gains - baseline))
    return losses.sum() / BATCH, {"margin": (signs * gains).sum() / BATCH}


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", folder="runs/kto", steps=12, **keys):
    policy = Policy.load(model, **{"learning_rate": 1e-4} | keys)

    with Run(policy, folder, max_steps=steps) as run:
        for _ in run.steps():
            rows = run.batch(ROWS, BATCH)
            samples = [policy.encode_completion(question, answer) for question, answer, _ in rows]
            references = totals(policy.logprobs(samples, reference=True))
            for sample, reference, (_, _, is_good) in zip(samples, references, rows):
                sample.info = {"reference": reference, "good": is_good}

            shifted = samples[1:] + samples[:1]
            unrelated = [Sample(one.prompt_ids, other.completion_ids) for one, other in zip(samples, shifted)]
            drift = totals(policy.logprobs(unrelated)) - totals(policy.logprobs(unrelated, reference=True))
            baseline = drift.mean().clamp(min=0)

            policy.forward_backward(samples, partial(kto_loss, baseline))
            run.log(policy.optim_step(run.learning_rate), kl=baseline)
    return run.folder


if __name__ == "__main__":
    main(*sys.argv[1:])
