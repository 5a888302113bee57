"""Runs that were stopped by an earlier release must resume in this one."""

import importlib
import json
import shutil
from pathlib import Path

import pytest

from benchmarks.tiny_runs import STAGES, read_lines
from minirlhf.model.adapter_files import load_adapter
from minirlhf.plan.architecture import read_architecture
from minirlhf.records.checkpoints import FORMAT_VERSION

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("stage", STAGES)
def test_a_stored_checkpoint_opens_and_resumes(stage, version, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(FIXTURES / f"format-{version}", tmp_path / "copy"))
    adapter = load_adapter(f"{stage}/checkpoint-1", read_architecture(Path("model")))
    assert len(adapter) == 7 and all(factors.b.any() for factors in adapter.values())

    importlib.import_module(f"minirlhf.{stage}").main([f"{stage}.json"])
    assert "at step 1 of 4" in capsys.readouterr().err
    unbroken = json.loads(Path("losses.json").read_text())[stage]
    losses = [line["loss"] for line in read_lines(f"{stage}/metrics.jsonl")]
    assert losses == pytest.approx(unbroken, rel=1e-4, abs=1e-5)
