"""DPO's loss and its reference. tests/parity compares its steps with TRL's."""

import json
import math
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from minirlhf import dpo
from minirlhf.dpo import DPOConfig, dpo_loss
from minirlhf.policy import Policy
from tests import tiny
from tests.model import plain

ROWS = [
    {"prompt": "Name a river.", "chosen": "The Nile.", "rejected": "No."},
    {"prompt": "Name a river.", "chosen": "Amazon", "rejected": "The Nile."},
    {"prompt": "Two and two?", "chosen": "4", "rejected": "It is five."},
]
LENGTHS = torch.tensor([3.0, 5.0])


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    base = tiny.write_model(tmp_path_factory.mktemp("base"))
    earlier = tiny.write_adapter(tmp_path_factory.mktemp("sft"), base)
    return {"model_name": str(base), "sft_model_path": str(earlier)}


def run(stage, folder, **settings):
    defaults = {"max_steps": 4, "bf16": False, "device": "cpu", "lora_r": 8, "learning_rate": 1e-3}
    dpo.train(DPOConfig(**stage, output_dir=str(folder), **defaults | settings), ROWS)
    return tiny.read_lines(folder / "metrics.jsonl")


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("gain", [-5000.0, -3.0, 0.0, 4.0, 5000.0])
def test_label_smoothing_is_the_cross_entropy_to_a_smoothed_label(smoothing, gain):
    gains = torch.tensor([gain + 1, 1.0], requires_grad=True)
    loss = dpo_loss(gains, LENGTHS, DPOConfig(beta=0.5, label_smoothing=smoothing))
    loss.backward()
    margin = torch.tensor(0.5 * gain)
    torch.testing.assert_close(loss, F.binary_cross_entropy_with_logits(margin, torch.tensor(1 - smoothing)))
    torch.testing.assert_close(gains.grad, 0.5 * (margin.sigmoid() - (1 - smoothing)) * torch.tensor([1, -1]))


@pytest.mark.parametrize("device", plain.DEVICES)
def test_from_an_adapter_it_starts_at_ln_2_and_separates_the_pairs(stage, tmp_path, device):
    first, *_, last = run(stage, tmp_path, device=device, lora_dropout=0.3)
    assert (first["loss"], first["margin"]) == pytest.approx((math.log(2), 0), abs=1e-5)
    assert last["loss"] < 0.5 and last["accuracy"] == pytest.approx(1)
    assert last["margin"] == pytest.approx(last["rewards/chosen"] - last["rewards/rejected"], abs=1e-5)


def test_each_pairs_reference_is_computed_once_even_across_a_resume(stage, tmp_path, monkeypatch):
    scored, logprobs = [], Policy.logprobs

    def noted(policy, samples, reference=False):
        scored.extend(samples if reference else [])
        return logprobs(policy, samples, reference)

    monkeypatch.setattr(Policy, "logprobs", noted)
    run(stage, tmp_path, batch_size=2, max_steps=3)
    assert len(run(stage, tmp_path, batch_size=2, max_steps=6)) == 6
    assert len(scored) == len(ROWS)


def test_micro_batches_change_nothing_and_held_out_pairs_are_scored_alike(stage, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "minirlhf.jobs.job.unseen", lambda held_out, *_: held_out
    )  # to score the trained pairs
    (tmp_path / "held.json").write_text(json.dumps(ROWS))
    settings = {"sft_weight": 0.3, "eval_dataset_path": str(tmp_path / "held.json"), "eval_steps": 1}
    whole, cut = (run(stage, tmp_path / str(n), **settings, micro_batch_tokens=n) for n in (1000, 1))
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in cut] == pytest.approx([line[key] for line in whole], rel=1e-4)
    for before, after in pairwise(whole):
        assert (before["eval_loss"], before["eval_margin"]) == pytest.approx(
            (after["loss"], after["margin"]), rel=1e-4
        )
