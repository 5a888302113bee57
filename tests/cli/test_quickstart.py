import json
from pathlib import Path

from minirlhf.cli import quickstart
from minirlhf.data.rows import read_rows
from tests.tiny import write_model


def test_it_runs_from_any_folder_and_reports_the_log(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    quickstart.main([f"model_name={write_model(tmp_path / 'model')}", "max_steps=2"])
    first, last = map(json.loads, Path("runs/quickstart/eval.jsonl").read_text().splitlines())
    assert f"{first['eval_reward']:.2f} before, {last['eval_reward']:.2f} after" in capsys.readouterr().out
    assert Path("runs/quickstart/adapter_model.safetensors").exists()


def test_no_held_out_prompt_is_a_reordered_training_prompt():
    rows = read_rows(quickstart.SAMPLES / "quickstart.csv")
    nouns = [frozenset(row["prompt"].partition(": ")[2].rstrip("?").split(", ")) for row in rows]
    assert len(set(nouns)) == len(rows)
    assert all(row["answer"] in three for row, three in zip(rows, nouns))
