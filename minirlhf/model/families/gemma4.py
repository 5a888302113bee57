"""Gemma 4's layer and decoder. plan/families/gemma4.py says how they depart from Gemma 3's.

A layer without keys of its own attends under the index of the layer that made them, so it reads that
layer's cache and needs none. P is the size of a layer's own embedding.
"""

from dataclasses import dataclass
from functools import partial
from itertools import repeat

import torch
import torch.nn.functional as F
from torch import Tensor

from minirlhf.kernels.head import Head
from minirlhf.kernels.stored import Stored
from minirlhf.model.decoder import Context, recomputed
from minirlhf.model.families.gemma3 import Gemma3Decoder, Gemma3Layer
from minirlhf.model.projection import LayerWeights
from minirlhf.plan.families.gemma4 import Gemma4Shape

KeysValues = tuple[Tensor, Tensor]


class Gemma4Layer(Gemma3Layer):
    shape: Gemma4Shape

    def __init__(self, weights: LayerWeights) -> None:
        super().__init__(weights)
        self.source = self.shape.sources[self.index]
        self.v_norm = torch.ones_like(self.q_norm)
        self.layer_scalar = weights.tensor("layer_scalar").to(weights.dtype)
        if self.shape.input_size:
            self.input_gate = weights.tensor("per_layer_input_gate.weight").to(weights.dtype)  # [P, width]
            self.input_out = weights.tensor("per_layer_projection.weight").to(weights.dtype)  # [width, P]
            self.input_norm = weights.norm("post_per_layer_input_norm")

    def run(
        self, x: Tensor, own_input: Tensor | None, shared: KeysValues | None, context: Context
    ) -> tuple[Tensor, KeysValues]:
        """Returns the residual stream, and the keys and values that it attended to."""
        normed, residual, again = self.norm(self.input_layernorm, x, None)
        heads = context.project(self.qkv, normed, again).unflatten(1, (-1, self.heads.size))
        if shared:
            q = self.ops.rotate(heads, heads[:, :1].detach(), self.rotation(context))[0]  # it takes a key too
            k, v = shared
        else:
            q, keys_values = heads.split([self.shape.heads, heads.shape[1] - self.shape.heads], dim=1)
            count = self.heads.kv_heads
            k, v = keys_values[:, :count], keys_values[:, -count:]  # the same, in a layer without v_proj
            q, k = self.ops.rotate(q, k, self.rotation(context))
            v = self.normed(self.v_norm, v)
        mixed = context.attend(self.source, q, k, v, None).flatten(1)
        x, residual = self.after_attention(mixed, residual, context)
        x = x + residual
        if own_input is not None:
            gated = F.gelu(x @ self.input_gate.T, approximate="tanh") * own_input  # [T, P]
            x = x + self.normed(self.input_norm, gated @ self.input_out.T)
        return x * self.layer_scalar, (k, v)


@dataclass
class Gemma4Decoder(Gemma3Decoder):
    shape: Gemma4Shape

    def __call__(self, tokens: Tensor, context: Context, recompute: int = 0) -> Tensor:
        x = self.embed(tokens)
        own_inputs = self.own_inputs(tokens, x).unbind(1) if self.shape.input_size else repeat(None)
        kept: dict[int, KeysValues] = {}  # of the layers that later ones reuse
        for layer, own_input in zip(self.layers, own_inputs):
            assert isinstance(layer, Gemma4Layer)
            run = partial(recomputed, layer.run) if layer.index < recompute else layer.run
            x, keys_values = run(x, own_input, kept.get(layer.source), context)
            if self.shape.sources.count(layer.index) > 1:
                kept[layer.index] = keys_values
        return self.final_norm(x, None)

    def own_inputs(self, tokens: Tensor, embedded: Tensor) -> Tensor:
        """Returns [T, layers, P]: a row of a second table, mixed with a projection of the embedding."""
        shape, weights = self.shape, self.more_weights
        rows = weights["model.embed_tokens_per_layer.weight"][tokens].to(self.dtype)
        projected = embedded @ weights["model.per_layer_model_projection.weight"].to(self.dtype).T
        projected = (projected * shape.width**-0.5).unflatten(1, (shape.layers, -1))
        norm = weights["model.per_layer_projection_norm.weight"].to(self.dtype)
        normed = self.ops.add_rms_norm(projected, None, norm, shape.norm_eps)[0]
        return (normed + rows.view_as(normed) * shape.input_size**0.5) * 2**-0.5

    def cap(self, logits: Tensor) -> Tensor:
        """Returns c tanh(logits / c), in place."""
        cap = self.shape.logit_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def capped(self, head: Head) -> Head:
        slope = torch.empty(0)  # of the cap, at the latest chunk of logits: 1 - tanh^2

        def logits(x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
            nonlocal slope
            capped = self.cap(head.logits(x, weight, out))
            slope = (capped / self.shape.logit_cap).square_().neg_().add_(1)
            return capped

        def backward(by_logit: Tensor, weight: Stored, transposed: bool, out: Tensor, add: bool) -> Tensor:
            return head.matmul(by_logit.mul_(slope), weight, transposed, out, add)

        return head._replace(logits=logits, matmul=backward) if self.shape.logit_cap else head


build = Gemma4Layer
build_decoder = Gemma4Decoder
