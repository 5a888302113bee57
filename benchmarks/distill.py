"""Distillation: its speed against TRL's, its tokens to a reward against GRPO's, and self-distillation.

Every run has one thread, and is timed in CPU seconds.
"""

import json
import os
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks import harness
from benchmarks.grpo import WARM_UP, prompts
from benchmarks.harness import Job, Result, gib
from benchmarks.tasks import SAMPLING, is_right, rows_of

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
STEP, LIMIT = 8, 128  # of the speed's workload: TRL's default batch, and each completion's tokens
ON_TASK = {"use_chat_template": False, **SAMPLING}
HELD_OUT_SAMPLES = 4  # of each prompt, at temperature 1
SHOTS = 4  # solved rows, in the hint
clock = time.process_time


def ours(job: Job) -> Result:
    from minirlhf.distill import DistillConfig, train
    from minirlhf.policy import Policy

    times, tokens = [], []

    def count(completion_ids: list[list[int]], **_: Any) -> list[float]:
        tokens.append(sum(map(len, completion_ids)))
        return [0.0] * len(completion_ids)

    def sample(policy: Policy, *arguments: Any, real: Any = Policy.sample, **keys: Any) -> Any:
        times.append(clock())  # a step begins here
        return real(policy, *arguments, **keys)

    Policy.sample = sample
    keys = {"batch_size": STEP, "max_steps": 1, "max_completion_length": LIMIT, "learning_rate": 1e-6}
    keys |= {"model_name": job["model"], "teacher_model_name_or_path": job["teacher"], **job["ours"]}
    config = DistillConfig(**keys, output_dir=job["output_dir"])
    train(config, job["rows"], [count], on_log=lambda _: times.append(clock()))
    return {"cost": 1000 * (times[-1] - times[0]) / tokens[-1], "tokens": tokens[-1]}


def peer(job: Job) -> Result:
    """The first step is the warm-up: a short prompt and two tokens."""
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import DistillationConfig, DistillationTrainer
    from trl.trainer import distillation_trainer

    from benchmarks.peer import load_model, lora, trainer_arguments

    distillation_trainer._use_triton = lambda device: True  # so that it skips the padding, as on a GPU
    times, tokens = [], []

    class Counting(DistillationTrainer):
        def _generate_single_turn(self, *arguments: Any, **keys: Any) -> Any:
            self.generation_config.max_new_tokens = LIMIT if tokens else 2
            ids = super()._generate_single_turn(*arguments, **keys)
            tokens.append(sum(map(len, ids)))
            return ids

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(clock())

    rows = [WARM_UP] * STEP + job["rows"]
    settings = {"max_steps": len(rows) // STEP, "max_completion_length": LIMIT, "shuffle_dataset": False}
    trainer = Counting(
        model=load_model(job),
        teacher_model=load_model(job | {"model": job["teacher"]}),
        processing_class=AutoTokenizer.from_pretrained(job["model"], padding_side="left"),
        args=DistillationConfig(**settings, **trainer_arguments(job, STEP)),
        train_dataset=Dataset.from_list(rows),
        peft_config=lora(job),
        callbacks=[Clock()],
    )
    trainer.train()
    return {"cost": 1000 * (times[-1] - times[-2]) / tokens[-1], "tokens": tokens[-1]}


def speed(job: Job, options: Any) -> None:
    job = job | {"rows": prompts("short", options.data, job["model"], STEP), "lora_r": 32}
    results = {}
    if options.only != "peer":
        results["Ours"] = harness.must_measure("benchmarks.distill:ours", job | {"ours": {}})
        formulas = job | {"ours": {"kernels": "formula"}}
        results["Ours, `kernels: formula`"] = harness.must_measure("benchmarks.distill:ours", formulas)
    if options.only != "ours":
        choices = {
            "dtype": harness.dtypes("bf16 autocast"),
            "attention": ["sdpa", "eager"],
            "micro_batch": [4, 2, 8, 1],
            "checkpointing": [False],
        }
        name = f"distill | {job['model']}"
        settings = harness.tuned(name, "benchmarks.distill:peer", choices, job, options.tune)
        results[f"TRL, {settings}"] = harness.must_measure(
            "benchmarks.distill:peer", job | {"peer": settings}
        )
    lines = [[side, f"{r['cost']:.1f}", r["tokens"], gib(r["peak_bytes"])] for side, r in results.items()]
    print(harness.table(["", "CPU s for 1,000 tokens", "Tokens", "Peak"], lines))


def held_out_reward(job: Job, model: Any, hint: str = "") -> float:
    from minirlhf.policy import Policy

    rows = rows_of(job["task"])[1]
    policy = Policy.load(model, num_generations=HELD_OUT_SAMPLES, **ON_TASK)
    groups = policy.sample([hint + row["prompt"] for row in rows], seed=0)
    answers = [row["answer"] for row in rows for _ in range(HELD_OUT_SAMPLES)]
    return fmean(is_right([sample.text for group in groups for sample in group], answers))


def trained(job: Job, name: str, train: Any, config: Any, rows: Any, *rewards: Any, **keys: Any) -> Path:
    """Runs a method at its defaults, and prints its cost and its held-out reward."""
    keys = {"model_name": job["model"], "max_steps": job["steps"], "use_chat_template": False, **keys}
    folder = train(
        config(**keys, output_dir=Path(job["folder"], f"{name}-{keys.get('seed')}")), rows, *rewards
    )
    lines = harness.read_jsonl(folder / "metrics.jsonl")
    curve = [round(line["reward"], 2) for line in lines if line.get("reward") is not None]
    figures = {
        "sampled_tokens": lines[-1].get("completion_tokens"),
        "cpu_seconds": round(clock() - job["since"]),
    }
    report(job, name, seed=keys.get("seed"), **figures, reward=held_out_reward(job, folder), curve=curve)
    return folder


def report(job: Job, name: str, **figures: Any) -> None:
    print(json.dumps({"run": name, **figures}), flush=True)
    job["since"] = clock()


def learning(job: Job, options: Any) -> None:
    """The teacher is an adapter after twice the steps of GRPO. SFT gets its answers to as many prompts."""
    from minirlhf import distill, grpo, sft
    from minirlhf.policy import Policy

    rows = rows_of(job["task"])[0]
    by_grpo = grpo.train, grpo.GRPOConfig, rows, [is_right]
    by_teacher = distill.train, distill.DistillConfig, rows, [is_right]
    teacher = trained(job, "teacher", *by_grpo, max_steps=2 * job["steps"], seed=0, **SAMPLING)
    asked = rows[: job["steps"] * distill.DistillConfig.batch_size]
    answers = [group[0] for group in Policy.load(teacher, **ON_TASK).sample(asked, temperature=0.0)]
    examples = [{"prompt": row["prompt"], "completion": sample.text} for row, sample in zip(asked, answers)]
    tokens = sum(sample.length for sample in answers)
    report(job, "the teacher's answers", sampled_tokens=tokens, cpu_seconds=round(clock() - job["since"]))
    for seed in options.seeds:
        trained(job, "grpo", *by_grpo, seed=seed, **SAMPLING)
        trained(job, "distill", *by_teacher, teacher_model_name_or_path=teacher, seed=seed, **SAMPLING)
        trained(job, "sft", sft.train, sft.SFTConfig, examples, max_steps=None, seed=seed)


def hint(job: Job, options: Any) -> None:
    """The hint is a few solved rows, which are neither trained on nor held out."""
    from minirlhf import distill

    rows = rows_of(job["task"])[0]
    shots = "".join(f"{row['prompt']} {row['answer']}\n\n" for row in rows[:SHOTS])
    report(job, "base", reward=held_out_reward(job, job["model"]))
    report(job, "base, with the hint", reward=held_out_reward(job, job["model"], shots))
    hinted = [row | {"privileged_context": shots} for row in rows[SHOTS:]]
    keys = {"teacher_prompt_template": "{privileged_context}\n\n{prompt}", **SAMPLING}
    for seed in options.seeds:
        trained(job, "self", distill.train, distill.DistillConfig, hinted, [is_right], seed=seed, **keys)


def main() -> None:
    parts = {"speed": speed, "learning": learning, "hint": hint}
    parser = harness.parser(__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--teacher", default=TEACHER, help="of the speed's workload")
    parser.add_argument("--task", default="animals")
    parser.add_argument("--steps", type=int, default=12, help="12 are the time to a result's budget")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--folder", help="keeps the runs, so that another call need not train the teacher")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        job = {key: getattr(options, key) for key in ("model", "teacher", "task", "steps")}
        parts[options.part](job | {"folder": options.folder or folder, "since": 0.0}, options)


if __name__ == "__main__":
    main()
