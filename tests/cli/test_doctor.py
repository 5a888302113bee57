"""GPUs here are descriptions: these tests show the reasoning, not that a real one is read rightly."""

from types import SimpleNamespace
from unittest import mock

import pytest

from minirlhf.cli import doctor
from minirlhf.errors import UserError
from minirlhf.launch.install import TorchBuild
from tests.tiny import write_model

A100 = doctor.Machine(TorchBuild("2.9.0+cu128", "12.8", False), [("A100", (8, 0))], None, "570.86")
UNSEEN = {"gpus": [], "problem": "torch cannot reach it."}


@pytest.mark.parametrize(
    ("check", "changes", "level", "words"),
    [
        (doctor.check_driver, {}, "ok", "570.86"),
        (doctor.check_driver, {"gpus": [], "driver": "No such file"}, "note", "runs on the CPU"),
        (doctor.check_driver, UNSEEN | {"driver": "version mismatch"}, "FAIL", "--nv"),
        (doctor.check_build, {}, "ok", "CUDA 12.8"),
        (doctor.check_build, UNSEEN | {"build": TorchBuild("2.9.0", None, False)}, "FAIL", "pip install"),
        (doctor.check_build, UNSEEN | {"build": TorchBuild("2.9.0", "13.0", False)}, "FAIL", "driver 580"),
        (doctor.check_build, {"build": TorchBuild("2.4.1", "12.1", False)}, "FAIL", "older than 2.5"),
        (doctor.check_capability, {"gpus": [("A40", (8, 6))]}, "ok", "A40 (8.6)"),
        (doctor.check_capability, {"gpus": [("T4", (7, 5))]}, "note", "fp16"),
    ],
)
def test_gpu_checks(check, changes, level, words):
    finding = check(A100._replace(**changes))
    assert finding.level == level and words in finding.text + finding.remedy
    assert finding.remedy or level != "FAIL"


def test_a_build_with_no_code_for_the_gpu_fails_as_training_would(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda *_: "V100")
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: (7, 0))
    monkeypatch.setattr("torch.ones", mock.Mock(side_effect=RuntimeError("CUDA error: no kernel image")))
    finding = doctor.check_capability(doctor.inspect_machine())
    assert finding.level == "FAIL" and "V100 (7.0)" in finding.text and "cu126" in finding.remedy


def test_the_allocation_must_be_what_torch_sees():
    job = {"SLURM_JOB_ID": "7", "SLURM_GPUS_ON_NODE": "1"}
    assert doctor.check_allocation(A100, job).level == "ok"
    assert doctor.check_allocation(A100, job | {"SLURM_GPUS_ON_NODE": "2"}).level == "FAIL"
    assert doctor.check_allocation(A100._replace(**UNSEEN), job).remedy == UNSEEN["problem"]


def test_a_model_must_be_whole_in_the_cache_when_offline(tmp_path):
    snapshot = write_model(tmp_path / "models--org--tiny/snapshots/abc")
    (tmp_path / "models--org--tiny/refs").mkdir()
    (tmp_path / "models--org--tiny/refs/main").write_text("abc")
    assert doctor.check_model("org/tiny", tmp_path, offline=True).level == "ok"
    (snapshot / "model.safetensors").unlink()
    assert doctor.check_model("org/tiny", tmp_path, offline=True).level == "FAIL"
    assert doctor.check_model("org/tiny", tmp_path, offline=False).level == "note"
    assert doctor.check_model(str(snapshot), tmp_path, offline=False).level == "FAIL"


def test_failures_come_with_remedies_and_an_error(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(doctor, "_NF4_TRIAL", "raise ImportError('no libcudart')")
    monkeypatch.setattr(doctor.shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))
    with pytest.raises(UserError, match=r"bitsandbytes, .*disk"):
        doctor.main([f"output_dir={tmp_path}/new"])
    said = capsys.readouterr().out
    assert "no libcudart" in said and "upgrade bitsandbytes" in said and "set output_dir" in said
