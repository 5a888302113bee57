"""Episodes through the real commands, on tiny models."""

import json
import shutil

import pytest

from minirlhf import eval as evaluation
from minirlhf import export, grpo, sft
from minirlhf.gui import Action, write_parquet
from tests.gui.login import login
from tests.gui.recordings import click, keys, new_capture, old_capture
from tests.tiny_vision import FAMILIES, write_vision_model

pytestmark = pytest.mark.slow

STEPS = [Action("click", point=(0.5, 0.5), mark=2), Action("done")]
SMALL = ["device=cpu", "bf16=false", "system_prompt=Act."]


def logged(folder, name="metrics.jsonl"):
    return [json.loads(line) for line in (folder / name).read_text().splitlines()]


@pytest.mark.parametrize("family", FAMILIES)
def test_sft_then_grpo_then_eval_by_marks(tmp_path, family):
    model = write_vision_model(tmp_path / "model", family, text={"num_hidden_layers": 2})
    write_parquet([login(tmp_path, n, STEPS, f"e{n}") for n in range(4)], tmp_path / "e.parquet")
    data = ["--parquet", str(tmp_path / "e.parquet"), "test_size=0.25"]
    first, second = tmp_path / "sft", tmp_path / "grpo"
    learn = ["--epochs", "60", "learning_rate=0.01", "adam_beta2=0.95"]
    sft.main([*data, *SMALL, *learn, "--model", str(model), "--output", str(first), "--use-som"])
    data += ["max_completion_length=24", *SMALL[:2]]  # the mode and the system prompt are inherited
    grpo.main([*data, "--adapter", str(first), "--output", str(second), "max_steps=2", "temperature=0.3"])
    evaluation.main([*data, f"adapters={first},{second}", "--output", str(tmp_path / "eval")])

    assert json.loads((second / "minirlhf.json").read_text())["use_som"] is True
    assert any(line.get("rewards/action", 0) > 0 for line in logged(second))
    results = json.loads((tmp_path / "eval/results.json").read_text())
    success = {name: found["actions"]["episode_success_rate"] for name, found in results["models"].items()}
    assert success == {"base": 0, "sft": 1, "grpo": 1}
    assert results["episodes"] == {"count": 1, "steps": 2, "clicks": 1, "use_som": True}


@pytest.mark.parametrize("write", [old_capture, new_capture])
def test_sft_on_a_capture(tmp_path, write):
    model = write_vision_model(tmp_path / "model")
    data = ["--capture", str(write(tmp_path / "capture", click(1, 50, 50) + keys(2, "a", "b")))]
    sft.main([*data, *SMALL, "--model", str(model), "--output", str(tmp_path / "out"), "--epochs", "3"])
    losses = [line["loss"] for line in logged(tmp_path / "out")]
    assert len(losses) == 3 and losses[-1] < losses[0]


def test_a_run_goes_on_with_moved_episodes_and_its_export_keeps_the_action_mode(tmp_path):
    model, run = write_vision_model(tmp_path / "model"), tmp_path / "run"
    (data := tmp_path / "data").mkdir()
    write_parquet([login(data, 0, STEPS)], data / "e.parquet")
    common = [*SMALL, "--model", str(model), "--output", str(run), "--use-som"]
    sft.main([*common, "--parquet", str(data / "e.parquet"), "max_steps=1"])
    moved = shutil.move(data, tmp_path / "moved")
    sft.main([*common, "--parquet", f"{moved}/e.parquet", "max_steps=2"])
    assert [line["step"] for line in logged(run)] == [1, 2]
    export.main(["--adapter", str(run), "--output", str(tmp_path / "merged"), "dtype=float32"])
    assert json.loads((tmp_path / "merged/minirlhf.json").read_text())["use_som"] is True
