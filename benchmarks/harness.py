"""What the benchmarks share: a new process a side, peak memory, and the search for the peer's best."""

import argparse
import contextlib
import importlib
import io
import json
import math
import os
import platform
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
ROOT = Path(__file__).resolve().parents[1]
FOUND = Path(__file__).with_name("peer_settings.json")  # the search's results, by machine
Job = dict[str, Any]
Result = dict[str, Any]  # has `cost`, lower being faster, and `peak_bytes`


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options.add_argument("--data", type=Path, default=ROOT.parent / "shared" / "data")
    options.add_argument("--tune", action="store_true", help="search the peer's settings again")
    options.add_argument("--only", choices=["ours", "peer"], help="time one side, for profiling")
    options.add_argument("--set", action="append", default=[], metavar="KEY=JSON", help="a setting of ours")
    return options


def overrides(options: argparse.Namespace) -> dict[str, Any]:
    return {key: json.loads(value) for key, value in (pair.split("=", 1) for pair in options.set)}


def machine() -> str:
    import torch

    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.split(":")[1].strip() for line in lines if "model name" in line), platform.machine())
    bf16 = ", AVX512-BF16" if any("avx512_bf16" in line for line in lines) else ""
    return f"{name}, {os.cpu_count()} cores{bf16}"


def versions() -> str:
    return ", ".join(f"{name} {version(name)}" for name in ("torch", "trl", "transformers", "bitsandbytes"))


def measure(function: str, job: Job) -> Result | None:
    """Call `module:function` on the job in a new process. None, and the end of its output, if it fails."""
    with tempfile.TemporaryDirectory() as folder:
        request = Path(folder, "job.json")
        request.write_text(json.dumps({**job, "output_dir": str(Path(folder, "out"))}))
        command = [sys.executable, "-m", "benchmarks.harness", function, str(request)]
        child = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if child.returncode:
            print(f"{function} failed ({child.returncode}):\n{child.stdout[-2000:]}", file=sys.stderr)
            return None
        for line in child.stdout.splitlines():  # or a fall-back might be timed unseen
            if line.startswith("warning:") or "replaced by formulas" in line or "No tuned kernels" in line:
                print(f"{function}: {line}", file=sys.stderr)
        return json.loads(request.read_text())


def must_measure(function: str, job: Job) -> Result:
    return measure(function, job) or sys.exit(1)


def dtypes(*others: str) -> list[str]:
    """The likeliest first, so that a slow one can be cut short."""
    fast_bf16 = "BF16" in machine() or "cores" not in machine()
    return ["bf16", *others, "fp32"] if fast_bf16 else ["fp32", "bf16", *others]


def remembered(name: str) -> Job | None:
    return json.loads(FOUND.read_text()).get(f"{machine()} | {name}") if FOUND.exists() else None


def remembered_nearby(name: str) -> Job | None:
    """Returns this machine's settings, or else, with a notice, those of a CPU that has the same dtypes."""
    if own := remembered(name):
        return own
    for key, settings in json.loads(FOUND.read_text()).items():
        where, _, job = key.partition(" | ")
        if (
            job == name
            and "cores" in where
            and "cores" in machine()
            and ("BF16" in where) == ("BF16" in machine())
        ):
            print(f"{name}: TRL's settings are those found on {where}. --tune searches here.", flush=True)
            return settings
    return None


def best_settings(
    name: str, choices: dict[str, list[Any]], trial: Callable[[Job], Result | None], again: bool
) -> Job:
    """Try each choice in turn, keeping whatever is faster. The result is remembered for this machine.

    A size is tried only while its neighbour is the best so far. Any other trial is cut off once it
    has taken half as long again as the best one. A shared machine drifts, so the best one is timed
    again after each rival.
    """
    if (best := remembered(name)) and not again:
        return best

    def run(settings: Job, seconds: float) -> tuple[float, float]:
        start = time.perf_counter()
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            result = trial(settings)
        except (TooSlow, RuntimeError) as error:  # the second is out of memory, or an op without this dtype
            result = None
            print(f"{name}: {settings}: {error!r:.200}", file=sys.stderr, flush=True)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        if result:
            print(f"{name}: {settings}: {result['cost']:.3f}", file=sys.stderr, flush=True)
        return result["cost"] if result else math.inf, time.perf_counter() - start

    def give_up(*_: object) -> None:
        raise TooSlow

    signal.signal(signal.SIGALRM, give_up)
    best = {setting: values[0] for setting, values in choices.items()}
    cost, seconds = run(best, 0)
    for setting, values in choices.items():
        for value in values[1:]:
            is_size = type(value) is int
            low, high = sorted((value, best[setting]))
            if not (is_size and any(low < other < high for other in values)):
                new = run({**best, setting: value}, 0 if is_size or cost == math.inf else 1.5 * seconds)
                cost, seconds = run(best, 0) if new[0] < math.inf else (cost, seconds)
                if new[0] < cost:
                    best[setting], (cost, seconds) = value, new
    found = {**(json.loads(FOUND.read_text()) if FOUND.exists() else {}), f"{machine()} | {name}": best}
    FOUND.write_text(json.dumps(found, indent=2, sort_keys=True) + "\n")
    return best


class TooSlow(BaseException):
    """Not an Exception, so that no library swallows it."""


def tuned(name: str, trial: str, choices: dict[str, list[Any]], job: Job, again: bool) -> Job:
    """`best_settings` with all the trials in one new process: importing TRL takes longer than some trials."""
    if again or not remembered(name):
        search = {"name": name, "trial": trial, "choices": choices, "job": job}
        print(*must_measure("benchmarks.harness:search", search)["tried"], sep="\n", file=sys.stderr)
    return remembered(name) or sys.exit(f"{FOUND} has no settings for {name}")


def search(request: Job) -> Result:
    function, log = _find(request["trial"]), io.StringIO()
    job = {**request["job"], "output_dir": request["output_dir"]}
    with contextlib.redirect_stderr(log):
        best_settings(request["name"], request["choices"], lambda peer: function({**job, "peer": peer}), True)
    return {
        "tried": [line[line.index("{") :] for line in log.getvalue().splitlines() if request["name"] in line]
    }


def _find(name: str) -> Callable[[Job], Result]:
    module, function = name.split(":")
    return getattr(importlib.import_module(module), function)


def peak_bytes() -> int:
    """Of this process: the allocator's peak on a GPU, the resident set's on a CPU."""
    import torch

    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    status = Path("/proc/self/status")
    if status.exists():  # ru_maxrss would start from the parent's size
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def gib(count: float) -> str:
    return f"{count / 2**30:.2f} GiB"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    if not path.exists():
        sys.exit(f"{path} is missing. docs/benchmarks.md says where the data comes from; see also --data.")
    return [json.loads(line) for line in path.read_text().splitlines()]


if __name__ == "__main__":
    request = Path(sys.argv[2])
    result = _find(sys.argv[1])(json.loads(request.read_text()))
    request.write_text(json.dumps({**result, "peak_bytes": peak_bytes()}))
