"""A real mixture of experts on a CPU: its agreement with transformers, its sampler gap, and GRPO in NF4."""

import argparse
import os
from statistics import fmean
from typing import Any
from unittest import mock

from benchmarks import harness, learners
from benchmarks.harness import Job, Result
from benchmarks.tasks import SAMPLING, is_right, rows_of

MODEL, DENSE = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why is the sky blue?"
OPENINGS = ["Once upon a time,", "The three causes of the war were", "To bake bread,", "A black hole is"]
TOKENS = 16
STEPS = 4
PEER = {"dtype": "fp32", "micro_batch": 16, "checkpointing": False}


def their_model(job: Job) -> Any:
    """Returns transformers' model in fp32, never with the whole file mapped beside it."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype="auto")
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model.float()


def greedy(job: Job) -> Result:
    import torch

    from minirlhf.policy import Policy

    policy = Policy.load(job["model"], bf16=False, temperature=0, max_completion_length=TOKENS)
    ((ours,),) = policy.sample([QUESTION])
    del policy
    theirs = their_model(job).generate(
        torch.tensor([ours.prompt_ids]), do_sample=False, max_new_tokens=TOKENS
    )
    is_equal = theirs[0].tolist() == ours.prompt_ids + ours.completion_ids
    return {"text": ours.text, "is transformers'": is_equal}


def gap(job: Job) -> Result:
    """The mean difference between the sampler's log-probs and a training pass's, in bf16 on any CPU.

    For a mixture it is measured again with the training pass left to choose its own experts.
    """
    import torch

    from minirlhf.model import device
    from minirlhf.model.routing import Routing
    from minirlhf.policy import Policy

    with mock.patch.object(device, "choose_dtype", return_value=torch.bfloat16):
        policy = Policy.load(job["model"], use_chat_template=False, max_completion_length=96, draft_tokens=0)
    samples = [group[0] for group in policy.sample(OPENINGS, seed=0)]
    sampled = torch.tensor([logprob for sample in samples for logprob in sample.logprobs])
    result = {"tokens": len(sampled)}
    for name in ("gap", "gap on its own routing"):
        result[name] = (torch.cat(policy.logprobs(samples)) - sampled).abs().mean().item()
        policy.routing = Routing()
    return result


def learn(job: Job) -> Result:
    """The held-out reward before and after a few default steps in NF4, at four samples of each prompt."""
    from minirlhf import grpo
    from minirlhf.jobs.job import load_job
    from minirlhf.run import Run

    rows, held_out = rows_of("animals")
    keys = {"model_name": job["model"], "output_dir": job["output_dir"], "use_4bit": True, "max_steps": STEPS}
    loaded = load_job(grpo.GRPOConfig(**keys, use_chat_template=False, **SAMPLING), rows, [is_right])

    def reward() -> float:
        groups = run.policy.sample(held_out, seed=0, num_generations=4)
        texts = [sample.text for group in groups for sample in group]
        return fmean(is_right(texts, [row["answer"] for row in held_out for _ in range(4)]))

    with Run(loaded) as run:
        before = reward()
        grpo.loop(run, loaded, loaded.config)
        return {"before": before, "after": reward()}


def steps(job: Job) -> Result:
    """Two steps of one side. The reward differs within every group, so that no backward pass is skipped."""

    def varied(completions: list[str], _: object) -> list[float]:
        return [index % 8 / 8 for index in range(len(completions))]

    job = job | {"task": "animals", "completions": 32, "settings": {"batch_size": 16, "learning_rate": 1e-6}}
    with mock.patch.object(learners, "is_right", varied):
        if "peer" not in job:
            return learners.ours(job | {"settings": job["settings"] | {"use_4bit": True}})
        with mock.patch("benchmarks.peer.load_model", their_model):
            return learners.peer(job)


def main() -> None:
    parts = {
        "greedy": ("experts:greedy", {}),
        "gap": ("experts:gap", {}),
        "dense-gap": ("experts:gap", {"model": DENSE}),
        "learn": ("experts:learn", {}),
        "ours": ("experts:steps", {}),
        "peer": ("experts:steps", {"peer": PEER}),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    os.environ["OMP_NUM_THREADS"] = "1"  # for the runs, which count their own processor time
    for name in parser.parse_args().parts:
        function, job = parts[name]
        print(name, harness.must_measure(f"benchmarks.{function}", {"model": MODEL} | job), flush=True)


if __name__ == "__main__":
    main()
