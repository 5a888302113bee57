"""Every layer of a decoding step in one native call: for a CPU, what a graph is for a GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import stored
from ..attention import CachedRows
from ..backend import AllLayers, DecodeLayer
from .call import NO_WINDOW, Field, as_struct, call
from .products import in_whole_packs, linear_fields


def join_layers(layers: Sequence[DecodeLayer], heads: int, eps: float) -> AllLayers | None:
    """Returns the one-call step for these layers, or None if their sizes do not suit it."""
    dtype = layers[0].cache.keys.dtype
    if not all(in_whole_packs(weight, term, dtype) for layer in layers for weight, _, term in layer.linears):
        return None
    return _NativeLayers(layers, heads, eps)


class _NativeLayers:
    def __init__(self, layers: Sequence[DecodeLayer], heads: int, eps: float) -> None:
        self.layers = layers  # keeps alive what the table points to
        self.heads = heads
        self.eps = eps
        fields: list[Field] = []
        for layer in layers:  # the C++ `Layer`s
            fields += layer.norms
            for linear in layer.linears:
                fields += linear_fields(*linear)
            fields += [*layer.cache, layer.window or NO_WINDOW]
        self.table = as_struct(fields)
        self.widest = max(max(stored.shape(weight)) for weight, _, _ in layers[0].linears)

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, rows: CachedRows) -> tuple[Tensor, Tensor]:
        residual = torch.zeros_like(x)
        buffers = x.new_empty(3, len(x) * self.widest)
        step = step_fields(len(x), self.heads, self.layers[0].cache.keys, rows)
        call("decode_layers", x, residual, *buffers, self.table, cos, sin, step, len(self.layers), self.eps)
        return x, residual


def step_fields(tokens: int, heads: int, keys: Tensor, rows: CachedRows) -> bytes:
    """Returns the C++ `Step`."""
    count, span = rows.kv_slots.shape
    kv_heads, capacity, size = keys.shape
    sizes = [count, tokens // count, heads, kv_heads, size, capacity]
    return as_struct([rows.kv_slots, rows.kv_slots.stride(0), span, rows.lengths, *sizes])
