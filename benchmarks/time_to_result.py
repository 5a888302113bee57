"""The time to a held-out reward: our defaults against tuned TRL, and against our own best setting.

Each run is kept in --results, so a benchmark that was stopped goes on, and parts can run side by side.
"""

import argparse
import json
import math
import os
import sys
from itertools import pairwise, product
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from benchmarks import harness
from benchmarks.harness import Job, Result
from benchmarks.tasks import TASKS, UNSEEN

RATES = (6e-4, 3e-4, 1.2e-3, 1.5e-4)
BATCH_SIZES = (64, 32, 16)
SEARCH_SEEDS, SEEDS = (0, 4), (1, 2, 3)
COMPLETIONS = 768  # the most in a run
SCORE_EVERY = 64  # completions
SIDES = ("defaults", "formulas", "searched", "TRL")
UNSEARCHED: dict[str, Job] = {"defaults": {}, "formulas": {"kernels": "formula"}}
WITH_FINAL = ("defaults", "TRL")  # the others stop at the target
Points = list[dict[str, Any]]


class Race:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options

    def run(self, function: str, job: Job, **more: Any) -> Result:
        """Returns the result of a function of learners.py. `more` does not set one job apart from another."""
        job = {"model": self.options.model, **job}
        path = self.options.results
        for line in harness.read_jsonl(path) if path.exists() else []:
            if (line["function"], line["job"]) == (function, job):
                return line["result"]
        result = harness.must_measure(f"benchmarks.learners:{function}", job | more)
        with open(path, "a", encoding="utf-8") as file:
            file.write(json.dumps({"function": function, "job": job, "result": result}) + "\n")
        return result

    def search(self, task: str) -> dict[str, list[Job]]:
        """Returns each side's fastest rate and batch size, and the one that led before it.

        It goes by the training reward of two seeds of its own.

        The maths is the same, so the completions that a setting needs are counted once, with our trainer.
        TRL's seconds are those completions at its own measured price for that batch size.
        """
        target = TASKS[task].target
        best = {"searched": math.inf, "TRL": math.inf}  # seconds
        leaders: dict[str, list[Job]] = {side: [] for side in best}
        for size, rate in product(BATCH_SIZES, RATES):
            settings = {"batch_size": size, "learning_rate": rate, "lr_scheduler_type": "constant"}
            price, costs = self.peer_price(size), dict.fromkeys(best, 0.0)  # added up over the seeds
            for seed in SEARCH_SEEDS:
                spare = {side: best[side] - costs[side] for side in best}
                if not any(seconds > 0 for seconds in spare.values()):
                    break
                job = {"task": task, "completions": COMPLETIONS, "settings": settings | {"seed": seed}}
                too_late = {"seconds": spare["searched"], "completions": spare["TRL"] / price}
                points = self.run("ours", job, stop_at=target, give_up_past=too_late)["points"]
                costs["searched"] += first_at(points, target, "seconds", "training_reward")
                costs["TRL"] += first_at(points, target, "completions", "training_reward") * price
            for side, cost in costs.items():
                if cost < best[side]:
                    best[side] = cost
                    leaders[side].append(settings)
        return {side: found[-2:] for side, found in leaders.items()}

    def peer_price(self, size: int) -> float:
        """Returns TRL's seconds for a completion, after a first step that warms it up."""
        settings = {"batch_size": size, "seed": SEARCH_SEEDS[0]}
        job = {"task": "sums", "completions": size + max(size, 32), "settings": settings}
        first, *_, last = self.run("peer", job | {"peer": self.peer_settings()})["points"]
        return (last["seconds"] - first["seconds"]) / (last["completions"] - first["completions"])

    def peer_settings(self) -> Job:
        choices = {
            "dtype": harness.dtypes("bf16 autocast"),
            "micro_batch": [8, 16, 4, 32, 2],
            "attention": ["sdpa", "eager"],
            "checkpointing": [False],
        }
        job = {"model": self.options.model, "task": "sums", "completions": 32, "settings": {"batch_size": 32}}
        name = f"time to a result | {self.options.model}"
        again, self.options.tune = self.options.tune, False
        return harness.tuned(name, "benchmarks.learners:peer_trial", choices, job, again)

    def race(self, task: str, side: str) -> list[Result]:
        """Returns a side's runs. The search is noisy, so both its settings race, and the faster counts."""
        if side in UNSEARCHED:
            return self.runs(task, side, UNSEARCHED[side])
        leaders = self.search(task)[side]
        if not leaders:
            sys.exit(f"{task}: no searched setting reached the target. Try another --model or --tasks.")
        entries = [self.runs(task, side, settings) for settings in leaders]
        return min(entries, key=lambda runs: median(to_target(task, runs, "seconds")))

    def runs(self, task: str, side: str, settings: Job) -> list[Result]:
        """Returns one run for each seed."""
        start = {"completions": 0, "seconds": 0, "tokens": 0, "decode_steps": 0}
        start["reward"] = self.run("base_reward", {"task": task})["reward"]
        results = []
        for seed in SEEDS:
            job = {"task": task, "completions": COMPLETIONS, "score_every": SCORE_EVERY}
            job |= {"settings": settings | {"seed": seed}, "final": COMPLETIONS if side in WITH_FINAL else 0}
            if side == "TRL":
                result = self.run("peer", job | {"peer": self.peer_settings()})
            else:
                result = self.run("ours", job)
            scored = [point for point in result["points"] if "reward" in point]
            results.append(result | {"points": [start, *scored], "settings": settings})
        return results


def first_at(points: Points, target: float, key: str, reward: str = "reward") -> float:
    """Returns `key` where the curve first reaches the target, by a straight line between two points."""
    for before, after in pairwise(points):
        if after[reward] >= target > before[reward]:
            share = (target - before[reward]) / (after[reward] - before[reward])
            return before[key] + share * (after[key] - before[key])
    return math.inf


def to_target(task: str, runs: list[Result], key: str) -> list[float]:
    return [first_at(run["points"], TASKS[task].target, key) for run in runs]


def table_row(task: str, side: str, runs: list[Result]) -> list[str]:
    def whole(value: float) -> str:
        return f"{value:,.0f}" if value < math.inf else "never"

    settings, seconds = runs[0]["settings"], to_target(task, runs, "seconds")
    given = f" ({settings['learning_rate']:g}, {settings['batch_size']})" if "batch_size" in settings else ""
    finals = [run["points"][-1]["reward"] for run in runs]
    return [
        f"`{task}`, {runs[0]['points'][0]['reward']:.2f} to {TASKS[task].target}",
        side + given,
        f"{whole(median(seconds))} ({', '.join(map(whole, seconds))})",
        whole(median(to_target(task, runs, "tokens"))),
        whole(median(to_target(task, runs, "decode_steps"))),
        f"{median(finals):.2f} ({', '.join(f'{final:.2f}' for final in finals)})"
        if side in WITH_FINAL
        else "",
        f"{median(run['start_up'] for run in runs):.0f}",
        harness.gib(median(run["peak"] for run in runs)),
    ]


def plot(results: dict[str, dict[str, list[Result]]], path: Path) -> None:
    from matplotlib.figure import Figure

    raced = {task: sides for task, sides in results.items() if "TRL" in sides}
    figure = Figure(figsize=(3 * len(raced), 2.8), layout="constrained")
    for axes, (task, sides) in zip(
        figure.subplots(1, len(raced), sharey=True, squeeze=False)[0], raced.items()
    ):
        for colour, (side, label) in enumerate(
            {"defaults": "minirlhf, defaults", "TRL": "TRL, tuned"}.items()
        ):
            for number, run in enumerate(sides[side]):
                x, y = ([point[name] for point in run["points"]] for name in ("seconds", "reward"))
                axes.plot(x, y, "o-", color=f"C{colour}", markersize=3, label=None if number else label)
        axes.axhline(TASKS[task].target, color="grey", linestyle=":")
        axes.set(title=task, xlabel="seconds", ylim=(0, 1.02))
    figure.axes[0].set(ylabel="held-out reward")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--tune", action="store_true", help="search TRL's dtype and micro-batch again")
    parser.add_argument("--results", type=Path, default=Path("time-to-result.jsonl"))
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # for the runs, which count their own processor time
    race = Race(options)
    results = {}
    for task in options.tasks:  # the unseen task only tests the defaults
        sides = [side for side in options.sides if task != UNSEEN or side in ("defaults", "searched")]
        results[task] = {side: race.race(task, side) for side in sides}

    print(f"{options.model} on {harness.machine()}; {harness.versions()}")
    header = ["Task", "Side", "Seconds", "Tokens", "Decode steps", "Final reward", "Start-up, s", "Peak"]
    rows = [table_row(task, *side) for task, sides in results.items() for side in sides.items()]
    print(harness.table(header, rows))
    for side, other in (("TRL", "defaults"), ("TRL", "formulas"), ("defaults", "searched")):
        ratios = [
            median(to_target(task, sides[side], "seconds")) / median(to_target(task, sides[other], "seconds"))
            for task, sides in results.items()
            if side in sides and other in sides
        ]
        mean = f"{geometric_mean(ratios):.1f}" if ratios and all(0 < r < math.inf for r in ratios) else "none"
        print(f"{side} / {other}: {', '.join(f'{ratio:.1f}' for ratio in ratios)}; geometric mean {mean}")
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
