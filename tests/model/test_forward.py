"""Sharing a prompt, packing, micro-batches and recomputation change neither log-probs nor gradients."""

import inspect
import sys

import pytest
import torch

from minirlhf.kernels.stored import expand
from minirlhf.model.dropout import Dropout
from minirlhf.model.forward import ForwardPass
from minirlhf.model.layout import fill
from minirlhf.model.sample import Sample
from minirlhf.plan.memory import Plan
from tests import tiny
from tests.model import plain
from tests.model.plain import some_ids

TEMPERATURE = 0.7
SYSTEM = some_ids(24, 40)
SAMPLES = [
    *((Sample(some_ids(13), some_ids(length, length)),) for length in (9, 1, 17, 4)),  # a GRPO group
    *((Sample([1], some_ids(length, 20 + length)),) for length in (6, 8)),  # no prompt token to share
    (Sample(some_ids(5, 1), some_ids(3, 30)), Sample(some_ids(5, 1), some_ids(7, 31))),  # a DPO pair
    (Sample(some_ids(2, 2), some_ids(5, 32), mask=[True, False, False, True, True]),),  # an SFT chat
    # A tree: a system prompt, worked examples under it, and chats whose earlier turns are the same.
    *((Sample(SYSTEM + some_ids(14, 41) + some_ids(3, n), some_ids(4, n)),) for n in (42, 43, 44)),
    *((Sample([*SYSTEM, 7], some_ids(10, 45) + some_ids(n, n)),) for n in (0, 2, 3)),
    (
        Sample(SYSTEM, some_ids(3, 46), mask=[True, False, True]),
        Sample(SYSTEM, some_ids(2, 47), mask=[False, True]),
    ),
    # Samples that stay together, though their prompts part early or at once.
    (Sample(SYSTEM + some_ids(9, 48), some_ids(3, 49)), Sample(SYSTEM[:11], some_ids(4, 50))),
    (Sample(SYSTEM + some_ids(14, 41), some_ids(2, 51)), Sample(some_ids(6, 52), some_ids(2, 53))),
]
PLANS = {
    "one-pass": Plan(1000),
    "one-sample-a-pass": Plan(1, logit_chunk=1),
    "split-group": Plan(20, logit_chunk=7),
    "split-group-recomputed": Plan(20, recompute_layers=2),
    "split-group-prompt-recomputed": Plan(20, recompute_prompts=True),
    "no-trees": Plan(50, share_prefixes=False),
    "half-recomputed": Plan(50, recompute_layers=1),
}


@pytest.fixture(scope="module", params=["mistral", "qwen3"])
def folder(request, tmp_path_factory):
    """Only Mistral heeds the window."""
    return tiny.write_model(tmp_path_factory.mktemp("model"), request.param, sliding_window=8)


def adapters(model):
    trained, frozen = tiny.random_adapter(model.shape), tiny.random_adapter(model.shape, rank=3, seed=5)
    return [plain.on_device(trained, model.device, trained=True), plain.on_device(frozen, model.device)]


def learn(values, logprobs):
    """Keeps the log-probs, and adds the gradient of a loss in which each token has a weight of its own."""
    if torch.is_grad_enabled():
        sum((3 * own).sin().sum() for own in logprobs.values()).backward()
    values |= {(*s.prompt_ids, *s.completion_ids): own.detach().cpu() for s, own in logprobs.items()}


def gradients(adapter):
    return [x.grad.cpu() for a, b, _ in adapter.values() for x in (a, b) if x.grad is not None]


def naive(model):
    both, values = adapters(model), {}
    for sample in (sample for unit in SAMPLES for sample in unit):
        own = plain.logprobs(model, sample.prompt_ids, sample.completion_ids, both, TEMPERATURE)
        learn(values, {sample: own[sample.mask] if sample.mask else own})
    return values, gradients(both[0])


def scored(model, plan, dropout=None, key=0, parts=(SAMPLES,)):
    both, values = adapters(model), {}
    forward = ForwardPass(model, both, plan, dropout, key)

    def use(samples, packed):
        flat = forward.scores(packed, TEMPERATURE).logprobs
        learn(values, dict(zip(samples, flat.split([sample.length for sample in samples]), strict=True)))

    for units in parts:
        forward.for_each_batch(units, use)
    return values, gradients(both[0])


def assert_same(got, wanted):
    torch.testing.assert_close(got[0], wanted[0], atol=2e-5, rtol=0)
    assert max(map(plain.relative_error, got[1], wanted[1])) < 1e-5


@pytest.mark.parametrize("backend", plain.BACKENDS)
@pytest.mark.slow
def test_shared_equals_naive_under_every_plan(folder, backend):
    wanted, model = naive(plain.load(folder)), plain.load(folder, backend)
    for plan in PLANS.values():
        assert_same(scored(model, plan), wanted)
        with torch.no_grad():
            values, _ = scored(model, plan)
        torch.testing.assert_close(values, wanted[0], atol=2e-5, rtol=0)


@pytest.mark.parametrize("backend", plain.BACKENDS)
@pytest.mark.slow
def test_dropout_follows_the_row_and_the_step_and_not_the_plan(folder, backend):
    model = plain.load(folder, backend)
    dropout = Dropout(model, 0.3, seed=1)
    # As if every answer had a process to itself.
    wanted = scored(model, Plan(1000), dropout, 11, [[(one,)] for unit in SAMPLES for one in unit])
    for plan in PLANS.values():
        assert_same(scored(model, plan, dropout, 11), wanted)
    for other in (scored(model, Plan(1000), dropout, 12), scored(model, Plan(1000))):
        assert plain.relative_error(other[1][0], wanted[1][0]) > 0.1


@pytest.mark.parametrize("backend", ["formula", plain.CUDA])
@pytest.mark.parametrize("hold", [False, True])
@pytest.mark.slow
def test_nf4_trains_after_a_pass_without_gradients(folder, backend, hold):
    """That order is GRPO's, and it can cost bitsandbytes' own layer its backward pass."""
    model, dense = plain.load(folder, backend, nf4=True), plain.load(folder, backend)
    for quantised, projection in zip(model.projections(), dense.projections()):
        projection.ready = expand(quantised.weight(), torch.float32)
        quantised.hold_expanded(hold)
    with torch.inference_mode():
        plain.logits(model, some_ids(3))
    assert_same(scored(model, PLANS["split-group-recomputed"]), naive(dense))


@pytest.mark.parametrize(
    ("samples", "budget", "tokens"),
    [
        (SAMPLES[:4], 20, 12 + 9 + 1 + 17 + 4),
        (SAMPLES[8:14], 1000, 24 + 14 + 3 * 6 + 10 + 2 + 3),
        (SAMPLES[8:11], 8, 2 * (24 + 14) + 3 * 6),  # the start once without its gradient, and once with it
    ],
    ids=["a split group", "a tree", "a split tree"],
)
def test_a_shared_prefix_is_not_computed_for_each_sample(folder, monkeypatch, samples, budget, tokens):
    model, fed = plain.load(folder), []
    call = type(model).__call__
    monkeypatch.setattr(
        type(model), "__call__", lambda m, ids, *rest: fed.append(len(ids)) or call(m, ids, *rest)
    )
    scored(model, Plan(budget), parts=[samples])
    assert sum(fed) == tokens


@pytest.mark.parametrize(
    ("sizes", "budget", "batches"),
    [
        ([], 5, []),
        ([3, 3, 3, 3], 9, [[3, 3], [3, 3]]),
        ([1, 20, 1, 1], 5, [[1], [20], [1, 1]]),
    ],
)
def test_batches_are_even_and_within_the_budget(sizes, budget, batches):
    assert list(fill(sizes, sizes, budget)) == batches


@pytest.mark.parametrize("budget", [10**6, 40])
def test_a_deep_chain_of_prefixes_needs_no_recursion(folder, budget, monkeypatch):
    ids, seen = some_ids(9 * 120), []
    units = [(Sample(ids[: 9 * turn], [5]),) for turn in range(1, 120)]
    forward = ForwardPass(plain.load(folder), [], Plan(budget))
    monkeypatch.setattr(forward, "hidden", lambda *_: None)  # the layout alone is on trial
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack()) + 40)
    try:
        forward.for_each_batch(units, lambda samples, _: seen.extend(samples))
    finally:
        sys.setrecursionlimit(limit)
    assert len(seen) == len(units)
