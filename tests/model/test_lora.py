import pytest
import torch

from minirlhf.config import PROJECTIONS
from minirlhf.kernels import linear, stored
from minirlhf.model.dropout import Dropout
from minirlhf.model.forward import Adapted
from minirlhf.model.lora import TrainedAdapter, fresh_adapter
from minirlhf.sampling.batch import Decoding
from tests import tiny
from tests.model import plain
from tests.model.plain import with_adapters


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"), "qwen2")


def test_a_fresh_adapter_changes_nothing_and_has_a_gradient(folder):
    model, ids = plain.load(folder), plain.some_ids(9)
    adapter = TrainedAdapter(fresh_adapter(model.shape, PROJECTIONS, 4, 8, 0), model.device)
    logits = plain.logits(model, ids, [adapter.factors])
    torch.testing.assert_close(logits, plain.logits(model, ids))
    logits.square().sum().backward()
    assert all(b.grad.any() for _, b, _ in adapter.factors.values())
    assert torch.equal(
        adapter.gradient, torch.cat([x.grad.flatten() for f in adapter.factors.values() for x in f[:2]])
    )


@pytest.mark.parametrize("backend", plain.BACKENDS)
@pytest.mark.parametrize("nf4", [False, True])
@torch.no_grad()
@pytest.mark.slow
def test_decoding_and_training_apply_the_same_projections(folder, backend, nf4):
    model = plain.load(folder, backend, nf4=nf4)
    adapters = [
        plain.on_device(tiny.random_adapter(model.shape, rank, seed=rank, targets=targets), model.device)
        for rank, targets in [(4, ["v_proj", "up_proj"]), (3, ["q_proj", "v_proj", "down_proj"])]
    ]
    decode, train = Decoding(model, adapters), with_adapters(model, adapters)
    for projection in model.projections():
        width = stored.shape(projection.weight())[1]
        x = torch.randn(3, width, generator=torch.Generator().manual_seed(0))
        assert (
            plain.relative_error(*(f(projection, x.to(model.device), None) for f in (decode, train))) < 1e-5
        )


@torch.no_grad()
def test_dropout_has_its_rate_keeps_the_mean_and_spares_the_frozen_adapter(folder):
    model, rate, tokens = plain.load(folder), 0.25, 4000
    masks = Dropout(model, rate, seed=0).masks(torch.arange(tokens) // 50, torch.arange(tokens) % 50)
    here, there = model.layers[0].o, model.layers[1].o
    mask = masks(here, 64)
    assert mask.mean() == pytest.approx(1 - rate, abs=0.01)
    for other in (masks(there, 64), masks(model.layers[0].qkv, 64), mask.roll(1, 0), mask.roll(50, 0)):
        assert (mask * other).mean() == pytest.approx((1 - rate) ** 2, abs=0.01)  # independent

    adapter = tiny.random_adapter(model.shape).factors
    x = torch.randn(64, generator=torch.Generator().manual_seed(0)).repeat(tokens, 1)
    base, whole = (with_adapters(model, adapters)(here, x, None) for adapters in ([], [adapter]))
    dropped = with_adapters(model, [adapter], masks, rate)(here, x, None)
    assert plain.relative_error(dropped - base, whole - base) > 0.2
    assert plain.relative_error((dropped - base).mean(0), (whole - base)[0]) < 0.05
    torch.testing.assert_close(with_adapters(model, [{}, adapter], masks, rate)(here, x, None), whole)


@pytest.mark.parametrize("backend", plain.BACKENDS)
@torch.no_grad()
def test_refreshing_follows_an_update_and_moves_no_tensor(folder, backend):
    model = plain.load(folder, backend)
    adapters = [plain.on_device(tiny.random_adapter(model.shape, rank), model.device) for rank in (4, 2)]
    decode, projection = Decoding(model, adapters), model.layers[0].qkv
    x = torch.ones(3, 64, device=model.device)
    before, term = decode(projection, x, None), decode.terms[projection]
    for a, b, _ in adapters[0].values():
        a.mul_(2), b.add_(0.1)
    decode.refresh(adapters)
    assert decode.terms[projection] is term
    assert plain.relative_error(decode(projection, x, None), before) > 0.05
    assert torch.equal(decode(projection, x, None), Decoding(model, adapters)(projection, x, None))


def test_the_adapters_are_cast_once_for_any_number_of_passes(folder, monkeypatch):
    model, copies = plain.load(folder), []
    cast = linear.SideBySide.__init__
    monkeypatch.setattr(linear.SideBySide, "__init__", lambda *inputs: copies.append(cast(*inputs)))
    adapted = Adapted(model, [tiny.random_adapter(model.shape).factors])
    for _ in range(3):
        adapted(model.layers[0].qkv, torch.ones(3, 64), None).sum().backward()
    assert len(copies) == 1
