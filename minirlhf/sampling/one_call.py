"""A back end's decoding step in one call, which is used only after it has matched the Python layers.

That step is a second copy of `Layer.__call__`. Whoever changes the layer in Python would otherwise
sample from one model and train another.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from minirlhf.errors import notice
from minirlhf.kernels.attention import CachedRows, LayerCache, SharedRun
from minirlhf.kernels.backend import AllLayers, DecodeLayer
from minirlhf.kernels.linear import LowRank
from minirlhf.kernels.rowwise import Rotation
from minirlhf.model.decoder import Decoder, Layer, Project
from minirlhf.model.families.qwen3 import Qwen3Layer
from minirlhf.model.projection import Projection

TRIAL_LENGTHS = [5, 2]  # of the two rows on which both are tried
TOLERANCE = 1e-3  # both run the same kernels, so they should agree to the last bit
Terms = Mapping[Projection, LowRank | None]  # each projection's adapters, joined


def one_call_layers(model: Decoder, terms: Terms, caches: Sequence[LayerCache]) -> AllLayers | None:
    """Returns the one-call step over these caches, or None where the ops have to be called one by one."""
    if model.ops.join_layers is None or any(type(layer) not in (Layer, Qwen3Layer) for layer in model.layers):
        return None
    layers = []
    for layer, cache, window in zip(model.layers, caches, model.shape.windows):
        linears = []
        for projection in layer.projections:
            if projection.ready is None:
                return None
            linears.append((projection.ready, projection.bias, terms[projection]))
        q_norm, k_norm = (layer.q_norm, layer.k_norm) if isinstance(layer, Qwen3Layer) else (None, None)
        norms = (layer.input_layernorm, q_norm, k_norm, layer.post_attention_layernorm)
        layers.append(DecodeLayer(norms, linears, cache, window))
    return model.ops.join_layers(layers, model.shape.heads, model.shape.norm_eps)


def check_one_call_layers(model: Decoder, project: Project, terms: Terms) -> None:
    """Takes one step both ways, and switches the one-call step off for this model if they differ."""
    if model.ops.join_layers is None:
        return
    shape = model.shape
    span = max(TRIAL_LENGTHS) + 1
    generator = torch.Generator().manual_seed(0)
    pools = torch.randn(shape.layers, 2, shape.kv_heads, 2 * span, shape.head_size, generator=generator)
    caches = [LayerCache(*pool) for pool in pools.to(model.device, model.dtype)]
    all_layers = one_call_layers(model, terms, caches)
    if all_layers is None:
        return
    runs = [SharedRun(0, 2, 0)]
    kv_slots = model.tensor(range(2 * span), torch.int32).view(2, span)
    rows = CachedRows(kv_slots, model.tensor(TRIAL_LENGTHS), runs, model.tensor(runs * 2))
    tokens = model.tensor([shape.vocab // 3, shape.vocab // 2])

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation | None) -> Tensor:
        in_window = rows._replace(window=shape.windows[layer])
        return model.ops.decode_attention(q, k, v, caches[layer], in_window, rotation)

    wanted = model(tokens, model.context(rows.lengths, attend, project)).float()
    x, residual = all_layers(model.embed(tokens), *model.rope_angles(rows.lengths), rows)
    got = model.final_norm(x, residual).float()
    if (got - wanted).norm() > TOLERANCE * wanted.norm():
        model.ops = replace(model.ops, join_layers=None)
        notice(
            "The one-call decoding step differs from this model's Python layers, so those run instead: "
            "the right results, a little more slowly."
        )
