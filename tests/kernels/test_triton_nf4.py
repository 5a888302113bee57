"""The NF4 kernels against bitsandbytes' values, on a GPU or in the interpreter that test_triton.py starts."""

import pytest
import torch

from minirlhf.kernels import nf4, stored
from minirlhf.kernels.linear import LowRank
from minirlhf.kernels.rowwise import swiglu
from tests.kernels.test_experts import CHOICES, EXPERTS, check_grouped
from tests.kernels.test_triton_ops import DEVICE, TRITON, bf16_products_in_the_interpreter  # noqa: F401
from tests.model.plain import relative_error

BOUNDS = {torch.float32: 1e-6, torch.float16: 1e-3, torch.bfloat16: 1e-2}


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


def quantised(parts, width, stack=nf4.stack):
    """Returns a weight whose parts and rows differ in size, and bitsandbytes' values for it in fp64."""
    sizes = [(index + 1) * normal(rows, 1).exp() for index, rows in enumerate(parts)]
    matrices = [nf4.quantise(normal(len(size), width) * size / width**0.5) for size in sizes]
    values = torch.cat([nf4.bitsandbytes().functional.dequantize_4bit(*matrix) for matrix in matrices])
    return stack(matrices), values.double()


def check_product(rows, parts, width, rank, dtype=torch.float32, stack=nf4.stack):
    weight, values = quantised(parts, width, stack)
    x = normal(rows, width + 3).to(dtype)[:, :width]
    a = (normal(len(parts) * rank, width) / width**0.5).to(dtype)
    b, bias = (normal(sum(parts), rank) / 4).to(dtype), normal(sum(parts)).to(dtype)
    update = torch.block_diag(*b.double().split(parts)) @ a.double()
    got = TRITON.nf4_linear(x, weight, bias, LowRank(a, b, parts if parts[1:] else ()))
    assert got.dtype == dtype
    assert relative_error(got, x.double() @ (values + update).T + bias) < BOUNDS[dtype]
    assert relative_error(TRITON.nf4_linear(x, weight, None, None), x.double() @ values.T) < BOUNDS[dtype]


@pytest.mark.parametrize(
    ("rows", "dtype"),
    [
        (1, torch.bfloat16),
        (17, torch.float32),
        (17, torch.float16),
        (64, torch.bfloat16),
        (130, torch.float16),
    ],
)
def test_the_product_for_any_rows(rows, dtype):
    check_product(rows, (37, 30), 128, 5, dtype)


@pytest.mark.parametrize(
    ("parts", "width", "rank"),
    [
        ((1,), 64, 1),
        ((70, 3, 40), 13 * 64, 33),  # three splits of an odd number of blocks; groups that end within a row
        ((9, 9, 9, 9), 18 * 64, 17),  # four splits, of which the last is empty
        ((3, 4, 5, 6, 7), 64, 2),  # more parts than the kernel takes
    ],
)
def test_the_product_at_odd_sizes(parts, width, rank):
    check_product(3, parts, width, rank, torch.float16)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("dense", [False, True])
def test_a_dense_weight_and_swiglu_after_the_product(dense, gated):
    weight, values = quantised((70, 70), 512)
    x, bias = normal(3, 512), normal(140)
    term = LowRank(normal(10, 512) / 20, normal(140, 5) / 4, (70, 70))
    wanted = x.double() @ (values + torch.block_diag(*term.b.split(70)) @ term.a).T + bias
    got = TRITON.dense_linear(x, values.float() if dense else weight, bias, term, gated)
    assert relative_error(got, swiglu(wanted) if gated else wanted) < 2e-6


def test_the_product_with_fp32_scales():
    check_product(3, (37, 30), 192, 5, stack=nf4.with_fp32_scales)


def test_an_update_below_the_rounding_of_the_result_still_moves_it():
    weight, _ = quantised((256,), 64)
    x = normal(32, 64).half()
    x[:, 0] = 1
    term = LowRank(torch.eye(1, 64).to(x), torch.full((256, 1), 2.0**-12).to(x))
    base = TRITON.nf4_linear(x, weight, None, None)
    moved = TRITON.nf4_linear(x, weight, None, term) - base
    assert moved[(base.abs() > 1) & (base.abs() < 4)].float().mean().item() == pytest.approx(2**-12, rel=0.2)


@pytest.mark.parametrize("stack", [nf4.stack, nf4.with_fp32_scales])
def test_expanding_gives_the_values_of_bitsandbytes(stack):
    from minirlhf.kernels.cuda.nf4 import expand

    weight, values = quantised((70, 3, 40), 5 * 64, stack)
    torch.testing.assert_close(expand(weight, torch.float32), values.float(), rtol=1e-5, atol=1e-7)
    torch.testing.assert_close(stored.expand(weight, torch.float32), values.float(), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    ("layout", "choices", "dtype"),
    [
        ("double NF4", "uneven", torch.float32),
        ("NF4", "one token", torch.bfloat16),
        ("double NF4", "all alike", torch.float16),
        ("plain", "uneven", torch.float16),
    ],
)
def test_the_grouped_product(layout, choices, dtype):
    stack, values = quantised((EXPERTS * 128,), 192, nf4.with_fp32_scales if layout == "NF4" else nf4.stack)
    stack = values.to(dtype) if layout == "plain" else stack
    check_grouped(TRITON.grouped_matmul, CHOICES[choices], stack, DEVICE, dtype, 2 * BOUNDS[dtype])
