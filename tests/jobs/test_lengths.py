"""With no `max_length`, a row is trained if the model's context and the memory have room for it."""

import json
from dataclasses import replace

import pytest

from minirlhf.config import DPOConfig, GRPOConfig, SFTConfig
from minirlhf.errors import UserError
from minirlhf.jobs.check import planner
from minirlhf.jobs.job import load_job
from minirlhf.plan.memory import HEADROOM, Hardware, Planner
from tests.jobs.test_seen import length
from tests.tiny import write_model

ROOMY = Hardware(True, 2**36, 2, 0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("lengths") / "model", max_position_embeddings=4096)


def rows_of(*tokens):
    return [{"prompt": "\1" * count, "completion": "a", "chosen": "a", "rejected": "b"} for count in tokens]


@pytest.mark.parametrize("cls", [SFTConfig, DPOConfig, GRPOConfig])
def test_only_rows_past_the_context_are_left_out(model, cls, capsys):
    job = load_job(cls(model_name=model), rows_of(5, 1500, 3900, 4200), [length], hardware=ROOMY)
    assert [item.row.position for item in job.train] == [1, 2, 3]
    assert "1 of 4 rows left out" in capsys.readouterr().err


def test_a_prompt_that_the_memory_has_no_room_for_is_left_out(model, tmp_path):
    config, rows = GRPOConfig(model_name=model, output_dir=tmp_path), rows_of(5, 1500, 3500)
    shorter = load_job(config, rows[:2], [length])
    plans = Planner(shorter.source.shape, shorter.workload(shorter.sizes(1)), ROOMY)
    tight = replace(ROOMY, budget=int(1.02 * min(map(plans.peak, plans._training_plans())) / HEADROOM))
    job = load_job(config, rows, [length], hardware=tight)
    assert ([item.row.position for item in job.train], job.fitted_length) == ([1, 2], 2048)


def test_a_null_is_the_methods_own_default(model):
    config = SFTConfig(model_name=model, learning_rate=None)
    config = load_job(config, rows_of(5)).config
    assert (config.learning_rate, config.lr_scheduler_type) == (1e-4, "cosine")


def test_rows_that_the_memory_has_no_room_for_are_left_out_and_stay_out(model, tmp_path, capsys):
    config, rows = SFTConfig(model_name=model, output_dir=tmp_path), rows_of(5, 1500, 3900)
    shorter = load_job(config, rows[:2])
    plans = Planner(shorter.source.shape, shorter.workload(shorter.sizes(1)), ROOMY)
    least = min(map(plans.peak, plans._training_plans()))
    tight = replace(ROOMY, budget=int(least / HEADROOM) + 1)

    job = load_job(config, rows, hardware=tight)
    assert ([item.row.position for item in job.train], job.fitted_length) == ([1, 2], 2048)
    assert "1 of 3 rows left out" in capsys.readouterr().err
    assert planner(load_job(config, rows), tight).work == plans.work  # as `check` and the launchers plan it
    with pytest.raises(UserError, match="needs at least"):  # a limit that was given is never lowered
        planner(load_job(replace(config, max_length=4096), rows, hardware=tight), tight).choose()

    status = {"format_version": 1, "status": "finished", "identity": job.settings()}
    (tmp_path / "run.json").write_text(json.dumps(status))
    assert load_job(config, rows, hardware=ROOMY).train == job.train
