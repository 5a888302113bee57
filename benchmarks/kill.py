"""Kills each loop with SIGKILL at random moments, resumes it, and compares it with an undisturbed run.

    python -m benchmarks.kill [--kills 50] [--in-saves 10] [--seed 0] [--only NAME ...]

Each trial is a fresh run that is killed once. The adapters must be equal bit for bit, and the logs
line for line. A kill inside a save comes right before one of its calls that change the disk.
GRPO runs plainly, and then with each of the features that carry state from one step to the next.
"""

import argparse
import functools
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import yaml

from benchmarks.tiny_runs import STAGES, arguments, finish, outcome, start, write_jobs
from minirlhf.records import checkpoints
from minirlhf.run.recorder import Recorder
from tests.turns import callers

SETTINGS = {"max_steps": 8, "save_steps": 3, "save_total_limit": 1, "test_size": 0.2, "eval_steps": 4}
CALLS_IN_SAVES = 34  # three saves make at least this many
# A rollout every two steps, and completions of very uneven length, so that there is state to lose.
UNEVEN = {"generation_batch_size": 8, "num_iterations": 1, "max_completion_length": 24, "stop_strings": "[e]"}
OVERLAP = {"overlap_rollouts": True}
DYNAMIC = {"dynamic_sampling": True, "reward_funcs": "JOBS/coin.py:coin"}
DRAFTS = {"draft_tokens": 3}
FEATURES = {  # each one's job, and its settings
    "overlap_rollouts": ("grpo", UNEVEN | OVERLAP),
    "dynamic_sampling": ("grpo", UNEVEN | DYNAMIC),
    "drafts": ("caller", DRAFTS),  # its calls repeat themselves, so guesses are often right
    "tools": ("caller", {"draft_tokens": 0}),
    "all": ("caller", OVERLAP | DYNAMIC | DRAFTS),
}
# A feature that never acted would prove nothing. With each, this metric must pass this value in some step.
SIGNS = {
    "overlap_rollouts": ("staleness_max", 0),
    "dynamic_sampling": ("replaced_groups", 0),
    "tools": ("turns", 1),
}
COIN = """def coin(completion_ids, **_):
    return [sum(ids) % 2 for ids in completion_ids]  # about half of all pairs are equal
"""


def write_caller(jobs):
    """Writes caller/grpo.json, a job for a tiny model that has been taught to call a tool."""
    folder = write_jobs(jobs / "caller", num_hidden_layers=2)
    taught = callers.teach(folder / "model", folder / "taught")
    (folder / "grpo.jsonl").write_text("".join(json.dumps(row) + "\n" for row in callers.ROWS * 3))
    settings = json.loads((folder / "grpo.json").read_text()) | callers.SETTINGS | taught
    settings |= {"tools": [f"{callers.__file__}:twice"], "stop_strings": [], "num_iterations": 1}
    settings |= {"num_generations": 2, "batch_size": 4, "lora_dropout": 0}
    (folder / "grpo.json").write_text(json.dumps(settings))
    return folder


def die_in_a_save(calls):
    """Runs in the child."""
    left, saving = [calls], []

    def counted(call):
        def wrapper(*args, **options):
            left[0] -= bool(saving)
            if left[0] < 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return call(*args, **options)

        return wrapper

    def save(recorder, *args, real=Recorder.save):
        saving.append(True)
        real(recorder, *args)
        saving.clear()

    Recorder.save = save
    for name in ("fsync", "rename", "replace", "unlink", "rmdir"):
        setattr(os, name, counted(getattr(os, name)))


def wait_for_first_step(process, folder):
    metrics = folder / "metrics.jsonl"
    while process.is_alive() and not (metrics.exists() and metrics.stat().st_size):
        time.sleep(0.002)
    return time.monotonic()


def trials(jobs, folder, stage, kills, in_saves, seed, **settings):
    """Counts the kills by what they left behind, and those after which the result is `different`."""
    draw, counts = random.Random(f"{seed} {stage}"), Counter()
    output, log = Path(folder, stage), Path(folder, f"{stage}.log")
    argv = arguments(jobs, stage, output, **SETTINGS, **settings)

    process = start(argv, log)
    began = wait_for_first_step(process, output)
    assert finish(process) == 0, log.read_text()
    seconds, expected = time.monotonic() - began, outcome(output)
    resolved = yaml.safe_load((output / "config.yaml").read_text())
    for key, (metric, least) in SIGNS.items():
        if resolved.get(key):
            assert any(line[metric] > least for line in expected["metrics.jsonl"]), f"{key} never acted"

    moments = draw.sample(range(CALLS_IN_SAVES), in_saves)
    while counts["kills"] < kills:
        shutil.rmtree(output)
        log.unlink()
        if in_save := counts["kills"] < in_saves:
            process = start(argv, log, functools.partial(die_in_a_save, moments[counts["kills"]]))
        else:
            process = start(argv, log)
            began = wait_for_first_step(process, output)
            process.join(draw.uniform(0, seconds))
            process.kill()
        if (code := finish(process)) == 0 and not in_save:  # it finished first, so it does not count
            seconds = time.monotonic() - began
            continue
        assert code == -signal.SIGKILL, log.read_text()
        counts["kills"] += 1
        counts["aimed inside a save"] += in_save
        counts["left a half-written file"] += any(output.glob(".partial-*")) or any(output.rglob(".*.tmp"))
        found = checkpoints.checkpoints(output)
        counts[f"resumed from {found[-1].name if found else 'the start'}"] += 1
        counts["different"] += finish(start(argv, log)) != 0 or outcome(output) != expected
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=50, help="for each loop")
    parser.add_argument("--in-saves", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=[*STAGES, *FEATURES], default=[*STAGES, *FEATURES])
    options, different = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as folder:
        jobs = write_jobs(Path(folder, "jobs"))
        (jobs / "coin.py").write_text(COIN)
        caller = functools.cache(lambda: write_caller(jobs))
        for name in options.only:
            job, settings = FEATURES.get(name, (name, {}))
            settings = {key: str(value).replace("JOBS", str(jobs)) for key, value in settings.items()}
            source, stage = (caller(), "grpo") if job == "caller" else (jobs, job)
            (place := Path(folder, name)).mkdir()
            counts = trials(source, place, stage, options.kills, options.in_saves, options.seed, **settings)
            print(f"{name}: " + ", ".join(f"{what}: {n}" for what, n in sorted(counts.items())), flush=True)
            different += counts["different"]
    sys.exit(different > 0)


if __name__ == "__main__":
    main()
