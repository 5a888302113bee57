"""Seconds and decode steps until a held-out reward: TRL, our default, and ours with its two options on.

The task is to explain a noun, by name, in fewer than GOAL tokens. Every side saves its adapter
along the way, and our sampler scores them all afterwards, outside the timing.
"""

import json
import re
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks import harness
from benchmarks.harness import Job, Result

NOUNS = """
    bear book bottle box bridge car cat chair clock cow deer dog door duck fox frog goat hat horse key knife
    lamp lion monkey mouse pencil phone pig rabbit rope sheep shoe snake spoon table tiger train whale window
    wolf
""".split()  # noqa: SIM905
QUESTIONS = ("What is a {}?", "Describe a {}.", "Tell me about a {}.", "What does a {} look like?")
ROLLOUT = 16
LIMIT = 48
GOAL = 24  # tokens; about a fifth of the base model's answers are shorter
SETTINGS = {
    "num_generations": 8,
    "max_completion_length": LIMIT,
    "learning_rate": 5e-4,
    "lr_scheduler_type": "constant",
    "loss_type": "dapo",
}
SIDES = {
    "TRL": None,
    "default": {},
    "overlap and dynamic sampling": {"overlap_rollouts": True, "dynamic_sampling": True},
}


def rows_of(nouns: list[str]) -> list[dict[str, Any]]:
    system = {"role": "system", "content": "Be helpful."}
    rows = []
    for noun in nouns:
        for question in QUESTIONS:
            user = {"role": "user", "content": f"{question.format(noun)} Answer in one sentence."}
            rows.append({"prompt": [system, user], "noun": noun})
    return rows


HELD_OUT = rows_of(NOUNS[::4])
TRAIN = rows_of([noun for noun in NOUNS if noun not in NOUNS[::4]])


def is_good(text: str, tokens: int, noun: str) -> float:
    return float(tokens < GOAL and bool(re.search(rf"\b{noun}", text.lower())))


def explains_briefly(completions: Any, completion_ids: Any, noun: list[str], **_: Any) -> list[float]:
    answers = zip(completions, completion_ids, noun)
    return [is_good(turns[-1]["content"], len(ids), word) for turns, ids, word in answers]


def ours(job: Job) -> Result:
    from minirlhf.grpo import GRPOConfig, train

    saving = {"output_dir": job["folder"], "save_steps": job["every"], "save_total_limit": None}
    sizes = {"batch_size": ROLLOUT, "lora_r": job["lora_r"], "lora_alpha": 2 * job["lora_r"]}
    config = GRPOConfig(model_name=job["model"], **job["settings"], **saving, **sizes, **job["ours"])
    lines: list[dict[str, Any]] = []
    train(config, TRAIN, [explains_briefly], on_log=lines.append)
    seconds, points = 0.0, []
    for line in lines:  # the phases, without saving
        seconds += sum(value for key, value in line.items() if key.startswith("seconds/"))
        if line["step"] % job["every"] == 0:
            points.append({"step": line["step"], "seconds": seconds, "decode_steps": line["decode_steps"]})
    return {"points": points}


def peer(job: Job) -> Result:
    import time

    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from benchmarks.peer import load_model, lora, trainer_arguments

    total, points = {"seconds": 0.0, "decode_steps": 0}, []

    def counting(completion_ids: Any, **columns: Any) -> list[float]:
        total["decode_steps"] += max(map(len, completion_ids))
        return explains_briefly(completion_ids=completion_ids, **columns)

    class Save(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.start = time.perf_counter()

        def on_step_end(self, _: Any, state: Any, *__: Any, model: Any, **___: Any) -> None:
            total["seconds"] += time.perf_counter() - self.start
            if state.global_step % job["every"] == 0:
                points.append({"step": state.global_step, **total})
                model.save_pretrained(Path(job["folder"], f"checkpoint-{state.global_step}"))

    GRPOTrainer(
        model=load_model(job),
        processing_class=AutoTokenizer.from_pretrained(job["model"], padding_side="left"),
        reward_funcs=[counting],
        args=GRPOConfig(**job["settings"], **trainer_arguments(job, ROLLOUT)),
        train_dataset=Dataset.from_list(TRAIN),
        peft_config=lora(job),
        callbacks=[Save()],
    ).train()
    return {"points": points}


def held_out_rewards(job: Job) -> Result:
    """Two samples of each held-out prompt at temperature 1, with the same seeds for every adapter."""

    from minirlhf.policy import Policy

    base = Policy.load(job["model"], num_generations=2, max_completion_length=LIMIT)
    rewards = []
    for folder in job["adapters"]:
        groups = base.with_adapter(folder).sample(HELD_OUT, seed=0)
        scores = [
            is_good(s.text, s.length, row["noun"]) for row, group in zip(HELD_OUT, groups) for s in group
        ]
        rewards.append(fmean(scores))
    return {"rewards": rewards}


def first_at(points: list[dict[str, float]], target: float, key: str) -> float | None:
    """Returns `key` where the curve first reaches the target, by a straight line between two points."""
    for before, after in pairwise(points):
        if after["reward"] >= target > before["reward"]:
            share = (target - before["reward"]) / (after["reward"] - before["reward"])
            return before[key] + share * (after[key] - before[key])
    return None


def plot(curves: dict[str, list[list[dict[str, float]]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, key in zip(figure.subplots(1, 2, sharey=True), ("seconds", "decode_steps")):
        for colour, (side, runs) in enumerate(curves.items()):
            for number, points in enumerate(runs):
                x, y = ([point[name] for point in points] for name in (key, "reward"))
                axes.plot(x, y, "o-", color=f"C{colour}", markersize=3, label=None if number else side)
        axes.set(xlabel=key.replace("_", " "), ylabel="held-out reward", ylim=(0, 1.02))
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--every", type=int, default=4, help="steps between two held-out scores")
    parser.add_argument("--target", type=float, default=0.7, help="the held-out reward to reach")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    from benchmarks import grpo

    base = {"model": options.model, "lora_r": 32, "every": options.every}
    sides = {side: ours for side, ours in SIDES.items() if options.only != ("peer", "ours")[ours is None]}
    if "TRL" in sides:
        short = grpo.make_job("short", options.model, options.data)
        base["peer"] = grpo.peer_settings("short", short, options.tune)
    curves: dict[str, list[list[dict[str, float]]]] = {side: [] for side in sides}
    with tempfile.TemporaryDirectory() as scratch:
        adapters = [""]
        for seed in options.seeds:
            for side, settings in sides.items():
                folder = f"{scratch}/{side}-{seed}"
                job = base | {
                    "settings": SETTINGS | {"seed": seed, "max_steps": options.steps},
                    "folder": folder,
                }
                function = f"benchmarks.time_to_result:{'peer' if settings is None else 'ours'}"
                points = harness.must_measure(function, job | {"ours": settings})["points"]
                curves[side].append(points)
                adapters += [f"{folder}/checkpoint-{point['step']}" for point in points]
        scored = harness.must_measure(
            "benchmarks.time_to_result:held_out_rewards", base | {"adapters": adapters}
        )
    start, *rewards = scored["rewards"]
    for number in range(len(options.seeds)):
        for runs in curves.values():
            runs[number] = [point | {"reward": rewards.pop(0)} for point in runs[number]]
            runs[number].insert(0, {"step": 0, "seconds": 0, "decode_steps": 0, "reward": start})

    def cell(values: list[float | None], digits: int = 0) -> str:
        return ", ".join("never" if value is None else f"{value:.{digits}f}" for value in values)

    table = [
        [
            side,
            cell([first_at(points, options.target, "seconds") for points in runs]),
            cell([first_at(points, options.target, "decode_steps") for points in runs]),
            cell([points[-1]["reward"] for points in runs], 2),
            cell([points[-1]["seconds"] for points in runs]),
        ]
        for side, runs in curves.items()
    ]
    print(json.dumps(curves))
    print(f"{options.model} on {harness.machine()}. The held-out reward starts at {start:.2f}.")
    header = ["Side", f"Seconds to {options.target}", "Decode steps to it", "Last reward", "Seconds in all"]
    print(harness.table(header, table))
    if options.plot:
        plot(curves, options.plot)


if __name__ == "__main__":
    main()
