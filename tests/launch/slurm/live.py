"""The launcher against a real Slurm and a real sshd, used as a user would. Plain `pytest` leaves it out.

    python -m pytest tests/launch/slurm/live.py    # as root, with the packages that local_cluster.py names

The GPUs are fake, so jobs ask for one and train on the CPU.
"""

import json
import os
import re
import shlex
import socket
import subprocess
import sys

import pytest

from tests.launch.slurm.local_cluster import local_cluster, obstacle, wait_until
from tests.launch.slurm.samples import AWKWARD, AWKWARD_FOLDER, edit, write_jobs
from tests.tiny import write_model

TOKEN = "hf_not_a_real_token"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if reason := obstacle():
        pytest.skip(reason)
    folder = tmp_path_factory.mktemp("cluster")
    with local_cluster(folder, nodes=2) as login:
        edit(folder / "site.yaml", scratch=f"~/{AWKWARD_FOLDER}")
        yield folder, login


class Laptop:
    def __init__(self, folder, cluster):
        self.folder, (self.cluster, self.login) = folder, cluster
        write_model(folder / "model")

    def __call__(self, *argv, code=0, stdin=""):
        env = os.environ | {"XDG_STATE_HOME": str(self.folder / "state"), "HF_TOKEN": TOKEN}
        argv = [sys.executable, "-m", "minirlhf", "slurm", *argv, "--site", self.cluster / "site.yaml"]
        done = subprocess.run(argv, cwd=self.folder, env=env, input=stdin, capture_output=True, text=True)
        print(f"$ {shlex.join(argv[2:-2])}\n{done.stderr}{done.stdout}")
        assert done.returncode == code
        return done.stdout + done.stderr

    def submit(self, *argv):
        return re.findall(r"Submitted job (\d+)", self("submit", "--gpus", "1", "--mem", "2G", *argv))

    def field(self, job, name):
        return self.login.run(f"squeue -h -t all -j {job} -O '{name}:'").stdout.strip()

    def wait(self, job, state):
        ended = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")
        wait_until(lambda: self.field(job, "State") in (state, *ended), f"job {job} to be {state}", 900)
        assert self.field(job, "State") == state, self("logs", job)

    def wait_for_a_step(self, job):
        """By the file: a status command for each look would take the CPU from the job."""
        key = self.field(job, "Comment").removeprefix("minirlhf:")
        files = lambda: self.cluster.glob(f"home/*/minirlhf/jobs/{key}/output/metrics.jsonl")  # noqa: E731
        stepped = lambda: any(file.stat().st_size for file in files())  # noqa: E731
        wait_until(lambda: stepped() or self.field(job, "State") == "FAILED", "a first step", 300)
        assert stepped(), self("logs", job)


@pytest.fixture
def laptop(tmp_path, cluster):
    return Laptop(tmp_path, cluster)


def test_a_job_hits_its_time_limit_requeues_finishes_and_is_pulled_back(laptop):
    write_jobs(laptop.folder, seconds=2, device="cpu")
    (job,) = laptop.submit("grpo.yaml", "max_steps=45", "--time", "2", "--name", f"{AWKWARD}\nx")
    assert laptop.field(job, "Name") == f"{AWKWARD} x"
    laptop.wait_for_a_step(job)
    assert re.search(r"RUNNING for .*\n  step \d+/45, reward .* left", laptop("status"))
    assert sum(node["free_gpus"] for node in json.loads(laptop("advise", "--json"))["nodes"]) == 3
    assert "already in the queue" in laptop("submit", "grpo.yaml", code=2)

    log = laptop("logs", "-f")
    assert "time limit at step" in log and "attempt 2" in log and "Next time, ask for: --gpus 0" in log
    assert re.search(r"(?s)COMPLETED.*step 45/45.*the CPU would have done", laptop("status", job))

    laptop("pull")
    results = laptop.folder / "runs/grpo"
    steps = [json.loads(line)["step"] for line in (results / "metrics.jsonl").read_text().splitlines()]
    assert steps == list(range(1, 46)) and (results / "adapter_model.safetensors").exists()
    settings = json.loads((results / "adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str(laptop.folder / "model")
    files = [file for file in laptop.cluster.rglob("*") if file.is_file()]
    assert not [file for file in files if file.name == "made" or TOKEN.encode() in file.read_bytes()]


def test_a_chain_hands_each_adapter_on(laptop):
    write_jobs(laptop.folder, device="cpu")
    edit(laptop.folder / "grpo.yaml", sft_model_path="runs/sft", model_name=None)
    *_, grpo, last = laptop.submit("sft.yaml", "grpo.yaml", "eval.yaml")
    laptop.wait(last, "COMPLETED")
    laptop("pull", grpo)
    laptop("pull", last)
    assert json.loads((laptop.folder / "runs/grpo/adapter_config.json").read_text())["r"] == 4
    results = json.loads((laptop.folder / "runs/eval/results.json").read_text())
    assert {"base", "sft", "grpo"} <= set(results["models"])


def test_a_failure_does_not_requeue_and_ends_its_chain(laptop):
    write_jobs(laptop.folder, seconds="1 / 0", device="cpu")
    first, second = laptop.submit("grpo.yaml", "sft.yaml")
    laptop.wait(first, "FAILED")
    laptop.wait(second, "CANCELLED")
    assert laptop.field(first, "RestartCnt") == "0" and "division by zero" in laptop("status")


def test_cancel_saves_and_does_not_requeue(laptop):
    write_jobs(laptop.folder, seconds=1, device="cpu")
    (job,) = laptop.submit("grpo.yaml", "max_steps=999")
    laptop.wait_for_a_step(job)
    laptop("cancel")
    laptop.wait(job, "CANCELLED")
    laptop("pull")
    assert laptop.field(job, "RestartCnt") == "0" and list(laptop.folder.glob("runs/grpo/checkpoint-*"))


@pytest.mark.parametrize("partition", ["gpu", "spare"], ids=["requeued by Slurm", "cancelled by Slurm"])
def test_a_pre_empted_job_saves_and_resumes(laptop, partition):
    write_jobs(laptop.folder, seconds=2, device="cpu")
    (job,) = laptop.submit("grpo.yaml", "max_steps=20", "--partition", partition)
    laptop.wait_for_a_step(job)
    laptop.login.run("sbatch -p urgent -N 2 --gres=gpu:2 --mem=1G -o /dev/null --wrap true")
    laptop.wait(job, "COMPLETED")
    assert laptop.field(job, "RestartCnt") == "1" and re.search(
        r"(?s)Resuming from .*checkpoint-", laptop("logs")
    )


@pytest.mark.parametrize("spread", [("--nodes", "2"), ("--gpus", "2")], ids=["two nodes", "two GPUs"])
def test_torchrun(laptop, spread):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("torchrun listens on every address: use a network namespace, as docs/launchers.md shows")
    write_jobs(laptop.folder, device="cpu")
    (job,) = laptop.submit("sft.yaml", *spread)
    laptop.wait(job, "COMPLETED")
    assert "2 processes" in laptop("logs")


def test_a_shell_has_the_allocation_and_the_environment(laptop):
    typed = "echo GPUs $SLURM_GPUS_ON_NODE; python -c 'import minirlhf; print(minirlhf.__file__)'; exit 3"
    said = laptop("shell", stdin=typed, code=3)
    assert "GPUs 1" in said and "minirlhf/code/minirlhf/__init__.py" in said
