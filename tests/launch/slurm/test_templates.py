"""The templates under bash, with a stand-in for the trainer and for scontrol."""

import os
import shutil
import subprocess

import pytest

from minirlhf.slurm.script import TEMPLATES

ROOT = TEMPLATES.resolve().parent
FAKE_SCONTROL = """scontrol() {
    case $2 in
        job) echo 'JobId=7 JobName=a JobState=X'
            echo "   JobState=${state:-RUNNING} Restarts=${restarts:-0} TimeLimit=01:00:00"
            echo "   StartTime=2026-01-01T00:00:00 PreemptTime=${preempted:-None}";;
        hostnames) echo n1; echo n2;;
        node) echo "   NodeAddr=10.0.0.1 NodeHostName=$3";;
        *) echo "$*" >> requeued;;
    esac
}
sleep() { command sleep 0.02; }
export -f scontrol sleep
"""
SAVES = """until [[ -e out/STOP ]]; do sleep; done; echo '{"status": "stopped", "step": 3}' > out/run.json"""


def bash(folder, script, timeout=60, **env):
    env = os.environ | {"SLURM_JOB_ID": "7"} | env
    argv = ["bash", "-c", FAKE_SCONTROL + script]
    return subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True, timeout=timeout)


def supervise(folder, trainer, **env):
    """Whether the job requeued, and what it said."""
    (folder / "requeued").unlink(missing_ok=True)
    script = f"""python=(echo) output_dir=out max_restarts=9 save_seconds=${{save:-50}}
        source '{TEMPLATES}/job.sh'
        trainer() {{ {trainer}; }}
        supervise trainer"""
    done = bash(folder, script, **env)
    return (folder / "requeued").exists(), done.returncode, done.stderr


@pytest.mark.parametrize(
    ("trainer", "env", "requeued", "code"),
    [
        ("true", {}, False, 0),
        ("exit 2", {}, False, 2),
        (f"kill -USR1 $$; {SAVES}; exit 75", {}, True, 75),
        (f"kill -USR1 $$; {SAVES}; exit 1", {}, True, 75),  # as torchrun reports it
        (f"kill -USR1 $$; until rm out/STOP; do sleep; done; {SAVES}; exit 75", {}, True, 75),
        ("kill -USR1 $$; sleep; exit 2", {}, False, 2),
        ("kill -USR1 $$; sleep; true", {}, False, 0),
        (
            "kill -USR1 $$; until [[ -e requeued ]]; do sleep; done",
            {"save": "5"},
            True,
            75,
        ),  # too slow to save
        ("exit 75", {}, False, 75),  # the user's own STOP file
        (f"kill -TERM $$; {SAVES}; exit 75", {"state": "COMPLETING"}, False, 75),  # scancel
        (f"kill -USR1 $$; {SAVES}; exit 75", {"state": "COMPLETING"}, False, 75),  # scancel while it saves
        (f"kill -TERM $$; {SAVES}; exit 75", {"preempted": "2026-01-01T00:00:00"}, True, 75),
        ("exit 75", {"preempted": "2025-01-01T00:00:00"}, False, 75),  # in an earlier attempt
        ("exit 75", {"preempted": "2026-01-02T00:00:00", "restarts": "1"}, False, 75),  # Slurm has done it
        (f"kill -USR1 $$; {SAVES}; exit 75", {"SLURM_RESTART_COUNT": "9"}, False, 75),
    ],
)
def test_only_the_time_limit_and_pre_emption_requeue(tmp_path, trainer, env, requeued, code):
    assert supervise(tmp_path, trainer, **env)[:2] == (requeued, code)


def test_an_earlier_attempts_status_does_not_hide_a_failure(tmp_path):
    assert supervise(tmp_path, f"kill -USR1 $$; {SAVES}; exit 75")[0]
    assert supervise(tmp_path, "kill -USR1 $$; sleep; exit 2")[:2] == (False, 2)


def test_a_job_that_gets_nowhere_stops_requeueing(tmp_path):
    attempts = [supervise(tmp_path, f"kill -USR1 $$; {SAVES}; exit 75") for _ in range(3)]
    assert [attempt[0] for attempt in attempts] == [True, True, False] and "at step 3" in attempts[2][2]


@pytest.mark.parametrize(
    ("template", "env", "expected"),
    [
        *((f"{stage}.sbatch", {}, f"out 1 -m minirlhf.{stage}") for stage in ("sft", "dpo", "grpo", "eval")),
        ("dpo.sbatch", {"SLURM_GPUS_ON_NODE": "2"}, "--standalone --nproc-per-node=2 -m minirlhf.dpo"),
        (
            "multinode.sbatch sft",
            {"SLURM_JOB_NUM_NODES": "2"},
            "--rdzv-endpoint=10.0.0.1:20007 -m minirlhf.sft",
        ),
    ],
)
def test_by_hand(tmp_path, template, env, expected):
    shutil.copytree(TEMPLATES, tmp_path / "slurm")
    fakes = 'python() { echo "$@"; }; srun() { echo "$@"; }; export -f python srun'
    done = bash(tmp_path, f"{fakes}\nbash slurm/{template} c.yaml out seed=1", **env)
    assert f"{expected} c.yaml seed=1 output_dir=out\n" in done.stdout


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_shellcheck_passes_the_templates_and_a_filled_one(desk):
    (desk.work / "filled.sh").write_text(desk.run("submit", "grpo.yaml", "--dry-run").stdout)
    files = [*TEMPLATES.glob("*.sbatch"), TEMPLATES / "job.sh", desk.work / "filled.sh"]
    done = subprocess.run(
        ["shellcheck", "-x", "--exclude=SC1091", *files], cwd=ROOT, capture_output=True, text=True
    )
    assert (len(files), done.stdout) == (8, "")
