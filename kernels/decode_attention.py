"""Attention for one new token a row, over a prompt that its group shares and then the row's own keys.

S prompt slots of up to P tokens; R rows of up to C tokens; G rows at most to a prompt.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class LayerCache(NamedTuple):
    """Contiguous, and finite everywhere: a masked slot is still multiplied by zero."""

    prompt_keys: Tensor  # [S, Hkv, P, D]
    prompt_values: Tensor
    keys: Tensor  # [R or more, Hkv, C, D]; row r of the batch owns keys[r]
    values: Tensor


class Rows(NamedTuple):
    """Where each row of the batch stands. The tensors are contiguous int64 [R]."""

    slot: Tensor  # its prompt's slot
    prompt_length: Tensor  # may be 0
    length: Tensor  # its own tokens so far, which is where the new key goes
    seat: Tensor  # slot * G + its number in the group; S * G for a row that only pads the batch
    group_size: int  # G
    span: int  # no `length` reaches this
    window: int | None  # a token sees this many, itself included


DecodeAttention = Callable[[Tensor, Tensor, Tensor, LayerCache, Rows], Tensor]


def decode_attention(q: Tensor, k: Tensor, v: Tensor, cache: LayerCache, rows: Rows) -> Tensor:
    """The formula. Stores k and v [R, Hkv, D] in the cache, then attends from q [R, H, D]."""
    count, heads, size = q.shape
    slots, kv_heads, prompt_span, _ = cache.prompt_keys.shape
    every = torch.arange(count, device=q.device)
    cache.keys[every, :, rows.length] = k
    cache.values[every, :, rows.length] = v

    def with_prompt(x: Tensor, prompt: Tensor) -> Tensor:
        """[R, Hkv, H/Hkv, a] @ [S, Hkv, a, b]. Rows move to their prompt, so that it is never copied."""
        grid = x.new_zeros(slots * rows.group_size + 1, *x.shape[1:]).index_copy_(0, rows.seat, x)
        grid = grid[:-1].unflatten(0, (slots, -1)).transpose(1, 2).flatten(2, 3)  # [S, Hkv, G * H/Hkv, a]
        product = (grid @ prompt).unflatten(2, (rows.group_size, -1)).transpose(1, 2).flatten(0, 1)
        return product[rows.seat.clamp(max=len(product) - 1)]

    q = q.reshape(count, kv_heads, heads // kv_heads, size) * size**-0.5
    keys, values = cache.keys[:count, :, : rows.span], cache.values[:count, :, : rows.span]
    scores = torch.cat([with_prompt(q, cache.prompt_keys.mT), q @ keys.mT], dim=-1).float()

    # How far behind the new token each key lies; negative for a slot that holds none.
    prompt_behind = rows.prompt_length[:, None] - torch.arange(prompt_span, device=q.device)
    prompt_behind = torch.where(prompt_behind > 0, prompt_behind + rows.length[:, None], -1)
    behind = torch.cat([prompt_behind, rows.length[:, None] - torch.arange(rows.span, device=q.device)], 1)
    hidden = behind < 0 if rows.window is None else (behind < 0) | (behind >= rows.window)
    weights = scores.masked_fill_(hidden[:, None, None], -torch.inf).softmax(-1).to(q.dtype)

    from_prompt, from_own = weights.split([prompt_span, rows.span], dim=-1)
    return (with_prompt(from_prompt, cache.prompt_values) + from_own @ values).view(count, heads, size)
