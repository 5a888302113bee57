"""The native CPU kernels against their formulas. Without bf16 instructions, the bf16 build emulates them."""

import subprocess

import pytest
import torch

from minirlhf.kernels.attention import Segment
from minirlhf.kernels.backend import Backend
from minirlhf.kernels.cpu import build
from minirlhf.kernels.linear import LowRank
from minirlhf.kernels.self_check import TRIALS, Shape, compare
from tests.model.plain import native, relative_error

# Around the edges of a vector (8 or 16), a block of queries (24 or 48) and a run of keys (64).
SHAPES = {
    "smollm2": Shape(576, 9, 3, 64),
    "one-token": Shape(2, 1, 1, 16, tokens=1, vocabulary=2, group_size=1, span=2, window=2),
    "ragged": Shape(50, 7, 1, 48, tokens=17, vocabulary=33, group_size=3, span=65, window=64),
    "odd-width": Shape(33, 2, 2, 10, tokens=49, vocabulary=1001, group_size=5, span=19, window=3),
    "widest-heads": Shape(130, 4, 2, 256, tokens=33, vocabulary=16, span=129, window=65),
    "many-rows": Shape(96, 4, 4, 80, tokens=191, vocabulary=127, span=48, window=47),
}


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def dtype(request):
    return request.param


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("op", TRIALS)
def test_each_op_agrees_with_its_formula(op, shape, dtype):
    backend = native(dtype)
    if (op, dtype) == ("adapted_linear", torch.bfloat16):
        pytest.skip("in bf16, lora_linear serves")
    assert getattr(backend, op) is not getattr(Backend(), op)
    compare(op, backend, "cpu", dtype, SHAPES[shape])


@pytest.mark.parametrize("op", TRIALS)
def test_work_shared_among_threads(op, dtype, three_threads):
    compare(op, native(dtype), "cpu", dtype, Shape(576, 9, 3, 64, tokens=35))


def test_large_values_give_no_nan(dtype):
    backend, generator = native(dtype), torch.Generator().manual_seed(0)

    def large(*shape):
        return (200 * torch.randn(shape, generator=generator)).to(dtype)

    segments = [Segment(0), Segment(70, 0), Segment(3)]
    for name, inputs, others in [
        ("swiglu", [large(3, 40)], ()),
        ("segment_attention", [large(73, 2, 16) / 10 for _ in "qkv"], (segments, 0, 5)),
    ]:
        got = getattr(backend, name)(*(x.requires_grad_() for x in inputs), *others)
        assert relative_error(got, getattr(Backend(), name)(*(x.float() for x in inputs), *others)) < 0.01
        assert all(x.isfinite().all() for x in torch.autograd.grad(got.sum(), inputs))
    logits, targets = large(4, 50), torch.tensor([0, 7, 20, 49])
    wanted = Backend().pick_logprobs(logits.float(), targets, 0.5, False)
    assert relative_error(backend.pick_logprobs(logits, targets, 0.5, True), wanted) < 1e-5
    assert logits.isfinite().all()


def test_a_nan_is_passed_on_and_not_hidden(dtype):
    """The training step looks for it in the loss, and then leaves the weights alone."""
    backend, x = native(dtype), torch.ones(2, 32, dtype=dtype)
    x[1, 3] = torch.nan
    heads = x.view(2, 2, 16)
    for result in [
        backend.swiglu(x),
        backend.add_rms_norm(x, None, x[0], 1e-5)[0],
        backend.pick_logprobs(x.clone(), torch.tensor([0, 0]), 1.0, True)[:, None],
        backend.segment_attention(heads, *[torch.ones_like(heads)] * 2, [Segment(2)], 0, None),
    ]:
        assert result.isnan().flatten(1).any(1).tolist() == [False, True]


@pytest.mark.parametrize(("rows", "rank"), [(1, 2), (16, 3), (48, 34), (65, 288), (193, 8)])
def test_decode_linear_at_any_rank_and_batch(rows, rank, dtype):
    generator = torch.Generator().manual_seed(0)
    shapes = [(rows, 70), (37, 70), (37,), (rank, 70), (37, rank)]
    inputs = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    got = native(dtype).decode_linear(*inputs[:3], LowRank(*inputs[3:]))
    x, weight, bias, a, b = (tensor.double() for tensor in inputs)
    assert relative_error(got, x @ (weight + b @ a).T + bias) < (1e-6 if dtype == torch.float32 else 6e-3)


@pytest.mark.parametrize("extra", ["", "-DVALUE_IS_BF16 -mavx512bf16"], ids=["fp32", "bf16"])
def test_the_avx512_builds_compile_on_any_cpu(extra):
    native(torch.float32)  # skips without a compiler for x86
    flags = [*build.FLAGS.split(), *extra.split(), *(f"-m{name}" for name in build.NEEDS["AVX-512"].split())]
    done = subprocess.run(["c++", "-fsyntax-only", *flags, *build.HERE.glob("*.cpp")], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
