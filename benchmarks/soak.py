"""Runs each loop for many steps on a tiny model, and checks that its memory stays flat.

    python -m benchmarks.soak [--steps 2000]

Evaluation, checkpoints and logs are on. Growth is measured from the second tenth of the run to the
last, since allocators take a while to settle.
"""

import argparse
import functools
import gc
import json
import os
import sys
import tempfile
import threading
import time
from pathlib import Path
from statistics import median

from benchmarks.tiny_runs import STAGES, arguments, finish, read_lines, start, write_jobs
from minirlhf.plan.host import resident_memory
from minirlhf.plan.memory import MIB
from minirlhf.policy import Policy

READINGS = 50
MOST_GROWTH = {"MiB": 5, "objects": 500, "files": 0, "threads": 0}


def take_readings(path, every):
    """Runs in the child."""

    def optim_step(policy, *args, real=Policy.optim_step):
        metrics = real(policy, *args)
        if policy.steps % every == 0:
            gc.collect()
            reading = {
                "MiB": resident_memory() / MIB,
                "objects": len(gc.get_objects()),
                "files": len(os.listdir("/dev/fd")),
                "threads": threading.active_count(),
            }
            with open(path, "a") as file:
                file.write(json.dumps(reading) + "\n")
        return metrics

    gc.freeze()  # the imports' objects would make each collection slow
    Policy.optim_step = optim_step


def soak(jobs, folder, stage, steps, readings=READINGS):
    """Each figure's median in the second and in the last tenth of the run."""
    path, log = Path(folder, f"{stage}-readings.jsonl"), Path(folder, f"{stage}.log")
    settings = {"max_steps": steps, "save_steps": steps // 20, "eval_steps": steps // 10, "test_size": 0.2}
    argv = arguments(jobs, stage, Path(folder, stage), learning_rate=1e-4, **settings)
    process = start(argv, log, functools.partial(take_readings, path, steps // readings))
    assert finish(process, seconds=120 + steps) == 0, log.read_text()
    lines, tenth = read_lines(path), readings // 10
    parts = lines[tenth : 2 * tenth], lines[-tenth:]
    return {key: [median(line[key] for line in part) for part in parts] for key in MOST_GROWTH}


def grown(figures):
    return [key for key, (early, late) in figures.items() if late - early > MOST_GROWTH[key]]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=2000, help="100 or more")
    steps, failed = parser.parse_args().steps, False
    with tempfile.TemporaryDirectory() as folder:
        jobs = write_jobs(Path(folder, "jobs"))
        for stage in STAGES:
            began = time.monotonic()
            figures = soak(jobs, folder, stage, steps)
            changes = ", ".join(f"{key} {early:.5g} -> {late:.5g}" for key, (early, late) in figures.items())
            print(f"{stage}: {steps} steps in {time.monotonic() - began:.0f} s; {changes}", flush=True)
            failed |= bool(grown(figures))
    sys.exit(failed)


if __name__ == "__main__":
    main()
