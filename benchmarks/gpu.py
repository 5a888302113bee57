"""On a GPU: the tests that need one, then each measured time beside its estimate and its roofline.

It needs no network, no data and none of the peers. The model has random weights in Mistral-7B's shape.
Each part runs in a process of its own and is ended after 7 minutes; one that fails does not stop the rest.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import torch

from benchmarks import grpo, harness, race, seed_job, sft_dpo
from benchmarks.harness import Job, gib
from benchmarks.loaded import seconds
from benchmarks.race import ROLLOUTS
from minirlhf.config import GRPOConfig, ModelConfig
from minirlhf.jobs.estimate import Estimate
from minirlhf.jobs.job import load_job
from minirlhf.model import device as machine
from minirlhf.model.forward import ForwardPass
from minirlhf.plan.gpus import GPUS, Gpu
from minirlhf.plan.memory import Planner
from minirlhf.plan.speed import Speed

PART_SECONDS = 420
STEPS = 32  # of decoding, in one timing
TESTS = {  # pytest's arguments. A test that can use a GPU has "cuda" in its id.
    "kernel-tests": ["tests/kernels", "-k", "cuda or triton_ops or triton_nf4 or triton_attention"],
    "model-tests": ["tests/model", "tests/rollout", "-k", "cuda"],
    "other-tests": [
        "tests",
        "-k",
        "cuda",
        *(f"--ignore=tests/{name}" for name in ("kernels", "model", "rollout")),
    ],
}
PARTS = [*TESTS, "speed", "grpo", *race.PEERS, *sft_dpo.STAGES]
SMALL = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 1024}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def run_tests(part: str) -> int:
    import pytest  # the other parts run without it

    workers = ["-n", "6"] if find_spec("xdist") and torch.cuda.is_available() else []
    plug_in = ["-p", "benchmarks.optional_packages", "-rs"]
    return pytest.main(["-q", "--tb=short", *plug_in, *workers, *TESTS[part]])


def known_card(name: str | None) -> Gpu:
    """Returns the card whose assumed figures the estimates use."""
    words = harness.machine().lower().replace("-", " ").split()
    key = name or next((key for key in GPUS if key in words), None)
    return (
        GPUS[key] if key else sys.exit(f"The estimate does not know this card. Give --like {'|'.join(GPUS)}.")
    )


def measured_card(card: Gpu, device: torch.device, dtype: torch.dtype) -> Gpu:
    """Returns the card with the bandwidth and the matmul rate that it shows here."""
    size = 8192 if device.type == "cuda" else 512
    left, right, product = torch.randn(3, size, size, device=device).to(dtype)
    far = torch.ones(4 * size**2, device=device)  # far larger than any cache
    product_seconds = median(seconds(lambda: torch.mm(left, right.T, out=product)) for _ in range(9))
    reading_seconds = median(seconds(far.sum) for _ in range(9))
    return card._replace(bandwidth=far.nbytes / reading_seconds, rate=2 * size**3 / product_seconds)


def time_speed(changes: Job, card: Gpu) -> None:
    """Times the two pieces of work that `benchmarks.trace` counts."""
    config, shape = ModelConfig(), seed_job.architecture(**changes)
    device = machine.choose_device(config)
    dtype = machine.choose_dtype(config, device)
    ops = machine.choose_backend(config, shape, device, dtype, nf4=True)
    work = replace(seed_job.workload(shape), decode_rows=64)
    planner = Planner(shape, work, machine.measure_hardware(config, device, dtype, ops))
    plan = planner.choose()
    real_card = measured_card(card, device, dtype)
    estimated, bound = Speed(planner, plan, card), Speed(planner, plan, real_card)
    print(f"{harness.machine()}, {dtype}, {ops.name}\n{planner.describe(plan)}")
    for name, figures in (("Measured", real_card), (f"Assumed for the {card.name}", card)):
        print(f"{name}: {figures.bandwidth / 1e9:,.0f} GB/s and {figures.rate / 1e12:.3g} TFLOP/s")
    model = seed_job.random_model(shape, ops, device, dtype)
    adapters = seed_job.random_adapters(model)
    seed_job.apply_plan(model, plan)

    @torch.inference_mode()
    def decode_step(rows: int) -> float:
        graphs, sampling, load = seed_job.decoding(model, adapters, plan, rows, STEPS)
        timings = []
        for _ in range(4):  # the first chooses the products and records the graph
            load()
            timings.append(seconds(lambda: [graphs.step(rows, 1, sampling) for _ in range(STEPS)]))
        return median(timings[1:]) / STEPS

    times = {}
    context = seed_job.ANSWER / 2
    for rows in (1, 4, 16, 64):
        predictions = estimated.decode_step(rows, context), bound.decode_roofline(rows, context)
        times[f"Decode step, batch of {rows}"] = (decode_step(rows), *predictions)
    forward = ForwardPass(model, adapters, plan)
    passes = [seconds(lambda: seed_job.train(forward)) for _ in range(4)]
    sizes = seed_job.PROMPT + seed_job.STEP_SIZE * seed_job.ANSWER, seed_job.PROMPT + context
    predictions = estimated.training(*sizes), bound.training_roofline(*sizes)
    times["Training pass, 8 answers of 300 tokens"] = (median(passes[1:]), *predictions)
    print_times(times, "ms", 1000)


def print_times(times: dict[str, tuple[float, float, float]], unit: str, factor: float) -> None:
    """`times` has the measured, the estimated and the roofline's seconds for each piece of work."""
    header = ["Work", *(f"{name}, {unit}" for name in ("Measured", "Estimate", "Roofline")), "Share of it"]
    rows = [
        [name, *(f"{factor * x:.3g}" for x in row), f"{row[2] / row[0]:.0%}"] for name, row in times.items()
    ]
    print("", harness.table(header, rows), sep="\n")


def time_grpo(job: Job, card: Gpu, results: Path) -> None:
    result = harness.must_measure("benchmarks.grpo:ours", job)
    results.write_text(json.dumps(result))
    config = GRPOConfig(model_name=job["model"], use_4bit=True, batch_size=grpo.ROLLOUT, **job["settings"])
    config = replace(config, draft_tokens=0)  # no guess at a random model's tokens is right
    checked = load_job(config, job["rows"], [grpo.VariedReward()])
    estimate = Estimate(checked, card, mean_completion=result["tokens"] / (ROLLOUTS * grpo.ROLLOUT))
    estimated = estimate.outcome().seconds
    speed, lengths = estimate.speed(), estimate.lengths(config)
    step_bound = speed.decode_roofline(
        lengths.mean * grpo.ROLLOUT / lengths.longest(grpo.ROLLOUT), lengths.mean_position
    )
    pass_bound = speed.training_roofline(result["tokens"], seed_job.PROMPT + lengths.mean_position)
    phases = result["phases"]
    times = {
        "Sampling": (
            phases["sample"],
            estimated["sampling"],
            ROLLOUTS * lengths.longest(grpo.ROLLOUT) * step_bound,
        ),
        "Log-probs": (phases["reference"] + phases["old"], estimated["log-probs"], pass_bound / 2),
        "Training": (
            phases["backward"] + phases["update"],
            estimated["training"],
            config.num_iterations * pass_bound,
        ),
    }
    print(f"Ours, for 1,000 tokens: {grpo.each(result)}")
    print(f"Peak {gib(result['peak_bytes'])}, planned {gib(result['planned_bytes'])}")
    print_times(times, "s", 1)


def run_part(part: str, options: argparse.Namespace) -> None:
    changes = SMALL if options.allow_cpu else {}
    folder = options.folder / ("small" if changes else "mistral-7b")
    if part in TESTS:
        sys.exit(run_tests(part))
    elif part == "speed":
        time_speed(changes, known_card(options.like))
    elif part == "grpo":
        time_grpo(race.grpo_job(folder, changes), known_card(options.like), folder / "ours.json")
    elif part in race.PEERS:
        race.time_grpo_peer(part, race.grpo_job(folder, changes), folder / "ours.json")
    else:
        race.time_supervised(race.supervised_job(part, folder, changes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--like", choices=list(GPUS), help="the card to estimate for, where this one is not among them")
    default = Path(tempfile.gettempdir(), "minirlhf-benchmark")
    add("--folder", type=Path, default=default, help="keeps the random model (14 GiB) from part to part")
    add("--allow-cpu", action="store_true", help="to try this command itself, on a tiny model")
    add("--here", choices=PARTS, help="run one part in this process, with no time limit")
    options = parser.parse_args()
    options.folder = options.folder.absolute()
    if not torch.cuda.is_available() and not options.allow_cpu:
        sys.exit("There is no usable GPU here. `minirlhf doctor` says why.")
    if options.here:
        return run_part(options.here, options)
    failed = []
    for part in options.parts:
        print(f"\n## {part}\n", flush=True)
        command = [sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:], f"--folder={options.folder}"]
        # `timeout` ends the part's own children too.
        done = subprocess.run(["timeout", str(PART_SECONDS), *command, "--here", part], cwd=harness.ROOT)
        if done.returncode:
            failed.append(f"{part} (out of time)" if done.returncode == 124 else part)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
