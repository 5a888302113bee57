"""Granite's mixture is Mixtral with constant factors on the embeddings, scores, residuals and logits."""

from dataclasses import dataclass

from torch import Tensor

from minirlhf.model.decoder import Context, Decoder
from minirlhf.model.families.mixtral import ExpertLayer
from minirlhf.plan.families.granitemoe import GraniteShape


class GraniteLayer(ExpertLayer):
    shape: GraniteShape

    def __call__(self, x: Tensor, residual: Tensor | None, context: Context) -> tuple[Tensor, Tensor]:
        factor = self.shape.residual_multiplier
        normed, residual, again = self.norm(self.input_layernorm, x, residual)
        x = context.project(self.o, self.attention(normed, again, context), None)
        normed, residual, again = self.norm(self.post_attention_layernorm, x * factor, residual)
        return self.mlp(normed, again, context) * factor, residual


@dataclass
class GraniteDecoder(Decoder):
    shape: GraniteShape

    def __post_init__(self) -> None:
        super().__post_init__()
        # Attention divides its scores by sqrt(D). RoPE scales queries and keys alike, so each takes a root.
        self.magnitude *= (self.shape.attention_multiplier * self.shape.head_size**0.5) ** 0.5

    def embed(self, tokens: Tensor) -> Tensor:
        return super().embed(tokens) * self.shape.embedding_multiplier

    def final_norm(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return super().final_norm(x, residual) / self.shape.logits_scaling


build = GraniteLayer
build_decoder = GraniteDecoder
