"""Lays out a decoder, its adapters and a batch's caches for the CPU's one-call decoding step."""

from collections.abc import Sequence

from minirlhf.kernels.cpu.layers import Layer, Layers
from minirlhf.kernels.cpu.products import in_whole_packs
from minirlhf.kernels.decode_attention import LayerCache
from minirlhf.model.decoder import Decoder
from minirlhf.model.lora import Decoding


def native_layers(model: Decoder, project: Decoding, caches: Sequence[LayerCache]) -> Layers | None:
    """None where the ops have to be called one by one."""
    if not model.ops.one_call_layers:
        return None
    layers = []
    for layer, cache, window in zip(model.layers, caches, model.shape.windows):
        linears = []
        for projection in (layer.qkv, layer.o, layer.gate_up, layer.down):
            weight, term = projection.ready, project.terms[projection]
            if weight is None or not in_whole_packs(weight, term, model.dtype):
                return None
            linears.append((weight, projection.bias, term))
        norms = layer.input_layernorm, layer.q_norm, layer.k_norm, layer.post_attention_layernorm
        layers.append(Layer(norms, linears, cache, window))
    return Layers(layers, model.shape.heads, model.shape.norm_eps)
