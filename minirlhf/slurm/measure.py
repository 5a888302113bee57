"""`python -m minirlhf.slurm.measure FOLDER PROCESSES ARGUMENT ...`: run Python, and note what it used.

Many clusters keep no accounts, and sacct lags where they do. So each node adds a line for each
attempt to FOLDER/usage.jsonl.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Sequence

USAGE_FILE = "usage.jsonl"


def main(argv: Sequence[str]) -> int:
    folder, processes, *arguments = argv
    signal.signal(signal.SIGTERM, lambda *_: None)  # Slurm sends it to the child as well
    start = time.monotonic()
    status = subprocess.call([sys.executable, *arguments])
    used = resource.getrusage(resource.RUSAGE_CHILDREN)

    def given(name: str) -> int | None:
        value = os.environ.get(f"SLURM_{name}", "")
        return int(value) if value.isdecimal() else None

    line = {
        "format_version": 1,
        "job_id": os.environ.get("SLURM_JOB_ID"),
        "attempt": given("RESTART_COUNT") or 0,
        "exit_code": status,
        "seconds": round(time.monotonic() - start, 1),
        "cpu_seconds": round(used.ru_utime + used.ru_stime, 1),
        "peak_memory_mib": int(processes) * used.ru_maxrss // 1024,  # that of the largest process, in KiB
        "gpus": given("GPUS_ON_NODE") or 0,
        "cpus": given("CPUS_PER_TASK") or 1,
        "memory_mib": given("MEM_PER_NODE"),
        "time_limit": os.environ.get("MINIRLHF_TIME_LIMIT"),
    }
    with open(os.path.join(folder, USAGE_FILE), "a", encoding="utf-8") as file:
        file.write(json.dumps(line) + "\n")
    return status if status >= 0 else 128 - status  # a signal, as the shell reports it


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
