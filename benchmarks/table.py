"""Speed by the token: each job with our kernels, with `kernels: formula`, and with TRL, one after another.

By default the jobs are cut down so that the table takes about 12 minutes on two cores, and TRL's settings are
those that were found before. docs/benchmarks.md lists the cuts.
"""

import argparse
import json
import random
import subprocess
import tempfile
from collections.abc import Callable
from typing import NamedTuple

from benchmarks import grpo, harness, sft_dpo, vision
from benchmarks.harness import Job, gib


class Row(NamedTuple):
    title: str
    module: str  # which has `ours` and `peer`
    job: Job
    settings_name: str  # in peer_settings.json
    search: Callable[[], Job]  # for TRL's best settings
    peer_changes: Job


def grpo_row(name: str, options: argparse.Namespace) -> Row:
    job = grpo.make_job(name, options.model, options.data, rollouts=3 if options.full else 1)
    settings = job["settings"]
    if not options.full:
        iterations = 1 if name == "long-prompt" else settings["num_iterations"]
        settings |= {"num_generations": 8, "generation_batch_size": 8}
        settings |= {"num_iterations": iterations, "max_steps": iterations}
        job["rows"] = job["rows"][:1]
    what = {"bio": "NF4", "long-prompt": "512-token prompts", "short": "short prompts"}[name]
    title = f"GRPO, G={settings['num_generations']}, {what}"
    settings_name = f"grpo {name} | {options.model}"
    return Row(title, "grpo", job, settings_name, lambda: grpo.peer_settings(name, job, options.tune), {})


def supervised_row(stage: str, options: argparse.Namespace) -> Row:
    sizes = sft_dpo.STAGES[stage]
    count = sizes["rows"] if options.full else {"sft": 8, "dpo": 4}[stage]
    rows = json.loads((options.data / "biorlhf" / sizes["file"]).read_text())
    job = {**sizes, "stage": stage, "rows": random.Random(0).sample(rows, count)}
    job |= {"model": options.model, "use_4bit": True}
    settings_name = f"{stage} | {options.model}"
    return Row(
        f"{stage.upper()}, NF4",
        "sft_dpo",
        job,
        settings_name,
        lambda: sft_dpo.peer_settings(job, options.tune),
        {},
    )


def vision_row(options: argparse.Namespace, scratch: str) -> Row:
    rows = vision.load_rows(argparse.Namespace(episodes=None, limit=1, data=options.data))
    job = vision.make_job(rows if options.full else rows[:3], 3 if options.full else 1, options, scratch)
    job["step"] = len(job["rows"])
    harness.must_measure("benchmarks.vision_model:write_model", job)
    name = "vision | login"
    title = "SFT on GUI episodes, a random Qwen2.5-VL"
    in_order = {"rows": vision.in_our_order(job)}
    return Row(title, "vision", job, name, lambda: vision.peer_settings(name, job, options.tune), in_order)


def measure(row: Row, options: argparse.Namespace) -> list[str]:
    """Returns the row's cells, and prints each side's own figures."""
    searches = options.full or options.tune
    settings = (None if searches else harness.remembered_nearby(row.settings_name)) or row.search()
    sides = {
        "ours": ("ours", {"ours": harness.overrides(options)}),
        "formulas": ("ours", {"ours": {**harness.overrides(options), "kernels": "formula"}}),
        "TRL": ("peer", {**row.peer_changes, "peer": settings}),
    }
    unit = "s for 1,000 tokens" if row.module == "grpo" else "s"
    results = {}
    for side, (function, changes) in sides.items():
        result = results[side] = harness.must_measure(
            f"benchmarks.{row.module}:{function}", row.job | changes
        )
        tokens = f", {result['tokens']:,} tokens" if "tokens" in result else ""
        print(
            f"- {row.title}, {side}: {result['cost']:.1f} {unit}{tokens}, {gib(result['peak_bytes'])}",
            flush=True,
        )
    print(f"  TRL's settings: {settings}", flush=True)
    theirs = results.pop("TRL")
    if row.module == "vision":
        vision.require_same_work(results["ours"], theirs)
    speeds = [f"{theirs['cost'] / result['cost']:.1f}x" for result in results.values()]
    return [row.title, *speeds, f"{results['ours']['peak_bytes'] / theirs['peak_bytes']:.0%}"]


def main() -> None:
    names = ["short", "bio", "long-prompt", "sft", "dpo", "vision"]
    parser = harness.parser(__doc__)
    parser.add_argument("--rows", nargs="+", choices=names, default=names)
    parser.add_argument("--full", action="store_true", help="the whole workloads, which take over an hour")
    options = parser.parse_args()
    if options.only:
        parser.error("the table needs both sides; each job's own benchmark takes --only")
    commit = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=harness.ROOT, capture_output=True)
    print(
        f"{options.model} on {harness.machine()}; {harness.versions()}; {commit.stdout.decode()}", flush=True
    )
    cells = []
    try:
        with tempfile.TemporaryDirectory() as scratch:
            for name in options.rows:
                if name == "vision":
                    row = vision_row(options, scratch)
                else:
                    row = (grpo_row if name in grpo.WORKLOADS else supervised_row)(name, options)
                cells.append(measure(row, options))
    finally:  # the rows that are done survive Ctrl-C
        print("", harness.table(["Job", "Speed", "With `kernels: formula`", "Peak memory"], cells), sep="\n")


if __name__ == "__main__":
    main()
