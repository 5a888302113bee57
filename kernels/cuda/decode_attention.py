"""Decode attention in Triton, reading a prompt's keys once for its whole group.

Attention over a part of the keys gives an output o_i and a log-sum-exp l_i; over all of them it is
sum_i softmax(l)_i o_i. So three kernels each do a share:

1. `_over_prompt` gathers the queries of a group into one matrix product with its prompt
   (Hydragen, arXiv:2402.05099).
2. `_over_own` attends to each row's earlier tokens.
3. `_merge` adds the new token, joins the parts in fp32, and stores the new key and value.

The first two cut their keys into parts, so that a few rows still fill the GPU (Flash-Decoding, Dao et al.
2023). How many parts follows from shapes alone, and where they start from the tensors of `Rows`, so a
captured graph stays right as rows grow, leave and join.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..decode_attention import LayerCache, Rows
from .launch import launch, strided

_PROGRAMS = 512  # to aim for: a few for each multiprocessor
_MAX_PARTS = 16  # of a prompt, and of a row's own keys
_TILE_BYTES = 16384  # of keys; with the values, the queries and double buffering it fits 99 KiB
_NO_WINDOW = 2**30


@triton.jit
def _attend(
    outputs, sums, place, live, queries, keys, values, first, end,
    SIZE: tl.constexpr, DIMS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Query i, if live, sees keys first[i] to end[i] - 1. This program's part of that goes to place[i]."""
    low, high = tl.min(tl.where(live, first, 2**30), 0), tl.max(end, 0)
    share = tl.cdiv(tl.maximum(high - low, 0), tl.num_programs(2) * KEYS) * KEYS
    low += tl.program_id(2) * share
    high = tl.minimum(high, low + share)

    dim = tl.arange(0, DIMS)[None, :]
    q = tl.load(queries[:, None] + dim, mask=live[:, None] & (dim < SIZE), other=0.0)
    peak = tl.full([QUERIES], -1e30, tl.float32)  # finite, so that seeing no key gives no NaN
    mass = tl.zeros([QUERIES], tl.float32)
    out = tl.zeros([QUERIES, DIMS], tl.float32)
    for start in range(low, high, KEYS):
        key = start + tl.arange(0, KEYS)
        offset, inside = key[:, None] * SIZE + dim, (key[:, None] < high) & (dim < SIZE)
        k = tl.load(keys + offset, mask=inside, other=0.0)
        v = tl.load(values + offset, mask=inside, other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * SIZE**-0.5  # ieee: fp32 is not cut to TF32
        seen = (key[None, :] >= first[:, None]) & (key[None, :] < end[:, None])
        scores = tl.where(seen, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        mass = mass * decay + tl.sum(weights, 1)
        out = tl.dot(weights.to(v.dtype), v, out * decay[:, None], input_precision="ieee")
        peak = higher

    mass = tl.maximum(mass, 1.0)  # it is less only with no key seen
    tl.store(sums + place, peak + tl.log(mass), mask=live)
    tl.store(outputs + place[:, None] * SIZE + dim, out / mass[:, None], mask=live[:, None] & (dim < SIZE))


@triton.jit(do_not_specialize=["count", "capacity", "window", "parts"])
def _over_prompt(
    outputs, sums, q, q_row, q_head, keys, values, seats, prompt_lengths, lengths,
    count, group_size, capacity, window, parts,
    KV_HEADS: tl.constexpr, RATIO: tl.constexpr, SIZE: tl.constexpr,
    DIMS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(group_size * RATIO, QUERIES)
    slot, kv_head = tl.program_id(0) // tiles, tl.program_id(1)
    query = tl.program_id(0) % tiles * QUERIES + tl.arange(0, QUERIES)  # among the G * H/Hkv of the group
    seat, head = slot * group_size + query // RATIO, kv_head * RATIO + query % RATIO

    sitter = tl.full([QUERIES], -1, tl.int32)  # the row in each query's seat
    for start in range(0, count, 64):
        rows = start + tl.arange(0, 64)
        taken = tl.load(seats + rows, mask=rows < count, other=-1).to(tl.int32)
        sitter = tl.maximum(sitter, tl.max(tl.where(seat[:, None] == taken[None, :], rows[None, :], -1), 1))
    live = (sitter >= 0) & (query < group_size * RATIO)
    row = tl.maximum(sitter, 0).to(tl.int64)

    end = tl.load(prompt_lengths + row, mask=live, other=0).to(tl.int32)
    first = tl.maximum(end + tl.load(lengths + row, mask=live, other=0).to(tl.int32) + 1 - window, 0)
    base = (slot.to(tl.int64) * KV_HEADS + kv_head) * capacity * SIZE
    place = (row * KV_HEADS * RATIO + head) * parts + tl.program_id(2)
    queries = q + row * q_row + head * q_head
    _attend(
        outputs, sums, place, live, queries, keys + base, values + base, first, end, SIZE, DIMS, QUERIES, KEYS
    )


@triton.jit(do_not_specialize=["capacity", "window", "parts"])
def _over_own(
    outputs, sums, q, q_row, q_head, keys, values, lengths, capacity, window, parts,
    KV_HEADS: tl.constexpr, RATIO: tl.constexpr, SIZE: tl.constexpr,
    DIMS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    query = tl.arange(0, QUERIES)
    head, live = kv_head * RATIO + query, query < RATIO
    end = tl.zeros([QUERIES], tl.int32) + tl.load(lengths + row).to(tl.int32)
    first = tl.maximum(end + 1 - window, 0)
    base = (row * KV_HEADS + kv_head) * capacity * SIZE
    place = (row * KV_HEADS * RATIO + head + 1) * parts - 1 - tl.program_id(2)  # from the back
    queries = q + row * q_row + head * q_head
    _attend(
        outputs, sums, place, live, queries, keys + base, values + base, first, end, SIZE, DIMS, QUERIES, KEYS
    )


@triton.jit(do_not_specialize=["no_seat", "capacity", "prompt_parts", "parts"])
def _merge(
    out, outputs, sums, q, q_row, q_head, k, k_row, k_head, v, v_row, v_head, keys, values, seats, lengths,
    no_seat, capacity, prompt_parts, parts,
    KV_HEADS: tl.constexpr, RATIO: tl.constexpr, SIZE: tl.constexpr, DIMS: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    kv_head, query = head // RATIO, row * KV_HEADS * RATIO + head
    dim, part = tl.arange(0, DIMS), tl.arange(0, PARTS)
    inside = dim < SIZE
    new_q = tl.load(q + row * q_row + head * q_head + dim, mask=inside, other=0.0)
    new_k = tl.load(k + row * k_row + kv_head * k_head + dim, mask=inside, other=0.0)
    new_v = tl.load(v + row * v_row + kv_head * v_head + dim, mask=inside, other=0.0)
    score = tl.sum(new_q.to(tl.float32) * new_k.to(tl.float32), 0) * SIZE**-0.5

    # No program wrote the prompt parts of a padding row.
    written = (part < parts) & (part >= tl.where(tl.load(seats + row) < no_seat, 0, prompt_parts))
    place = query * parts + part
    log_mass = tl.load(sums + place, mask=written, other=-1e30)
    partial = tl.load(
        outputs + place[:, None] * SIZE + dim[None, :], mask=written[:, None] & inside[None, :], other=0.0
    )
    peak = tl.maximum(tl.max(log_mass, 0), score)
    weights, new_weight = tl.exp(log_mass - peak), tl.exp(score - peak)
    total = tl.sum(weights[:, None] * partial, 0) + new_weight * new_v.to(tl.float32)
    tl.store(out + query * SIZE + dim, total / (tl.sum(weights, 0) + new_weight), mask=inside)

    if head % RATIO == 0:
        offset = ((row * KV_HEADS + kv_head) * capacity + tl.load(lengths + row)) * SIZE + dim
        tl.store(keys + offset, new_k, mask=inside)
        tl.store(values + offset, new_v, mask=inside)


def _block(size: int) -> int:
    return max(16, triton.next_power_of_2(size))  # tl.dot takes nothing smaller


def _parts(tiles: int, programs: int) -> int:
    """Into how many parts to cut `tiles` tiles of keys, when each part adds `programs` programs."""
    return max(1, min(tiles, _PROGRAMS // max(1, programs), _MAX_PARTS))


def decode_attention(q: Tensor, k: Tensor, v: Tensor, cache: LayerCache, rows: Rows) -> Tensor:
    count, heads, size = q.shape
    slots, kv_heads, prompt_capacity, _ = cache.prompt_keys.shape
    capacity, ratio, group_size = cache.keys.shape[2], heads // kv_heads, rows.group_size
    window = min(rows.window or _NO_WINDOW, _NO_WINDOW)

    dims = _block(size)
    keys = _block(min(64, _TILE_BYTES // (dims * q.element_size())))
    # Off the tensor cores (fp32, or a GPU older than Ampere) a larger tile spills out of the registers.
    plain = q.dtype == torch.float32 or (q.is_cuda and torch.cuda.get_device_capability(q.device) < (8, 0))
    queries = 16 if plain else min(_block(group_size * ratio), 2 * keys)
    tiles = triton.cdiv(group_size * ratio, queries)  # 1 for a usual group
    groups = triton.cdiv(count, group_size)  # the fewest that these rows can form
    prompt_parts = _parts(triton.cdiv(prompt_capacity, keys), groups * tiles * kv_heads)
    own_parts = _parts(triton.cdiv(rows.span, keys), count * kv_heads)
    parts = prompt_parts + own_parts

    out = q.new_empty(q.shape)
    outputs = q.new_empty(count, heads, parts, size, dtype=torch.float32)
    sums = q.new_empty(count, heads, parts, dtype=torch.float32)
    common = (outputs, sums, *strided(q))
    shape = {"KV_HEADS": kv_heads, "RATIO": ratio, "SIZE": size, "DIMS": dims}
    launch(
        _over_prompt, (slots * tiles, kv_heads, prompt_parts), *common,
        cache.prompt_keys, cache.prompt_values, rows.seat, rows.prompt_length, rows.length,
        count, group_size, prompt_capacity, window, parts,
        **shape, QUERIES=queries, KEYS=keys, num_warps=8 if queries > 64 else 4, num_stages=2,
    )  # fmt: skip
    launch(
        _over_own, (count, kv_heads, own_parts), *common, cache.keys, cache.values, rows.length,
        capacity, window, parts, **shape, QUERIES=_block(ratio), KEYS=keys, num_stages=2,
    )  # fmt: skip
    launch(
        _merge, (count, heads), out, *common, *strided(k), *strided(v), cache.keys, cache.values,
        rows.seat, rows.length, slots * group_size, capacity, prompt_parts, parts,
        **shape, PARTS=2 * _MAX_PARTS,
    )  # fmt: skip
    return out
