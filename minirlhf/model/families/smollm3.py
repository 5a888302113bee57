"""SmolLM3's layers: some have no RoPE (Kazemnejad et al., 2023)."""

from minirlhf.model.decoder import Context, Layer
from minirlhf.model.projection import LayerWeights


class UnrotatedLayer(Layer):
    def rotation(self, context: Context) -> None:
        return None


def build(weights: LayerWeights) -> Layer:
    return UnrotatedLayer(weights) if weights.index in weights.shape.unrotated_layers else Layer(weights)
