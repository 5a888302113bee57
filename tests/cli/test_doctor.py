"""GPUs here are descriptions: these tests show the reasoning, not that a real one is read rightly."""

import dataclasses
from types import SimpleNamespace

import pytest

from minirlhf.cli import doctor
from minirlhf.errors import UserError
from tests.tiny import write_model

A100 = doctor.Machine("2.9.0+cu128", "12.8", ["sm_75", "sm_80"], [("A100", (8, 0))], None, "570.86", None)
UNSEEN = {"gpus": [], "problem": "torch cannot reach it."}


@pytest.mark.parametrize(
    ("check", "changes", "level", "words"),
    [
        (doctor.check_driver, {}, "ok", "570.86"),
        (doctor.check_driver, {"gpus": [], "driver": None}, "note", "runs on the CPU"),
        (doctor.check_driver, UNSEEN | {"driver": None, "driver_error": "mismatch"}, "FAIL", "--nv"),
        (doctor.check_build, {}, "ok", "CUDA 12.8"),
        (doctor.check_build, UNSEEN | {"cuda_build": None}, "FAIL", "pip install"),
        (doctor.check_build, UNSEEN | {"cuda_build": "13.0"}, "FAIL", "needs driver 580"),
        (doctor.check_build, {"torch_version": "2.4.1"}, "FAIL", "older than 2.5"),
        (doctor.check_capability, {"gpus": [("A40", (8, 6))]}, "ok", "A40 (8.6)"),
        (doctor.check_capability, {"gpus": [("T4", (7, 5))]}, "note", "fp16"),
        (doctor.check_capability, {"gpus": [("V100", (7, 0))]}, "FAIL", "cu126"),
        (doctor.check_capability, {"gpus": [("B200", (10, 0))]}, "FAIL", "12.8 or later"),
        (
            doctor.check_capability,
            {"gpus": [("H100", (9, 0))], "architectures": ["compute_80"]},
            "ok",
            "H100",
        ),
    ],
)
def test_gpu_checks(check, changes, level, words):
    finding = check(dataclasses.replace(A100, **changes))
    assert finding.level == level and words in finding.text + finding.remedy
    assert finding.remedy or level != "FAIL"


def test_the_allocation_must_be_what_torch_sees():
    job = {"SLURM_JOB_ID": "7", "SLURM_GPUS_ON_NODE": "1"}
    assert doctor.check_allocation(A100, job).level == "ok"
    assert doctor.check_allocation(A100, job | {"SLURM_GPUS_ON_NODE": "2"}).level == "FAIL"
    assert doctor.check_allocation(dataclasses.replace(A100, **UNSEEN), job).remedy == UNSEEN["problem"]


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
