"""Qwen3.5's two kinds of layer, with experts. A shared expert takes every token, under a gate of its own."""

from torch import Tensor

from minirlhf.kernels.linear import Recompute
from minirlhf.model.decoder import Context, Layer
from minirlhf.model.families.mixtral import ExpertLayer
from minirlhf.model.families.qwen3_5 import DeltaLayer, GatedAttentionLayer
from minirlhf.model.projection import LayerWeights
from minirlhf.plan.experts import SHARED_GATE


class SharedExpertLayer(ExpertLayer):
    def load_mlp(self, weights: LayerWeights) -> None:
        super().load_mlp(weights)
        Layer.load_mlp(self, weights)
        self.shared_gate = weights.tensor(SHARED_GATE).to(weights.dtype)  # [1, width]

    def mlp(self, x: Tensor, again: Recompute, context: Context) -> Tensor:
        gate = (x @ self.shared_gate.T).sigmoid()
        return super().mlp(x, again, context).addcmul(gate, Layer.mlp(self, x, again, context))


class DeltaExpertLayer(SharedExpertLayer, DeltaLayer):
    pass


class AttentionExpertLayer(SharedExpertLayer, GatedAttentionLayer):
    pass


def build(weights: LayerWeights) -> Layer:
    return (DeltaExpertLayer if weights.shape.is_recurrent(weights.index) else AttentionExpertLayer)(weights)
