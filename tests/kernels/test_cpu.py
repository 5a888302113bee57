"""The native CPU kernels against their formulas. Without bf16 instructions, the bf16 build emulates them."""

import ctypes
import subprocess
from contextlib import contextmanager

import pytest
import torch

from minirlhf.kernels import linear
from minirlhf.kernels.attention import Segment
from minirlhf.kernels.backend import Backend
from minirlhf.kernels.cpu import build
from minirlhf.kernels.linear import LowRank, Recompute, Update
from minirlhf.kernels.self_check import compare
from minirlhf.kernels.trials import TRIALS, Inputs, Shape
from tests.model.plain import native, relative_error

pytestmark = pytest.mark.slow

# Around the edges of a vector (8 or 16), a block of queries (24 or 48) and a run of keys (64).
SHAPES = {
    "smollm2": Shape(576, 9, 3, 64),
    "one-token": Shape(2, 1, 1, 16, tokens=1, vocabulary=2, span=2, window=2),
    "ragged": Shape(50, 7, 1, 48, tokens=17, vocabulary=33, span=65, window=64),
    "odd-width": Shape(
        33, 2, 2, 10, head_norms=True, unrotated_size=4, tokens=49, vocabulary=1001, span=19, window=3
    ),
    "widest-heads": Shape(130, 4, 2, 256, tokens=33, vocabulary=16, span=129, window=65),
    "many-rows": Shape(96, 4, 4, 80, tokens=191, vocabulary=127, span=48, window=47),
}


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def dtype(request):
    return request.param


def builds():
    """The best build for this CPU, and each lesser one, with the features that it must not see."""
    lesser = {"AVX-512": ("amx",), "AVX2": ("amx", "avx512")}
    has = {
        name for name, hidden in lesser.items() if any(f.startswith(hidden[-1]) for f in build._features())
    }
    return {"best": ()} | {name: hidden for name, hidden in lesser.items() if name in has}


@pytest.fixture(scope="module", autouse=True, params=builds().values(), ids=list(builds()))
def instructions(request):
    features = {name for name in build._features() if not name.startswith(request.param)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "_features", lambda: features)
        build.instruction_set.cache_clear(), build.library.cache_clear()
        yield
    build.instruction_set.cache_clear(), build.library.cache_clear()


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def randn(*shape):
    """fp32 values that bf16 holds exactly."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16().float()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("op", TRIALS)
def test_each_op_agrees_with_its_formula(op, shape, dtype):
    backend = native(dtype)
    assert getattr(backend, op) is not getattr(Backend(), op)
    compare(op, backend, "cpu", dtype, SHAPES[shape])


@pytest.mark.parametrize("op", TRIALS)
def test_work_shared_among_threads(op, dtype):
    with threads(3):
        compare(op, native(dtype), "cpu", dtype, Shape(576, 9, 3, 64, tokens=35))


@pytest.mark.parametrize("op", ["matmul", "adapted_linear", "decode_linear", "decode_attention"])
def test_where_the_work_is_cut_changes_no_bit(op, dtype):
    """These ops cut it by each thread's pace, so an exact resume depends on this."""
    results = []
    for count in (1, 2, 3, 7):
        with threads(count):
            trial = TRIALS[op](getattr(native(dtype), op), Inputs("cpu", dtype, dtype), SHAPES["smollm2"])
        results.append(trial)
    for label, wanted in results[0].items():
        assert all(torch.equal(other[label], wanted) for other in results[1:]), label


@pytest.mark.parametrize("sharing", range(1, 9))
def test_any_number_of_query_heads_may_share_a_key_head(sharing, dtype):
    compare("decode_attention", native(dtype), "cpu", dtype, Shape(64, 2 * sharing, 2, 128))


@pytest.mark.parametrize("op", ["matmul", "adapted_linear", "decode_linear"])
def test_products_deeper_than_a_panel(op, dtype):
    tokens = 1571 if op == "adapted_linear" else 7  # the depth of the adapter's gradients
    compare(op, native(dtype), "cpu", dtype, Shape(1600, 1, 1, 16, tokens=tokens))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("size", [1, 15, 16, 17, 31, 32, 33, 129])
def test_a_product_touches_nothing_beside_its_operands(size, transposed, dtype):
    """Each lies between NaNs, which a stray read would spread and a stray write replace."""
    rooms = torch.full((3, 3, size * size), torch.nan, dtype=dtype)
    x, weight, y = (room[1].view(size, size) for room in rooms)
    x[:], weight[:], y[:] = randn(3, size, size)
    wanted = y.double() + x.double() @ (weight.T if transposed else weight).double()
    torch.mm(*randn(2, 70, 70).to(dtype))  # PyTorch leaves AMX's registers in another shape
    native(dtype).matmul(x, weight, transposed, y, True)
    assert relative_error(y, wanted) < (1e-6 if dtype == torch.float32 else 4e-3)
    assert rooms[:, ::2].isnan().all()


@pytest.mark.parametrize("tokens", [0, 9])
@pytest.mark.parametrize("trained", ["x", "ab", "xab", "xb"])
def test_adapted_linear_gives_the_gradients_that_are_wanted_from_a_recipe(tokens, trained, dtype):
    def run(op, dtype):
        inputs = {"x": randn(tokens, 40).to(dtype), "a": randn(3, 40), "b": randn(20, 3)}
        x, a, b = (tensor.requires_grad_(name in trained) for name, tensor in inputs.items())
        weight, update = randn(50, 40).bfloat16(), Update(a, b, 0.5, 30)
        y = op(-x, weight, None, [update], Recompute(torch.neg, x))
        return y, *torch.autograd.grad(y, [inputs[name] for name in trained], randn(*y.shape).to(dtype))

    got, wanted = run(native(dtype).adapted_linear, dtype), run(linear.adapted_linear, torch.float32)
    for ours, theirs in zip(got, wanted, strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).norm() <= (1e-5 if dtype == torch.float32 else 0.01) * theirs.norm()


def test_an_update_below_the_rounding_of_bf16_still_moves_the_result():
    x, weight, b = randn(64, 64).bfloat16(), randn(256, 64).bfloat16(), torch.full((256, 1), 1 / 512)
    op, x[:, 0] = native(torch.bfloat16).adapted_linear, 1
    base = op(x, weight, None, [], None)
    moved = op(x, weight, None, [Update(torch.eye(1, 64), b, 1.0, 0)], None) - base
    assert moved[base.abs() > 2].float().mean() == pytest.approx(1 / 512, rel=0.15)


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-24])
def test_no_number_draws_an_impossible_token(uniform, dtype):
    logits = torch.full((1, 1000), -torch.inf)
    logits[0, [300, 511, 700]] = 2.0
    tokens, logprobs, _ = native(dtype).draw(logits, torch.tensor([[uniform]]), 0.7, 0, 1.0)
    assert (tokens.item(), logprobs.exp().item()) == (700 if uniform else 300, pytest.approx(1 / 3))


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
    wanted = Backend().pick_logprobs(logits.float(), targets, 0.5, None)
    assert relative_error(backend.pick_logprobs(logits.float(), targets, 0.5, logits), wanted) < 1e-5
    assert logits.isfinite().all()


def test_a_nan_is_passed_on_and_not_hidden(dtype):
    """The training step looks for it in the loss, and then leaves the weights alone."""
    backend, x = native(dtype), torch.ones(2, 32, dtype=dtype)
    x[1, 3] = torch.nan
    heads = x.view(2, 2, 16)
    for result in [
        backend.swiglu(x),
        backend.add_rms_norm(x, None, x[0], 1e-5)[0],
        backend.pick_logprobs(x.float(), torch.tensor([0, 0]), 1.0, None)[:, None],
        backend.draw(x.float(), torch.full((2, 1), 0.5), 1.0, 0, 1.0)[1],
        backend.adapted_linear(
            x, randn(5, 32).to(dtype), None, [Update(randn(1, 32), randn(2, 1), 1, 3)], None
        ),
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


@pytest.mark.parametrize(
    "extra",
    ["", "-DVALUE_IS_BF16 -mavx512bf16", "-DVALUE_IS_BF16 -mavx512bf16 -DMATRIX_UNIT"],
    ids=["fp32", "bf16", "amx"],
)
def test_the_avx512_builds_compile_on_any_cpu(extra, tmp_path):
    native(torch.float32)  # skips without a compiler for x86
    flags = [*build.FLAGS.split(), *extra.split(), *(f"-m{name}" for name in build.NEEDS["AVX-512"].split())]
    # AMX is inline assembly, which only a whole build checks.
    goal = ["-shared", "-fPIC", "-o", tmp_path / "built.so"] if "MATRIX_UNIT" in extra else ["-fsyntax-only"]
    done = subprocess.run(["c++", *goal, *flags, *build.SOURCES.glob("*.cpp")], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_argument_types_are_read_from_the_exported_definitions():
    source = """
void helper(int n) {}
extern "C" {
void first(const Value* x, i64 rows,
           double eps) {
"""
    assert build.exported_functions(source) == {"first": [ctypes.c_void_p, ctypes.c_int64, ctypes.c_double]}
