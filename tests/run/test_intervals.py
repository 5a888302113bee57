"""When a run logs, evaluates, saves and ends, and what its folder says meanwhile."""

import errno
import json
from unittest import mock

import pytest

from benchmarks.tiny_runs import read_lines
from minirlhf.config import SFTConfig
from minirlhf.errors import UserError
from minirlhf.generate import load
from minirlhf.policy import Policy
from tests.run.faults import before, contents, saved, status, stopped_after

ADAPTER = "adapter_model.safetensors"


@pytest.fixture
def held_out(tmp_path):
    (tmp_path / "held-out.jsonl").write_text('{"prompt": "Why?", "completion": "So."}')
    return tmp_path / "held-out.jsonl"


def steps(path):
    return [line["step"] for line in read_lines(path)] if path.exists() else []


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            {"logging_steps": 0.4, "eval_steps": 0.7, "save_steps": 0.25},
            ([3, 5, 6, 7], [0, 5, 7], [2, 4, 6, 7]),
        ),
        (
            dict.fromkeys(["logging_strategy", "evaluation_strategy", "save_strategy"], "epoch"),
            ([4, 7], [0, 4, 7], [4, 7]),
        ),
        (
            dict.fromkeys(["logging_strategy", "eval_strategy", "save_strategy"], "no") | {"save_steps": 1},
            ([7], [], []),
        ),
    ],
)
def test_shares_and_strategies(settings, expected, train, out, held_out):
    train(max_steps=7, eval_dataset_path=held_out, save_total_limit=9, **settings)
    assert (steps(out / "metrics.jsonl"), steps(out / "eval.jsonl"), saved(out)) == expected


@pytest.mark.parametrize(
    "keys",
    [
        {"save_steps": 2.5},
        {"logging_steps": 0},
        {"early_stopping_patience": 0},
        {"eval_strategy": "no", "load_best_model_at_end": True},
    ],
)
def test_a_senseless_value_is_refused(keys):
    with pytest.raises(UserError, match=next(iter(keys))):
        SFTConfig(**keys)


def scored(*losses):
    return mock.patch("minirlhf.sft.evaluate", side_effect=[{"loss": loss} for loss in losses])


def test_early_stopping_finishes_with_the_best_adapter_also_across_a_stop(train, out):
    settings = {"max_steps": 9, "early_stopping_patience": 2, "save_strategy": "best", "save_total_limit": 9}
    with scored(5, 4, 4.5, 3, 3.5, 3.1):
        with stopped_after(4):
            train(**settings)
        train(**settings)
    assert (status(out)["status"], status(out)["step"], saved(out)) == ("finished", 5, [1, 3, 4, 5])
    assert (out / ADAPTER).read_bytes() == (out / "checkpoint-3" / ADAPTER).read_bytes()
    assert json.loads((out / "minirlhf.json").read_text())["step"] == 3
    earlier = contents(out)
    assert contents(train(**settings)) == earlier
    with pytest.raises(UserError, match="different run"):
        train(**settings, eval_steps=2)


def test_a_gain_below_the_threshold_uses_up_patience(train):
    with scored(5, 4.9, 4.8):
        assert status(train(early_stopping_patience=2, early_stopping_threshold=0.5))["step"] == 2


def test_the_best_adapter_is_the_result_of_a_whole_run_too_and_needs_held_out_rows(train, out):
    with pytest.raises(UserError, match="need a held-out"):
        train(max_steps=2, load_best_model_at_end=True)
    with scored(5, 3, 4):
        train(max_steps=2, load_best_model_at_end=True)
    best, last = ((out / name / ADAPTER).read_bytes() for name in ("best", "checkpoint-2"))
    assert (out / ADAPTER).read_bytes() == best != last


def test_a_live_run_says_its_step_and_saves_when_a_chat_asks(train, out):
    def look():
        assert status(out)["step"] == 2
        with pytest.raises(UserError, match="saves when step 3 ends"):
            load(out)

    with before(Policy, "forward_backward", 3, look):
        train()
    assert saved(out) == [3, 6] and not (out / "SAVE").exists()


def test_a_disk_with_no_room_for_any_file_still_gets_the_status(train, out):
    full = mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    try:
        with before(Policy, "forward_backward", 2, full.start), pytest.raises(UserError, match="No space"):
            train()
    finally:
        full.stop()
    assert status(out)["status"] == "failed" and "cannot write" in status(out)["message"]
