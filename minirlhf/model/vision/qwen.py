"""The vision towers of Qwen2.5-VL and Qwen3-VL: one image's pixels in, an embedding for each cell out.

A cell is a square of patches, and becomes one token. Patches are ordered by cell, so a merger only
has to join neighbouring rows. N patches, I cells, K DeepStack outputs.
"""

from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from minirlhf.data.image_tokens import ImageToken, grid_of
from minirlhf.kernels.rowwise import rope
from minirlhf.model.vision.tower import Tower, normalised
from minirlhf.plan.architecture_vision import QwenVision


def patches(image: ImageToken) -> Tensor:
    """The resized and normalised pixels: fp32 [N, 3, patch, patch]."""
    rows, columns = grid_of(image)
    patch, merge = image.imaging.vision.patch, image.imaging.vision.merge
    pixels = normalised(image).view(rows, merge, patch, columns, merge, patch, 3)
    return pixels.permute(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, patch, patch)


class QwenTower(Tower):
    shape: QwenVision

    @torch.no_grad()
    def encode(self, image: ImageToken) -> Tensor:
        """[1 + K, I, the decoder's width]: the embeddings, then what DeepStack adds after each layer."""
        shape, pixels = self.shape, patches(image)
        rows, columns = grid_of(image)
        cells, windows = self._by_window(rows, columns)
        order = torch.arange(len(pixels)).view(rows * columns, -1)[cells].flatten()
        inner = order % shape.merge**2
        row = order // shape.merge**2 // columns * shape.merge + inner // shape.merge
        column = order // shape.merge**2 % columns * shape.merge + inner % shape.merge
        half = shape.width // shape.heads // 2
        frequencies = 1.0 / shape.rope_theta ** (torch.arange(0, half, 2).float() / half)
        angles = torch.cat([row[:, None] * frequencies, column[:, None] * frequencies], 1).to(self.device)
        cos, sin = angles.cos(), angles.sin()

        x = self._linear("patch_embed.proj", pixels.to(self.device, self.dtype).flatten(1)[order])
        if shape.table_side:
            x += self._position_table(rows * shape.merge, columns * shape.merge)[row, column]
        deepstack = {}
        for index in range(shape.depth):
            block, groups = f"blocks.{index}", windows if index in shape.windowed else [(1, len(x))]
            x += self._attention(f"{block}.attn", self._norm(f"{block}.norm1", x), cos, sin, groups)
            x += self._mlp(f"{block}.mlp", self._norm(f"{block}.norm2", x))
            if index in shape.deepstack:
                k = shape.deepstack.index(index)
                deepstack[index] = self._merger(f"deepstack_merger_list.{k}", x.view(len(cells), -1))
        outputs = [self._merger("merger", x), *(deepstack[index] for index in sorted(deepstack))]
        return torch.stack(outputs)[:, cells.argsort()]

    def _by_window(self, rows: int, columns: int) -> tuple[Tensor, list[tuple[int, int]]]:
        """The cells window by window, and how many windows in a row have how many patches.

        Windows of one size are neighbours, so they attend as one batch with no mask.
        """
        side = self.shape.window or max(rows, columns)
        strips = torch.arange(rows * columns).view(rows, columns).split(side)
        windows = sorted((window.flatten() for strip in strips for window in strip.split(side, 1)), key=len)
        groups = [(len([*alike]), size * self.shape.merge**2) for size, alike in groupby(windows, key=len)]
        return torch.cat(windows), groups

    def _position_table(self, height: int, width: int) -> Tensor:
        """[height, width, the tower's width]"""
        side = self.shape.table_side
        table = self.tensors["pos_embed.weight"].float().view(1, side, side, -1).permute(0, 3, 1, 2)
        resized = F.interpolate(table, (height, width), mode="bilinear", align_corners=True)
        return resized[0].permute(1, 2, 0).to(self.dtype)

    def _attention(
        self, name: str, x: Tensor, cos: Tensor, sin: Tensor, groups: list[tuple[int, int]]
    ) -> Tensor:
        q, k, v = self._linear(f"{name}.qkv", x).view(len(x), 3, self.shape.heads, -1).unbind(1)
        lengths, outputs = [count * size for count, size in groups], []
        for group, *parts in zip(groups, *(each.split(lengths) for each in (*rope(q, k, cos, sin), v))):
            q, k, v = (part.unflatten(0, group).transpose(1, 2) for part in parts)  # [windows, H, size, D]
            outputs.append(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(0, 1))
        return self._linear(f"{name}.proj", torch.cat(outputs).flatten(1))

    def _mlp(self, name: str, x: Tensor) -> Tensor:
        if self.shape.qwen3:
            inner = F.gelu(self._linear(f"{name}.linear_fc1", x), approximate="tanh")
            return self._linear(f"{name}.linear_fc2", inner)
        gate = F.silu(self._linear(f"{name}.gate_proj", x), inplace=True)
        return self._linear(f"{name}.down_proj", gate.mul_(self._linear(f"{name}.up_proj", x)))

    def _merger(self, name: str, x: Tensor) -> Tensor:
        """The norm is over x's rows as they come: patches, or DeepStack's whole cells."""
        norm, first, second = (f"{name}.{part}" for part in self.shape.merger_parts)
        joined = self._norm(norm, x).view(-1, self.shape.width * self.shape.merge**2)
        return self._linear(second, F.gelu(self._linear(first, joined)))
