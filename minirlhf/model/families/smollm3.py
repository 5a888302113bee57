"""SmolLM3's layers: some have no RoPE (Kazemnejad et al., 2023)."""

from torch import Tensor

from minirlhf.model.decoder import Context, Layer
from minirlhf.model.projection import LayerWeights


class UnrotatedLayer(Layer):
    def encode_positions(self, q: Tensor, k: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        return q, k


def build(weights: LayerWeights) -> Layer:
    return UnrotatedLayer(weights) if weights.index in weights.shape.unrotated_layers else Layer(weights)
