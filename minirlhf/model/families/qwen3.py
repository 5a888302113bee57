"""Qwen3's layer: each head's query and key are normalised before RoPE."""

from minirlhf.kernels.rowwise import Rotation
from minirlhf.model.decoder import Context, Layer
from minirlhf.model.projection import LayerWeights


class Qwen3Layer(Layer):
    def load_attention(self, weights: LayerWeights) -> None:
        super().load_attention(weights)
        self.q_norm = weights.norm("self_attn.q_norm")
        self.k_norm = weights.norm("self_attn.k_norm")

    def rotation(self, context: Context) -> Rotation:
        return Rotation(context.cos, context.sin, self.q_norm, self.k_norm, self.shape.norm_eps)


build = Qwen3Layer
