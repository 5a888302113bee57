"""What a job used against what it asked for, and what to ask next time. It ends each finished job's log."""

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from minirlhf.errors import run_command
from minirlhf.launch.remote.progress import RunReport, json_lines, read_progress
from minirlhf.launch.remote.ssh import Host, quote_path
from minirlhf.plan.memory import size_text
from minirlhf.slurm.advice import Request
from minirlhf.slurm.measure import USAGE_FILE
from minirlhf.slurm.sizing import whole_gib
from minirlhf.slurm.units import count, memory_text, time_text

# Judgements: a GPU that is this idle, with this little on it, was not what the job waited for.
_IDLE_PERCENT, _SMALL_BYTES = 15, 4 * 2**30


def usage_script(output_dir: str) -> str:
    return f"cat {quote_path(output_dir)}/{USAGE_FILE} 2>/dev/null; true"


def parse_usage(text: str, job_id: str) -> list[dict[str, Any]]:
    return [line for line in json_lines(text) if line.get("job_id") == job_id]


def report(lines: Sequence[dict[str, Any]], progress: RunReport) -> str:
    """`lines` are those of one job: one for each node and attempt."""
    asked = lines[-1]
    attempts = {line["attempt"]: line["seconds"] for line in lines}
    seconds = round(sum(attempts.values()))
    busy_cpus = sum(line["cpu_seconds"] for line in lines) / max(1, sum(line["seconds"] for line in lines))
    peak = max(line["peak_memory_mib"] for line in lines)
    memory = f" of {memory_text(asked['memory_mib'])}" if asked["memory_mib"] else ""
    said = [
        f"Used {busy_cpus:.1f} of {count(asked['cpus'], 'CPU')}, {peak}M{memory} of memory, and "
        f"{timedelta(seconds=seconds)} in {count(len(attempts), 'attempt')} "
        f"of up to {asked['time_limit'] or '?'}."
    ]
    gpus, busy, held = asked["gpus"], progress.gpu_utilization(), progress.run.get("peak_memory_bytes") or 0
    if gpus and str(progress.run.get("device")).startswith("cpu"):
        said.append(f"It held {count(gpus, 'GPU')} but ran on the CPU: the CPU would have done.")
        gpus = 0
    elif gpus and busy is not None:
        said.append(f"The GPU was {busy:.0f}% busy, and held at most {size_text(held)}.")
        if busy < _IDLE_PERCENT and held < _SMALL_BYTES:
            said.append("That is a small model on an idle GPU: the CPU would probably have done.")
            gpus, peak = 0, peak + 2 * held // 2**20  # there, the weights are in 32 bits
        elif busy < _IDLE_PERCENT:
            said.append("It mostly waited: the seconds/ keys in metrics.jsonl show for what.")
    cpus = min(asked["cpus"], max(2 * gpus, math.ceil(1.25 * busy_cpus), 1))
    cpus = asked["cpus"] if asked["gpus"] and not gpus and busy is not None else cpus  # they take its work
    next_time = Request(gpus, cpus, whole_gib(max(peak, 1) * 2**20))
    minutes = 5 * math.ceil(1.25 * seconds / 300) + 5  # the last five are kept for saving
    said.append(f"Next time, ask for: {next_time.flags()} --time {time_text(minutes)}")
    return "\n".join(said)


def main(argv: Sequence[str]) -> None:
    folder, job_id = argv
    if lines := parse_usage(Host().run(usage_script(folder)).stdout, job_id):
        print(report(lines, read_progress(Host(), folder)))


if __name__ == "__main__":
    run_command(main)
