"""Every layer of a decoding step in one native call: for a CPU, what a graph is for a GPU."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import stored
from ..decode_attention import LayerCache
from ..linear import LowRank
from ..stored import Stored
from .call import NO_WINDOW, Field, as_struct, call
from .products import linear_fields


class Layer(NamedTuple):
    norms: tuple[Tensor, Tensor | None, Tensor | None, Tensor]  # of the input, q, k, and after attention
    linears: list[tuple[Stored, Tensor | None, LowRank | None]]  # qkv, o, gate_up, down
    cache: LayerCache
    window: int | None


class Layers:
    def __init__(self, layers: Sequence[Layer], heads: int, eps: float) -> None:
        self.layers, self.eps = layers, eps  # keeps alive what the table points to
        fields: list[Field] = []
        for layer in layers:  # the C++ `Layer`s
            fields += layer.norms
            for linear in layer.linears:
                fields += linear_fields(*linear)
            fields += [*layer.cache, layer.window or NO_WINDOW]
        self.table = as_struct(fields)
        self.widest = max(max(stored.shape(weight)) for weight, _, _ in layers[0].linears)
        _, kv_heads, prompt_span, size = layers[0].cache.prompt_keys.shape
        self.sizes = heads, kv_heads, size, prompt_span, layers[0].cache.keys.shape[2]

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, *rows: Tensor) -> tuple[Tensor, Tensor]:
        """Overwrites x with the last block's output; also returns the residual stream that it is yet to join.

        `rows` are the slots, prompt lengths and lengths of `Rows`.
        """
        residual, buffers = torch.zeros_like(x), x.new_empty(3, x.shape[0] * self.widest)
        sizes = len(self.layers), x.shape[0], *self.sizes
        call("decode_layers", x, residual, *buffers, self.table, cos, sin, *rows, *sizes, self.eps)
        return x, residual
