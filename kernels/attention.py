"""Causal attention, in its two forms. In both, a token sees back to `window - 1` steps.

Decoding attends over a paged cache: one pool of KV slots, each holding a token's key and value. A row lists
its KV slots in order, so rows with the same prefix name the same ones. R rows feed W tokens each: one, or
more with drafts.

Prefill and training attend over flat tokens, cut into segments that form trees. A token sees all of its
segment's ancestors, and its own segment up to itself.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .rowwise import Rotation, rotate


class LayerCache(NamedTuple):
    """Both are contiguous, and finite everywhere: a masked KV slot is still multiplied by zero."""

    keys: Tensor  # [Hkv, KV slots, D]
    values: Tensor


class SharedRun(NamedTuple):
    """Neighbouring rows whose first `shared` KV slots are the same, and so are read once for them all."""

    first: int
    end: int
    shared: int


class CachedRows(NamedTuple):
    """Where each row of a step stands in the cache."""

    kv_slots: Tensor  # int32 [R, span]; the new tokens go to kv_slots[r, lengths[r] : lengths[r] + W]
    lengths: Tensor  # int64 [R]: the row's tokens before this step
    runs: Sequence[SharedRun]  # they cover the rows, in order
    run_of_row: Tensor  # int64 [R, 3]: each row's run, for kernels that a CUDA graph replays
    window: int | None = None  # a token sees this many, itself included


DecodeAttention = Callable[[Tensor, Tensor, Tensor, LayerCache, CachedRows, Rotation | None], Tensor]


def decode_attention(
    q: Tensor, k: Tensor, v: Tensor, cache: LayerCache, rows: CachedRows, rotation: Rotation | None = None
) -> Tensor:
    """Rotates q and k, stores k and v, [R * W, Hkv, D], and returns the attention of q, [R * W, H, D]."""
    q, k = rotate(q, k, rotation)
    count, span = rows.kv_slots.shape
    positions = rows.lengths[:, None] + torch.arange(len(q) // count, device=q.device)  # [R, W]
    new_kv_slots = rows.kv_slots.gather(1, positions).flatten().long()
    cache.keys.index_copy_(1, new_kv_slots, k.transpose(0, 1))
    cache.values.index_copy_(1, new_kv_slots, v.transpose(0, 1))

    behind = positions[:, :, None, None] - torch.arange(span, device=q.device)  # [R, W, 1, span]
    masked = behind < 0
    if rows.window is not None:
        masked |= behind >= rows.window
    kv_heads, _, size = cache.keys.shape
    queries = (q * size**-0.5).reshape(*positions.shape, kv_heads, -1, size)
    queries = queries.permute(2, 0, 1, 3, 4)  # [Hkv, R, W, H / Hkv, D]
    outputs = [
        _attend_run(queries[:, first:end], cache, rows.kv_slots[first:end], shared, masked[first:end])
        for first, end, shared in rows.runs
    ]
    return torch.cat(outputs, dim=1).permute(1, 2, 0, 3, 4).reshape(q.shape)


def _attend_run(queries: Tensor, cache: LayerCache, kv_slots: Tensor, shared: int, masked: Tensor) -> Tensor:
    """Returns one run's attention. Its shared KV slots are gathered once, and the rest row by row."""
    kv_heads, count, width, ratio, size = queries.shape
    queries = queries.reshape(kv_heads, count, width * ratio, size)
    own_kv_slots = kv_slots[:, shared:].flatten()
    own_keys, own_values = (x.index_select(1, own_kv_slots).view(kv_heads, count, -1, size) for x in cache)
    scores = queries @ own_keys.mT
    if shared:
        shared_keys, shared_values = (x.index_select(1, kv_slots[0, :shared]) for x in cache)
        shared_scores = queries.flatten(1, 2) @ shared_keys.mT
        scores = torch.cat([shared_scores.unflatten(1, (count, -1)), scores], dim=-1)

    scores = scores.float().unflatten(2, (width, ratio)).masked_fill_(masked, -torch.inf)
    weights = scores.softmax(-1).to(queries.dtype).flatten(2, 3)
    out = weights[..., shared:] @ own_values
    if shared:
        out += (weights[..., :shared].flatten(1, 2) @ shared_values).view(out.shape)
    return out.unflatten(2, (width, ratio))


class Segment(NamedTuple):
    length: int
    parent: int | None = None  # the index of an earlier segment


def lineage(segments: Sequence[Segment], index: int) -> list[int]:
    """Returns the indices of a segment's ancestors and then its own, from the root down."""
    path = [index]
    while (parent := segments[path[0]].parent) is not None:
        path.insert(0, parent)
    return path


SegmentAttention = Callable[[Tensor, Tensor, Tensor, Sequence[Segment], int, int | None], Tensor]


def segment_attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Sequence[Segment], past: int, window: int | None
) -> Tensor:
    """Returns the attention of q, [T', H, D], to k and v, [T, Hkv, D], one segment at a time.

    The first `past` segments were computed earlier: they have keys and values here, but no queries.
    """
    lengths = [segment.length for segment in segments]
    # split, not slices: the backward pass of each slice would allocate the whole tensor.
    keys = k.split(lengths)
    values = v.contiguous().split(lengths)  # a view would keep q and k alive too
    outputs = []
    for index, queries in enumerate(q.split(lengths[past:]), start=past):
        seen = lineage(segments, index)
        pieces = [keys[at] for at in seen] + [values[at] for at in seen]
        if not len(queries):
            outputs.append(queries)
        elif q.is_cpu:
            outputs.append(_attend_lineage(window, queries, *pieces))
        else:  # kept for every segment and layer, the repeated heads would outweigh the rest of the pass
            out = checkpoint(
                _attend_lineage, window, queries, *pieces, use_reentrant=False, preserve_rng_state=False
            )
            outputs.append(out)
    return torch.cat(outputs)


def _attend_lineage(window: int | None, q: Tensor, *pieces: Tensor) -> Tensor:
    """Attends over a lineage. `pieces` are its segments' keys and then their values; q is its last's."""
    depth = len(pieces) // 2
    if depth == 1:  # cat would copy them
        k, v = pieces
    else:
        k = torch.cat(pieces[:depth])
        v = torch.cat(pieces[depth:])
    earlier = len(k) - len(q)
    mask = None
    if earlier or (window is not None and len(k) > window):  # is_causal aligns top-left, and has no window
        mask = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril_(earlier)
        if window is not None:
            mask.triu_(earlier - window + 1)
    if not q.is_cpu:  # with a mask and grouped heads, a GPU would take the kernel that builds every score
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))  # [1, heads, tokens, D]: fused kernels want 4-D
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=q.is_cpu)
    return out[0].transpose(0, 1)
