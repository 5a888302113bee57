"""A step that runs out of memory, is not finite, or overflows in fp16."""

import math
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.tiny_runs import STAGES, outcome, read_lines
from minirlhf import sft
from minirlhf.errors import Stopped, UserError
from minirlhf.model import device, overflow
from minirlhf.model.forward import ForwardPass
from minirlhf.policy import Policy
from minirlhf.records import checkpoints
from minirlhf.sampling.batch import Batch
from tests.run.faults import before, gradients, relative_gap, saved, send, status, stopped_after


def run_out():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def state(folder):
    return checkpoints.read_state(checkpoints.checkpoints(folder)[-1])["policy"]


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.slow
def test_out_of_memory_repeats_the_step_with_the_same_gradient(stage, train, out, tmp_path, capsys):
    settings = {"max_steps": 2, "micro_batch_tokens": 80 if stage == "dpo" else 48, "learning_rate": 1e-4}
    with gradients() as expected:
        train(stage, output=tmp_path / "roomy", **settings)
    # The second micro-batch fails, when the first has already added to the gradient.
    with gradients() as found, before(torch.Tensor, "backward", 2, run_out):
        train(stage, **settings)
    assert len(found) == 2 and all(relative_gap(*pair) < 1e-5 for pair in zip(found, expected))
    assert "out of memory; repeating" in capsys.readouterr().err
    assert state(out)["plans"] != state(tmp_path / "roomy")["plans"]


@pytest.mark.slow
def test_out_of_memory_while_sampling_gives_the_same_completions(train, out, tmp_path):
    with before(Batch, "step", 2, run_out):
        train("grpo", max_steps=1)
    assert state(out)["plans"][0]["plan"]["decode_rows"] == 4
    roomy = train("grpo", output=tmp_path / "roomy", max_steps=1)
    assert outcome(out)["completions.jsonl"] == outcome(roomy)["completions.jsonl"]


def test_a_shrunken_plan_is_resumed(train, out):
    with before(ForwardPass, "scores", 1, run_out), stopped_after(1):
        train()
    assert state(train())["plans"][0]["plan"]["micro_batch_tokens"] == 128


@pytest.mark.slow
def test_when_no_plan_is_left_the_run_saves_and_says_what_to_change(train, out):
    short = mock.patch.object(ForwardPass, "scores", side_effect=MemoryError)
    with (
        before(Policy, "forward_backward", 3, short.start),
        pytest.raises(UserError, match=r"one sample.*use_4bit"),
    ):
        try:
            train()
        finally:
            short.stop()
    assert saved(out) == [2]


def spoiled(steps, spoil):
    """Passes the log-probs of the first row of each of these steps through `spoil`."""
    rows = []

    def forward_backward(policy, samples, loss_fn, real=Policy.forward_backward):
        first = samples[0] if policy.steps + 1 in steps else None
        rows.extend([first.where] if first else [])

        def spoiled_loss(batch, logprobs):
            return loss_fn(
                batch, [spoil(own) if sample is first else own for sample, own in zip(batch, logprobs)]
            )

        return real(policy, samples, spoiled_loss)

    return mock.patch.object(Policy, "forward_backward", forward_backward), rows


def nan_gradient(loss):
    loss.register_hook(lambda gradient: gradient * math.nan)
    return loss


@pytest.mark.parametrize(
    ("what", "spoil"), [("loss", lambda loss: loss + math.inf), ("gradient", nan_gradient)]
)
def test_what_is_not_finite_never_reaches_the_weights(what, spoil, train, out, capsys):
    patch, rows = spoiled({2, 4, 5, 6}, spoil)
    with patch, pytest.raises(UserError, match=f"the {what} is not finite.*3 latest steps") as error:
        train(save_steps=1, save_total_limit=9, micro_batch_tokens=1)
    assert rows[-1] in str(error.value) and str(error.value).count(" line ") == (1 if what == "loss" else 4)
    assert capsys.readouterr().err.count("this step is skipped") == 3

    tensors = {step: load_file(out / f"checkpoint-{step}/optimizer.safetensors") for step in saved(out)}
    for earlier, later in [(1, 2), (3, 5)]:
        assert all(torch.equal(tensors[earlier][name], tensors[later][name]) for name in tensors[1])
    assert not torch.equal(tensors[2]["parameters"], tensors[3]["parameters"])
    lines = read_lines(out / "metrics.jsonl")
    assert [line["step"] for line in lines if line.get("skipped") and line["loss"] is None] == [2, 4, 5]
    assert status(out)["status"] == "failed"


@pytest.fixture
def fp16(train):
    def run(**settings):
        with mock.patch.object(device, "choose_dtype", return_value=torch.float16):
            return train(kernels="formula", **settings)

    return run


def test_loss_scaling_keeps_small_gradients_in_fp16(fp16, train, tmp_path, monkeypatch):
    def count_targets(examples, real=sft.count_targets):  # as in a step of 200,000 tokens
        return real(examples) * 10_000

    monkeypatch.setattr(sft, "count_targets", count_targets)
    with gradients() as found:
        train(output=tmp_path / "fp32", max_steps=1)
        fp16(max_steps=1)
        monkeypatch.setattr(overflow, "FP16_SCALE", 1.0)
        fp16(output=tmp_path / "unscaled", max_steps=1)
    exact, scaled, unscaled = found
    assert scaled.dtype == torch.float32
    assert relative_gap(scaled, exact) < 0.005 < 0.02 < relative_gap(unscaled, exact)


def test_an_overflow_repeats_the_step_at_a_lower_scale(fp16, train, out, tmp_path, monkeypatch):
    monkeypatch.setattr(overflow, "FP16_SCALE", 2.0**24)
    with gradients() as found:
        train(output=tmp_path / "fp32", max_steps=1)
        fp16(max_steps=1)
    assert relative_gap(found[1], found[0]) < 0.005 and 1 < state(out)["loss_scale"] < 2**24


def test_the_scale_survives_a_stop_as_it_grows(fp16, out, tmp_path, monkeypatch):
    monkeypatch.setattr(overflow, "FP16_SCALE", 2.0**24)
    monkeypatch.setattr(overflow, "SCALE_GROWTH_STEPS", 2)
    whole = fp16(output=tmp_path / "whole", max_steps=3, save_steps=1)

    def stop_in_second_step(policy, *arguments, real=Policy.forward_backward):
        if policy.steps == 1:
            send()()
        return real(policy, *arguments)

    with mock.patch.object(Policy, "forward_backward", stop_in_second_step), pytest.raises(Stopped):
        fp16(max_steps=3)
    assert state(out)["loss_scale"] == checkpoints.read_state(whole / "checkpoint-1")["policy"]["loss_scale"]
    assert outcome(fp16(max_steps=3)) == outcome(whole)
    assert state(out)["loss_scale"] == state(whole)["loss_scale"]


def test_one_bad_row_does_not_use_up_the_scale(fp16):
    with spoiled({1}, nan_gradient)[0]:
        assert state(fp16(max_steps=2))["loss_scale"] == overflow.FP16_SCALE
