"""Products with NF4 weights in Triton, from bitsandbytes' codes.

For a few rows, `fused_linear` expands the weight tile by tile and multiplies on the tensor cores, so that a
decoding step reads four bits a weight. It takes a 16-bit weight too. Either way it takes two launches:

1. `_partial_products` gives x W^T and x A^T in fp32. The inner dimension is cut into splits, each with
   programs of its own, since a matrix of 4,096 rows has too few tiles to fill the card.
2. `_finish` adds up the splits, adds (x A^T) B^T and the bias, applies SwiGLU if asked to, and rounds once.

No sum depends on the order in which programs run. For many rows, `matmul` expands the whole weight in one
launch and leaves the product to cuBLAS. `python -m benchmarks.instructions` counts the compiled loop.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import os
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import linear, rowwise, stored
from ..linear import LowRank
from ..nf4 import BLOCK, MOST_PARTS, DoubleNf4, Nf4
from ..stored import Stored
from .launch import cdiv, launch, multiprocessors, next_power_of_2, on_tensor_cores, strided

_MOST_SPLITS = 8
_INTERPRETED = tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1")


@triton.jit
def _part_of(row, cut1, cut2, cut3):
    """Returns which of the stacked matrices holds a row, and that matrix's first row."""
    part = (row >= cut1).to(tl.int32) + (row >= cut2).to(tl.int32) + (row >= cut3).to(tl.int32)
    first = tl.where(row >= cut3, cut3, tl.where(row >= cut2, cut2, tl.where(row >= cut1, cut1, 0)))
    return part, first


@triton.jit
def _hold_table(table):
    """Returns the 16 values of NF4 in the form that `_look_up` takes: on a GPU, one in each lane."""
    if _INTERPRETED:
        held = table
    else:
        held = tl.inline_asm_elementwise(
            """{ .reg .u32 lane; .reg .u64 place;
            mov.u32 lane, %laneid; and.b32 lane, lane, 15;
            mad.wide.u32 place, lane, 4, $1; ld.global.f32 $0, [place]; }""",
            "=f,l", [table.to(tl.int64)], tl.float32, is_pure=True, pack=1,
        )  # fmt: skip
    return held


@triton.jit
def _look_up(held, code):
    """Returns table[code & 15]. A shuffle between lanes needs no address, and no trip through memory."""
    if _INTERPRETED:  # which has no lanes
        value = tl.load(held + (code & 15))
    else:
        value = tl.inline_asm_elementwise(
            "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=f,f,r", [held, code], tl.float32, is_pure=True, pack=1
        )
    return value


@triton.jit
def _two_weights(held, word, scale):
    """Returns, in turn, the weights whose codes start at bits 0 and 16 of each word."""
    return tl.interleave(_look_up(held, word) * scale, _look_up(held, word >> 16) * scale)


@triton.jit
def _expanded_blocks(
    codes, scales, held, scale_table, group_scales, offsets, groups, cut1, cut2, cut3, row, block, blocks,
    DOUBLE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Returns STEP blocks of each of these rows of W, from `block` on: [rows, STEP * 64]."""
    row = row[:, None]
    index = row * blocks + block + tl.arange(0, STEP)[None, :]
    scale = tl.load(scales + index)
    if DOUBLE:
        part, first = _part_of(row, cut1, cut2, cut3)
        group_scale = tl.load(group_scales + part * groups + ((index - first * blocks) >> 8))
        scale = tl.load(scale_table + scale.to(tl.int32)) * group_scale + tl.load(offsets + part)
    scale = tl.reshape(tl.broadcast_to(scale[:, :, None], [row.shape[0], STEP, 8]), [row.shape[0], STEP * 8])

    # A word holds eight codes. Codes 0 to 7 start at its bits 4, 0, 12, 8, 20, 16, 28 and 24.
    words = codes.to(tl.pointer_type(tl.int32)) + (row * blocks + block) * 8
    word = tl.load(words + tl.arange(0, STEP * 8)[None, :])
    even = tl.interleave(_two_weights(held, word >> 4, scale), _two_weights(held, word >> 12, scale))
    odd = tl.interleave(_two_weights(held, word, scale), _two_weights(held, word >> 8, scale))
    return tl.interleave(even, odd)


@triton.jit
def _opaque(x):
    """Returns 16-bit values unchanged, but hides from Triton how they were made.

    Seeing that they come from smaller ones, it would lay out both operands of their product for 8 bits.
    That rules out `ldmatrix`, and nearly doubles the loop's instructions at 128 rows.
    """
    if not _INTERPRETED and x.dtype.primitive_bitwidth == 16:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=2)
    return x


@triton.jit
def _dense_product(total, rows, x, first_block, end_block):
    for block in range(first_block, end_block):
        inner = block * 64 + tl.arange(0, 64)
        total = tl.dot(
            tl.load(rows + inner[None, :]), tl.load(x + inner[:, None]), total, input_precision="ieee"
        )
    return total


@triton.jit(do_not_specialize=["groups", "cut1", "cut2", "cut3", "count", "blocks"])
def _partial_products(
    partials, x, x_stride, a, codes, scales, table, scale_table, group_scales, offsets, groups,
    cut1, cut2, cut3, count, outputs, narrow_width, blocks,
    DOUBLE: tl.constexpr, STEP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Fills partials [splits, count, narrow_width + outputs]: a split's share of x A^T, then of x W^T.

    A row of W has `blocks` of 64 values. With no `scales`, `codes` are the values themselves.
    """
    split = tl.program_id(1)
    share = tl.cdiv(blocks // STEP, tl.num_programs(1)) * STEP
    first_block = split * share
    end_block = tl.minimum(first_block + share, blocks)
    token = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    # Past an edge, the last row is read again and its result dropped, so the loops need no mask.
    x += tl.minimum(token, count - 1).to(tl.int64)[None, :] * x_stride

    # The weights are the left operand, as the tensor cores take up to 64 rows there and as few as 8 tokens.
    total = tl.zeros([COLUMNS, ROWS], tl.float32)
    narrow_tiles = tl.cdiv(narrow_width, COLUMNS)
    if tl.program_id(0) < narrow_tiles:
        row = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
        inside = row < narrow_width
        column = row
        a_rows = a + tl.minimum(row, narrow_width - 1)[:, None] * blocks * 64
        total = _dense_product(total, a_rows, x, first_block, end_block)
    else:
        row = (tl.program_id(0) - narrow_tiles) * COLUMNS + tl.arange(0, COLUMNS)
        inside = row < outputs
        column = narrow_width + row
        row = tl.minimum(row, outputs - 1)
        if scales is None:
            w_rows = codes + row.to(tl.int64)[:, None] * blocks * 64
            total = _dense_product(total, w_rows, x, first_block, end_block)
        else:
            held = _hold_table(table)
            for block in range(first_block, end_block, STEP):
                weights = _expanded_blocks(
                    codes, scales, held, scale_table, group_scales, offsets, groups, cut1, cut2, cut3,
                    row, block, blocks, DOUBLE, STEP,
                )  # fmt: skip
                x_tile = tl.load(x + block * 64 + tl.arange(0, STEP * 64)[:, None])
                total = tl.dot(_opaque(weights.to(x_tile.dtype)), x_tile, total, input_precision="ieee")

    place = (split * count + token).to(tl.int64)[None, :] * (narrow_width + outputs) + column[:, None]
    tl.store(partials + place, total, mask=inside[:, None] & (token < count)[None, :])


@triton.jit
def _sum_of_splits(places, inside, split_stride, SPLITS: tl.constexpr):
    total = tl.load(places, mask=inside, other=0.0)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(places + split * split_stride, mask=inside, other=0.0)
    return total


@triton.jit
def _outputs(
    partials, b, bias, cut1, cut2, cut3, token, first_column, count, outputs, narrow_width, rank,
    SPLITS: tl.constexpr, COLUMNS: tl.constexpr, RANKS: tl.constexpr,
):  # fmt: skip
    """Returns a tile of y in fp32. The cuts are B's, each of whose parts has `rank` columns of x A^T."""
    column = first_column + tl.arange(0, COLUMNS)[None, :]
    inside = (token < count) & (column < outputs)
    partials += token * (narrow_width + outputs)
    split_stride = count.to(tl.int64) * (narrow_width + outputs)
    total = _sum_of_splits(partials + narrow_width + column, inside, split_stride, SPLITS)

    part_of_column, _ = _part_of(column, cut1, cut2, cut3)
    first_part, _ = _part_of(first_column, cut1, cut2, cut3)
    last_part, _ = _part_of(tl.minimum(first_column + COLUMNS, outputs) - 1, cut1, cut2, cut3)
    for part in range(first_part, last_part + 1):  # one, unless the tile lies across a cut
        for start in range(0, rank, RANKS):
            index = start + tl.arange(0, RANKS)
            places = partials + part * rank + index[None, :]
            narrow = _sum_of_splits(places, (token < count) & (index[None, :] < rank), split_stride, SPLITS)
            wanted = (part_of_column == part) & (column < outputs) & (index[:, None] < rank)
            b_tile = tl.load(b + column * rank + index[:, None], mask=wanted, other=0.0)
            total = tl.dot(narrow.to(b_tile.dtype), b_tile, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + column, mask=column < outputs, other=0.0).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["cut1", "cut2", "cut3", "count"])
def _finish(
    y, partials, b, bias, cut1, cut2, cut3, count, outputs, narrow_width, rank, y_width,
    GATED: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, RANKS: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(1) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    first = tl.program_id(0) * COLUMNS
    total = _outputs(
        partials, b, bias, cut1, cut2, cut3, token, first, count, outputs, narrow_width, rank,
        SPLITS, COLUMNS, RANKS,
    )  # fmt: skip
    if GATED:  # that was the gate, and `up` is the second half
        total *= tl.sigmoid(total) * _outputs(
            partials, b, bias, cut1, cut2, cut3, token, first + y_width, count, outputs, narrow_width, rank,
            SPLITS, COLUMNS, RANKS,
        )  # fmt: skip
    column = first + tl.arange(0, COLUMNS)[None, :]
    tl.store(y + token * y_width + column, total, mask=(token < count) & (column < y_width))


@triton.jit(do_not_specialize=["groups", "cut1", "cut2", "cut3", "outputs", "blocks"])
def _expand(
    dense, codes, scales, table, scale_table, group_scales, offsets, groups, cut1, cut2, cut3,
    outputs, blocks, DOUBLE: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """Each program expands a run of blocks that lie one after another. One binary serves every size."""
    index = tl.minimum(tl.program_id(0) * RUN + tl.arange(0, RUN), outputs * blocks - 1)
    weights = _expanded_blocks(
        codes, scales, _hold_table(table), scale_table, group_scales, offsets, groups, cut1, cut2, cut3,
        index // blocks, (index % blocks)[:, None], blocks, DOUBLE, 1,
    )  # fmt: skip
    tl.store(dense + index.to(tl.int64)[:, None] * 64 + tl.arange(0, 64)[None, :], weights)


def _cuts(parts: Sequence[int], outputs: int) -> list[int]:
    """Returns the first rows of the second, third and fourth part. An absent part starts past the end."""
    return [*accumulate(parts), outputs, outputs, outputs][: MOST_PARTS - 1]


def _weight_arguments(weight: Stored) -> list[Any]:
    """Returns a kernel's arguments from `codes` to `cut3`."""
    if isinstance(weight, Tensor):
        return [weight.contiguous(), None, None, None, None, None, 0, 0, 0, 0]
    if isinstance(weight, Nf4):
        return [weight.codes, weight.scales, weight.table, None, None, None, 0, 0, 0, 0]
    tables = [weight.table, weight.scale_table]
    groups = [weight.group_scales, weight.offsets, weight.group_scales.shape[1]]
    return [weight.codes, weight.scale_codes, *tables, *groups, *_cuts(weight.parts, len(weight.codes))]


class Tiles(NamedTuple):
    rows: int  # of x, to a program
    columns: int  # of y
    step: int  # blocks of W in a turn of the loop
    warps: int
    programs: int  # to aim for on each multiprocessor. More would only leave more partial sums to add.


# By the rows that they serve. Each tile of columns reads x again, and each tile of rows expands W again.
TILES = [Tiles(16, 64, 2, 4, 4), Tiles(32, 128, 1, 4, 2), Tiles(64, 128, 1, 4, 2), Tiles(128, 128, 1, 8, 2)]


def fused_linear(
    x: Tensor, weight: Stored, bias: Tensor | None, term: LowRank | None, gated: bool = False
) -> Tensor:
    """`linear.decode_linear` straight from the stored weight, and with `gated` SwiGLU after it."""
    count = len(x)
    outputs, width = stored.shape(weight)
    if width % BLOCK or (term and len(term.parts) > MOST_PARTS):
        y = decode_linear(x, weight, bias, term)
        return rowwise.swiglu(y) if gated else y
    y = x.new_empty(count, outputs // 2 if gated else outputs)
    # With no adapter, A and B are never read.
    a, b, parts = term if term else LowRank(y, y)
    narrow_width, rank = (len(a), b.shape[1]) if term else (0, 0)

    # All counts up to one power of two get the same binaries, so one self-check serves them.
    most = next_power_of_2(count)
    fitting = next((tile for tile in TILES if tile.rows >= most), TILES[-1])
    rows, columns, step, warps, programs = fitting if on_tensor_cores(x) else TILES[0]
    blocks = width // BLOCK
    step = step if blocks % step == 0 and on_tensor_cores(x) else 1
    tiles = cdiv(narrow_width, columns) + cdiv(outputs, columns)
    programs *= multiprocessors(x.device)
    splits = max(1, min(programs // (tiles * max(1, most // rows)), _MOST_SPLITS, blocks // 4))
    partials = x.new_empty(splits, count, narrow_width + outputs, dtype=torch.float32)
    launch(
        _partial_products, (tiles, splits, cdiv(count, rows)), partials, *strided(x), a.contiguous(),
        *_weight_arguments(weight), count, outputs, narrow_width, blocks,
        DOUBLE=isinstance(weight, DoubleNf4), STEP=step, ROWS=rows, COLUMNS=columns,
        num_warps=warps, num_stages=3,
    )  # fmt: skip
    launch(
        _finish, (cdiv(y.shape[1], 64), cdiv(count, 16)), y, partials, b.contiguous(), bias,
        *_cuts(parts, outputs), count, outputs, narrow_width, rank, y.shape[1],
        GATED=gated, SPLITS=splits, ROWS=16, COLUMNS=64, RANKS=32, num_stages=1,
        maxnreg=168,  # left to itself, ptxas aims for fewer registers and spills
    )  # fmt: skip
    return y


def expand(weight: Stored, dtype: torch.dtype) -> Tensor:
    if isinstance(weight, Tensor):
        return stored.expand(weight, dtype)
    dense = weight.codes.new_empty(stored.shape(weight), dtype=dtype)
    run = 64
    launch(
        _expand, (cdiv(dense.numel(), run * BLOCK),), dense, *_weight_arguments(weight), len(dense),
        dense.shape[1] // BLOCK, DOUBLE=isinstance(weight, DoubleNf4), RUN=run,
    )  # fmt: skip
    return dense


def matmul(x: Tensor, weight: Stored, transposed: bool, out: Tensor, add: bool) -> Tensor:
    dense = weight if isinstance(weight, Tensor) else expand(weight, x.dtype)
    return stored.matmul(x, dense, transposed, out, add)


def decode_linear(x: Tensor, weight: Stored, bias: Tensor | None, term: LowRank | None) -> Tensor:
    return linear.decode_linear(x, expand(weight, x.dtype), bias, term)
