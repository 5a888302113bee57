"""GRPO's advantages, its loss at the extremes, and its loop. tests/parity compares them with TRL's."""

import json
import math
import random

import pytest
import torch
from safetensors.torch import load_file

from minirlhf import dpo, grpo, sft
from minirlhf.grpo import GRPOConfig
from minirlhf.jobs.hooks import Hooks
from minirlhf.model.adapter_files import TENSORS, load_adapter
from minirlhf.policy import Policy, Sample
from tests import tiny
from tests.model import plain

ROWS = [{"prompt": "Name a river."}, {"prompt": "Why is the sea salt?"}]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("base"), "mistral", eos_token_id=[2, *range(200, 220)])


def low_ids(completion_ids, **_):
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]


def run(base, folder, reward=low_ids, **settings):
    """Returns the lines of metrics.jsonl."""
    defaults = {"num_generations": 4, "max_completion_length": 8, "max_steps": 2, "lora_r": 4, "bf16": False}
    defaults |= {"lr_scheduler_type": "constant", "learning_rate": 1e-3, "batch_size": 8, "device": "cpu"}
    grpo.train(
        GRPOConfig(model_name=str(base), output_dir=str(folder), **defaults | settings), ROWS, [reward]
    )
    return tiny.read_lines(folder / "metrics.jsonl")


def advantages(rewards, config):
    samples = [Sample([1], [1], info={"reward": reward}) for reward in rewards]
    size = config.num_generations
    grpo.set_advantages([samples[at : at + size] for at in range(0, len(samples), size)], config, Hooks())
    return [sample.info["advantage"] for sample in samples]


def grpo_loss(logprobs, old, reference, advantage, config):
    """For one completion."""
    tokens = grpo.Tokens(old, reference, advantage * torch.ones(len(logprobs)), [len(logprobs)])
    loss, metrics = grpo.grpo_loss(logprobs, None, tokens, config, Hooks())
    return {"loss": loss, **metrics}


def lora_b(folder):
    return torch.cat([x.flatten() for key, x in load_file(folder / TENSORS).items() if "lora_B" in key])


@pytest.mark.parametrize(
    ("scale", "divisor"), [("group", math.sqrt(2) + 1e-4), ("batch", math.sqrt(1.2) + 1e-4), ("none", 1)]
)
def test_none_is_left_out_and_is_not_a_zero(scale, divisor):
    rewards = [1, None, 3, None, None, None, None, 3, None, 1, 1, None]
    got = advantages(rewards, GRPOConfig(num_generations=3, scale_rewards=scale))
    assert got == pytest.approx([-1 / divisor, 0, 1 / divisor, *[0] * 9])


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
@pytest.mark.parametrize("reward", [0.1, 0.7, 1e9 / 7, None])
def test_equal_rewards_have_exactly_no_advantage(scale, reward):
    assert advantages([reward] * 6, GRPOConfig(num_generations=3, scale_rewards=scale)) == [0.0] * 6


@pytest.mark.parametrize("loss_type", ["dapo", "cispo"])
@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("advantage", [-2.0, 0.0, 2.0])
def test_neither_the_kl_nor_the_ratio_overflows(loss_type, level, advantage):
    settings = {"loss_type": loss_type, "importance_sampling_level": level, "epsilon_high": 5.0}
    config = GRPOConfig(**settings, beta=0.1, use_bias_correction_kl=True)
    logprobs = torch.tensor([-200.0, -0.1, -100.0, -0.1], requires_grad=True)
    old, reference = torch.tensor([-200.0, -300, -250, -0.1]), torch.tensor([-0.1, -0.1, -0.1, -200])
    terms = grpo_loss(logprobs, old, reference, advantage, config)
    terms["loss"].sum().backward()
    assert terms["loss"].isfinite().all() and logprobs.grad.isfinite().all() and (terms["kl"] >= 0).all()


def test_a_token_far_below_the_reference_is_still_pulled_back():
    logprobs = torch.tensor([-200.0, -21.0, -1.0], requires_grad=True)
    kl = grpo_loss(logprobs, logprobs.detach(), torch.zeros(3), 0.0, GRPOConfig(beta=1.0))["kl"]
    kl.sum().backward()
    assert kl[0] > kl[1] > kl[2].item() == pytest.approx(math.e - 2)
    assert (logprobs.grad < 0).all()


@pytest.mark.parametrize("device", plain.DEVICES)
def test_it_learns_and_samples_from_the_new_weights(base, tmp_path, device):
    lines = run(base, tmp_path, device=device, max_steps=8, learning_rate=0.01, batch_size=32, lora_r=8)
    assert lines[-1]["reward"] > lines[0]["reward"] + 0.12
    assert max(line["sampler_gap"] for line in lines) < 1e-4
    assert lines[-1]["kl"] is None


@pytest.mark.parametrize("device", plain.DEVICES)
def test_a_tiny_step_moves_the_adapter_of_a_16_bit_model(base, tmp_path, device, monkeypatch):
    monkeypatch.setattr("minirlhf.model.device.choose_dtype", lambda *_: torch.bfloat16)
    run(base, tmp_path, device=device, learning_rate=5e-7, max_steps=3)
    first = load_file(tmp_path / TENSORS)
    run(base, tmp_path, device=device, learning_rate=5e-7, max_steps=4)
    for key, tensor in load_file(tmp_path / TENSORS).items():
        assert tensor.dtype == torch.float32
        assert 0 < (tensor - first[key]).abs().max() < 1e-6


def test_sampler_and_scorer_agree_whatever_generation_config_says(tmp_path):
    base = tiny.write_model(tmp_path / "base")
    settings = {"temperature": 0.6, "top_p": 0.9, "lora_dropout": 0.5, "learning_rate": 0.01}
    lines = run(base, tmp_path / "plain", **settings)
    assert all(0 <= line["sampler_gap"] < 1e-5 for line in lines)
    hidden = {"top_k": 1, "temperature": 0.1, "repetition_penalty": 5.0, "do_sample": False}
    (base / "generation_config.json").write_text(json.dumps(hidden))
    run(base, tmp_path / "hidden", **settings)
    assert torch.equal(lora_b(tmp_path / "hidden"), lora_b(tmp_path / "plain"))
    dropping = run(base, tmp_path / "dropout", **settings, disable_dropout=False)
    assert dropping[1]["sampler_gap"] > 0.01  # so the figure does show a disagreement


@pytest.mark.parametrize("loss_type", ["grpo", "dapo"])
def test_how_a_step_is_cut_up_changes_nothing(base, tmp_path, loss_type):
    settings = {"loss_type": loss_type, "beta": 0.1, "num_iterations": 2, "adam_epsilon": 1e-3}
    whole = run(base, tmp_path / "whole", **settings, micro_batch_tokens=10_000)
    cut = run(
        base, tmp_path / "cut", **settings, micro_batch_tokens=1, batch_size=1, gradient_accumulation_steps=8
    )
    assert [line["loss"] for line in cut] == pytest.approx([line["loss"] for line in whole], abs=1e-6)
    assert plain.relative_error(lora_b(tmp_path / "cut"), lora_b(tmp_path / "whole")) < 1e-4


def test_sampler_logprobs_save_a_pass_and_change_only_the_rounding(base, tmp_path, monkeypatch):
    passes, logprobs = [], Policy.logprobs
    monkeypatch.setattr(Policy, "logprobs", lambda *a, **k: passes.append(k) or logprobs(*a, **k))
    settings = {"generation_batch_size": 16, "num_iterations": 2, "max_steps": 4, "adam_epsilon": 1e-3}
    run(base, tmp_path / "sampler", **settings, use_sampler_logprobs=True)
    assert not passes
    run(base, tmp_path / "scorer", **settings)
    assert passes == [{"reference": False}]  # for the second batch alone
    assert plain.relative_error(lora_b(tmp_path / "sampler"), lora_b(tmp_path / "scorer")) < 1e-4


@pytest.mark.parametrize(
    ("reward", "settings"),
    [
        (lambda completions, **_: [0.1] * len(completions), {}),
        (
            lambda completions, **_: [random.random() for _ in completions],
            {"mask_truncated_completions": True},
        ),
    ],
    ids=["equal-rewards", "all-masked"],
)
def test_a_step_with_nothing_to_learn_is_a_clean_zero(tmp_path, reward, settings):
    lines = run(
        tiny.write_model(tmp_path / "base"), tmp_path / "run", reward, max_completion_length=2, **settings
    )
    assert [(line["loss"], line["grad_norm"]) for line in lines] == [(0, 0), (0, 0)]
    assert not lora_b(tmp_path / "run").any()


def test_cispo_warns_of_a_cap_that_every_token_would_meet(base, tmp_path, capsys):
    run(base, tmp_path / "default", loss_type="cispo", max_steps=1)
    assert "epsilon_high" in capsys.readouterr().err
    run(base, tmp_path / "set", loss_type="cispo", max_steps=1, epsilon_high=5.0)
    assert "epsilon_high" not in capsys.readouterr().err


@pytest.mark.parametrize("device", plain.DEVICES)
@pytest.mark.parametrize("nf4", [False, True])
def test_sft_then_dpo_then_grpo(base, tmp_path, device, nf4, monkeypatch):
    shared = {"learning_rate": 5e-3, "max_steps": 2, "bf16": False, "device": device}
    ids, policies, update = plain.some_ids(12), [], Policy.optim_step

    def noted(policy, *values):
        done = update(policy, *values)
        policies.append(plain.logits(policy.model, ids, policy.adapters).detach())
        return done

    monkeypatch.setattr(Policy, "optim_step", noted)
    rows = [row | {"completion": "The Nile.", "chosen": "The Nile.", "rejected": "No."} for row in ROWS]
    start = {
        "model_name": str(base),
        "use_4bit": nf4,
        "lora_r": 64,
        "lora_target_modules": ["v_proj", "up_proj"],
    }
    first = sft.train(sft.SFTConfig(**shared, **start, output_dir=str(tmp_path / "sft")), rows)
    second = dpo.train(
        dpo.DPOConfig(**shared, sft_model_path=str(first), output_dir=str(tmp_path / "dpo")), rows
    )
    losses = [line["loss"] for line in tiny.read_lines(second / "metrics.jsonl")]
    assert losses[0] == pytest.approx(math.log(2), abs=1e-5) and losses[1] < 0.5
    first.rename(first := tmp_path / "moved")  # no stage needs the one before it

    third = tmp_path / "grpo"
    lines = run("", third, **shared, sft_model_path=str(second), beta=0.1)
    assert lines[0]["kl"] < 1e-9 and lines[1]["kl"] > 1e-3

    model = plain.load(base, "cuda" if device == "cuda" else "formula", nf4=nf4)
    previous = plain.logits(model, ids)
    for folder, rank, trained in zip((first, second, third), (64, 96, 100), policies[1::2], strict=True):
        assert json.loads((folder / "adapter_config.json").read_text())["r"] == rank
        alone = plain.logits(model, ids, [load_adapter(str(folder), model.shape, model.device)])
        torch.testing.assert_close(alone, trained, atol=1e-4, rtol=0)
        assert (alone - previous).abs().max() > 0.05
        previous = alone


def test_a_full_model_as_the_earlier_stage_is_the_base_and_the_reference(base, tmp_path):
    full = tiny.write_model(tmp_path / "full", "mistral", seed=1)
    assert run(base, tmp_path / "staged", sft_model_path=str(full), beta=0.1)[0]["kl"] < 1e-9
    run(full, tmp_path / "direct", beta=0.1)
    assert torch.equal(lora_b(tmp_path / "staged"), lora_b(tmp_path / "direct"))
