"""One GRPO run on a task of tasks.py, by us or by TRL, as a curve with a point for each step.

A job has the `model`, the `task`, a budget of `completions`, and `settings` with TRL's names. It may have:
- `stop_at`, to end once the training reward reaches that.
- `give_up_past`, to end once it is past all of these seconds and completions.
- `score_every`, to score the held-out prompts after so many completions, outside the timing. The run ends at
  the task's target, or goes on unscored until `final` completions, and is scored once more.
"""

import contextlib
import math
import time
from collections.abc import Callable
from statistics import fmean
from typing import Any

from benchmarks.harness import Job, Result, peak_bytes
from benchmarks.tasks import SAMPLING, TASKS, is_right, rows_of

WINDOW = 128  # the completions over which the training reward is averaged
HELD_OUT_SAMPLES = 2  # of each prompt, at temperature 1
clock = time.process_time  # each run has one thread, so this is its time on an idle core


class Enough(Exception):
    """Ends a run before its budget."""


class HeldOut:
    """Scores an adapter on the task's held-out prompts, with our sampler and the same seeds for each side."""

    def __init__(self, job: Job) -> None:
        from minirlhf.policy import Policy

        _, self.rows = rows_of(job["task"])
        self.base = Policy.load(job["model"], use_chat_template=False, **SAMPLING)

    def reward(self, adapter: str | None) -> float:
        groups = self.base.with_adapter(adapter).sample(self.rows, seed=0, num_generations=HELD_OUT_SAMPLES)
        texts = [sample.text for group in groups for sample in group]
        return fmean(is_right(texts, [row["answer"] for row in self.rows for _ in range(HELD_OUT_SAMPLES)]))


class Curve:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.launched = clock()
        self.points: list[dict[str, Any]] = []
        self.rewards: list[float] = []
        self.seconds = 0.0
        self.tokens = 0
        self.held_out: HeldOut | None = None
        self.is_reached = False
        self.peak = 0

    def reward(self, completions: list[str], completion_ids: Any, answer: list[str], **_: Any) -> list[float]:
        rewards = is_right(completions, answer)
        self.rewards += rewards
        self.tokens += sum(map(len, completion_ids))
        return rewards

    def start(self) -> None:
        self.started = self.resumed = clock()

    def step(self, decode_steps: int, save: Callable[[str], object]) -> None:
        self.seconds += clock() - self.resumed
        job, completions = self.job, len(self.rewards)
        point = {"completions": completions, "seconds": self.seconds, "tokens": self.tokens}
        point |= {"decode_steps": decode_steps, "training_reward": sum(self.rewards[-WINDOW:]) / WINDOW}
        self.points.append(point)
        is_due = completions % job.get("score_every", math.inf) == 0
        if is_due and (not self.is_reached or completions == job["final"]):
            point["reward"] = self._score(save, f"{job['output_dir']}-{completions}")
            self.is_reached |= point["reward"] >= TASKS[job["task"]].target
        is_late = "give_up_past" in job and all(
            point[key] > most for key, most in job["give_up_past"].items()
        )
        is_learnt = point["training_reward"] >= job.get("stop_at", math.inf)
        if is_late or is_learnt or (self.is_reached and completions >= job["final"]):
            raise Enough
        self.resumed = clock()

    def result(self) -> Result:
        return {"points": self.points, "start_up": self.started - self.launched, "peak": self.peak}

    def _score(self, save: Callable[[str], object], folder: str) -> float:
        if self.held_out is None:
            self.peak = peak_bytes()  # before the scorer's own copy of the model adds to it
            self.held_out = HeldOut(self.job)
        save(folder)
        return self.held_out.reward(folder)


def base_reward(job: Job) -> Result:
    return {"reward": HeldOut(job).reward(None)}


def ours(job: Job) -> Result:
    rows, _ = rows_of(job["task"])
    curve = Curve(job)
    from minirlhf import grpo
    from minirlhf.jobs.job import load_job
    from minirlhf.run import Run

    keys = {
        "model_name": job["model"],
        "output_dir": job["output_dir"],
        "use_chat_template": False,
        **SAMPLING,
    }
    keys |= job["settings"]
    steps = job["completions"] // grpo.GRPOConfig(**keys).sizes(1).step
    loaded = load_job(grpo.GRPOConfig(**keys, max_steps=steps), rows, [curve.reward])

    def on_log(line: dict[str, Any]) -> None:
        curve.step(line["decode_steps"], run.policy.save)

    with contextlib.suppress(Enough), Run(loaded, on_log=on_log) as run:  # as `grpo.train` does
        curve.start()
        grpo.loop(run, loaded, loaded.config)
    return curve.result()


def peer(job: Job) -> Result:
    rows, _ = rows_of(job["task"])
    curve = Curve(job)
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from benchmarks.peer import load_model, lora, trainer_arguments

    longest = []  # of each rollout, which takes that many decode steps
    settings = dict(job["settings"])
    size = settings.pop("batch_size")
    tokenizer = AutoTokenizer.from_pretrained(job["model"], padding_side="left")
    model = load_model(job)
    # TRL has no stop strings, so every token that holds one ends its completion.
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    stops = [
        token for token, text in enumerate(texts) if any(stop in text for stop in SAMPLING["stop_strings"])
    ]
    model.generation_config.eos_token_id = [tokenizer.eos_token_id, *stops]

    def reward(completion_ids: list[list[int]], **columns: Any) -> list[float]:
        longest.append(max(map(len, completion_ids)))
        return curve.reward(completion_ids=completion_ids, **columns)

    class Watch(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            curve.start()

        def on_step_end(self, *_: Any, model: Any, **__: Any) -> None:
            curve.step(sum(longest), model.save_pretrained)

    job = job | {"lora_r": 32, "peer": job["peer"] | {"micro_batch": min(size, job["peer"]["micro_batch"])}}
    settings |= {
        "max_completion_length": SAMPLING["max_completion_length"],
        "max_steps": job["completions"] // size,
    }
    trainer = GRPOTrainer(
        model=model,
        processing_class=tokenizer,
        reward_funcs=[reward],
        args=GRPOConfig(**settings, **trainer_arguments(job, size)),
        train_dataset=Dataset.from_list(rows),
        peft_config=lora(job),
        callbacks=[Watch()],
    )
    with contextlib.suppress(Enough):
        trainer.train()
    return curve.result()


def peer_trial(job: Job) -> Result:
    return {"cost": peer(job)["points"][-1]["seconds"]}
