"""Attention over trees of segments in Triton: one launch forward and two backward, for any number of them.

It is FlashAttention-2 (Dao, 2023) with a list of what to visit. Segments are cut into tiles of tokens. A
tile of queries visits the tiles of keys in its segment's lineage, and a tile of keys visits the queries
that see it. So no key is copied for the answers that share it, and no sum depends on the programs' order.

With P = softmax(Q K^T / sqrt(D)) and O = P V:

    dV = P^T dO      dS = P * (dO V^T - rowsum(dO * O))      dQ = dS K / sqrt(D)      dK = dS^T Q / sqrt(D)
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import functools
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..attention import Segment, lineage
from .launch import dense_like, launch, next_power_of_2, on_tensor_cores, strided

_NO_WINDOW = 2**30


@triton.jit
def _tile(tiles, number, TILE: tl.constexpr):
    """Returns a tile's first token, its tokens' positions along their lineage, and its length."""
    first_token = tl.load(tiles + 3 * number)
    length = tl.load(tiles + 3 * number + 1)
    first_position = tl.load(tiles + 3 * number + 2)
    offset = tl.arange(0, TILE)
    position = tl.where(offset < length, first_position + offset, 2**30)  # no token sees what is past the end
    return first_token.to(tl.int64), position, length


@triton.jit
def _places(x, stride, first, length, SIZE: tl.constexpr, DIMS: tl.constexpr, TILE: tl.constexpr):
    """Returns the addresses of one head's [TILE, DIMS] values from token `first` on, and which exist."""
    offset = tl.arange(0, TILE)[:, None]
    dim = tl.arange(0, DIMS)[None, :]
    return x + first * stride + (offset * stride + dim), (offset < length) & (dim < SIZE)


@triton.jit
def _read(x, stride, first, length, SIZE: tl.constexpr, DIMS: tl.constexpr, TILE: tl.constexpr):
    places, exists = _places(x, stride, first, length, SIZE, DIMS, TILE)
    return tl.load(places, mask=exists, other=0.0)


@triton.jit
def _write(x, stride, first, length, values, SIZE: tl.constexpr, DIMS: tl.constexpr, TILE: tl.constexpr):
    places, exists = _places(x, stride, first, length, SIZE, DIMS, TILE)
    tl.store(places, values, mask=exists)


@triton.jit
def _scores(left, right, behind, window, SIZE: tl.constexpr):
    """Returns left right^T / sqrt(D), or -inf where the key is not 0 to window - 1 steps behind the query."""
    scores = tl.dot(left, tl.trans(right), input_precision="ieee")  # ieee: fp32 is not cut to TF32
    return tl.where((behind >= 0) & (behind < window), scores * SIZE**-0.5, -float("inf"))


@triton.jit
def _add_product(total, left, right):
    return tl.dot(left.to(right.dtype), right, total, input_precision="ieee")


@triton.jit(do_not_specialize=["first_tile", "skipped", "window"])
def _attend_forward(
    out, log_mass, q, q_token, q_head, k, k_token, k_head, v, v_token, v_head,
    tiles, starts, visits, first_tile, skipped, window,
    HEADS: tl.constexpr, RATIO: tl.constexpr, SIZE: tl.constexpr, DIMS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """One program for each tile of queries and head. The first `skipped` tokens have no query."""
    number = first_tile + tl.program_id(0)
    head = tl.program_id(1).to(tl.int64)
    token, position, length = _tile(tiles, number, TILE)
    token -= skipped
    exists = tl.arange(0, TILE) < length
    place = (token + tl.arange(0, TILE)) * HEADS + head  # in [T', H]
    queries = _read(q + head * q_head, q_token, token, length, SIZE, DIMS, TILE)

    peak = tl.full([TILE], -1e30, tl.float32)  # finite, so that seeing no key gives no NaN
    mass = tl.zeros([TILE], tl.float32)
    total = tl.zeros([TILE, DIMS], tl.float32)
    for visit in range(tl.load(starts + number), tl.load(starts + number + 1)):
        key, key_position, key_length = _tile(tiles, tl.load(visits + visit), TILE)
        keys = _read(k + head // RATIO * k_head, k_token, key, key_length, SIZE, DIMS, TILE)
        values = _read(v + head // RATIO * v_head, v_token, key, key_length, SIZE, DIMS, TILE)
        scores = _scores(queries, keys, position[:, None] - key_position[None, :], window, SIZE)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - higher[:, None])
        decay = tl.exp(peak - higher)
        mass = mass * decay + tl.sum(weights, 1)
        total = _add_product(total * decay[:, None], weights, values)
        peak = higher

    mass = tl.where(exists, mass, 1.0)
    _write(out + head * SIZE, HEADS * SIZE, token, length, total / mass[:, None], SIZE, DIMS, TILE)
    tl.store(log_mass + place, peak + tl.log(mass), mask=exists)


@triton.jit(do_not_specialize=["first_tile", "skipped", "window"])
def _attend_backward_queries(
    dq, row_sums, out, log_mass, d_out, d_token, d_head,
    q, q_token, q_head, k, k_token, k_head, v, v_token, v_head,
    tiles, starts, visits, first_tile, skipped, window,
    HEADS: tl.constexpr, RATIO: tl.constexpr, SIZE: tl.constexpr, DIMS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Writes dQ, and rowsum(dO * O) for the keys' kernel."""
    number = first_tile + tl.program_id(0)
    head = tl.program_id(1).to(tl.int64)
    token, position, length = _tile(tiles, number, TILE)
    token -= skipped
    exists = tl.arange(0, TILE) < length
    place = (token + tl.arange(0, TILE)) * HEADS + head  # in [T', H]
    queries = _read(q + head * q_head, q_token, token, length, SIZE, DIMS, TILE)
    d_outputs = _read(d_out + head * d_head, d_token, token, length, SIZE, DIMS, TILE)
    outputs = _read(out + head * SIZE, HEADS * SIZE, token, length, SIZE, DIMS, TILE)
    row_sum = tl.sum(d_outputs.to(tl.float32) * outputs.to(tl.float32), 1)
    tl.store(row_sums + place, row_sum, mask=exists)
    log_total = tl.load(log_mass + place, mask=exists, other=0.0)

    d_queries = tl.zeros([TILE, DIMS], tl.float32)
    for visit in range(tl.load(starts + number), tl.load(starts + number + 1)):
        key, key_position, key_length = _tile(tiles, tl.load(visits + visit), TILE)
        keys = _read(k + head // RATIO * k_head, k_token, key, key_length, SIZE, DIMS, TILE)
        values = _read(v + head // RATIO * v_head, v_token, key, key_length, SIZE, DIMS, TILE)
        scores = _scores(queries, keys, position[:, None] - key_position[None, :], window, SIZE)
        weights = tl.exp(scores - log_total[:, None])
        d_weights = tl.dot(d_outputs, tl.trans(values), input_precision="ieee")
        d_queries = _add_product(d_queries, weights * (d_weights - row_sum[:, None]), keys)
    _write(dq + head * SIZE, HEADS * SIZE, token, length, d_queries * SIZE**-0.5, SIZE, DIMS, TILE)


@triton.jit(do_not_specialize=["skipped", "window"])
def _attend_backward_keys(
    dk, dv, row_sums, log_mass, d_out, d_token, d_head,
    q, q_token, q_head, k, k_token, k_head, v, v_token, v_head, tiles, starts, visits, skipped, window,
    HEADS: tl.constexpr, RATIO: tl.constexpr, SIZE: tl.constexpr, DIMS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """One program for each tile of keys and key head. Its matrices are [keys, queries]."""
    number = tl.program_id(0)
    kv_head = tl.program_id(1).to(tl.int64)
    key, key_position, key_length = _tile(tiles, number, TILE)
    keys = _read(k + kv_head * k_head, k_token, key, key_length, SIZE, DIMS, TILE)
    values = _read(v + kv_head * v_head, v_token, key, key_length, SIZE, DIMS, TILE)

    d_keys = tl.zeros([TILE, DIMS], tl.float32)
    d_values = tl.zeros([TILE, DIMS], tl.float32)
    for step in range(tl.load(starts + number) * RATIO, tl.load(starts + number + 1) * RATIO):
        token, position, length = _tile(tiles, tl.load(visits + step // RATIO), TILE)
        token -= skipped
        head = kv_head * RATIO + step % RATIO
        exists = tl.arange(0, TILE) < length
        place = (token + tl.arange(0, TILE)) * HEADS + head
        queries = _read(q + head * q_head, q_token, token, length, SIZE, DIMS, TILE)
        d_outputs = _read(d_out + head * d_head, d_token, token, length, SIZE, DIMS, TILE)
        log_total = tl.load(log_mass + place, mask=exists, other=0.0)
        row_sum = tl.load(row_sums + place, mask=exists, other=0.0)
        # A query past the tile's end reads as zeros, and so does its dO: it adds nothing.
        scores = _scores(keys, queries, position[None, :] - key_position[:, None], window, SIZE)
        weights = tl.exp(scores - log_total[None, :])
        d_values = _add_product(d_values, weights, d_outputs)
        d_weights = tl.dot(values, tl.trans(d_outputs), input_precision="ieee")
        d_keys = _add_product(d_keys, weights * (d_weights - row_sum[None, :]), queries)
    stride = HEADS // RATIO * SIZE
    _write(dk + kv_head * SIZE, stride, key, key_length, d_keys * SIZE**-0.5, SIZE, DIMS, TILE)
    _write(dv + kv_head * SIZE, stride, key, key_length, d_values, SIZE, DIMS, TILE)


class Tile(NamedTuple):
    first_token: int
    length: int
    first_position: int  # along its lineage


class Visits(NamedTuple):
    """Tile n visits tiles[starts[n] : starts[n + 1]]. Both are int32."""

    starts: Tensor
    tiles: Tensor


class Route(NamedTuple):
    """The tiles of one pass, and which of them meet."""

    tiles: Tensor  # int32 [tiles, 3]: each one's `Tile`
    first_tile: int  # that has queries
    by_query: Visits
    by_key: Visits


@functools.lru_cache(maxsize=4)  # a pass's layers share it
def route(segments: tuple[Segment, ...], past: int, window: int, size: int, device: torch.device) -> Route:
    """Returns the route over tiles of `size` tokens, without the visits that the window rules out."""
    tiles: list[Tile] = []
    tiles_of: list[range] = []  # by segment
    keys_of: list[list[int]] = []  # by tile
    token = 0
    for index, segment in enumerate(segments):
        ancestors = lineage(segments, index)[:-1]
        position = sum(segments[ancestor].length for ancestor in ancestors)
        earlier = [number for ancestor in ancestors for number in tiles_of[ancestor]]
        first_tile = len(tiles)
        for offset in range(0, segment.length, size):
            earlier.append(len(tiles))
            tiles.append(Tile(token + offset, min(size, segment.length - offset), position + offset))
            oldest = position + offset - window + 1  # the position of the oldest key that is seen
            seen = [n for n in earlier if tiles[n].first_position + tiles[n].length > oldest]
            keys_of.append(seen if index >= past else [])
        tiles_of.append(range(first_tile, len(tiles)))
        token += segment.length

    queries_of: list[list[int]] = [[] for _ in tiles]
    for number, keys in enumerate(keys_of):
        for key in keys:
            queries_of[key].append(number)

    def on_device(numbers: Sequence[Any]) -> Tensor:
        on_host = torch.tensor(numbers, dtype=torch.int32, pin_memory=device.type == "cuda")
        return on_host.to(device, non_blocking=True)

    def visits(lists: list[list[int]]) -> Visits:
        starts = [0, *accumulate(map(len, lists))]
        return Visits(on_device(starts), on_device([number for numbers in lists for number in numbers]))

    return Route(on_device(tiles), sum(map(len, tiles_of[:past])), visits(keys_of), visits(queries_of))


def segment_attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Sequence[Segment], past: int, window: int | None
) -> Tensor:
    _, heads, size = q.shape
    dims = max(16, next_power_of_2(size))  # tl.dot takes nothing smaller
    tile = (64 if dims <= 128 else 32) if on_tensor_cores(q) else 16
    constants = {"HEADS": heads, "RATIO": heads // k.shape[1], "SIZE": size, "DIMS": dims, "TILE": tile}
    window = min(window or _NO_WINDOW, _NO_WINDOW)
    plan = route(tuple(segments), past, window, tile, q.device)
    return _Attention.apply(q, k, v.contiguous(), plan, window, constants)  # a view would keep q and k alive


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, plan: Route, window: int, constants: dict[str, int]
    ) -> Tensor:
        out = dense_like(q)
        log_mass = q.new_empty(q.shape[:2], dtype=torch.float32)
        launch(
            _attend_forward, (len(plan.tiles) - plan.first_tile, q.shape[1]), out, log_mass,
            *strided(q), *strided(k), *strided(v), plan.tiles, *plan.by_query,
            plan.first_tile, len(k) - len(q), window, **constants, num_stages=2,
        )  # fmt: skip
        ctx.save_for_backward(q, k, v, out, log_mass)
        ctx.plan = plan
        ctx.window = window
        ctx.constants = constants
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        q, k, v, out, log_mass = ctx.saved_tensors
        plan = ctx.plan
        dq, dk, dv = (dense_like(x) for x in (q, k, v))
        row_sums = torch.empty_like(log_mass)
        inputs = (log_mass, *strided(d_out), *strided(q), *strided(k), *strided(v), plan.tiles)
        skipped = len(k) - len(q)
        launch(
            _attend_backward_queries, (len(plan.tiles) - plan.first_tile, q.shape[1]), dq, row_sums, out,
            *inputs, *plan.by_query, plan.first_tile, skipped, ctx.window, **ctx.constants, num_stages=2,
        )  # fmt: skip
        launch(
            _attend_backward_keys, (len(plan.tiles), k.shape[1]), dk, dv, row_sums,
            *inputs, *plan.by_key, skipped, ctx.window, **ctx.constants, num_warps=8, num_stages=2,
        )  # fmt: skip
        return dq, dk, dv, None, None, None
