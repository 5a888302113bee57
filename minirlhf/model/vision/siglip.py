"""SmolVLM's tower: SigLIP (Zhai et al., 2023) on one tile, then a pixel shuffle into the decoder's width.

The shuffle joins each square cell of patches into one token. N patches, I cells.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from minirlhf.data.image_tokens import ImageToken
from minirlhf.model.vision.tower import Tower, normalised
from minirlhf.plan.architecture_vision import SiglipVision


class SiglipTower(Tower):
    shape: SiglipVision

    @torch.no_grad()
    def encode(self, tile: ImageToken) -> Tensor:
        """Returns the tile's embeddings, [1, I, the decoder's width]."""
        shape = self.shape
        side = shape.tile // shape.patch
        pixels = normalised(tile).to(self.device, self.dtype)
        patches = pixels.view(side, shape.patch, side, shape.patch, 3).permute(0, 2, 4, 1, 3)
        x = self._linear("embeddings.patch_embedding", patches.reshape(side * side, -1))  # [N, width]
        x += self.tensors["embeddings.position_embedding.weight"]
        for block in (f"encoder.layers.{index}" for index in range(shape.depth)):
            x += self._attention(f"{block}.self_attn", self._norm(f"{block}.layer_norm1", x))
            inner = self._linear(f"{block}.mlp.fc1", self._norm(f"{block}.layer_norm2", x))
            x += self._linear(f"{block}.mlp.fc2", F.gelu(inner, approximate="tanh"))
        x = self._norm("post_layernorm", x)
        cells = x.view(side // shape.merge, shape.merge, side // shape.merge, -1).transpose(1, 2)
        return self._linear("modality_projection.proj", cells.reshape(1, shape.tile_tokens, -1))

    def _attention(self, name: str, x: Tensor) -> Tensor:
        q, k, v = (
            self._linear(f"{name}.{part}_proj", x).view(1, len(x), self.shape.heads, -1).transpose(1, 2)
            for part in "qkv"
        )
        mixed = F.scaled_dot_product_attention(q, k, v)  # [1, H, N, D]
        return self._linear(f"{name}.out_proj", mixed[0].transpose(0, 1).flatten(1))
