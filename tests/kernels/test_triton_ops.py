"""Each Triton kernel against its formula: on a GPU, or in the interpreter that test_triton.py starts."""

import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from minirlhf.kernels import cuda
from minirlhf.kernels.attention import LayerCache
from minirlhf.kernels.backend import Backend
from minirlhf.kernels.head import Head, token_logprobs
from minirlhf.kernels.self_check import TOLERANCE, compare
from minirlhf.kernels.trials import Inputs, Shape, decode_rows

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
if not (INTERPRETED or torch.cuda.is_available()):
    pytest.skip("no GPU: test_triton.py runs these in the interpreter", allow_module_level=True)
pytest.importorskip("triton")

DEVICE = "cpu" if INTERPRETED else "cuda"
TRITON, FORMULAS = cuda.backend(), Backend()
OPS = ["add_rms_norm", "rope", "swiglu", "pick_logprobs", "decode_attention"]
needs_gpu = pytest.mark.skipif(INTERPRETED, reason="needs a GPU")


@pytest.fixture(autouse=True)
def bf16_products_in_the_interpreter(monkeypatch):
    """The interpreter holds bf16 as uint16, and its tl.dot multiplies those integers: widen them first.

    It also rounds to bf16 towards zero, where a GPU rounds to nearest.
    """
    if not INTERPRETED:
        return
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def widen(x):
        if x.data.dtype != np.uint16:
            return x
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    dot = InterpreterBuilder.create_dot
    monkeypatch.setattr(
        InterpreterBuilder, "create_dot", lambda self, a, b, *rest: dot(self, widen(a), widen(b), *rest)
    )


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


def integers(*values):
    return torch.tensor(values, device=DEVICE)


def assert_close(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("name", OPS)
def test_each_dtype_at_odd_sizes(name, dtype):
    if dtype == torch.bfloat16 and not INTERPRETED and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bf16")
    compare(name, TRITON, DEVICE, dtype, Shape(1100, heads=9, kv_heads=3, head_size=24, tokens=4))


@pytest.mark.parametrize("tokens", [0, 1])
@pytest.mark.parametrize("name", OPS)
def test_the_smallest_sizes(name, tokens):
    shape = Shape(1, 1, 1, 2, tokens=tokens, vocabulary=1, span=1, window=1)
    compare(name, TRITON, DEVICE, torch.float32, shape)


@pytest.mark.parametrize("name", OPS)
def test_seven_heads_to_a_key(name):
    compare(name, TRITON, DEVICE, torch.float16, Shape(3584, 28, 4, 128, tokens=2, span=20, window=9))


@pytest.mark.parametrize(
    "shape",
    [
        Shape(1, 1, 1, 16, tokens=21, span=9, window=7),  # a run is several tiles of queries
        Shape(1, 7, 1, 16, tokens=7, span=9, window=7),  # a row's heads lie in two tiles
        Shape(1, 2, 1, 24, tokens=2, span=9, window=7, head_norms=True, unrotated_size=18),
        Shape(1, 2, 1, 80, tokens=2, span=600, window=550),  # a part is several tiles of keys
    ],
    ids=["many rows", "large group", "norms and partial RoPE", "long"],
)
def test_decode_attention_across_tiles(shape):
    compare("decode_attention", TRITON, DEVICE, torch.float32, shape)


@pytest.mark.parametrize(
    ("delta", "dtype"),
    [
        ((2, 8, 4, 16, 4), torch.float32),
        ((1, 12, 3, 5, 3), torch.float32),
        ((1, 128, 1, 128, 4), torch.bfloat16),
    ],
)
def test_a_gated_deltanet_step(delta, dtype):
    compare("delta_decode", TRITON, DEVICE, dtype, Shape(1, 1, 1, 2, tokens=3, delta=delta))


LAYOUTS = {
    "sliced": lambda x: torch.cat([x, x], -1)[..., 1 : 1 + x.shape[-1]],
    "first axes swapped": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "every other": lambda x: torch.stack([x, x], -1)[..., 0],
    "one row expanded": lambda x: x[:1].expand_as(x),
    "one number expanded": lambda x: x.flatten()[0].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(
    ("name", "inputs", "others"),
    [
        ("add_rms_norm", [normal(3, 5, 12), normal(3, 5, 12).flip(0)], [normal(24)[::2], 1e-5]),
        ("add_rms_norm", [normal(3, 12)], [None, normal(12), 1e-5]),
        ("rope", [normal(3, 5, 12), normal(3, 2, 12)], normal(3, 12).chunk(2, -1)),
        ("swiglu", [normal(3, 14)], []),
    ],
)
def test_inputs_and_gradients_in_any_layout(name, inputs, others, layout):
    def run(backend):
        leaves = [layout(x).detach().requires_grad_() for x in inputs]
        outputs = getattr(backend, name)(*leaves, *others)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return outputs, torch.autograd.grad(outputs, leaves, [layout(normal(*x.shape) + 1) for x in outputs])

    assert_close(run(TRITON), run(FORMULAS))


def test_without_a_residual_the_sum_is_x_itself():
    x = normal(3, 8)
    with torch.no_grad():
        assert TRITON.add_rms_norm(x, None, normal(8), 1e-5)[1] is x


def test_the_norm_of_fp16_values_whose_squares_overflow():
    x, weight = (normal(2, 40) * 5000).half(), normal(40)
    torch.testing.assert_close(*(ops.add_rms_norm(x, x, weight, 1e-5) for ops in (TRITON, FORMULAS)))


def test_logprobs_and_their_gradient_through_the_head():
    hidden, head, targets = normal(5, 8).requires_grad_(), normal(33, 8), integers(0, 32, 7, 7, 1)
    got = token_logprobs(hidden, Head(head, 0.8, 2, TRITON.pick_logprobs), targets).logprobs
    wanted = -F.cross_entropy(hidden.float() @ head.float().T / 0.8, targets, reduction="none")
    assert_close(got, wanted)
    assert_close(*(torch.autograd.grad(x, hidden, normal(5)) for x in (got, wanted)))


def test_logprobs_of_extreme_logits():
    def run(backend):
        logits = normal(3, 5000)
        logits[0] += 3000
        logits[1] -= 3000
        logits[2, :4500] = -torch.inf
        return backend.pick_logprobs(logits, integers(0, 9, 17, 9, 4999)[::2], 0.5, logits), logits

    assert_close(run(TRITON), run(FORMULAS))


def test_a_target_outside_the_vocabulary_gives_nan():
    picked = TRITON.pick_logprobs(normal(3, 9), integers(-100, 8, 9), 1.0, None)
    assert picked.isnan().tolist() == [True, False, True]


def decode_step():
    """Three rows that share 10 KV slots, and two that share none."""
    rows, kv_slots = decode_rows(Shape(1, 2, 1, 16, span=20), 1, DEVICE)
    return *normal(5, 4, 16).split([2, 1, 1], dim=1), LayerCache(*normal(2, 1, kv_slots, 16)), rows


def assert_as_formula(out, q, k, v, cache, rows):
    assert_close(out, FORMULAS.decode_attention(q, k, v, cache, rows))


def test_decode_attention_reads_nothing_unwritten(monkeypatch):
    q, k, v, cache, rows = decode_step()
    for pool in cache:
        for kv_slots, length in zip(rows.kv_slots, rows.lengths):
            pool[:, kv_slots[length:]] = torch.nan

    def stale(x, *size, **how):
        scratch = x.new_zeros(*size, **how)
        return scratch.fill_(torch.nan) if scratch.is_floating_point() else scratch

    monkeypatch.setattr(torch.Tensor, "new_empty", stale)
    out = TRITON.decode_attention(q, k, v, cache, rows)
    assert_as_formula(out, *decode_step())


def test_decode_attention_stores_the_most_drafts():
    shape = Shape(1, 1, 1, 16, tokens=2, span=4, head_norms=True)
    rows, kv_slots = decode_rows(shape, 17, DEVICE)

    def run(backend):
        inputs = Inputs(DEVICE, torch.float32, torch.float32)
        cache = LayerCache(*inputs.normal(2, 1, kv_slots, 16))
        return backend.decode_attention(
            *inputs.qkv(68, shape), cache, rows, inputs.rotation(68, shape)
        ), *cache

    assert_close(run(TRITON), run(FORMULAS))


def test_decode_attention_with_scores_that_overflow_exp():
    q, *rest = decode_step()
    assert_as_formula(TRITON.decode_attention(q * 100, *rest), q * 100, *decode_step()[1:])


@needs_gpu
def test_a_captured_decode_step_follows_its_rows():
    step = decode_step()
    TRITON.decode_attention(*step)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = TRITON.decode_attention(*step)
    rows = step[-1]
    rows.lengths[1:3] += 2
    rows.run_of_row[:3, 2] = 4
    rows.kv_slots[3] = rows.kv_slots[3].flip(0)
    graph.replay()
    assert_as_formula(out, *step)


@pytest.mark.parametrize("name", OPS[:3])
def test_offsets_past_two_to_the_31(name):
    try:  # on the CPU, pages that nobody touches take no memory
        storage = torch.empty(2**31 + 64, dtype=torch.float16, device=DEVICE)
    except RuntimeError:
        pytest.skip("needs 4 GiB")
    far, near = storage.as_strided((3, 2, 8), (2**30, 8, 1)), normal(3, 2, 8).half()
    far.copy_(near)
    arguments = {
        "add_rms_norm": lambda x: (x, x, normal(8), 1e-5),
        "rope": lambda x: (x, x, *normal(2, 3, 4)),
        "swiglu": lambda x: (x[:, 0],),
    }[name]
    op = getattr(TRITON, name)
    assert_close(op(*arguments(far)), op(*arguments(near)))
