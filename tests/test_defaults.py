"""GRPO and DPO learn with their defaults, keep what the user gave, and say when a run went nowhere."""

import gc
import json
import random
import re
import signal
import weakref

import pytest

from minirlhf import dpo, grpo
from minirlhf.config import DPOConfig, GRPOConfig
from minirlhf.config.defaults import usual_rate
from minirlhf.errors import UserError
from minirlhf.jobs import check
from minirlhf.jobs.job import load_job
from minirlhf.policy import Policy
from minirlhf.records.verdict import reward_verdict
from tests import tiny
from tests.run.faults import status
from tests.test_grpo import low_ids

ROWS = [{"prompt": f"Name river {number}.", "chosen": "The Nile.", "rejected": "No."} for number in range(96)]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("base"), "mistral", eos_token_id=[2, *range(200, 220)])


def test_the_rule_lands_in_the_fields_range_for_a_7b_model():
    assert 5e-6 <= usual_rate(4096, 64) <= 8e-5
    assert 5e-6 <= usual_rate(4096, 64, is_later_stage=True) <= 8e-5
    assert usual_rate(576, 16) == pytest.approx(4 * usual_rate(576, 64))


@pytest.mark.parametrize(
    ("keys", "processes", "sizes"),
    [
        ({}, 1, (64, 64)),
        ({}, 2, (128, 128)),
        ({"num_generations": 16}, 1, (128, 128)),
        ({"num_generations": 3}, 1, (66, 66)),
        ({"gradient_accumulation_steps": 16}, 1, (128, 128)),
        ({"batch_size": 16}, 1, (16, 16)),
        ({"batch_size": 1, "num_generations": 4}, 1, (4, 4)),
        ({"batch_size": 1, "num_generations": 4, "generation_batch_size": 4}, 1, (1, 4)),
        ({"generation_batch_size": 16}, 1, (16, 16)),
        ({"generation_batch_size": 256}, 1, (64, 256)),
    ],
)
def test_a_step_is_wide_and_whole_unless_the_user_says_otherwise(keys, processes, sizes):
    assert GRPOConfig(**keys).sizes(processes) == sizes


def test_grpo_learns_with_only_a_model_rows_and_a_reward(base, tmp_path, capsys):
    grpo.train(GRPOConfig(model_name=base, output_dir=tmp_path, max_completion_length=8), ROWS, [low_ids])
    assert "The reward rose from" in capsys.readouterr().err and status(tmp_path)["step"] == 12


def test_dpo_learns_with_its_defaults(base, tmp_path):
    dpo.train(DPOConfig(model_name=base, output_dir=tmp_path), ROWS)
    assert tiny.read_lines(tmp_path / "metrics.jsonl")[-1]["loss"] < 0.3


@pytest.mark.parametrize(("is_old", "wanted"), [(True, (1e-6, 8)), (False, (0.00054, None))])
def test_a_run_of_the_last_release_keeps_the_defaults_that_it_began_with(base, tmp_path, is_old, wanted):
    identity = {"stage": "grpo", "learning_rate": 1e-6, "batch_size": 8}
    identity |= {} if is_old else {"continue_adapter": False}
    (tmp_path / "run.json").write_text(
        json.dumps({"format_version": 1, "status": "finished", "identity": identity})
    )
    config = load_job(GRPOConfig(model_name=base, output_dir=tmp_path), ROWS, [low_ids]).config
    assert (config.learning_rate, config.batch_size) == wanted


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (["learning_rate=1e-6"], "will hardly change"),
        (["learning_rate=0.1"], "may well diverge"),
        (["batch_size=8"], "only 8 completions"),
        ([], None),
    ],
)
def test_check_says_beforehand_what_is_far_off(base, tmp_path, capsys, keys, words):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Hi", "answer": "1"}\n')
    check.main(
        [f"model_name={base}", f"dataset_path={tmp_path}/rows.jsonl", "reward_funcs=exact_match", *keys]
    )
    said = capsys.readouterr().err
    assert words in said if words else "warning" not in said


def lines(rewards, **more):
    usual = {"learning_rate": 1e-4, "equal_groups": 0.3, "truncated": 0.0}
    return [{"step": step, "reward": reward, **usual, **more} for step, reward in enumerate(rewards, 1)]


FLAT = [0.3 + noise / 10 for noise in map(random.Random(0).gauss, [0] * 40, [1] * 40)]


@pytest.mark.parametrize(
    ("logged", "words"),
    [
        (lines([reward + step / 80 for step, reward in enumerate(FLAT)]), "rose from"),
        (lines([reward - step / 80 for step, reward in enumerate(FLAT)]), "fell from.*Lower learning_rate"),
        (lines(FLAT, learning_rate=1e-6), "did not clearly move.*hardly changed.*Raise learning_rate"),
        (lines([0.0] * 40, equal_groups=1.0), "from 0 to 0.*100% of the groups.*num_generations"),
        (lines([0.0] * 40, equal_groups=1.0, truncated=0.9), "90% of the answers.*max_completion_length"),
        (lines([0.02, 0.66, 0.99, 1.0]), "rose from 0.02 to 1"),
        (lines([0.2, 0.6, 0.3, 0.5]), "did not clearly move"),
        (lines([0.1, 0.9]), "did not clearly move.*in 2 steps"),
        (lines(FLAT), "may be noise"),
    ],
)
def test_the_verdict_names_the_likeliest_cause(logged, words):
    curves = {key: {line["step"]: line[key] for line in logged} for key in logged[0]}
    assert re.search(words, reward_verdict(curves, 1e-4))


def test_a_run_in_which_no_reward_ever_applied_fails(base, tmp_path):
    config = GRPOConfig(model_name=base, output_dir=tmp_path, max_completion_length=2, max_steps=2)
    with pytest.raises(UserError, match="no reward has applied to any completion of 16 prompts"):
        grpo.train(config, ROWS, [lambda completions, **_: [None] * len(completions)])
    assert status(tmp_path)["status"] == "failed"


def test_a_narrower_step_gets_a_lower_rate(base, tmp_path):
    configs = [GRPOConfig(model_name=base, output_dir=tmp_path, batch_size=size) for size in (16, 64, 256)]
    narrow, usual, wide = (load_job(config, ROWS, [low_ids]).config.learning_rate for config in configs)
    assert narrow == pytest.approx(usual / 2, rel=0.05) and wide == usual


def test_a_run_keeps_its_rate_when_its_step_is_spread_over_more_gpus(base, tmp_path):
    identity = {"stage": "grpo", "continue_adapter": False, "batch_size": 64}
    (tmp_path / "run.json").write_text(
        json.dumps({"format_version": 1, "status": "finished", "identity": identity})
    )
    halved = GRPOConfig(model_name=base, output_dir=tmp_path, batch_size=32)
    assert load_job(halved, ROWS, [low_ids]).config.learning_rate == usual_rate(64, 64)


def test_a_stage_that_starts_from_an_adapter_gets_a_quarter_of_the_rate(base, tmp_path):
    def rate(**keys):
        config = GRPOConfig(model_name=base, output_dir=tmp_path / "run", **keys)
        return load_job(config, ROWS, [low_ids]).config.learning_rate

    adapter = tiny.write_adapter(tmp_path / "adapter", base)
    assert rate(sft_model_path=adapter) == pytest.approx(rate() / 4, rel=0.05)
    assert rate(sft_model_path=adapter, learning_rate=1e-3) == 1e-3


def test_check_gives_a_chains_later_stage_the_rate_that_it_will_have(base, tmp_path, capsys):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("\n".join(map(json.dumps, ROWS)))
    configs = {"first": {"model_name": str(base)}, "second": {"sft_model_path": str(tmp_path / "first")}}
    for name, keys in configs.items():
        keys |= {"dataset_path": str(rows), "output_dir": str(tmp_path / name)}
        (tmp_path / f"dpo-{name}.json").write_text(json.dumps(keys))
    check.main([str(tmp_path / f"dpo-{name}.json") for name in configs])
    said = "".join(capsys.readouterr())
    assert said.index(f"{usual_rate(64, 64):g}") < said.index(f"{usual_rate(64, 64, is_later_stage=True):g}")


def test_a_finished_run_lets_go_of_its_model(base, tmp_path, monkeypatch):
    models = []

    def optim_step(policy, rate, real=Policy.optim_step):
        models.append(weakref.ref(policy.model))
        return real(policy, rate)

    monkeypatch.setattr(Policy, "optim_step", optim_step)
    signal.signal(signal.SIGVTALRM, signal.SIG_IGN)  # no function, as before a process's first reward
    config = GRPOConfig(model_name=base, output_dir=tmp_path, max_steps=1, max_completion_length=4)
    grpo.train(config, ROWS, [low_ids])
    gc.collect()
    assert [model() for model in models] == [None]
