"""Qwen3's attention, and then Mixtral's experts."""

from minirlhf.model.decoder import Layer
from minirlhf.model.families.mixtral import ExpertLayer
from minirlhf.model.families.qwen3 import Qwen3Layer
from minirlhf.model.projection import LayerWeights


class Qwen3ExpertLayer(ExpertLayer, Qwen3Layer):
    pass


def build(weights: LayerWeights) -> Layer:
    return Qwen3ExpertLayer(weights) if weights.shape.stacks(weights.index) else Qwen3Layer(weights)
