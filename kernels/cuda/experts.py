"""The grouped product in Triton, in one launch and from NF4 as stored. Formula: kernels/experts.py.

A program takes one tile of one expert's rows. The host does not know how many tiles there are, so it starts
as many programs as there can be, and the spare ones end at once. An expert without rows is never read.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl
from torch import Tensor

from .. import experts, stored
from ..nf4 import BLOCK, DoubleNf4
from ..stored import Stored
from .launch import launch, next_power_of_2, on_tensor_cores
from .nf4 import _expanded_blocks, _hold_table, _opaque, _weight_arguments


@triton.jit(do_not_specialize=["groups", "cut1", "cut2", "cut3", "count", "x_blocks", "y_blocks", "add"])
def _grouped_product(
    y, x, ends, codes, scales, table, scale_table, group_scales, offsets, groups, cut1, cut2, cut3,
    count, x_blocks, y_blocks, add,
    DOUBLE: tl.constexpr, TRANSPOSED: tl.constexpr, ROWS: tl.constexpr, EXPERTS: tl.constexpr,
):  # fmt: skip
    """Fills 64 columns of y, for up to ROWS rows. There are `count` experts, and widths are in blocks."""
    index = tl.arange(0, EXPERTS)
    row_ends = tl.load(ends + index, mask=index < count, other=0)
    row_starts = tl.load(ends + index - 1, mask=(index > 0) & (index < count), other=0)
    tiles = (row_ends - row_starts + ROWS - 1) // ROWS
    is_before = tl.cumsum(tiles, 0) <= tl.program_id(1)  # the experts whose tiles all precede this one
    expert = tl.sum(is_before.to(tl.int32))
    if expert >= count:
        return
    end = tl.load(ends + expert)
    start = tl.load(ends + expert - 1, mask=expert > 0, other=0)
    row = start + (tl.program_id(1) - tl.sum(tl.where(is_before, tiles, 0))) * ROWS + tl.arange(0, ROWS)
    # Past the expert's end, its last row is read again and the result dropped, so the loop needs no mask.
    x += tl.minimum(row, end - 1).to(tl.int64)[None, :] * x_blocks * 64

    lane = tl.arange(0, 64)
    if scales is not None:
        held = _hold_table(table)
    total = tl.zeros([64, ROWS], tl.float32)  # y's tile, transposed, as in nf4.py
    for step in range(x_blocks):
        if TRANSPOSED:
            w_row, block, blocks = (expert * y_blocks + tl.program_id(0)) * 64 + lane, step, x_blocks
        else:
            w_row, block, blocks = (expert * x_blocks + step) * 64 + lane, tl.program_id(0), y_blocks
        x_tile = tl.load(x + step * 64 + lane[:, None])
        if scales is None:
            weights = tl.load(codes + (w_row.to(tl.int64)[:, None] * blocks + block) * 64 + lane[None, :])
            weights = weights.to(x_tile.dtype)
        else:
            weights = _expanded_blocks(
                codes, scales, held, scale_table, group_scales, offsets, groups, cut1, cut2, cut3,
                w_row, block, blocks, DOUBLE, 1,
            )  # fmt: skip
            weights = _opaque(weights.to(x_tile.dtype))
        if not TRANSPOSED:
            weights = tl.trans(weights)
        total = tl.dot(weights, x_tile, total, input_precision="ieee")

    y += (row.to(tl.int64)[None, :] * y_blocks + tl.program_id(0)) * 64 + lane[:, None]
    inside = (row < end)[None, :]
    if add != 0:
        total += tl.load(y, mask=inside, other=0.0).to(tl.float32)
    tl.store(y, total, mask=inside)


def grouped_matmul(
    x: Tensor, stack: Stored, ends: Tensor, transposed: bool, out: Tensor, add: bool
) -> Tensor:
    (pairs, width), outputs, count = x.shape, out.shape[1], len(ends)
    is_pytorchs = x.is_cuda and isinstance(stack, Tensor) and experts.pytorch_serves(x, stack)
    if width % BLOCK or outputs % BLOCK or is_pytorchs:  # an adapter's rank is seldom whole blocks
        return experts.grouped_matmul(x, stack, ends, transposed, out, add)
    assert out.is_contiguous() and stored.shape(stack)[0] == count * (outputs if transposed else width)
    rows = 128 if pairs > 32 * count and on_tensor_cores(x) else 16
    launch(
        _grouped_product, (outputs // BLOCK, min(pairs, pairs // rows + count)), out, x.contiguous(), ends,
        *_weight_arguments(stack), count, width // BLOCK, outputs // BLOCK, int(add),
        DOUBLE=isinstance(stack, DoubleNf4), TRANSPOSED=transposed, ROWS=rows,
        EXPERTS=max(256, next_power_of_2(count)), num_warps=4, num_stages=3,
    )  # fmt: skip
    return out
