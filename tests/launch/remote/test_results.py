import dataclasses
import json
import shutil

import pytest

from minirlhf.config import GRPOConfig
from minirlhf.errors import UserError
from minirlhf.jobs.job import load_job
from minirlhf.launch.remote import rsync
from minirlhf.launch.remote.results import require_same_run
from minirlhf.launch.remote.ssh import Host
from minirlhf.records.folder import drop_outdated_result, require_nothing_to_lose
from minirlhf.records.identity import identity
from tests.tiny import write_model

ROWS = [{"prompt": "Why?", "answer": "1"}]


def test_the_launchers_refuse_what_training_would(tmp_path):
    config = GRPOConfig(model_name=str(write_model(tmp_path / "model")), reward_funcs=["exact_match"])
    before = identity(load_job(config, ROWS).settings())

    def check(rows=ROWS, **changes):
        require_same_run(load_job(dataclasses.replace(config, **changes), rows), before, tmp_path)

    check(max_steps=7, use_multi_reward=True)
    for key, value in [("reward_funcs", ["final_number"]), ("learning_rate", 0.1)]:
        with pytest.raises(UserError, match=key):
            check(**{key: value})
    with pytest.raises(UserError, match="training rows"):
        check(ROWS * 2)


def test_functions_are_compared_by_name_as_training_compares_them(tmp_path):
    code = "def one(**_): ...\ndef other(**_): ...\nclass Game:\n    def reset(self, **_): ...\n"
    model = str(write_model(tmp_path / "model"))

    def job(file, loss="one"):
        (tmp_path / file).write_text(code)
        functions = {"advantage_func": f"{tmp_path / file}:one", "loss_func": f"{tmp_path / file}:{loss}"}
        plain = load_job(GRPOConfig(model_name=model, reward_funcs=["exact_match"], **functions), ROWS)
        turns = {"tools": [f"{file}:one"], "environment_factory": {"game": f"{file}:Game"}}
        return dataclasses.replace(plain, config=dataclasses.replace(plain.config, **turns))

    before = identity(job("there.py").settings())
    require_same_run(job("here.py"), before, tmp_path)
    with pytest.raises(UserError, match="different run: loss_func was"):
        require_same_run(job("here.py", loss="other"), before, tmp_path)


def test_another_trainers_checkpoints_are_not_written_over(tmp_path):
    (tmp_path / "checkpoint-500").mkdir()
    with pytest.raises(UserError, match="another trainer's checkpoints"):
        require_nothing_to_lose(tmp_path)


@pytest.mark.parametrize(
    ("status", "aside", "stays"), [("stopped", 4, False), ("stopped", 2, True), ("finished", 4, True)]
)
def test_an_extended_runs_old_adapter_goes_only_when_its_copy_is_here(tmp_path, status, aside, stays):
    for folder in (tmp_path, tmp_path / f"finished-{aside}"):
        folder.mkdir(exist_ok=True)
        for name in ("adapter_config.json", "adapter_model.safetensors", "minirlhf.json"):
            (folder / name).write_text('{"step": 4}')
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 1, "status": status}))
    drop_outdated_result(tmp_path)
    assert (tmp_path / "adapter_model.safetensors").exists() == stays


@pytest.mark.skipif(not shutil.which("rsync"), reason="needs rsync")
def test_a_dangling_link_does_not_fail_a_pull(tmp_path):
    (there := tmp_path / "there").mkdir()
    (there / "debug.log").symlink_to(tmp_path / "gone")
    (there / "metrics.jsonl").write_text("{}")
    rsync.pull(Host(None), str(there), tmp_path / "here")
    assert [path.name for path in (tmp_path / "here").iterdir()] == ["metrics.jsonl"]
