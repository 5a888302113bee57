"""What the vision towers share: an image's pixels as they take them, and their weights by name."""

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor

from minirlhf.data.image_tokens import ImageToken
from minirlhf.model.weights import Weights
from minirlhf.plan.architecture_vision import Vision


def normalised(image: ImageToken) -> Tensor:
    """Returns the resized image, or its tile, as fp32 [height, width, 3]."""
    imaging = image.imaging
    pixels = torch.from_numpy(numpy.array(imaging.resized(image))).float()
    return pixels.div_(255).sub_(torch.tensor(imaging.image_mean)).div_(torch.tensor(imaging.image_std))


class Tower:
    def __init__(self, weights: Weights, shape: Vision, device: torch.device, dtype: torch.dtype) -> None:
        self.shape, self.device, self.dtype = shape, device, dtype
        self.tensors = {}
        for name in shape.tensors():
            tensor = weights[name]
            if name.endswith("patch_embed.proj.weight"):  # a still's frames are alike: add their weights
                tensor = tensor.float().sum(2)
            self.tensors[name.removeprefix("visual.")] = tensor.to(device, dtype, copy=True)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self.tensors[f"{name}.weight"].flatten(1), self.tensors.get(f"{name}.bias"))

    def _norm(self, name: str, x: Tensor) -> Tensor:
        """LayerNorm where there is a bias, and else RMSNorm."""
        weight, bias = self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias")
        if bias is not None:
            return F.layer_norm(x, weight.shape, weight, bias, self.shape.norm_eps)
        return F.rms_norm(x.float(), weight.shape, eps=self.shape.norm_eps).to(x.dtype).mul_(weight)
