import subprocess
import sys
from types import SimpleNamespace

import pytest

from minirlhf.slurm.cli import main
from tests.launch.slurm.samples import AWKWARD_FOLDER, edit, node, write_jobs, write_weightless_model
from tests.launch.sshd import loopback_sshd
from tests.launch.wheels import version_file

# Each notes its arguments, and prints the file of its name. Only a login shell finds them.
FAKES = {
    "scontrol": 'case "$*" in *partition) cat ~/partitions;; *node) cat ~/nodes;; esac',
    "squeue": "cat ~/squeue",
    "sacct": "cat ~/sacct",
    "scancel": "",
    "nvidia-smi": "exit 9",
    "sbatch": "env > ~/sbatch.env; [ -e ~/sbatch ] && exec sh ~/sbatch; echo 10$(grep -c . ~/sbatch.calls)",
}


def install_fakes(home):
    (home / "bin").mkdir(parents=True)
    for name, body in FAKES.items():
        (home / "bin" / name).write_text(f'#!/bin/sh\nprintf "%s\\n" "$*" >> ~/{name}.calls\n{body}\n')
        (home / "bin" / name).chmod(0o755)
    (home / ".bash_profile").write_text("echo Welcome; PATH=~/bin:$PATH\n")
    (home / "nodes").write_text(node())
    (home / "partitions").write_text(
        "PartitionName=gpu Default=YES MaxTime=08:00:00 MaxMemPerCPU=UNLIMITED\n"
    )
    (home / "squeue").touch()
    (home / "venv/bin").mkdir(parents=True)
    activate = f"python() {{ '{sys.executable}' \"$@\"; }}\nexport PYTHONPATH=~/pretend:$PYTHONPATH\n"
    (home / "venv/bin/activate").write_text(activate)
    pretend_torch(home, "2.5.1", "12.4")


def pretend_torch(home, version, cuda):
    """The build that the launcher finds in the site's environment."""
    (home / "pretend/torch").mkdir(parents=True, exist_ok=True)
    (home / "pretend/torch/__init__.py").touch()
    (home / "pretend/torch/version.py").write_text(version_file(version, cuda))


@pytest.fixture
def desk(tmp_path, monkeypatch, capfd):
    """A working folder with jobs and a site file, on a login node whose Slurm commands are fakes."""
    home, work = tmp_path / "home", tmp_path / "work"
    install_fakes(home)
    write_weightless_model(work / "model")
    write_jobs(work)
    (work / "site.yaml").write_text("partition: gpu\ngpu_type: a40\nscratch: ~/scratch\nvenv: ~/venv\n")
    monkeypatch.chdir(work)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))

    def run(*argv):
        capfd.readouterr()
        main([*argv, "--site", "site.yaml"])
        said = capfd.readouterr()
        return subprocess.CompletedProcess(argv, 0, said.out, said.err)

    def calls(name):
        file = home / f"{name}.calls"
        return file.read_text().splitlines() if file.exists() else []

    return SimpleNamespace(home=home, work=work, run=run, calls=calls)


@pytest.fixture
def laptop(desk):
    """The same, but with the login node behind ssh."""
    with loopback_sshd(desk.home.parent) as host:
        login = {"host": host.name, "port": host.port, "identity_file": host.identity_file}
        edit(desk.work / "site.yaml", **login, ssh_options=list(host.options), scratch=f"~/{AWKWARD_FOLDER}")
        yield desk
