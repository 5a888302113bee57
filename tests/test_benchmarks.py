"""The trace counts what it should, and the GPU benchmark's random model ends its completions as promised."""

from statistics import fmean, stdev

import pytest
import torch

pytest.importorskip("triton")

from benchmarks import random_model, seed_job, trace
from benchmarks.counting import Tracer
from minirlhf.config import ModelConfig
from minirlhf.plan import speed
from minirlhf.plan.gpus import GPUS
from minirlhf.plan.memory import Plan, Planner, gpu_hardware
from minirlhf.sampling.scheduler import complete
from minirlhf.sampling.settings import Sampling
from tests.model import plain


def test_the_tracer_counts_ops_bytes_operations_waits_and_memory():
    tracer = Tracer()

    def work():
        y = (x @ weight.T).relu_()
        y.sum().item(), y.tolist(), torch.tensor([1.0], device="meta"), torch.ones(1).to("meta")
        torch.ones(1).to("meta", non_blocking=True)

    with tracer.tracing():
        x, weight = torch.empty(2, 8, device="meta"), torch.empty(4, 8, device="meta")
        tally = tracer.count(work)
    assert (tally.ops["mm"], tally.ops["relu_"], tally.ops["t"]) == (1, 1, 0)
    assert (tally.bytes["mm"], tally.operations, tally.waits) == (4 * (16 + 32 + 8), 2 * 2 * 8 * 4, 4)
    assert tally.peak_bytes == 4 * (16 + 32 + 8 + 1)


def traced(name, layers, rows=16, **changes):
    shape = seed_job.architecture(name, num_hidden_layers=layers, **changes)
    return trace.as_numbers(*trace.trace(shape, 44 * 2**30, rows=rows))


def test_mistral_7b_stays_within_its_budgets():
    """Layers are alike, so two and three of them give the count for 32."""
    two, three = traced("mistral-7b", 2), traced("mistral-7b", 3)
    layer = {key: three[key] - two[key] for key in two}
    whole = {key: two[key] + 30 * layer[key] for key in two}
    assert whole["decode_bytes"] <= 4.6e9 and whole["decode_ops"] <= 420 and whole["decode_syncs"] == 0
    assert whole["train_32x75_ops"] <= whole["train_ops"] <= 2400 and whole["train_syncs"] == 0
    assert three["train_peak_bytes"] <= three["train_planned_bytes"] <= 1.3 * three["train_peak_bytes"]
    assert (layer["decode_ops"], layer["train_ops"]) == (speed.TUNED.decode_ops, speed.TUNED.training_ops)


def test_a_recurrent_layer_takes_what_the_estimate_assumes_for_any_number_of_answers():
    one, two = (traced("qwen3.5-4b", count, layer_types=["linear_attention"] * count) for count in (1, 2))
    assert two["decode_ops"] - one["decode_ops"] == speed.RECURRENT.decode_ops
    assert two["train_ops"] - one["train_ops"] == speed.RECURRENT.training_ops
    assert two["train_32x75_ops"] <= two["train_ops"] and two["train_syncs"] == 0
    assert two["train_peak_bytes"] <= two["train_planned_bytes"]


@pytest.mark.parametrize(("name", "ops", "gigabytes"), [("qwen3-4b", 560, 9.5), ("qwen3.5-4b", 700, 17)])
def test_a_wide_step_stays_within_its_budget_and_the_estimate_counts_its_bytes(name, ops, gigabytes):
    shape, card = seed_job.architecture(name), GPUS["a40"]
    step = trace.as_numbers(*trace.trace(shape, card.memory, rows=64, training=False))
    assert step["graphs"] is True and step["decode_syncs"] == 0
    assert step["decode_ops"] <= ops and step["decode_bytes"] <= gigabytes * 1e9
    planner = Planner(shape, seed_job.workload(shape, rows=64), gpu_hardware(ModelConfig(), card.memory))
    moving = (step["decode_bytes"] + step["decode_scratch_bytes"]) / card.bandwidth
    estimate = speed.Speed(planner, planner.choose(), card).decode_step(64, 0)
    assert estimate == pytest.approx(moving + step["decode_ops"] * speed.KERNEL_SECONDS, rel=0.05)


def test_a_mixture_moves_little_more_than_the_weights_that_it_uses_and_never_waits():
    one, two = (traced("qwen3-30b-a3b", count) for count in (1, 2))
    whole = {key: one[key] + 47 * (two[key] - one[key]) for key in one}
    assert whole["decode_bytes"] + whole["decode_scratch_bytes"] <= 1.2 * whole["decode_weight_bytes"]
    assert two["graphs"] is True and two["decode_syncs"] == two["train_syncs"] == 0
    assert two["train_peak_bytes"] <= two["train_planned_bytes"]
    assert two["decode_ops"] - one["decode_ops"] == speed.TUNED.decode_ops + speed.ROUTING.decode_ops


def test_the_random_model_ends_its_completions_at_varied_lengths(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 900}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    model = plain.load(random_model.write_model(tmp_path, seed_job.MISTRAL_7B | sizes, 30))
    sampling = Sampling(None, 200, 200, eos_ids=frozenset({2}), draft_tokens=0)
    completions = complete(model, [], [[1, 9, 10]], [0], sampling, Plan(256, decode_rows=200))
    lengths = [len(completion.ids) for completion in completions]
    assert fmean(lengths) == pytest.approx(30, rel=0.15)
    assert stdev(lengths) == pytest.approx(16.4, rel=0.2)  # of three geometric lengths
