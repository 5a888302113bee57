"""What a run shows and writes, and evaluation along the way."""

import io
import json
import re
import shutil
import sys
from statistics import fmean
from unittest import mock

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from benchmarks.tiny_runs import STAGES, outcome, read_lines
from minirlhf import sft
from minirlhf.errors import UserError
from minirlhf.records import logs
from tests.run.faults import saved, status, stopped_after

ADAPTER = "adapter_model.safetensors"


def test_a_log_file_gets_plain_lines_and_samples(train, out, capsys):
    train("grpo", max_steps=5, logging_steps=4)
    said = capsys.readouterr().err
    assert "\r" not in said and "\x1b" not in said
    for words in (
        "device: cpu (1 threads), float32",
        "memory plan: ",
        "data: 13 rows",
        "5 steps of 4 completions",
    ):
        assert words in said.partition("step 1/5")[0]
    line = r"^step (\d)/5: loss \S+, reward \S+, kl \S+, [\d,]+ tokens/s, \d\d:\d\d left$"
    assert re.findall(line, said, re.M) == ["1", "4", "5"]
    assert re.search(r"^prompt: .*\n  best \(vowels [\d.]+\): .*\n  worst \(vowels [\d.]+\): ", said, re.M)

    samples, last = read_lines(out / "completions.jsonl"), read_lines(out / "metrics.jsonl")[-1]
    assert [sample["step"] for sample in samples] == [1] * 8 + [5] * 8
    assert last["reward"] == pytest.approx(fmean(sample["rewards"]["vowels"] for sample in samples[8:]))
    assert last["completion_tokens"] == 8 * sum(
        line["completion_length"] for line in read_lines(out / "metrics.jsonl")
    )
    assert all(last[key] > 0 for key in ("grad_norm", "seconds", "kl", "memory/peak", "seconds/sample"))


def test_a_terminal_gets_a_progress_bar(train, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", screen)
    train("grpo", max_steps=2, log_completions=False)
    assert re.search(r"\r100%\|.*\| 2/2 \[.*<.*reward [\d.]+.*tokens/s\]", screen.getvalue())
    assert "step 1/2" not in screen.getvalue() and "prompt:" not in screen.getvalue()


def test_a_line_holds_the_means_since_the_last(train, tmp_path):
    each = read_lines(train(output=tmp_path / "each", max_steps=4) / "metrics.jsonl")
    third, fourth = read_lines(train(max_steps=4, logging_steps=3) / "metrics.jsonl")
    assert third["loss"] == pytest.approx(fmean(line["loss"] for line in each[:3]))
    assert (fourth["loss"], fourth["tokens"]) == (each[3]["loss"], each[3]["tokens"])


def test_tensorboard_shows_each_step_once_after_lost_steps(train, out):
    with stopped_after(5):
        train(save_steps=2)
    shutil.rmtree(out / "checkpoint-5")
    shutil.rmtree(out / "checkpoint-4")
    lines = read_lines(train() / "metrics.jsonl")
    events = EventAccumulator(str(out), size_guidance={"tensors": 0}).Reload().Tensors("loss")
    assert [event.step for event in events] == [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    shown = [make_ndarray(event.tensor_proto).item() for event in events]
    assert shown == pytest.approx([line["loss"] for line in lines])


def test_a_failing_tensorboard_does_not_stop_training(train, capsys):
    with mock.patch.object(logs, "RecordWriter", side_effect=OSError(5, "Input/output error")):
        assert status(train(max_steps=2))["status"] == "finished"
    assert capsys.readouterr().err.count("TensorBoard logging failed") == 1


def test_the_resolved_config_is_the_same_run(train, out):
    with stopped_after(1):
        train(max_steps=2)
    sft.main([str(out / "config.yaml")])
    assert saved(out) == [1, 2]


def test_a_wrong_row_fails_before_anything_is_loaded_or_written(train, out, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a", "completion": "b"}\n{"prompt": "a"}\n')
    with pytest.raises(UserError, match=r"rows\.jsonl line 2"):
        train(dataset_path=tmp_path / "rows.jsonl")
    assert not out.exists()


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.slow
def test_evaluation_leaves_training_bit_identical(stage, train, out, tmp_path):
    sampled = {"eval_temperature": 1} if stage == "grpo" else {}
    often = outcome(train(stage, test_size=0.2, eval_steps=1, **sampled))
    rarely = outcome(train(stage, output=tmp_path / "rarely", test_size=0.2))
    assert often[ADAPTER] == rarely[ADAPTER]
    assert often.get("completions.jsonl") == rarely.get("completions.jsonl")
    assert [line["step"] for line in read_lines(tmp_path / "rarely/eval.jsonl")] == [0, 6]

    key, pick = ("eval_reward", max) if stage == "grpo" else ("eval_loss", min)
    scores = [line[key] for line in read_lines(out / "eval.jsonl")]
    assert scores[1:] == [line[key] for line in often["metrics.jsonl"]]
    best = json.loads((out / "best/minirlhf.json").read_text())
    assert (best[key], best["step"]) == (pick(scores), scores.index(pick(scores)))


def test_the_best_adapter_outlasts_a_resume_and_worse_ones(train, out):
    settings = {"test_size": 0.2, "eval_steps": 1, "max_steps": 4, "save_steps": 1, "save_total_limit": 9}
    losses = [{"loss": loss} for loss in (5.0, 4.0, 1.0, float("nan"), 2.0)]
    with mock.patch("minirlhf.sft.evaluate", side_effect=losses):
        with stopped_after(3):
            train(**settings)
        train(**settings)
    assert (out / "best" / ADAPTER).read_bytes() == (out / "checkpoint-2" / ADAPTER).read_bytes()
    assert [line["eval_loss"] for line in read_lines(out / "eval.jsonl")] == [5, 4, 1, None, 2]


def test_eval_steps_without_held_out_rows_is_warned_of(train, capsys):
    train(max_steps=1, eval_steps=1)
    assert "eval_steps has no effect" in capsys.readouterr().err
