"""The race against TRL that `benchmarks.gpu` runs: BioRLHF's three jobs, on made-up rows of their lengths."""

import json
import random
from importlib.util import find_spec
from pathlib import Path

from benchmarks import grpo, harness, random_model, seed_job, sft_dpo
from benchmarks.harness import Job, Result, gib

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
    mean = 30 if changes else seed_job.ANSWER
    return str(random_model.write_model(folder / "model", seed_job.MISTRAL_7B | changes, mean))


def grpo_job(folder: Path, changes: Job) -> Job:
    settings = {**grpo.SHARED, **grpo.WORKLOADS["bio"], "generation_batch_size": grpo.ROLLOUT}
    settings["max_completion_length"] = 100 if changes else seed_job.LIMIT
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
