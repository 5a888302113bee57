"""Imports point down one list, and each command loads no more than it needs."""

import ast
import functools
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
# From the bottom up. A part may import those of earlier lines, and none on its own line.
ORDER = """
    __init__ errors samples seeds
    files
    config pages
    plan
    kernels
    data
    rewards records
    turns
    spec
    evaluation
    task
    bio gui
    jobs
    model
    sampling saving
    policy_state
    policy exporting
    run loaded
    eval generate export show
    sft dpo grpo distill
    launch
    slurm
    cli
    __main__
"""
LEVELS = {part: level for level, line in enumerate(ORDER.splitlines()) for part in line.split()}
PEERS = {"transformers", "trl", "peft", "accelerate", "datasets", "vllm", "unsloth"}
OPTIONAL = {"PIL", "av", "azure", "matplotlib", "pandas", "pyarrow", "wandb"}
WITH_TORCH = {"kernels", "model", "sampling", "saving", "policy", "run", "sft", "dpo", "grpo", "distill"}
WITH_TORCH |= {"eval", "generate", "export", "exporting", "loaded", "cli", "policy_state"}


@functools.cache
def modules():
    """Each module's dotted name, and every name that it imports, inside functions too."""
    found = {}
    for folder, prefix in (("minirlhf", "minirlhf"), ("kernels", "minirlhf.kernels")):
        for path in sorted((ROOT / folder).rglob("*.py")):
            name = ".".join([prefix, *path.relative_to(ROOT / folder).with_suffix("").parts])
            found[name] = imports(path.read_text(encoding="utf-8"), name)
    return found


def imports(text, module):
    names = set()
    for statement in ast.parse(text).body:
        if isinstance(statement, ast.If) and ast.unparse(statement.test) == "TYPE_CHECKING":
            continue
        is_entry = isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"
        for node in ast.walk(statement):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not (is_entry and node.module == "minirlhf.__main__"):
                package = module.split(".")[: -node.level] if node.level else []
                names |= {".".join(filter(None, [*package, node.module, alias.name])) for alias in node.names}
    return names


def part(name):
    return "__init__" if name in ("minirlhf", "minirlhf.__version__") else name.split(".")[1]


def ours(names):
    return {part(name) for name in names if name.split(".")[0] == "minirlhf"}


def loaded_by(names):
    code = f"import sys, {', '.join(names)}; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.split())


def test_the_scan_sees_relative_and_lazy_imports():
    text = "from .. import job\ndef f():\n    from minirlhf.__main__ import main\n    import trl.x"
    assert imports(text, "minirlhf.data.rows") == {"minirlhf.job", "minirlhf.__main__.main", "trl.x"}


def test_every_part_has_a_place():
    assert not ours(modules()) - set(LEVELS)


def test_imports_point_down():
    upward = [
        f"{module} imports {other}"
        for module, names in modules().items()
        for other in ours(names) - {part(module)}
        if LEVELS[other] >= LEVELS[part(module)]
    ]
    assert not upward


def test_only_jobs_knows_the_tasks_below_it():
    below = {part for part, level in LEVELS.items() if level > LEVELS["bio"]} - {
        "jobs",
        "launch",
        "slurm",
        "cli",
    }
    assert not [m for m, names in modules().items() if part(m) in below and ours(names) & {"bio", "gui"}]


def test_no_modules_import_each_other_in_a_circle():
    known = {module.removesuffix(".__init__"): names for module, names in modules().items()}
    graph = {
        module: {name if name in known else name.rpartition(".")[0] for name in names} & set(known) - {module}
        for module, names in known.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(known)


def test_the_engine_knows_nothing_of_jobs_or_runs():
    loaded = ours(loaded_by(["minirlhf.policy"]))
    assert "sampling" in loaded and not loaded & {"jobs", "task", "evaluation", "run", "bio", "gui"}


@pytest.mark.parametrize(
    "method", ["sft", "dpo", "grpo", "distill", "eval", "generate", "loaded", "cli.chat"]
)
def test_methods_use_nothing_beneath_the_policy(method):
    assert not ours(modules()[f"minirlhf.{method}"]) & {"model", "sampling", "kernels", "saving"}


def test_no_peer_library_is_in_the_product():
    assert not [(m, name) for m, names in modules().items() for name in names if name.split(".")[0] in PEERS]


def test_launchers_check_rewards_and_data_never_reach_torch():
    for module, names in modules().items():
        if part(module) not in WITH_TORCH:
            reached = ours(names) | {name.split(".")[0] for name in names}
            assert not reached & {"torch", "bitsandbytes", "triton", *WITH_TORCH}, module


def test_their_entry_points_load_neither_torch_nor_an_extra():
    entries = [
        "__main__",
        "jobs.check",
        "show",
        "bio.cli",
        "slurm.cli",
        "launch.cli",
        "launch.lambda_cloud.cli",
    ]
    assert not loaded_by(f"minirlhf.{name}" for name in entries) & {"torch", *OPTIONAL, *PEERS}


@pytest.mark.slow
def test_the_core_loads_no_launcher_domain_or_extra():
    loaded = loaded_by(f"minirlhf.{name}" for name in ("sft", "dpo", "grpo", "eval", "generate", "export"))
    assert "torch" in loaded and not loaded & {*OPTIONAL, *PEERS}
    assert not ours(loaded) & {"launch", "slurm", "bio", "gui", "cli"}


@pytest.mark.parametrize("folder", ["minirlhf", "kernels"])
def test_files_stay_under_400_lines(folder):
    assert not [path for path in (ROOT / folder).rglob("*.py") if path.read_bytes().count(b"\n") >= 400]
