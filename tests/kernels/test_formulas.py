"""Each formula, which the tuned kernels are held to, against a dense version in fp64."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F

from minirlhf.kernels import head as chunked
from minirlhf.kernels.attention import LayerCache, Segment, decode_attention, segment_attention
from minirlhf.kernels.cpu.blocks import ByBlock
from minirlhf.kernels.linear import JoinedLinear, LowRank, Recompute, SideBySide, Update, decode_linear
from minirlhf.kernels.rowwise import add_rms_norm, rope, swiglu
from minirlhf.kernels.trials import Shape, decode_rows
from tests.model.plain import DEVICES, relative_error

on_each_device = pytest.mark.parametrize("device", DEVICES)
joined_each_way = pytest.mark.parametrize("join", [SideBySide, ByBlock])


def token_logprobs(hidden, head, targets, *settings):
    return chunked.token_logprobs(hidden, chunked.Head(head, *settings), targets).logprobs


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def agree(op, dense, device, *inputs):
    """In values, and in the gradients of all `inputs` under random slopes."""
    ours, theirs = ([x.to(to, copy=True).requires_grad_() for x in inputs] for to in (device, torch.float64))
    got, wanted = op(*ours), dense(*theirs)
    assert got.shape == wanted.shape
    slope = torch.randn(wanted.shape)
    got.backward(slope.to(got))
    wanted.backward(slope.to(wanted))
    assert relative_error(got, wanted) < 1e-5
    assert max(relative_error(x.grad, y.grad) for x, y in zip(ours, theirs)) < 1e-5


def dense_attention(q, k, v, visible):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[2] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v)


@on_each_device
@pytest.mark.parametrize("window", [None, 2, 6, 7, 100])
@pytest.mark.parametrize("past", [0, 1])
def test_segment_attention(device, window, past):
    segments = [
        Segment(6),
        Segment(4, 0),
        Segment(1, 0),
        Segment(3),
        Segment(0),
        Segment(8, 4),
        Segment(2, 0),
    ]
    tokens = [  # each one's segment and position
        (index, at + (0 if parent is None else segments[parent].length))
        for index, (length, parent) in enumerate(segments)
        for at in range(length)
    ]
    visible = torch.tensor(
        [
            [
                owner in (index, segments[index].parent) and 0 <= at - other < (window or 99)
                for owner, other in tokens
            ]
            for index, at in tokens[6 * past :]
        ]
    )
    agree(
        lambda q, k, v: segment_attention(q, k, v, segments, past, window),
        lambda q, k, v: dense_attention(q, k, v, visible),
        device,
        torch.randn(len(visible), 6, 8),
        *torch.randn(2, len(tokens), 2, 8),
    )


@on_each_device
@pytest.mark.parametrize("window", [None, 1, 3, 6])
@pytest.mark.parametrize("width", [1, 3])
def test_decode_attention_sees_its_rows_kv_slots_and_no_others(device, window, width):
    rows, kv_slots = decode_rows(Shape(1, 6, 2, 8, span=10), width, device)
    before = torch.randn(2, 2, kv_slots, 8)
    cache = LayerCache(*before.to(device, copy=True))
    q, k, v = torch.randn(5 * width, 10, 8).split([6, 2, 2], dim=1)
    got = decode_attention(
        q.to(device), k.to(device), v.to(device), cache, rows._replace(window=window)
    ).cpu()
    for token in range(len(q)):
        row, own = token // width, rows.kv_slots[token // width].cpu()
        keys, values = (
            torch.cat([pool[:, own[: rows.lengths[row]]].transpose(0, 1), new[row * width : token + 1]])
            for pool, new in zip(before, (k, v))
        )
        seen = slice(-(window or 99), None)
        wanted = dense_attention(q[token, None], keys[seen], values[seen], torch.tensor(True))[0]
        torch.testing.assert_close(got[token], wanted)
        assert torch.equal(cache.keys[:, own[len(keys) - 1]].cpu(), k[token])


@on_each_device
def test_norm_rope_and_swiglu(device):
    weight, angles = torch.randn(10), 100 * torch.randn(3, 5)
    agree(
        lambda x, residual: torch.cat(add_rms_norm(x, residual, weight.to(x), 0.1)),
        lambda x, residual: torch.cat([F.rms_norm(x + residual, [10], weight.double(), 0.1), x + residual]),
        device,
        *torch.randn(2, 3, 10),
    )

    def as_complex_numbers(q, k):
        turned = torch.complex(*torch.cat([q, k], 1).chunk(2, -1)) * (1j * angles.double()[:, None]).exp()
        return torch.cat([turned.real, turned.imag], -1)

    agree(
        lambda q, k: torch.cat(rope(q, k, angles.cos().to(q), angles.sin().to(q)), 1),
        as_complex_numbers,
        device,
        *torch.randn(3, 5, 10).split([4, 1], dim=1),
    )
    agree(swiglu, lambda x: x[:, :5] / (1 + (-x[:, :5]).exp()) * x[:, 5:], device, torch.randn(3, 10))


@on_each_device
def test_norm_and_softmax_do_not_overflow_fp16(device):
    large, ones = (
        torch.full((2, 8), 1000.0).to(device, torch.float16),
        torch.ones(8).to(device, torch.float16),
    )
    torch.testing.assert_close(add_rms_norm(large, None, ones, 1e-5)[0], ones.expand(2, 8))
    logprobs = token_logprobs(large, ones.expand(4, 8).clone(), torch.tensor([0, 3], device=device), 0.1, 8)
    torch.testing.assert_close(logprobs.cpu(), torch.full((2,), 0.25).log())


@on_each_device
@pytest.mark.parametrize("chunk", [1, 4, 100])
def test_token_logprobs(device, chunk):
    head, targets = torch.randn(37, 8), torch.randint(37, (9,))
    agree(
        lambda hidden: token_logprobs(hidden, head.to(device), targets.to(device), 0.7, chunk),
        lambda hidden: -F.cross_entropy(hidden @ head.double().T / 0.7, targets, reduction="none"),
        device,
        torch.randn(9, 8),
    )


def saved_shapes(forward):
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape) or x, lambda x: x):
        result = forward()
    return shapes, result


def test_no_logits_are_kept_for_the_backward_pass():
    inputs = torch.randn(9, 8, requires_grad=True), torch.randn(37, 8), torch.randint(37, (9,))
    shapes, _ = saved_shapes(lambda: token_logprobs(*inputs, 1.0, 4))
    assert shapes and not any(37 in shape for shape in shapes)


@on_each_device
@pytest.mark.parametrize("dropout", [False, True])
@joined_each_way
def test_a_layer_with_a_trained_and_a_frozen_adapter(device, dropout, join):
    weight, bias, frozen_a, frozen_b = map(torch.randn, [(7, 11), 7, (2, 11), (7, 2)])
    kept = torch.rand(5, 11) > (0.4 if dropout else -1)

    def ours(x, a, b):
        trained, frozen = Update(a, b, 0.5, 0), Update(frozen_a.to(x), frozen_b.to(x), 2.0, 0)
        groups = ([trained], [frozen]) if dropout else ([], [trained, frozen])
        return JoinedLinear(weight.to(x), bias.to(x), *groups, x.dtype, join=join)(
            x, None, lambda: kept.to(x)
        )

    def dense(x, a, b):
        return x @ (weight + 2 * frozen_b @ frozen_a).double().T + (x * kept) @ (b @ a).T / 2 + bias

    agree(ours, dense, device, *map(torch.randn, [(5, 11), (3, 11), (7, 3)]))


@on_each_device
@joined_each_way
def test_fused_projections_and_an_input_made_again(device, join):
    """Of three projections, the second has no adapter and the third a smaller rank."""
    weight = torch.randn(7, 11)

    def make(source):
        return source[:, :11] * 2

    def ours(source, a, b):
        updates = [Update(a[:3], b[:4], 1.0, 0), Update(a[3:], b[6:, :2], 3.0, 6)]
        layer = JoinedLinear(weight.to(source), None, [], updates, source.dtype, join=join)
        shapes, y = saved_shapes(lambda: layer(make(source), Recompute(make, source), None))
        assert (5, 11) not in shapes
        return y

    def dense(source, a, b):
        update = torch.cat([b[:4] @ a[:3], torch.zeros(2, 11), 3 * b[6:, :2] @ a[3:]])
        return make(source) @ (weight + update).T

    agree(ours, dense, device, *map(torch.randn, [(5, 12), (5, 11), (7, 3)]))


def test_a_layer_keeps_no_expanded_weight_and_no_mask():
    made = []

    def mask():
        tensor = torch.ones(5, 11)
        made.append(weakref.ref(tensor))
        return tensor

    x, a, b = (torch.randn(shape, requires_grad=True) for shape in [(5, 11), (3, 11), (7, 3)])
    layer = JoinedLinear(torch.ones(7, 11).bfloat16(), None, [Update(a, b, 1.0, 0)], [], x.dtype)
    shapes, y = saved_shapes(lambda: layer(x, None, mask))
    gc.collect()
    assert [reference() for reference in made] == [None]
    assert not {(7, 11), (11, 7)} & set(shapes)
    y.sum().backward()
    assert len(made) == 2  # it was made again


@on_each_device
def test_decode_linear(device):
    x, weight, bias, a, b = (
        torch.randn(shape).to(device) for shape in [(5, 11), (7, 11), 7, (3, 11), (7, 3)]
    )
    assert relative_error(decode_linear(x, weight, bias, LowRank(a, b)), x @ (weight + b @ a).T + bias) < 1e-5
    assert relative_error(decode_linear(x, weight, None, None), x @ weight.T) < 1e-5


@pytest.mark.parametrize("chunk", [1, 4, 64])
def test_entropies_and_their_gradient(chunk):
    torch.manual_seed(0)
    hidden, head, targets = torch.randn(9, 8, requires_grad=True), torch.randn(37, 8), torch.randint(37, (9,))
    weights = torch.randn(2, 9)
    plain = torch.distributions.Categorical(logits=hidden @ head.T / 0.7)
    wanted = torch.stack([plain.log_prob(targets), plain.entropy()])

    def both():
        return torch.stack(chunked.token_logprobs(hidden, chunked.Head(head, 0.7, chunk), targets, True))

    torch.testing.assert_close(both(), wanted)
    gradients = [torch.autograd.grad((values * weights).sum(), hidden) for values in (both(), wanted)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    assert all(len(head) not in shape for shape in saved_shapes(both)[0])
