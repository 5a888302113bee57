import json
import shutil

import pytest

from minirlhf.errors import UserError
from minirlhf.launch.remote import rsync
from minirlhf.launch.remote.ssh import Host
from minirlhf.records.folder import drop_outdated_result, require_nothing_to_lose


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
