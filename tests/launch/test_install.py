"""`./run` and the README's commands, with the real pip, on a checkout whose package is nearly empty."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from minirlhf.launch.remote.staging import requirements
from tests.launch import wheels

ROOT = Path(__file__).resolve().parents[2]
PROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """import os, shutil
def build_wheel(folder, *_, **__):
    return os.path.basename(shutil.copy({wheel!r}, folder))
build_editable = build_wheel
"""
pytestmark = pytest.mark.slow  # each runs pip
COMMAND = {"command.py": "import sys\ndef main():\n    print('ran', *sys.argv[1:])\n"}


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    index, root = tmp_path / "index", tmp_path / "my checkout"
    wheels.write_index(index)
    wheels.use_only(index, monkeypatch)
    own = wheels.write_wheel(
        tmp_path / "own", "minirlhf", "1", requirements(), COMMAND, "minirlhf=command:main"
    )
    shutil.copytree(ROOT / "minirlhf/launch", root / "minirlhf/launch")
    for file in (ROOT / "run", *ROOT.glob("requirements-*.txt")):
        shutil.copy(file, root)
    (root / "pyproject.toml").write_text(PROJECT)
    (root / "backend.py").write_text(BACKEND.format(wheel=str(own)))
    # A PATH of its own, so that this machine's Pythons, GPU and Slurm play no part.
    programs = tmp_path / "bin"
    programs.mkdir()
    for name in ("bash", "cmp", "cp", "dirname", "grep", "ls"):
        (programs / name).symlink_to(shutil.which(name))

    def shell(line, **env):
        env = os.environ | {"PATH": str(programs)} | env
        return subprocess.run(["bash", "-c", line], cwd=root, env=env, capture_output=True, text=True)

    def with_torch(version, cuda):
        wheels.make_venv(root / ".venv", wheels.write_torch(tmp_path / "elsewhere", version, cuda))

    wheels.make_venv(root / ".venv")
    return SimpleNamespace(venv=root / ".venv", programs=programs, shell=shell, with_torch=with_torch)


@pytest.mark.parametrize(
    ("program", "prints", "torch"),
    [
        ("nvidia-smi", "560.35.03", "2.10.0"),
        ("nvidia-smi", "580.65.06", "2.13.0"),
        ("sbatch", "", "2.10.0"),
        ("nothing", "", "2.13.0"),
    ],
)
def test_run_installs_a_torch_that_the_driver_runs(checkout, program, prints, torch):
    wheels.write_program(checkout.programs / program, f"echo {prints}; echo {prints}")
    done = checkout.shell("./run quickstart")
    assert done.stdout == "ran quickstart\n", done.stderr
    assert wheels.installed(checkout.venv)["torch"] == torch
    assert checkout.shell("./run doctor").stderr == ""


def test_run_replaces_a_torch_that_the_driver_cannot_run(checkout):
    checkout.with_torch("2.13.0", "13.0")
    wheels.write_program(checkout.programs / "nvidia-smi", "echo 560.35.03")
    assert "needs NVIDIA driver 580" in checkout.shell("./run doctor").stderr
    assert wheels.installed(checkout.venv)["torch"] == "2.10.0"


@pytest.mark.parametrize("way", ["./run", "README"])
def test_a_working_torch_stays(checkout, way):
    checkout.with_torch("2.5.1+cu121", "12.1")
    if way == "README":
        line = re.search(
            r"(?m)^pip install \..*|(?<=`)pip install \.(?=`)", (ROOT / "README.md").read_text()
        )[0]
        done = checkout.shell(line, PATH=f"{checkout.venv}/bin:{checkout.programs}")
    else:
        done = checkout.shell("./run doctor")
    assert done.returncode == 0, done.stderr
    versions = wheels.installed(checkout.venv)
    assert (versions["torch"], versions["bitsandbytes"]) == ("2.5.1+cu121", "0.50.2")


def test_the_torch_that_is_asked_for_is_the_one_that_stays(checkout):
    checkout.with_torch("2.13.0", "13.0")
    assert checkout.shell("./run doctor", TORCH="torch==2.5.1").returncode == 0
    assert wheels.installed(checkout.venv)["torch"] == "2.5.1"


def test_too_old_a_torch_or_driver_changes_nothing(checkout):
    wheels.write_program(checkout.programs / "nvidia-smi", "echo 470.82.01")
    done = checkout.shell("./run doctor")
    assert done.returncode and "Ask for driver 525" in done.stderr and not wheels.installed(checkout.venv)
    checkout.with_torch("2.4.1", "11.8")
    done = checkout.shell("./run doctor")
    assert done.returncode and "needs 2.5 or later" in done.stderr
    assert wheels.installed(checkout.venv) == {"torch": "2.4.1"}


def test_the_launchers_install_no_torch_and_training_adds_it(checkout):
    assert checkout.shell("./run slurm status").stdout == "ran slurm status\n"
    assert not {"torch", "bitsandbytes"} & set(wheels.installed(checkout.venv))
    assert checkout.shell("./run grpo").returncode == 0 and "torch" in wheels.installed(checkout.venv)


def test_the_light_install_lacks_only_what_trains():
    light = set((ROOT / "requirements-launch.txt").read_text().splitlines()[1:])
    left_out = {re.match(r"[\w-]+", line)[0] for line in set(requirements()) - light}
    assert light <= set(requirements())
    assert left_out == {"torch", "bitsandbytes", "fla-core", "nvidia-ml-py", "tensorboard"}


def break_python(checkout):
    """As on a Mac or EL9: python3 is too old, and the venv was made with it."""
    (checkout.venv / "bin/python").unlink()
    for program in (checkout.programs / "python3", checkout.venv / "bin/python"):
        wheels.write_program(program, "exit 1")


def test_an_old_python_is_named_and_another_venv_is_left_alone(checkout):
    checkout.with_torch("2.5.1", "12.4")
    break_python(checkout)
    for env in ({}, {"PYTHON": "python3"}):
        done = checkout.shell("./run doctor", **env)
        assert done.returncode == 2 and "Python 3.10 or later" in done.stderr
    done = checkout.shell("./run doctor", PYTHON=sys.executable, VENV=str(checkout.venv))
    assert "Set VENV to another" in done.stderr and wheels.installed(checkout.venv) == {"torch": "2.5.1"}


def test_run_finds_a_newer_python_and_mends_the_venv(checkout):
    break_python(checkout)
    wheels.write_program(checkout.programs / "python3.12", f'exec "{sys.executable}" "$@"')
    done = checkout.shell("./run doctor")
    assert done.stdout == "ran doctor\n", done.stderr


def test_quick_runs_pytest_alone_without_the_slow_tests(checkout):
    shutil.copy(checkout.venv.parent / "pyproject.toml", checkout.venv / "installed-dev")
    for name in ("ruff", "mypy", "pytest"):
        wheels.write_program(checkout.venv / "bin" / name, f'printf "%s|" {name} "$@"')
    said = checkout.shell("./run test --quick -x").stdout
    assert said.startswith("pytest|-q|-n|auto|") and said.endswith("|-m|not slow|-x|")
    assert checkout.shell("./run test").stdout.startswith("ruff|check|.|ruff|format|--check|.|mypy|pytest|")


def test_training_without_torch_says_how_to_get_it():
    program = "import sys; sys.modules['torch'] = None; from minirlhf.__main__ import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "grpo"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2 and done.stderr.startswith("error: grpo needs torch"), done.stderr
