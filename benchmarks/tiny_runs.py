"""Small training jobs on a tiny random model, and a quick way to run them as processes of their own."""

import json
import multiprocessing
import os
import random
import signal
import sys
import threading
from pathlib import Path

import torch
from tqdm import tqdm

from minirlhf.__main__ import dispatch
from minirlhf.errors import run_command
from tests.tiny import write_model

STAGES = ("sft", "dpo", "grpo")
WORDS = "the a cell gene is of and in liver muscle rises falls flight mouse".split()  # noqa: SIM905
REWARD = """import random


def vowels(completions, **_):
    texts = [text if isinstance(text, str) else text[-1]["content"] for text in completions]
    return [sum(map(text.count, "aeiou")) + random.random() for text in texts]
"""
# Dropout, a schedule, several epochs, and for GRPO a rollout that lasts four steps: all state is in use.
COMMON = {
    "device": "cpu",
    "bf16": False,
    "lora_r": 4,
    "lora_dropout": 0.1,
    "disable_dropout": False,
    "learning_rate": 3e-3,
    "batch_size": 4,
    "max_steps": 6,
}
GRPO = {
    "num_generations": 2,
    "generation_batch_size": 8,
    "num_iterations": 2,
    "beta": 0.05,
    "max_completion_length": 8,
    "stop_strings": ["e", "a"],
}

# Children are forked from a server that has imported torch, which takes longer than a whole run.
_forks = multiprocessing.get_context("forkserver")
LATE_IMPORT = "torch.fx.experimental.symbolic_shapes"  # autograd loads it on first use, and with it sympy


def write_jobs(folder, rows=13, **model):
    """A model, and for each stage STAGE.json and its rows, which are of uneven lengths."""
    folder, draw = Path(folder), random.Random(0)
    write_model(folder / "model", **{"num_hidden_layers": 1, **model})
    (folder / "reward.py").write_text(REWARD)

    def text():
        return " ".join(draw.choices(WORDS, k=draw.randint(1, 7)))

    for stage, answers in zip(STAGES, (["completion"], ["chosen", "rejected"], [])):
        data = [{"prompt": f"{row} {text()}", **{key: text() for key in answers}} for row in range(rows)]
        (folder / f"{stage}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in data))
        settings = {"model_name": str(folder / "model"), "dataset_path": str(folder / f"{stage}.jsonl")}
        if stage == "grpo":
            settings |= GRPO | {"reward_funcs": [f"{folder / 'reward.py'}:vowels"]}
        (folder / f"{stage}.json").write_text(json.dumps(COMMON | settings, indent=2))
    return folder


def arguments(jobs, stage, output, **settings):
    pairs = (f"{key}={value}" for key, value in settings.items())
    return [stage, str(Path(jobs, f"{stage}.json")), f"output_dir={output}", *pairs]


def start(argv, log, prepare=None, environment=None):
    """`minirlhf ARGV` on one thread, with its output in `log`. The child first calls `prepare`."""
    _forks.set_forkserver_preload([__name__, LATE_IMPORT, *(f"minirlhf.{stage}" for stage in STAGES)])
    process = _forks.Process(target=_child, args=(argv, str(log), prepare, environment or {}))
    process.start()
    return process


def _child(argv, log, prepare, environment):
    os.environ.update(environment)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    torch.set_num_threads(1)
    tqdm.set_lock(threading.RLock())  # its own is a named semaphore here, which a kill would leak
    if prepare:
        prepare()
    run_command(dispatch, argv)


def finish(process, seconds=120):
    """Its exit code."""
    for _ in range(seconds):  # not one long wait, which a suspended machine would use up
        process.join(1)
    if process.is_alive():
        os.kill(process.pid, signal.SIGKILL)
        raise TimeoutError(f"the run was still going after {seconds} seconds")
    return process.exitcode


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def outcome(folder):
    """All that a run leaves, but for times and memory: adapters and logs."""
    folder = Path(folder)
    result = {
        name: (folder / name).read_bytes()
        for name in (
            "adapter_model.safetensors",
            "best/adapter_model.safetensors",
            "eval.jsonl",
            "completions.jsonl",
        )
        if (folder / name).exists()
    }
    result["metrics.jsonl"] = [
        {key: value for key, value in line.items() if "second" not in key and "memory" not in key}
        for line in read_lines(folder / "metrics.jsonl")
    ]
    return result
