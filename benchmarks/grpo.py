"""GRPO against TRL: the same model, prompts, LoRA shape, rollout size and sampling, in separate processes."""

import random
import statistics
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.harness import Job, Result, gib

ROLLOUT = 16  # completions a rollout, and an optimizer step
WORKLOADS = {
    "bio": {"num_generations": 16, "max_completion_length": 256, "beta": 0.02, "num_iterations": 2},
    "long-prompt": {"num_generations": 16, "max_completion_length": 128, "beta": 0.02, "num_iterations": 2},
    "short": {"num_generations": 8, "max_completion_length": 128, "beta": 0.0, "num_iterations": 1},
}
SHARED = {"learning_rate": 1e-6, "temperature": 1.0, "loss_type": "dapo", "use_bias_correction_kl": False}
PEER_CHOICES = {
    "dtype": ["bf16 autocast", "bf16", "fp32"],
    "micro_batch": [4, 1, 2, 8, 16],
    "attention": ["sdpa", "eager"],
    "checkpointing": [False, True],
}
PHASES = ("sample", "reference", "old", "backward", "update")


def prompts(workload: str, data: Path, model: str, count: int) -> list[dict[str, Any]]:
    if workload == "bio":
        texts = [row["prompt"] for row in harness.read_jsonl(data / "biorlhf/grpo_train.jsonl")]
    else:
        rows = harness.read_jsonl(data / "gsm8k/train.jsonl")
        texts = [row["question"] for row in rows]
    texts = random.Random(0).sample(texts, count)
    if workload == "long-prompt":
        from minirlhf.data.hub import model_folder
        from minirlhf.data.tokenizer import load_tokenizer

        tokenizer = load_tokenizer(model_folder(model, weights=False))
        for index, question in enumerate(texts):
            texts[index] = f"Question: {question}\nAnswer:"
            for row in random.Random(index).sample(rows, len(rows)):
                longer = f"Question: {row['question']}\nAnswer: {row['answer']}\n\n{texts[index]}"
                if row["question"] != question and len(tokenizer.encode(longer)) <= 500:  # + the chat's 30
                    texts[index] = longer
    return [{"prompt": [{"role": "user", "content": text}]} for text in texts]


class VariedReward:
    """Differs within every group, so that no backward pass is skipped. Counts each rollout's tokens."""

    __name__ = "varied"

    def __init__(self) -> None:
        self.tokens: list[int] = []

    def __call__(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        self.tokens.append(sum(map(len, completion_ids)))
        return [(index * 7 % ROLLOUT) ** 2 / ROLLOUT**2 for index in range(len(completion_ids))]


def summarise(job: Job, step_times: list[float], tokens: list[int]) -> Result:
    """Seconds per 1,000 completion tokens: the median over the rollouts after the warm-up."""
    seconds = [end - start for start, end in pairwise(step_times[:: job["settings"]["num_iterations"]])]
    costs = [1000 * taken / count for taken, count in zip(seconds, tokens, strict=True)][job["warm_up"] :]
    return {"cost": statistics.median(costs), "tokens": sum(tokens[job["warm_up"] :])}


def ours(job: Job) -> Result:
    from minirlhf.grpo import GRPOConfig, train

    settings = {
        **job["settings"],
        "model_name": job["model"],
        "output_dir": job["output_dir"],
        "use_4bit": job["use_4bit"],
        "lora_r": job["lora_r"],
        "lora_alpha": 2 * job["lora_r"],
        "batch_size": ROLLOUT,
    }
    reward = VariedReward()
    train(GRPOConfig(**{**settings, **job["ours"]}), rows=job["rows"], rewards=[reward])
    steps = harness.read_jsonl(Path(job["output_dir"], "metrics.jsonl"))
    timed = steps[job["warm_up"] * job["settings"]["num_iterations"] :]
    phases = {name: sum(step.get(f"seconds/{name}", 0.0) for step in timed) for name in PHASES}
    summary = summarise(job, [0.0] + [step["seconds"] for step in steps], reward.tokens)
    return {**summary, "phases": phases, "planned_bytes": steps[-1]["memory/planned"]}


def peer(job: Job) -> Result:
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer

    from benchmarks.peer import Clock, load_model, lora, trainer_arguments

    reward, clock = VariedReward(), Clock()
    GRPOTrainer(
        model=load_model(job),
        processing_class=AutoTokenizer.from_pretrained(job["model"], padding_side="left"),
        reward_funcs=[reward],
        args=GRPOConfig(**job["settings"], **trainer_arguments(job, ROLLOUT), shuffle_dataset=False),
        train_dataset=Dataset.from_list(job["rows"]),
        peft_config=lora(job),
        callbacks=[clock],
    ).train()
    return summarise(job, clock.times, reward.tokens)


def make_job(workload: str, model: str, data: Path, warm_up: int, rollouts: int) -> Job:
    settings = {**SHARED, **WORKLOADS[workload], "generation_batch_size": ROLLOUT}
    settings["max_steps"] = (warm_up + rollouts) * settings["num_iterations"]
    count = (warm_up + rollouts) * ROLLOUT // settings["num_generations"]
    return {
        "model": model,
        "rows": prompts(workload, data, model, count),
        "settings": settings,
        "use_4bit": workload == "bio",
        "lora_r": 32,
        "warm_up": warm_up,
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    options = parser.parse_args()
    rows, notes = [], []
    for name in options.workloads:
        job = make_job(name, options.model, options.data, warm_up=1, rollouts=3)
        if options.only != "peer":
            mine = harness.must_measure("benchmarks.grpo:ours", {**job, "ours": harness.overrides(options)})
            total = sum(mine["phases"].values())
            shares = ", ".join(
                f"{phase} {part / total:.0%}" for phase, part in mine["phases"].items() if part
            )
            memory = f"peak {gib(mine['peak_bytes'])}, planned {gib(mine['planned_bytes'])}"
            notes.append(f"- `{name}`, ours: {mine['cost']:.2f} s; {shares}; {memory}")
        if options.only != "ours":
            trial = make_job(name, options.model, options.data, warm_up=0, rollouts=1)
            best = harness.best_settings(
                f"grpo {name} | {options.model}",
                PEER_CHOICES,
                lambda settings, trial=trial: harness.measure(
                    "benchmarks.grpo:peer", {**trial, "peer": settings}
                ),
                options.tune,
            )
            theirs = harness.must_measure("benchmarks.grpo:peer", {**job, "peer": best})
            notes.append(f"- `{name}`, TRL: {theirs['cost']:.2f} s with {best}; {gib(theirs['peak_bytes'])}")
        if not options.only:
            speed = [
                f"{mine['cost']:.2f}",
                f"{theirs['cost']:.2f}",
                f"**{theirs['cost'] / mine['cost']:.1f}x**",
            ]
            peaks = [mine["peak_bytes"], theirs["peak_bytes"]]
            tokens = f"{mine['tokens']:,} / {theirs['tokens']:,}"
            rows.append([f"`{name}`", *speed, *map(gib, peaks), f"**{peaks[0] / peaks[1]:.0%}**", tokens])
    header = [
        "Workload",
        "Ours, s",
        "TRL, s",
        "Speed-up",
        "Our peak",
        "TRL's peak",
        "Share",
        "Tokens, ours / TRL",
    ]
    print(f"{options.model} on {harness.machine()}; {harness.versions()}")
    print("Seconds per 1,000 completion tokens, sampled and trained.\n")
    print(harness.table(header, rows), "", *notes, sep="\n")


if __name__ == "__main__":
    main()
