"""On a GPU: are the results right, how fast is each piece of work, and who wins the race? Writes one report.

Each of the three parts stands alone, and is ended after 7.5 minutes. Each of their steps is a process of its
own, whose warnings are in the report; one that fails does not stop the rest. Only the race to a held-out
reward needs a download, and only the race needs TRL.
"""

import argparse
import platform
import re
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks import gpu_probes, harness, race, sft_dpo
from minirlhf import __version__
from minirlhf.plan.gpus import GPUS, Gpu

PARTS = {  # each step's seconds. What one leaves goes to the next.
    "right": {
        "check:mistral-7b": 140,
        "check:qwen3-4b": 90,
        "check:qwen3.5-4b": 130,
        "capture": 20,
        "memory": 70,
    },
    "speed": {"time:mistral-7b": 160, "time:qwen3-4b": 120, "time:qwen3.5-4b": 170},
    "race": {"grpo": 150, "trl-bf16": 170, "reward": 130},
}
TESTS = ["tests", "-k", "cuda or triton_ops or triton_nf4 or triton_attention"]  # those that can use a GPU
OTHER_STEPS = ["tests", *(peer for peer in race.PEERS if peer not in PARTS["race"]), *sft_dpo.STAGES]
PACKAGES = ("torch", "triton", "bitsandbytes", "fla-core", "trl", "transformers")


def known_card(name: str | None) -> Gpu:
    """Returns the card whose assumed figures the estimates use. An unknown one is set beside the A40."""
    words = harness.machine().lower().replace("-", " ").split()
    return GPUS[name or next((key for key in GPUS if key in words), "a40")]


def run_tests() -> None:
    import pytest  # the other steps run without it

    workers = ["-n", "6"] if find_spec("xdist") and gpu_probes.ON_GPU else []
    sys.exit(pytest.main(["-q", "--tb=short", "-p", "benchmarks.optional_packages", "-rs", *workers, *TESTS]))


def run_step(step: str, options: argparse.Namespace) -> None:
    changes = {} if gpu_probes.ON_GPU else gpu_probes.SMALL
    folder = options.folder / ("small" if changes else "mistral-7b")
    kind, _, shape = step.partition(":")
    if kind == "check":
        gpu_probes.check_results(shape)
    elif kind == "time":
        gpu_probes.time_work(shape, known_card(options.like))
    elif step == "capture":
        gpu_probes.check_failed_capture()
    elif step == "memory":
        shallow = folder.with_name(f"{folder.name}-shallow")  # it loads in seconds
        race.run_out_of_memory(race.grpo_job(shallow, changes | {"num_hidden_layers": 4}))
    elif step == "tests":
        run_tests()
    elif step == "grpo":
        race.time_grpo(race.grpo_job(folder, changes), known_card(options.like), folder / "ours.json")
    elif step == "reward":
        race.to_a_reward(race.write_model(folder, changes) if changes else options.model, bool(changes))
    elif step in race.PEERS:
        race.time_grpo_peer(step, race.grpo_job(folder, changes), folder / "ours.json")
    else:
        race.time_supervised(race.supervised_job(step, folder, changes))


def run_part(steps: dict[str, int], options: argparse.Namespace) -> tuple[str, list[str]]:
    """Returns the part's text for the report, and the steps that failed."""
    text, failed = "", []
    deadline = time.monotonic()
    for step, allowed in steps.items():
        start, deadline = time.monotonic(), deadline + allowed
        print(f"\n### {step}\n", flush=True)
        command = [sys.executable, "-u", "-m", "benchmarks.gpu", *sys.argv[1:], f"--folder={options.folder}"]
        limit = ["timeout", "-k", "5", str(max(1, int(deadline - start)))]  # which ends its children too
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
        with subprocess.Popen([*limit, *command, "--here", step], cwd=harness.ROOT, **output) as child:
            lines = []
            for line in child.stdout:
                if [line] != lines[-1:]:
                    print(line, end="", flush=True)
                    lines.append(line)
        taken = time.monotonic() - start
        outcome = (
            "passed" if not child.returncode else "out of time" if start + taken >= deadline - 1 else "failed"
        )
        text += f"\n### {step}: {outcome}, {taken:.0f} s\n\n````\n{''.join(lines)}````\n"
        if child.returncode:
            failed.append(f"{step} ({outcome})")
    return text, failed


def describe_machine() -> str:
    installed = {found.name.replace("_", "-"): found.version for found in metadata.distributions()}
    versions = ", ".join(f"{name} {installed.get(name, 'absent')}" for name in PACKAGES)
    card = "A REHEARSAL on a tiny model, with no GPU"
    if gpu_probes.ON_GPU:
        query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
        card = subprocess.getoutput(" ".join(query)).partition("\n")[0]
    ours = f"minirlhf {__version__}, Python {platform.python_version()}"
    return f"{card}; {ours}, {versions}, CUDA {torch.version.cuda}"


def add_to_report(path: Path, part: str, text: str) -> None:
    """Replaces the part's section, and keeps the others'. The report names no home folder."""
    earlier = path.read_text(encoding="utf-8") if path.exists() else "# minirlhf on a GPU\n"
    others = re.sub(rf"(?ms)^## {re.escape(part)}\n.*?(?=^## |\Z)", "", earlier)
    section = f"## {part}\n\n{describe_machine()}\n{text}".replace(f"{Path.home()}/", "~/")
    path.write_text(f"{others.rstrip()}\n\n{section}", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=[*PARTS, *OTHER_STEPS], default=list(PARTS))
    add("--report", type=Path, default=Path("gpu-report.md"))
    add("--like", choices=list(GPUS), help="the card to estimate for, where this one is not among them")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for the race to a held-out reward")
    default = Path(tempfile.gettempdir(), "minirlhf-benchmark")
    add("--folder", type=Path, default=default, help="keeps the random models (16 GiB) from part to part")
    add("--allow-cpu", action="store_true", help="to try this command itself, on a tiny model")
    steps = [*(step for part in PARTS.values() for step in part), *OTHER_STEPS]
    add("--here", choices=steps, help="run one step in this process, with no time limit")
    options = parser.parse_args()
    options.folder = options.folder.absolute()
    if not gpu_probes.ON_GPU and not options.allow_cpu:
        sys.exit("There is no usable GPU here. `minirlhf doctor` says why.")
    if options.here:
        return run_step(options.here, options)
    if not options.report.parent.is_dir():
        sys.exit(f"{options.report.parent} is not a folder. Give another --report.")
    failed = []
    for part in options.parts:
        print(f"\n## {part}", flush=True)
        text, own = run_part(PARTS.get(part, {part: 450}), options)
        add_to_report(options.report, part, text)
        failed += own
    print(f"\nThe report is {options.report}. Please send it to the project, whatever it says.")
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
