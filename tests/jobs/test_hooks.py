"""The user's own advantage and loss, the entropy, and what `train` takes in Python."""

import math
from pathlib import Path

import pytest
import torch
import yaml

from minirlhf import dpo, grpo, sft
from minirlhf.errors import UserError
from minirlhf.grpo import GRPOConfig
from tests import tiny
from tests.model import plain
from tests.test_grpo import ROWS, lora_b, low_ids, run

EXAMPLES = Path(__file__).parents[2] / "examples"
LINEAR = {"adam_epsilon": 1e-3, "max_grad_norm": 0}  # so that Adam does not hide a gradient's size


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("base"), "mistral", eos_token_id=[2, *range(200, 220)])


def equal(completions, **_):
    return [1.0] * len(completions)


def test_the_rloo_example_is_the_unscaled_advantage_times_g_over_g_less_one(base, tmp_path):
    entry = f"{EXAMPLES}/rloo.py:leave_one_out"
    (rloo,) = run(base, tmp_path / "rloo", advantage_func=entry, max_steps=1)
    (unscaled,) = run(base, tmp_path / "unscaled", scale_rewards="none", max_steps=1)
    assert rloo["grad_norm"] == pytest.approx(unscaled["grad_norm"] * 4 / 3, rel=1e-4) and rloo["grad_norm"]
    assert yaml.safe_load((tmp_path / "rloo/config.yaml").read_text())["advantage_func"] == entry


def test_the_loss_example_is_dapo_where_every_token_is_uncertain(base, tmp_path):
    settings = {"num_iterations": 2, "learning_rate": 0.01, **LINEAR}
    run(base, tmp_path / "example", loss_func=f"{EXAMPLES}/high_entropy.py:forking_tokens", **settings)
    run(base, tmp_path / "built in", epsilon_high=0.28, **settings)
    assert plain.relative_error(lora_b(tmp_path / "example"), lora_b(tmp_path / "built in")) < 1e-4


def test_a_loss_gets_every_tensor_and_completions_with_no_advantage(base, tmp_path):
    seen = []

    def likelihood(logprobs, old_logprobs, ref_logprobs, advantages, entropies, **_):
        seen.append(torch.stack([logprobs, old_logprobs, ref_logprobs, advantages, entropies]).detach())
        return -logprobs

    (line,) = run(base, tmp_path, equal, loss_func=likelihood, max_steps=1)
    logprobs, old, reference, advantages, entropies = torch.cat(seen, 1)
    assert len(logprobs) == line["completion_tokens"] and not advantages.any()
    torch.testing.assert_close(torch.stack([old, reference]), logprobs.expand(2, -1))
    assert line["loss"] == pytest.approx(-logprobs.mean().item(), rel=1e-5)
    assert line["entropy"] == pytest.approx(entropies.mean().item(), rel=1e-4)
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["loss_func"] == f"{__file__}:likelihood"


def test_the_entropy_bonus_raises_the_entropy(base, tmp_path):
    lines = run(base, tmp_path, equal, entropy_coef=0.5, max_steps=6, learning_rate=0.02)
    assert lines[0]["loss"] == pytest.approx(-0.5 * lines[0]["entropy"], rel=1e-4)
    assert lines[-1]["entropy"] > lines[0]["entropy"] + 0.02


@pytest.mark.parametrize(
    ("key", "function", "message"),
    [
        ("advantage_func", lambda rewards: rewards[1:], "must return 4 finite numbers"),
        ("advantage_func", lambda rewards: [math.nan] * 4, "must return 4 finite numbers"),
        ("advantage_func", lambda reward: reward, "asks for 'reward'.*rewards"),
        ("advantage_func", lambda lengths: 1 / 0, "ZeroDivisionError.*test_hooks.py line"),
        ("loss_func", lambda logprobs: logprobs.mean(), "one loss for each of the"),
        ("loss_func", lambda logprobs: logprobs.detach(), "no gradient"),
        ("loss_func", "rloo", "names no function"),
    ],
)
def test_a_faulty_hook_gets_one_clear_message(base, tmp_path, key, function, message):
    with pytest.raises(UserError, match=f"{key}.*{message}"):
        run(base, tmp_path, **{key: function})


@pytest.mark.parametrize("stage", [sft, dpo, grpo])
@pytest.mark.slow
def test_train_takes_held_out_rows_and_a_listener(base, tmp_path, stage):
    rows = [row | {"completion": "The Nile."} for row in ROWS]
    settings, more = {"model_name": str(base), "output_dir": str(tmp_path), "max_steps": 2, "lora_r": 2}, {}
    if stage is dpo:
        rows = [row | {"chosen": "The Nile.", "rejected": "No."} for row in ROWS]
    if stage is grpo:
        config = GRPOConfig(**settings, max_completion_length=4)
        more = {"rewards": [low_ids], "advantage_func": lambda rewards, **_: rewards}
    else:
        config = (sft.SFTConfig if stage is sft else dpo.DPOConfig)(**settings)
    heard = []
    stage.train(config, rows[:1], eval_rows=rows[1:], on_log=heard.append, **more)
    assert heard == tiny.read_lines(tmp_path / "metrics.jsonl") and len(heard) == 2
    assert ("eval_reward" if stage is grpo else "eval_loss") in heard[-1]


def test_a_sampler_that_disagrees_gets_a_warning(base, tmp_path, capsys, monkeypatch):
    run(base, tmp_path / "sound", max_steps=1)
    assert "the sampler and the training pass disagree" not in capsys.readouterr().err
    monkeypatch.setattr("minirlhf.sampling.sequence.Group.lag", -5)  # the sampler's positions are off
    run(base, tmp_path / "unsound", max_steps=1)
    assert "the sampler and the training pass disagree" in capsys.readouterr().err
