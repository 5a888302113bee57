"""Decode attention in Triton over a paged cache, reading the KV slots that rows share once for them all.

Attention over a part of the keys gives an output o_i and a log-sum-exp l_i; over all of them it is
sum_i softmax(l)_i o_i. Two kernels run in turn:

1. `_partial` has two kinds of program. One stores a row's new keys and values, and attends to its own KV
   slots. The other gathers the queries of a run of rows into one matrix product with their shared KV slots
   (Hydragen, arXiv:2402.05099). Both rotate what they read of q and k, so norms and RoPE need no launch.
2. `_merge` joins the parts in fp32.

Both kinds cut their keys into parts, so that a few rows still fill the GPU (Flash-Decoding, Dao et al.
2023). How many parts follows from shapes alone, and where they start from the tensors of `CachedRows`,
so a captured graph stays right as rows grow, leave and join.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..attention import CachedRows, LayerCache
from ..rowwise import Rotation
from .launch import cdiv, launch, next_power_of_2, on_tensor_cores, strided

_PROGRAMS = 512  # to aim for: a few for each multiprocessor
_MAX_PARTS = 16  # of the shared KV slots, and of a row's own
_TILE_BYTES = 16384  # of keys; with the values, the queries and double buffering it fits 99 KiB
_NO_WINDOW = 2**30


@triton.jit
def _rotated(
    heads, live, token, norm, cos, sin, eps,
    SIZE: tl.constexpr, DIMS: tl.constexpr, PAIRS: tl.constexpr, NORM: tl.constexpr,
):  # fmt: skip
    """Returns `rowwise.rotate` of n heads, [n, DIMS]. Their addresses, `live` and `token` are [n, 1]."""
    dim = tl.arange(0, DIMS)[None, :]
    x = tl.load(heads + dim, mask=live & (dim < SIZE), other=0.0)
    if PAIRS > 0:
        turns = live & (dim < 2 * PAIRS)
        partner = (dim + PAIRS) % (2 * PAIRS)
        own = x.to(tl.float32)
        other = tl.load(heads + partner, mask=turns, other=0.0).to(tl.float32)
        if NORM:
            r = tl.rsqrt(tl.sum(own * own, 1) / SIZE + eps)[:, None]
            own *= r * tl.load(norm + dim, mask=dim < SIZE, other=0.0).to(tl.float32)
            other *= r * tl.load(norm + partner).to(tl.float32)
        angle = token * PAIRS + dim % PAIRS
        own *= tl.load(cos + angle, mask=turns, other=1.0)
        other *= tl.load(sin + angle, mask=turns, other=0.0)
        x = tl.where(dim < PAIRS, own - other, own + other).to(x.dtype)
    return x


@triton.jit
def _store(
    keys, values, k, k_row, v, v_row, new_kv_slots, first_token, width, norm, cos, sin, eps,
    SIZE: tl.constexpr, DIMS: tl.constexpr, PAIRS: tl.constexpr, NORM: tl.constexpr,
):  # fmt: skip
    """Writes one head of a row's new keys and values. Each program that reads them writes the same."""
    dim = tl.arange(0, DIMS)[None, :]
    for start in range(0, width, 8):
        new = start + tl.arange(0, 8)[:, None]
        live = new < width
        token = (first_token + new).to(tl.int64)
        offset = tl.load(new_kv_slots + new, mask=live, other=0) * SIZE + dim
        inside = live & (dim < SIZE)
        key = _rotated(k + token * k_row, live, token, norm, cos, sin, eps, SIZE, DIMS, PAIRS, NORM)
        tl.store(keys + offset, key, mask=inside)
        tl.store(values + offset, tl.load(v + token * v_row + dim, mask=inside), mask=inside)
    tl.debug_barrier()  # the program's other threads read them next


@triton.jit
def _attend(
    outputs, sums, q, q_row, q_head, keys, values, kv_slots, lengths, norm, cos, sin, eps,
    first_query, end_query, first_key, end_key, part, width, window,
    KV_HEADS: tl.constexpr, RATIO: tl.constexpr, SIZE: tl.constexpr,
    DIMS: tl.constexpr, PAIRS: tl.constexpr, NORM: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Attends from a tile of queries to this program's part of kv_slots[first_key:end_key].

    A query is a (token, head) pair among the heads that share this program's key head.
    """
    query = first_query + tl.arange(0, QUERIES)
    live = query < end_query
    token = (query // RATIO).to(tl.int64)
    head = tl.program_id(1) * RATIO + query % RATIO
    position = (tl.load(lengths + token // width, mask=live, other=0) + token % width).to(tl.int32)
    first = tl.maximum(position + 1 - window, first_key)
    end = tl.where(live, tl.minimum(position + 1, end_key), 0)

    low = tl.min(tl.where(live, first, 2**30), 0)
    high = tl.max(end, 0)
    share = tl.cdiv(tl.maximum(high - low, 0), tl.num_programs(2) * KEYS) * KEYS
    low += tl.program_id(2) * share
    high = tl.minimum(high, low + share)

    dim = tl.arange(0, DIMS)[None, :]
    wanted = live[:, None] & (dim < SIZE)
    heads = q + (token * q_row + head * q_head)[:, None]
    queries = _rotated(heads, live[:, None], token[:, None], norm, cos, sin, eps, SIZE, DIMS, PAIRS, NORM)
    peak = tl.full([QUERIES], -1e30, tl.float32)  # finite, so that seeing no key gives no NaN
    mass = tl.zeros([QUERIES], tl.float32)
    out = tl.zeros([QUERIES, DIMS], tl.float32)
    for start in range(low, high, KEYS):
        key = start + tl.arange(0, KEYS)
        offset = tl.load(kv_slots + key, mask=key < high, other=0)[:, None] * SIZE + dim
        inside = (key[:, None] < high) & (dim < SIZE)
        k = tl.load(keys + offset, mask=inside, other=0.0)
        v = tl.load(values + offset, mask=inside, other=0.0)
        scores = tl.dot(queries, tl.trans(k), input_precision="ieee") * SIZE**-0.5  # ieee: no TF32 for fp32
        seen = (key[None, :] >= first[:, None]) & (key[None, :] < end[:, None])
        scores = tl.where(seen, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - higher[:, None])
        decay = tl.exp(peak - higher)
        mass = mass * decay + tl.sum(weights, 1)
        out = tl.dot(weights.to(v.dtype), v, out * decay[:, None], input_precision="ieee")
        peak = higher

    mass = tl.maximum(mass, 1.0)  # it is less only with no key seen
    place = (token * KV_HEADS * RATIO + head) * 2 * tl.num_programs(2) + part
    tl.store(sums + place, peak + tl.log(mass), mask=live)
    tl.store(outputs + place[:, None] * SIZE + dim, out / mass[:, None], mask=wanted)


@triton.jit(do_not_specialize=["table_row", "capacity", "width", "window"])
def _partial(
    outputs, sums, q, q_row, q_head, k, k_row, k_head, v, v_row, v_head, keys, values,
    table, table_row, lengths, runs, capacity, width, window, cos, sin, q_norm, k_norm, eps,
    KV_HEADS: tl.constexpr, RATIO: tl.constexpr, SIZE: tl.constexpr, DIMS: tl.constexpr, PAIRS: tl.constexpr,
    NORM: tl.constexpr, OWN_QUERIES: tl.constexpr, SHARED_QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Each row has `tiles` programs of either kind. A run needs fewer, so its later ones end at once."""
    row_queries = width * RATIO
    tiles = tl.cdiv(row_queries, OWN_QUERIES)
    row = tl.program_id(0) // (2 * tiles)
    tile = tl.program_id(0) // 2 % tiles
    run_first = tl.load(runs + 3 * row).to(tl.int32)
    run_end = tl.load(runs + 3 * row + 1).to(tl.int32)
    shared = tl.load(runs + 3 * row + 2).to(tl.int32)
    kv_head = tl.program_id(1).to(tl.int64)
    keys += kv_head * capacity * SIZE
    values += kv_head * capacity * SIZE
    kv_slots = table + row.to(tl.int64) * table_row
    own_query = row * row_queries + tile * OWN_QUERIES
    shared_query = run_first * row_queries + ((row - run_first) * tiles + tile) * SHARED_QUERIES
    if tl.program_id(0) % 2 == 0:
        _store(
            keys, values, k + kv_head * k_head, k_row, v + kv_head * v_head, v_row,
            kv_slots + tl.load(lengths + row), row * width, width, k_norm, cos, sin, eps,
            SIZE, DIMS, PAIRS, NORM,
        )  # fmt: skip
        _attend(
            outputs, sums, q, q_row, q_head, keys, values, kv_slots, lengths, q_norm, cos, sin, eps,
            own_query, (row + 1) * row_queries, shared, 2**30, tl.program_id(2), width, window,
            KV_HEADS, RATIO, SIZE, DIMS, PAIRS, NORM, OWN_QUERIES, KEYS,
        )  # fmt: skip
    elif (shared > 0) & (shared_query < run_end * row_queries):
        _attend(
            outputs, sums, q, q_row, q_head, keys, values, kv_slots, lengths, q_norm, cos, sin, eps,
            shared_query, run_end * row_queries, 0, shared, tl.num_programs(2) + tl.program_id(2), width,
            window, KV_HEADS, RATIO, SIZE, DIMS, PAIRS, NORM, SHARED_QUERIES, KEYS,
        )  # fmt: skip


@triton.jit(do_not_specialize=["width", "parts"])
def _merge(
    out, outputs, sums, runs, width, parts, SIZE: tl.constexpr, DIMS: tl.constexpr, PARTS: tl.constexpr
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    query = token * tl.num_programs(1) + tl.program_id(1)
    dim = tl.arange(0, DIMS)
    part = tl.arange(0, PARTS)
    inside = dim < SIZE
    shared = tl.load(runs + 3 * (token // width) + 2)
    # With no shared KV slots, no program ran for them.
    written = part < tl.where(shared > 0, 2 * parts, parts)
    place = query * 2 * parts + part
    log_mass = tl.load(sums + place, mask=written, other=-1e30)
    partial = tl.load(
        outputs + place[:, None] * SIZE + dim[None, :], mask=written[:, None] & inside[None, :], other=0.0
    )
    weights = tl.exp(log_mass - tl.max(log_mass, 0))
    total = tl.sum(weights[:, None] * partial, 0)
    tl.store(out + query * SIZE + dim, total / tl.sum(weights, 0), mask=inside)


def _block(size: int) -> int:
    return max(16, next_power_of_2(size))  # tl.dot takes nothing smaller


def decode_attention(
    q: Tensor, k: Tensor, v: Tensor, cache: LayerCache, rows: CachedRows, rotation: Rotation | None = None
) -> Tensor:
    tokens, heads, size = q.shape
    kv_heads, capacity, _ = cache.keys.shape
    count, span = rows.kv_slots.shape
    width = tokens // count
    ratio = heads // kv_heads
    window = min(rows.window or _NO_WINDOW, _NO_WINDOW)

    dims = _block(size)
    keys = _block(min(64, _TILE_BYTES // (dims * q.element_size())))
    own_queries = 16
    shared_queries = min(64, keys) if on_tensor_cores(q) else 16
    tiles = cdiv(width * ratio, own_queries)
    parts = max(1, min(cdiv(span, keys), _PROGRAMS // (count * tiles * kv_heads), _MAX_PARTS))

    out = q.new_empty(q.shape)
    outputs = q.new_empty(tokens, heads, 2 * parts, size, dtype=torch.float32)
    sums = q.new_empty(tokens, heads, 2 * parts, dtype=torch.float32)
    table = (rows.kv_slots, rows.kv_slots.stride(0), rows.lengths)
    sizes = {"SIZE": size, "DIMS": dims}
    cos, sin, q_norm, k_norm, eps = rotation or Rotation(q[:, :0, 0], q[:, :0, 0])
    launch(
        _partial, (2 * count * tiles, kv_heads, parts), outputs, sums, *strided(q), *strided(k), *strided(v),
        *cache, *table, rows.run_of_row, capacity, width, window, cos.contiguous(), sin.contiguous(),
        q_norm, k_norm, eps, KV_HEADS=kv_heads, RATIO=ratio, **sizes, PAIRS=cos.shape[1],
        NORM=q_norm is not None, OWN_QUERIES=own_queries, SHARED_QUERIES=shared_queries, KEYS=keys,
        num_stages=3,  # one for a tile's KV slots, one for its keys and values, and one to compute
    )  # fmt: skip
    launch(
        _merge, (tokens, heads), out, outputs, sums, rows.run_of_row, width, parts, **sizes,
        PARTS=2 * _MAX_PARTS,
    )  # fmt: skip
    return out
