from dataclasses import replace

import pytest
import torch

from minirlhf.config import PROJECTIONS
from minirlhf.kernels import linear
from minirlhf.kernels.head import Head, token_logprobs
from minirlhf.model import products
from minirlhf.model.lora import fresh_adapter
from minirlhf.model.token_rows import Rows
from minirlhf.sampling.batch import Decoding
from tests import tiny
from tests.model import plain


@pytest.fixture
def model(tmp_path):
    return plain.load(tiny.write_model(tmp_path, intermediate_size=64), nf4=True)


def test_each_batch_size_is_timed_once_and_takes_the_fastest_way(model, monkeypatch, capsys):
    used, timed = [], []

    def way(name):
        return lambda *inputs: used.append((name, len(inputs[0]))) or linear.decode_linear(*inputs[:4])

    def seconds(work):
        work()
        name, rows = used[-1]
        timed.append(rows)
        return {"ours": rows, "theirs": 9, "expanded": 20}[name]

    ways = {"nf4_linear": way("ours"), "bitsandbytes_linear": way("theirs"), "decode_linear": way("expanded")}
    model.ops = replace(model.ops, **ways)
    monkeypatch.setattr(products, "can_time", lambda device: True)
    monkeypatch.setattr(products, "gpu_seconds", seconds)
    for rows, wanted in [(3, "ours"), (4, "ours"), (9, "theirs"), (16, "theirs"), (17, "theirs")]:
        for layer in model.layers:
            Decoding(model, [])(layer.o, torch.ones(rows, 64), None)
            assert used[-1] == (wanted, rows)
    assert timed == [4] * 3 + [16] * 3 + [32] * 3
    assert capsys.readouterr().err.count("bitsandbytes' product is faster than our NF4 product in o") == 1


FAULTS = {
    "sign": lambda x, weight, bias, term, gated: -linear.decode_linear(x, weight, bias, term),
    "no adapter": lambda x, weight, bias, term, gated: linear.decode_linear(x, weight, bias, None),
    "no compiler": lambda *inputs: 1 / 0,
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_product_that_fails_only_at_a_later_size_is_dropped_there(model, fault, capsys):
    def op(x, *rest):
        return fault(x, *rest) if len(x) > 16 else linear.decode_linear(x, *rest[:3])

    model.ops = replace(model.ops, nf4_linear=op)
    project = Decoding(model, [fresh_adapter(model.shape, PROJECTIONS, 4, 8, 0)])  # whose B is 0
    for rows, warnings in [(16, 0), (20, 1), (64, 0)]:
        x, o = torch.ones(rows, 64), model.layers[0].o
        assert torch.equal(project(o, x, None), linear.decode_linear(x, o.weight(), None, project.terms[o]))
        assert capsys.readouterr().err.count("failed its self-check") == warnings


@pytest.mark.parametrize("backend", plain.BACKENDS)
def test_a_16_bit_model_samples_and_trains_on_fp32_logits(tmp_path, backend):
    model = plain.load(tiny.write_model(tmp_path), backend, torch.bfloat16)
    hidden = (8 * torch.randn(140, 64, generator=torch.Generator().manual_seed(0))).to(model.norm)
    wanted = hidden.double() @ model.lm_head.double().T  # up to 30, where bf16 has steps of an eighth
    for rows in (1, 16, 140):
        assert (model.logits(hidden[:rows]) - wanted[:rows]).abs().max() < 1e-3

    ops, targets = model.ops, model.tensor(range(140))
    head = Head(model.lm_head, 1.0, 130, ops.pick_logprobs, ops.matmul, ops.logits)
    rows = Rows(targets[:9], model.lm_head[:9].float())  # trainable tokens, as they start
    exact = hidden.double().requires_grad_()
    picked = (exact @ model.lm_head.double().T).log_softmax(1).diagonal()
    [gradient] = torch.autograd.grad(picked.sum(), exact)
    for inputs in [(hidden.requires_grad_(), head), rows.in_head(hidden, head)]:
        got = token_logprobs(*inputs, targets).logprobs
        assert (got - picked).abs().max() < 1e-3
        assert plain.relative_error(torch.autograd.grad(got.sum(), hidden)[0], gradient) < 0.01


@pytest.mark.parametrize("device", [plain.CUDA])
def test_more_work_is_timed_as_longer(device):
    small, large = (torch.ones(size, size, device=device) for size in (64, 4096))
    assert 0 < 5 * products.gpu_seconds(lambda: small @ small) < products.gpu_seconds(lambda: large @ large)
