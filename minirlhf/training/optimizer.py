"""AdamW (Loshchilov and Hutter, 2019) on the adapter's flat fp32 vector, with clipping and the schedule."""

import json
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from minirlhf.config import TrainConfig
from minirlhf.model.lora import TrainedAdapter


def learning_rate(config: TrainConfig, step: int, total_steps: int) -> float:
    """For the step after `step` finished ones. As in transformers, a warm-up starts at 0."""
    warm_up = config.warmup_steps or math.ceil(config.warmup_ratio * total_steps)
    if config.lr_scheduler_type == "constant":
        return config.learning_rate
    if step < warm_up:
        return config.learning_rate * step / warm_up
    progress = (step - warm_up) / max(1, total_steps - warm_up)
    shares = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return config.learning_rate * shares.get(config.lr_scheduler_type, 1.0)


class AdamW:
    def __init__(self, adapter: TrainedAdapter, config: TrainConfig) -> None:
        self.config, self.gradient = config, adapter.gradient
        self.tensors: dict[str, Tensor] = {  # what a checkpoint holds
            "parameters": adapter.parameters,
            "mean": torch.zeros_like(adapter.parameters),
            "mean_square": torch.zeros_like(adapter.parameters),
            "updates": torch.zeros((), dtype=torch.long),
        }

    def gradient_norm(self) -> float:
        pieces = self.gradient.split(2**20)  # `norm` loses digits on a long CPU vector
        return math.sqrt(torch.stack([piece.square().sum() for piece in pieces]).sum().item())

    def update(self, rate: float, norm: float) -> None:
        config, gradient = self.config, self.gradient
        parameters, mean, mean_square, updates = self.tensors.values()
        spread = torch.empty_like(mean)  # first: running out of memory halfway would tear the state
        if 0 < config.max_grad_norm < norm + 1e-6:
            gradient *= config.max_grad_norm / (norm + 1e-6)
        count = int(updates.add_(1))
        mean.lerp_(gradient, 1 - config.adam_beta1)
        mean_square.mul_(config.adam_beta2).addcmul_(gradient, gradient, value=1 - config.adam_beta2)
        torch.sqrt(mean_square, out=spread)
        spread.div_(math.sqrt(1 - config.adam_beta2**count)).add_(config.adam_epsilon)
        parameters.mul_(1 - rate * config.weight_decay)
        parameters.addcdiv_(mean, spread, value=-rate / (1 - config.adam_beta1**count))

    def as_safetensors(self) -> Iterator[bytes | memoryview]:
        """The file in pieces. The library's `save` would hold two copies, for which no plan has room."""
        tensors = sorted(self.tensors.items(), key=lambda item: -item[1].itemsize)  # keeps each aligned
        header, end = {}, 0
        for name, tensor in tensors:
            start, end = end, end + tensor.nbytes
            dtype = {torch.float32: "F32", torch.int64: "I64"}[tensor.dtype]
            header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        yield len(text).to_bytes(8, "little") + text
        for _, tensor in tensors:
            yield from (piece.cpu().numpy().data for piece in tensor.flatten().split(2**22))
