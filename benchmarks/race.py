"""The whole runs of `benchmarks.gpu`: BioRLHF's three jobs on made-up rows, and one to a held-out reward."""

import json
import math
import random
import sys
import tempfile
import time
from dataclasses import replace
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from statistics import median
from unittest import mock

import torch
import yaml

from benchmarks import grpo, harness, learners, random_model, seed_job, sft_dpo, tasks, time_to_result
from benchmarks.harness import Job, Result, gib
from minirlhf.errors import collected_warnings
from minirlhf.grpo import GRPOConfig, train
from minirlhf.jobs.estimate import Estimate
from minirlhf.jobs.job import load_job
from minirlhf.model.forward import ForwardPass
from minirlhf.plan.gpus import Gpu

TASK = "animals"  # of tasks.py; its rows are in the checkout
ROLLOUTS = 2  # that are timed on each side
PEERS = {  # for GRPO: the packages that each needs, and how its job differs
    "trl": (["trl"], {}),
    "trl-bf16": (["trl"], {"use_4bit": False}),
    "trl-vllm": (["trl", "vllm"], {"use_4bit": False, "peer_arguments": grpo.WITH_VLLM}),
    "unsloth": (["trl", "unsloth"], grpo.with_unsloth()),
}
SUPERVISED_PEERS = {
    "TRL, NF4": {"nf4": True, "dtype": "bf16"},
    "TRL, bf16": {"nf4": False, "dtype": "bf16 autocast"},
}


def write_model(folder: Path, changes: Job) -> str:
    mean = 30 if "vocab_size" in changes else seed_job.ANSWER
    return str(random_model.write_model(folder / "model", seed_job.MISTRAL_7B | changes, mean))


def grpo_job(folder: Path, changes: Job) -> Job:
    settings = {**grpo.SHARED, **grpo.WORKLOADS["bio"], "generation_batch_size": grpo.ROLLOUT}
    settings["max_completion_length"] = 100 if "vocab_size" in changes else seed_job.LIMIT
    settings["max_steps"] = ROLLOUTS * settings["num_iterations"]
    questions = [f"{number}. Is this pathway up or down in the liver?" for number in range(ROLLOUTS)]
    rows = [{"prompt": [{"role": "user", "content": question}]} for question in questions]
    model = write_model(folder, changes)
    return {"model": model, "rows": rows, "settings": settings, "use_4bit": True, "lora_r": 32}


def supervised_job(stage: str, folder: Path, changes: Job) -> Job:
    """The rows are as many as BioRLHF's, and as long as Mistral's tokenizer makes those."""
    numbers = random.Random(0)

    def text(tokens: float) -> str:
        return "".join(numbers.choices("0123456789", k=max(1, round(tokens))))  # a digit is a token

    def sft_row() -> Job:
        answer_tokens = min(numbers.lognormvariate(4.2, 0.85), 446)  # 93 on average
        return {"text": text(14) + sft_dpo.MARK + text(answer_tokens)}

    def dpo_row() -> Job:
        return {
            "prompt": text(25),
            "chosen": text(numbers.gauss(59, 9)),
            "rejected": text(numbers.gauss(24, 4)),
        }

    make_row, count = (sft_row, 363) if stage == "sft" else (dpo_row, 61)
    rows = [make_row() for _ in range(16 if changes else count)]
    model = write_model(folder, changes)
    return {**sft_dpo.STAGES[stage], "stage": stage, "rows": rows, "model": model, "use_4bit": True}


def run_ours(job: Job, reward: grpo.VariedReward, rollouts: int) -> tuple[GRPOConfig, list[Result]]:
    """Trains in this process, so that its warnings show. Returns the config, and each step's metrics."""
    settings = job["settings"] | {"max_steps": rollouts * job["settings"]["num_iterations"]}
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"batch_size": grpo.ROLLOUT, "lora_r": job["lora_r"], "lora_alpha": 2 * job["lora_r"]}
        config = GRPOConfig(
            model_name=job["model"], output_dir=f"{folder}/run", use_4bit=True, **sizes, **settings
        )
        return config, harness.read_jsonl(train(config, job["rows"], [reward]) / "metrics.jsonl")


def time_grpo(job: Job, card: Gpu, results: Path) -> None:
    """The first rollout, which compiles the kernels and records the graphs, is left out."""
    results.unlink(missing_ok=True)
    reward = grpo.VariedReward()
    config, steps = run_ours(job, reward, 1 + ROLLOUTS)
    result = grpo.summarise(job, [0.0, *(step["seconds"] for step in steps)], reward.tokens, skip=1)
    results.write_text(json.dumps(result))
    timed = steps[config.num_iterations :]
    config = replace(
        config, max_steps=len(timed), draft_tokens=0
    )  # no guess at a random model's token is right
    mean = result["tokens"] / (ROLLOUTS * grpo.ROLLOUT)
    estimated = (
        Estimate(load_job(config, job["rows"], [reward]), card, mean_completion=mean).outcome().seconds
    )
    phases = {
        "sampling": ["sample"],
        "log-probs": ["reference", "logprobs"],
        "training": ["backward", "update"],
    }
    rows = []
    for phase, names in phases.items():
        measured = sum(step.get(f"seconds/{name}", 0.0) for step in timed for name in names)
        rows.append([phase, f"{measured:.3g}", f"{estimated[phase]:.3g}"])
    print(f"\nOurs, for 1,000 tokens: {grpo.each(result)}")
    print(f"Peak {gib(harness.peak_bytes())}, planned {gib(steps[-1]['memory/planned'])}\n")
    print(harness.table(["Phase", "Measured, s", f"Estimate for the {card.name}, s"], rows))


def run_out_of_memory(job: Job) -> None:
    """Takes nearly all free memory after the first rollout. The run must go on with a leaner plan."""
    held = []

    class Squeezing(grpo.VariedReward):
        def __call__(self, completion_ids, **_):
            if not held and torch.cuda.is_available():
                held.append(
                    torch.empty(torch.cuda.mem_get_info()[0] - 2**30, dtype=torch.uint8, device="cuda")
                )
            elif not held:  # a rehearsal has the next pass raise the error
                held.append(mock.patch.object(ForwardPass, "scores", run_out))
                held[0].start()
            return super().__call__(completion_ids)

    def run_out(*_):
        held[0].stop()
        raise torch.OutOfMemoryError("out of memory")

    with collected_warnings() as warnings:
        _, steps = run_ours(job, Squeezing(), ROLLOUTS)
    shortages = sum("out of memory" in warning for warning in warnings)
    print(f"The run took its {len(steps)} steps, through {shortages} shortages.")
    if not shortages:
        sys.exit("Memory never ran out, so nothing was tried.")


def to_a_reward(model: str, rehearsal: bool) -> None:
    """Races a default run against TRL, which is given the same rate and a whole step in one pass."""
    target = tasks.TASKS[TASK].target
    job = {
        "model": model,
        "task": TASK,
        "completions": 1536,
        "score_every": 128,
        "goes_on": False,
        "settings": {},
    }
    if rehearsal:
        job |= {"completions": 16, "score_every": 8, "settings": {"batch_size": 8}}
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(learners, "clock", waiting_clock):
        start = {"seconds": 0, "reward": learners.base_reward(job)["reward"]}

        def run(side: str, learner, **changes) -> None:
            result = learner(job | {"output_dir": f"{folder}/{side}"} | changes)
            points = [start, *(point for point in result["points"] if "reward" in point)]
            seconds = time_to_result.first_at(points, target, "seconds")
            steps = [after["seconds"] - before["seconds"] for before, after in pairwise(result["points"])]
            taken = f"{seconds:.1f} s" if seconds < math.inf else "never"
            first = result["points"][0]["seconds"]
            print(
                f"{side}: {taken} to a held-out reward of {target}, "
                f"from {start['reward']:.2f}; the last was {points[-1]['reward']:.2f}. Loading took "
                f"{result['start_up']:.0f} s, the first step {first:.2f} s, and a later "
                f"one {median(steps):.2f} s."
            )

        run("Ours", learners.ours)
        if not find_spec("trl"):
            return print("TRL is not installed.")
        ours = yaml.safe_load(Path(folder, "Ours", "config.yaml").read_text())
        size = job["settings"].get("batch_size", 64)
        settings = {"batch_size": size, **{key: ours[key] for key in ("learning_rate", "lr_scheduler_type")}}
        peer = {
            "dtype": harness.dtypes()[0],
            "micro_batch": size,
            "attention": "sdpa",
            "checkpointing": False,
        }
        print(f"TRL is given {settings | peer}.")
        run("TRL", learners.peer, settings=settings, peer=peer)


def waiting_clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_grpo_peer(part: str, job: Job, our_results: Path) -> None:
    packages, changes = PEERS[part]
    if missing := [package for package in packages if not find_spec(package)]:
        return print(f"Skipped: {' and '.join(missing)} is not installed.")
    job = job | changes
    settings = {"dtype": harness.dtypes()[0], "micro_batch": 4, "attention": "sdpa", "checkpointing": False}
    job["peer"] = {**settings, "nf4": job["use_4bit"]}
    result = harness.measure("benchmarks.grpo:peer", job)
    if result is None:  # most likely out of memory
        job["peer"]["checkpointing"] = True
        result = harness.must_measure("benchmarks.grpo:peer", job)
    print(f"{part}, for 1,000 tokens: {grpo.each(result)}; peak {gib(result['peak_bytes'])}; {job['peer']}")
    if our_results.exists():
        print(f"Ours is **{result['cost'] / json.loads(our_results.read_text())['cost']:.1f}x** as fast.")


def time_supervised(job: Job) -> None:
    """Times ours, then TRL over NF4 and over a 16-bit base, with a whole step in one pass."""
    ours = harness.must_measure("benchmarks.sft_dpo:ours", {**job, "ours": {}})
    rows = [["Ours, NF4", f"{ours['cost']:.2f}", "", gib(ours["peak_bytes"])]]
    settings = {"attention": "sdpa", "checkpointing": False}
    settings |= {"pack": sft_dpo.PACKED_STEP, "micro_batch": job["step"]}
    if find_spec("trl"):
        for name, base in SUPERVISED_PEERS.items():
            theirs = harness.must_measure("benchmarks.race:warm_peer", {**job, "peer": settings | base})
            lead = theirs["cost"] / ours["cost"]
            rows.append([name, f"{theirs['cost']:.2f}", f"{lead:.1f}x", gib(theirs["peak_bytes"])])
    print(f"{ours['tokens']:,} tokens\n")
    print(harness.table(["Side", "Seconds", "Our lead", "Peak"], rows))


def warm_peer(job: Job) -> Result:
    sft_dpo.peer_trial(job)  # a GPU loads its kernels in the first backward pass
    return sft_dpo.peer(job)
