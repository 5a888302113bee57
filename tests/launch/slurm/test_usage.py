import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from minirlhf.launch.remote.progress import RunReport
from minirlhf.slurm.monitor import describe
from minirlhf.slurm.site import Site
from minirlhf.slurm.usage import parse_usage, report

ATTEMPT = {"job_id": "7", "attempt": 0, "exit_code": 0, "seconds": 3600, "cpu_seconds": 5400}
ATTEMPT |= {"peak_memory_mib": 5000, "gpus": 1, "cpus": 14, "memory_mib": 102400, "time_limit": "01:05:00"}


@pytest.mark.parametrize(
    ("device", "busy", "held", "advice"),
    [
        ("cuda:0", 90, 30, "--gpus 1 --cpus 2 --mem 7G --time 02:35:00"),
        ("cuda:0", 5, 30, "It mostly waited"),
        (
            "cuda:0",
            5,
            1,
            "the CPU would probably have done.\nNext time, ask for: --gpus 0 --cpus 14 --mem 9G",
        ),
        ("cpu (4 threads)", None, 1, "the CPU would have done.\nNext time, ask for: --gpus 0 --cpus 2"),
    ],
)
def test_what_to_ask_next_time(device, busy, held, advice):
    progress = RunReport({"device": device, "peak_memory_bytes": held * 2**30}, [{"gpu_utilization": busy}])
    said = report([ATTEMPT, ATTEMPT | {"attempt": 1}], progress)
    assert said.startswith("Used 1.5 of 14 CPUs, 5000M of 100G of memory, and 2:00:00 in 2 attempts")
    assert advice in said


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss has other units elsewhere")
def test_measure_notes_the_memory_and_passes_on_the_exit_code(tmp_path):
    program = "held = b'x' * 2**26; raise SystemExit(75)"
    argv = [sys.executable, "-m", "minirlhf.slurm.measure", tmp_path, "2", "-c", program]
    assert subprocess.run(argv, env=os.environ | {"SLURM_JOB_ID": "7"}).returncode == 75
    (line,) = parse_usage((tmp_path / "usage.jsonl").read_text(), "7")
    assert 2 * 64 <= line["peak_memory_mib"] < 2 * 128


@pytest.mark.parametrize(
    ("queue", "measured", "expected"),
    [
        ("error: Invalid job id specified\n7|CANCELLED by 123\n", None, ": CANCELLED\n"),
        ("error: Invalid job id specified\n7|OUT_OF_MEMORY\n", None, "larger --mem"),
        ("error: Invalid job id specified\n", ATTEMPT, "Next time, ask for"),
        ("error: Invalid job id specified\n", ATTEMPT | {"exit_code": 2}, ": ENDED\n"),
        ("error: Unable to contact slurm controller\n", ATTEMPT, "UNKNOWN (error: Unable to contact"),
    ],
)
def test_a_job_that_squeue_does_not_show(queue, measured, expected):
    record = SimpleNamespace(job_id="7", name="x", stage="sft", site=Site(host="login"))
    assert expected in describe(record, queue, RunReport({}, []), json.dumps(measured))
