"""`minirlhf doctor`: whether this machine can train, and the remedy for each thing that stands in the way."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from minirlhf.config.loading import read_settings
from minirlhf.data.hub import is_usable
from minirlhf.errors import UserError
from minirlhf.launch.install import ASK_DRIVER, LEAST_DRIVER, TorchBuild, parse_driver
from minirlhf.plan.host import free_host_memory
from minirlhf.plan.memory import size_text

USAGE = """minirlhf doctor [config.yaml] [key=value ...]

Checks the driver, torch's CUDA build, the GPU, bitsandbytes, the Slurm allocation, the model cache and
the disks. With a config, or --model NAME, it looks for that model. It downloads nothing."""
_GIB = 2**30
_REINSTALL = "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu126"
# In a process of its own, because a library that does not match the GPU may crash it.
_NF4_TRIAL = """\
import sys, torch, bitsandbytes as bnb
weight = torch.linspace(-1, 1, 4096, device=sys.argv[1]).view(64, 64)
packed, state = bnb.functional.quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
error = (bnb.functional.dequantize_4bit(packed, state).view(64, 64) - weight).abs().max().item()
print(bnb.__version__)
sys.exit(0 if error < 0.2 else f"an NF4 round trip is off by {error}")"""


class Finding(NamedTuple):
    level: Literal["ok", "note", "FAIL"]
    text: str
    remedy: str = ""


class Machine(NamedTuple):
    """What the GPU checks go by."""

    build: TorchBuild
    gpus: list[tuple[str, tuple[int, int]]]  # those that torch sees: name and compute capability
    problem: str | None  # why a GPU that was given cannot be used, as training would find it
    driver: str  # what nvidia-smi says: the version, or why it fails


def inspect_machine() -> Machine:
    import torch

    from minirlhf.model.device import gpu_problem

    seen = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    gpus = [(torch.cuda.get_device_name(i), torch.cuda.get_device_capability(i)) for i in seen]
    build = TorchBuild(torch.__version__, torch.version.cuda, rocm=bool(torch.version.hip))
    _, driver = _try(ASK_DRIVER.split(), 60)
    return Machine(build, gpus, gpu_problem(), driver)


def _try(argv: list[str], seconds: int) -> tuple[bool, str]:
    """Whether a program succeeds, and its last line."""
    try:
        done = subprocess.run(argv, capture_output=True, text=True, errors="replace", timeout=seconds)
    except subprocess.TimeoutExpired:
        return False, f"no answer in {seconds} s"
    except OSError as error:
        return False, str(error.strerror)
    said = done.stderr.strip() if done.returncode and done.stderr.strip() else done.stdout.strip()
    return not done.returncode, (said.splitlines() or [f"exit {done.returncode}"])[-1]


def check_driver(machine: Machine) -> Finding:
    said = f"nvidia-smi: {machine.driver}"
    if parse_driver(machine.driver) or machine.gpus:
        return Finding("ok", said)
    if machine.problem:
        remedy = "Start a container with --nv or --gpus all, or ask the admin to mend the driver."
        return Finding("FAIL", said, remedy)
    return Finding("note", f"{said}, so training runs on the CPU", "On a cluster, try: minirlhf slurm shell")


def check_build(machine: Machine) -> Finding:
    build, driver = machine.build, parse_driver(machine.driver)
    if not build.is_supported:
        return Finding("FAIL", f"{build} is older than 2.5", f"Run: {_REINSTALL}")
    has_unseen_gpu = not machine.gpus and (driver or machine.problem)
    if has_unseen_gpu and (problem := build.gpu_problem(driver)):
        return Finding("FAIL", problem, f"With a driver of {LEAST_DRIVER[12]} or later, run: {_REINSTALL}")
    return Finding("ok", str(build))


def check_capability(machine: Machine) -> Finding:
    if not machine.gpus:
        return Finding("note", "torch sees no GPU")
    listed = ", ".join(f"{name} ({major}.{minor})" for name, (major, minor) in machine.gpus)
    if machine.problem:
        return Finding("FAIL", f"torch cannot compute on {listed}", machine.problem)
    if min(capability for _, capability in machine.gpus) < (8, 0):
        return Finding("note", f"{listed}: no real bf16, so training uses fp16 with loss scaling")
    return Finding("ok", listed)


def check_bitsandbytes(machine: Machine) -> Finding:
    device = "cuda" if machine.gpus else "cpu"
    worked, said = _try([sys.executable, "-c", _NF4_TRIAL, device], 600)
    if worked:
        return Finding("ok", f"{said}, NF4 works on {device}")
    # Naming torch keeps pip from replacing it for the sake of a newer bitsandbytes.
    upgrade = f"pip install --upgrade bitsandbytes torch=={machine.build.version.partition('+')[0]}"
    remedy = f"Run `{upgrade}`. Until then, set use_4bit: false."
    return Finding("FAIL", f"NF4 fails on {device}: {said}", remedy)


def check_allocation(machine: Machine, environ: Mapping[str, str]) -> Finding:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    job = environ.get("SLURM_JOB_ID")
    text = f"GPUs {len(machine.gpus)}, CPUs {cpus}, free memory {size_text(free_host_memory())}"
    text = f"Slurm job {job}: {text}" if job else text
    if machine.problem:
        return Finding("FAIL", f"{text}; a GPU is allocated but unusable", machine.problem)
    given = environ.get("SLURM_GPUS_ON_NODE", "0")
    if job and given.isdecimal() and int(given) != len(machine.gpus):
        remedy = "Leave CUDA_VISIBLE_DEVICES to Slurm, and ask for each GPU that you use with --gres=gpu:N."
        return Finding("FAIL", f"{text}, but Slurm gave it {given}", remedy)
    if not job and shutil.which("sbatch"):
        remedy = "Do not train here. Run: minirlhf slurm shell"
        return Finding("note", f"{text}, outside any Slurm job", remedy)
    return Finding("ok", text)


def check_model(name: str | None, cache: Path, offline: bool) -> Finding:
    if not name:
        return Finding("ok", f"{cache} holds {len(list(cache.glob('models--*')))} models")
    if folder := _complete_copy(name, cache):
        return Finding("ok", f"{name} is complete in {folder}")
    if Path(name).expanduser().exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        remedy = "Give a folder with config.json, the tokenizer and every safetensors file."
        return Finding("FAIL", f"{name} is not a complete model", remedy)
    fetch = f"python -m minirlhf.launch.remote.fetch {name}"
    remedy = f"Where there is a network, with HF_HUB_OFFLINE unset, run: {fetch}"
    if offline:
        return Finding("FAIL", f"{name} is not in {cache}, and the hub is switched off", remedy)
    return Finding("note", f"{name} is not in {cache} yet, so the first run downloads it", remedy)


def _complete_copy(name: str, cache: Path) -> Path | None:
    folders = [Path(name).expanduser()]
    with suppress(OSError, ValueError):
        repository = cache / f"models--{name.replace('/', '--')}"
        folders.append(repository / "snapshots" / (repository / "refs/main").read_text().strip())
    return next((folder for folder in folders if os.path.isdir(folder) and is_usable(folder, True)), None)


def check_disk(folder: Path, remedy: str) -> Finding:
    """A 7B model takes 15 GiB, and each of its checkpoints about one."""
    existing = next(filter(os.path.exists, (folder.absolute(), *folder.absolute().parents)))
    try:
        with tempfile.TemporaryFile(dir=existing) as file:  # a quota shows only when writing
            file.write(bytes(1 << 20))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        return Finding("FAIL", f"cannot write to {existing}: {error.strerror}", remedy)
    free = shutil.disk_usage(existing).free
    text = f"{size_text(free)} free for {folder}"
    if free >= 20 * _GIB:
        return Finding("ok", text)
    return Finding("note" if free >= _GIB else "FAIL", text, remedy)


def examine(settings: Mapping[str, Any]) -> Iterator[tuple[str, Finding]]:
    from huggingface_hub import constants

    try:
        machine = inspect_machine()
    except (ImportError, OSError, RuntimeError) as error:
        yield "CUDA build", Finding("FAIL", f"torch does not load: {error}", f"Run: {_REINSTALL}")
    else:
        yield "driver", check_driver(machine)
        yield "CUDA build", check_build(machine)
        yield "compute capability", check_capability(machine)
        yield "bitsandbytes", check_bitsandbytes(machine)
        yield "allocation", check_allocation(machine, os.environ)
    cache = Path(constants.HF_HUB_CACHE)
    names = [str(name) for key in ("model_name", "sft_model_path") if (name := settings.get(key))]
    for name in names or [""]:
        yield "model cache", check_model(name, cache, constants.HF_HUB_OFFLINE)
    output = Path(str(settings.get("output_dir") or ".")).expanduser()
    yield "disk", check_disk(cache, "Free some space, or set HF_HUB_CACHE to a folder on a larger disk.")
    yield "disk", check_disk(output, "Free some space, or set output_dir to a folder on a larger disk.")


def main(argv: Sequence[str]) -> None:
    rest = argparse.ArgumentParser(usage=USAGE, allow_abbrev=False).parse_known_args(argv)[1]
    failed = []
    for topic, finding in examine(read_settings(rest)):
        print(f"{finding.level:<5} {topic + ':':<20}{finding.text}", flush=True)
        if finding.remedy:
            print(f"{'':<26}{finding.remedy}", flush=True)
        failed += [topic] if finding.level == "FAIL" else []
    if failed:
        raise UserError(f"these checks failed: {', '.join(dict.fromkeys(failed))}. Their remedies are above.")
