"""Reads a checkpoint tensor by tensor, quantising as it goes, so the whole model is never in 16 bits."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType

import torch
from torch import Tensor

from minirlhf.kernels.backend import Backend
from minirlhf.model.decoder import Decoder, Layer
from minirlhf.model.projection import LayerWeights, Projection, kept_dtype, load_projection, norm_weight
from minirlhf.model.weights import Weights
from minirlhf.plan.architecture import EMBEDDING, HEAD, Architecture, fused_parts

NORM = "model.norm.weight"


def load_decoder(
    weights: Weights,
    shape: Architecture,
    ops: Backend,
    device: torch.device,
    dtype: torch.dtype,
    nf4: bool,
    poll: Callable[[], None] = lambda: None,
) -> Decoder:
    def read(name: str) -> Tensor:
        return weights[name].to(device, copy=True)  # a copy does not depend on the file staying

    def matrix(name: str) -> Tensor:
        stored = weights[name]
        return stored.to(device, kept_dtype(stored, ops, dtype), copy=True)

    def projection(layer: int, kind: str) -> Projection:
        modules = shape.fused(layer, kind)
        bias = None
        if fused_parts(kind)[0] in shape.biased:
            bias = torch.cat([read(f"{module}.bias") for module in modules]).to(dtype)
        names = [f"{module}.weight" for module in modules]
        matrices = [matrix for name in names for matrix in weights.matrices(name, device, nf4)]
        return load_projection(layer, kind, matrices, bias, ops, dtype, nf4 and is_rounded(shape, names[0]))

    is_tied = weights.tied  # before the embedding is copied, as comparing maps both matrices
    embedding = matrix(EMBEDDING)
    head = embedding if is_tied else matrix(HEAD)
    return build_decoder(LayerWeights(shape, 0, ops, dtype, read, projection), embedding, head, poll)


def is_rounded(shape: Architecture, name: str) -> bool:
    """True if `use_4bit` quantises this projection, should it be stored in 16 bits.

    What a quantised checkpoint has left alone stays so, but for stacked experts, which bitsandbytes skips.
    """
    return not shape.stored_nf4 or ".experts." in name


def build_decoder(
    weights: LayerWeights, embedding: Tensor, head: Tensor, poll: Callable[[], None] = lambda: None
) -> Decoder:
    """Returns the family's decoder. It takes every layer from where `weights` takes the first."""
    shape, read = weights.shape, weights.read
    layers = []
    for index in range(shape.layers):
        poll()
        layers.append(build_layer(replace(weights, index=index, projections=[])))
    elsewhere = (EMBEDDING, HEAD, NORM, "model.layers.", "visual.")
    more = {name: read(name) for name in shape.tensors() if not name.startswith(elsewhere)}
    norm = norm_weight(shape, read(NORM), weights.dtype)
    build = getattr(_family(shape), "build_decoder", Decoder)
    return build(shape, weights.ops, embedding, layers, norm, head, more_weights=more)


def build_layer(weights: LayerWeights) -> Layer:
    return getattr(_family(weights.shape), "build", Layer)(weights)


def _family(shape: Architecture) -> ModuleType | None:
    return importlib.import_module(f"minirlhf.model.families.{shape.layer}") if shape.layer else None
