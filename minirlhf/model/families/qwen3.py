"""Qwen3's layer: each head's query and key are normalised before RoPE."""

from torch import Tensor

from minirlhf.model.decoder import Context, Layer
from minirlhf.model.projection import LayerWeights


class Qwen3Layer(Layer):
    def load_attention(self, weights: LayerWeights) -> None:
        super().load_attention(weights)
        self.q_norm = weights.norm("self_attn.q_norm")
        self.k_norm = weights.norm("self_attn.k_norm")

    def encode_positions(self, q: Tensor, k: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        return super().encode_positions(*self.norm_heads(q, k), context)

    def norm_heads(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        q = self.ops.add_rms_norm(q, None, self.q_norm, self.shape.norm_eps)[0]
        k = self.ops.add_rms_norm(k, None, self.k_norm, self.shape.norm_eps)[0]
        return q, k


build = Qwen3Layer
