"""Gemma 3's layer has a norm after attention and after the MLP too, and GELU for SiLU.

Its decoder scales the embeddings, and works out RoPE's angles for both kinds of layer, side by side.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from minirlhf.kernels import differentiable
from minirlhf.kernels.linear import Recompute
from minirlhf.kernels.rowwise import Rotation
from minirlhf.model.decoder import Context, Decoder, Layer
from minirlhf.model.projection import LayerWeights, norm_weight
from minirlhf.plan.families.gemma3 import Gemma3Shape, Heads


class Gemma3Layer(Layer):
    shape: Gemma3Shape

    def load_attention(self, weights: LayerWeights) -> None:
        super().load_attention(weights)
        shape = self.shape
        self.heads = shape.heads_of(self.index)
        q_norm = norm_weight(shape, weights.tensor("self_attn.q_norm.weight"), torch.float32)
        self.q_norm = (q_norm * self.heads.query_scale).to(weights.dtype)
        has_keys = shape.cached(self.index)[0] > 0
        self.k_norm = weights.norm("self_attn.k_norm") if has_keys else self.q_norm
        half = shape.sliding.size // 2
        self.own_angles = slice(0, half) if shape.windows[self.index] else slice(half, None)

    def load_mlp(self, weights: LayerWeights) -> None:
        super().load_mlp(weights)
        self.pre_feedforward_layernorm = weights.norm("pre_feedforward_layernorm")
        self.post_feedforward_layernorm = weights.norm("post_feedforward_layernorm")

    def __call__(self, x: Tensor, residual: Tensor | None, context: Context) -> tuple[Tensor, Tensor]:
        normed, residual, again = self.norm(self.input_layernorm, x, residual)
        return self.after_attention(self.attention(normed, again, context), residual, context)

    def after_attention(self, mixed: Tensor, residual: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        x = self.normed(self.post_attention_layernorm, context.project(self.o, mixed, None))
        normed, residual, again = self.norm(self.pre_feedforward_layernorm, x, residual)
        return self.normed(self.post_feedforward_layernorm, self.mlp(normed, again, context)), residual

    def normed(self, weight: Tensor, x: Tensor) -> Tensor:
        return self.ops.add_rms_norm(x, None, weight, self.shape.norm_eps)[0]

    def rotation(self, context: Context) -> Rotation:
        cos, sin = (both[:, self.own_angles].contiguous() for both in (context.cos, context.sin))
        return Rotation(cos, sin, self.q_norm, self.k_norm, self.shape.norm_eps)

    def mlp(self, x: Tensor, again: Recompute, context: Context) -> Tensor:
        gate_up = context.project(self.gate_up, x, again)
        return context.project(self.down, geglu(gate_up), Recompute(geglu, gate_up))


def _geglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.gelu(gate, approximate="tanh") * up


def _geglu_backward(dy: Tensor, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    d_gate = torch.ops.aten.gelu_backward(dy * up, gate, approximate="tanh")
    return torch.cat([d_gate, dy * F.gelu(gate, approximate="tanh")], dim=-1)


geglu = differentiable.swiglu(_geglu, _geglu_backward)  # it keeps only its input


@dataclass
class Gemma3Decoder(Decoder):
    shape: Gemma3Shape

    def __post_init__(self) -> None:
        super().__post_init__()
        both = _frequencies(self.shape.sliding), _frequencies(self.shape.full)
        self.frequencies = torch.cat(both).to(self.device)
        # Rounded to the model's dtype, as it was when Gemma was trained.
        self.embedding_scale = torch.tensor(self.shape.width**0.5, dtype=self.dtype).item()

    def embed(self, tokens: Tensor) -> Tensor:
        return super().embed(tokens) * self.embedding_scale


def _frequencies(heads: Heads) -> Tensor:
    frequencies = 1.0 / heads.theta ** (torch.arange(0, heads.size, 2).float() / heads.size) / heads.slowdown
    frequencies[heads.waves :] = 0
    return frequencies


build = Gemma3Layer
build_decoder = Gemma3Decoder
