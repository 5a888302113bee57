"""The trace counts what it should, and the GPU benchmark's random model ends its completions as promised."""

from statistics import fmean, stdev

import pytest
import torch

pytest.importorskip("triton")

from benchmarks import random_model, seed_job, trace
from benchmarks.counting import Tracer
from minirlhf.plan import speed
from minirlhf.plan.memory import Plan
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


def test_mistral_7b_stays_within_its_budgets():
    """Layers are alike, so two and three of them give the count for 32."""
    two, three = (
        trace.as_numbers(*trace.trace(seed_job.architecture(num_hidden_layers=layers), 44 * 2**30))
        for layers in (2, 3)
    )
    layer = {key: three[key] - two[key] for key in two}
    whole = {key: two[key] + 30 * layer[key] for key in two}
    assert whole["decode_bytes"] <= 4.6e9 and whole["decode_ops"] <= 520 and whole["decode_syncs"] == 0
    assert whole["train_32x75_ops"] <= whole["train_ops"] <= 3300 and whole["train_syncs"] == 0
    assert three["train_peak_bytes"] <= three["train_planned_bytes"] <= 1.3 * three["train_peak_bytes"]
    assert layer["decode_ops"] == pytest.approx(speed.TUNED.decode_ops, abs=1)
    assert layer["train_ops"] == pytest.approx(speed.TUNED.training_ops, abs=5)


def test_the_random_model_ends_its_completions_at_varied_lengths(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 900}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    model = plain.load(random_model.write_model(tmp_path, seed_job.MISTRAL_7B | sizes, 30))
    sampling = Sampling(None, 200, 200, eos_ids=frozenset({2}), draft_tokens=0)
    completions = complete(model, [], [[1, 9, 10]], [0], sampling, Plan(256, decode_rows=200))
    lengths = [len(completion.ids) for completion in completions]
    assert fmean(lengths) == pytest.approx(30, rel=0.15)
    assert stdev(lengths) == pytest.approx(16.4, rel=0.2)  # of three geometric lengths
