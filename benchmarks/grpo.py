"""GRPO against TRL: the same model, prompts, LoRA shape, rollout size and sampling, in separate processes."""

import gc
import random
import statistics
import sys
import time
from importlib.util import find_spec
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
WITH_VLLM = {"use_vllm": True, "vllm_mode": "colocate"}
TRIAL_STEPS = 8  # of decoding
WARM_UP = {"prompt": [{"role": "system", "content": "Hi"}, {"role": "user", "content": "Hi"}]}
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


def summarise(job: Job, step_times: list[float], tokens: list[int], skip: int = 0) -> Result:
    """Seconds per 1,000 completion tokens: the median over the rollouts."""
    seconds = [end - start for start, end in pairwise(step_times[:: job["settings"]["num_iterations"]])]
    costs = [1000 * taken / count for taken, count in zip(seconds, tokens, strict=True)][skip:]
    return {"cost": statistics.median(costs), "costs": costs, "tokens": sum(tokens[skip:])}


def ours(job: Job) -> Result:
    from minirlhf.grpo import GRPOConfig, train

    settings = {
        **job["settings"],
        "model_name": job["model"],
        "output_dir": job["output_dir"],
        "use_4bit": job["use_4bit"],
        "lora_r": job["lora_r"],
        "lora_alpha": 2 * job["lora_r"],
        "batch_size": job["settings"]["generation_batch_size"],
        **job.get("ours", {}),
    }
    if job.get("warm_up", True):
        brief = {"max_steps": 1, "max_completion_length": 4, "output_dir": job["output_dir"] + "-warm-up"}
        train(GRPOConfig(**settings | brief), rows=[WARM_UP], rewards=[VariedReward()])
        gc.collect()
    reward = VariedReward()
    steps = harness.read_jsonl(train(GRPOConfig(**settings), job["rows"], [reward]) / "metrics.jsonl")
    phases = {name: sum(step.get(f"seconds/{name}", 0.0) for step in steps) for name in PHASES}
    summary = summarise(job, [0.0] + [step["seconds"] for step in steps], reward.tokens)
    return {**summary, "phases": phases, "planned_bytes": steps[-1]["memory/planned"]}


def peer_trainer(
    job: Job, rows: list[dict[str, Any]], settings: Job, size: int
) -> tuple[Any, Any, VariedReward]:
    if job.get("unsloth"):
        import unsloth  # noqa: F401 - it patches TRL, so it comes first
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer

    from benchmarks.peer import Clock, load_model, lora, trainer_arguments

    reward, clock = VariedReward(), Clock()
    arguments = {
        **job["settings"],
        **settings,
        **trainer_arguments(job, size),
        **job.get("peer_arguments", {}),
    }
    trainer = GRPOTrainer(
        model=load_model(job),
        processing_class=AutoTokenizer.from_pretrained(job["model"], padding_side="left"),
        reward_funcs=[reward],
        args=GRPOConfig(**arguments, shuffle_dataset=False),
        train_dataset=Dataset.from_list(rows),
        peft_config=None if job.get("unsloth") else lora(job),
        callbacks=[clock],
    )
    return trainer, clock, reward


def peer(job: Job) -> Result:
    """The first rollout is the warm-up: a short prompt and, without vLLM, four tokens."""
    settings = job["settings"]
    size = settings["generation_batch_size"]
    rows = [WARM_UP] * (size // settings["num_generations"]) + job["rows"]
    steps = settings["max_steps"] + settings["num_iterations"]
    trainer, clock, reward = peer_trainer(job, rows, {"max_steps": steps}, size)
    generate = trainer.model.generate
    trainer.model.generate = lambda **inputs: generate(
        **inputs, **{} if reward.tokens else {"max_new_tokens": 4}
    )
    trainer.train()
    return summarise(job, clock.times, reward.tokens, skip=1)


def peer_trial(job: Job) -> Result:
    """A rollout's seconds, worked out from a few decode steps and a training pass at the full length."""
    import torch

    settings, size = job["settings"], max(4, job["peer"]["micro_batch"])
    brief = {"max_steps": 1, "num_iterations": 1, "beta": 0.0, "num_generations": size}
    trainer, clock, _ = peer_trainer(job, job["rows"][:1], {**brief, "generation_batch_size": size}, size)
    generate, limit = trainer.model.generate, settings["max_completion_length"]
    key, resumed = (job["peer"]["dtype"], job["peer"]["attention"], job["peer"].get("nf4")), []

    def generate_briefly(input_ids: Any, generation_config: Any, **_: Any) -> Any:
        if key not in _DECODE_STEP:  # timed once, so that its noise does not pick a micro-batch
            for steps in (1, TRIAL_STEPS):
                start, last = time.perf_counter(), input_ids[:1, -1:].expand(ROLLOUT, 1)
                generate(
                    last, generation_config=generation_config, max_new_tokens=steps, min_new_tokens=steps
                )
            _DECODE_STEP[key] = (time.perf_counter() - start) / TRIAL_STEPS
        resumed.append(time.perf_counter())
        return torch.cat([input_ids, torch.randint(100, 200, (size, limit), device=input_ids.device)], dim=1)

    trainer.model.generate = generate_briefly
    trainer.train()
    training = (clock.times[-1] - resumed[0]) * ROLLOUT / size * settings["num_iterations"]
    return {"cost": training + _DECODE_STEP[key] * limit}


_DECODE_STEP: dict[tuple[str, str, bool | None], float] = {}


def peer_settings(name: str, job: Job, again: bool) -> Job:
    choices = {
        "dtype": harness.dtypes("bf16 autocast"),
        "micro_batch": [1, 2, 4, 8, 16],
        "attention": ["sdpa", "eager"],
        "checkpointing": [False, True],
    }
    if job["use_4bit"]:
        choices["nf4"] = [False, True]  # its fastest base counts
    if name == "long-prompt" and (short := harness.remembered(f"grpo short | {job['model']}")):
        choices["dtype"] = [short["dtype"]]  # the same base, and its trials are five times shorter
    return harness.tuned(f"grpo {name} | {job['model']}", "benchmarks.grpo:peer_trial", choices, job, again)


def make_job(workload: str, model: str, data: Path, rollouts: int = 3) -> Job:
    settings = {**SHARED, **WORKLOADS[workload], "generation_batch_size": ROLLOUT}
    settings["max_steps"] = rollouts * settings["num_iterations"]
    count = rollouts * ROLLOUT // settings["num_generations"]
    return {
        "model": model,
        "rows": prompts(workload, data, model, count),
        "settings": settings,
        "use_4bit": workload == "bio",
        "lora_r": 32,
    }


def with_unsloth() -> Job:
    """Returns how a job differs for Unsloth, which samples with vLLM where that is installed."""
    return {"unsloth": True, "peer_arguments": WITH_VLLM if find_spec("vllm") else {}}


def other_peers(name: str, job: Job) -> list[str]:
    """Those that are installed, with the settings that were best for TRL."""
    variants = {
        "unsloth": with_unsloth(),
        "vllm": {"peer_arguments": WITH_VLLM},
    }
    notes = []
    for module, changes in variants.items():
        if find_spec(module):
            result = harness.measure("benchmarks.grpo:peer", {**job, **changes})
            outcome = f"{each(result)}; peak {gib(result['peak_bytes'])}" if result else "failed, see above"
            notes.append(f"- `{name}`, TRL with {module}: {outcome}")
    return notes


def each(result: Result) -> str:
    return " / ".join(f"{cost:.2f}" for cost in result["costs"]) + f" s, {result['tokens']:,} tokens"


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--rollouts", type=int, default=3, help="timed on each side")
    options = parser.parse_args()
    rows, notes = [], []
    for name in options.workloads:
        job = make_job(name, options.model, options.data, options.rollouts)
        if options.only != "peer":
            mine = harness.must_measure("benchmarks.grpo:ours", {**job, "ours": harness.overrides(options)})
            total = sum(mine["phases"].values())
            shares = ", ".join(
                f"{phase} {part / total:.0%}" for phase, part in mine["phases"].items() if part
            )
            memory = f"peak {gib(mine['peak_bytes'])}, planned {gib(mine['planned_bytes'])}"
            notes.append(f"- `{name}`, ours: {each(mine)}; {shares}; {memory}")
            print(notes[-1], file=sys.stderr, flush=True)
        if options.only != "ours":
            best = peer_settings(name, job, options.tune)
            theirs = harness.must_measure("benchmarks.grpo:peer", {**job, "peer": best})
            notes.append(f"- `{name}`, TRL: {each(theirs)} with {best}; peak {gib(theirs['peak_bytes'])}")
            print(notes[-1], file=sys.stderr, flush=True)
            notes += other_peers(name, {**job, "peer": best})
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
