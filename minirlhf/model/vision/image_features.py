"""What the frozen tower makes of each image, computed once and kept in a temporary file.

The tower is in memory only while it works, which is before the decoder loads. The file has no name,
so it goes with the process however that ends.
"""

import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from minirlhf.data.image_tokens import ImageToken, Place, grid_of, images_in
from minirlhf.errors import UserError, notice
from minirlhf.model.vision.qwen import QwenTower
from minirlhf.model.vision.siglip import SiglipTower
from minirlhf.model.weights import Weights
from minirlhf.plan.architecture_vision import QwenVision, SiglipVision, Vision
from minirlhf.plan.memory import size_text

Spread = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]  # `map`, or a process group's
TOWERS: dict[type[Vision], Any] = {QwenVision: QwenTower, SiglipVision: SiglipTower}
_REMEDY = "Set TMPDIR to a folder on a larger disk, or lower max_pixels."


class Seen(NamedTuple):
    """The images in a pass."""

    at: Tensor  # [I], their tokens' indices
    features: Tensor  # [1 + K, I, width]: their embeddings, then what is added after each of K layers


class ImageFeatures:
    def __init__(self, weights: Weights, shape: Vision, device: torch.device, dtype: torch.dtype) -> None:
        self.weights, self.shape, self.device, self.dtype = weights, shape, device, dtype
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.offsets: dict[int, int] = {}
        self.keeps_tower = False  # for a model that stays loaded, to answer one prompt after another
        self.tower: QwenTower | SiglipTower | None = None

    def add(
        self,
        sequences: Iterable[Sequence[int]],
        poll: Callable[[], None] = lambda: None,
        spread: Spread = map,
    ) -> None:
        """Encode the images in these ids that are new."""
        if not (new := [image for image in images_in(sequences) if image not in self.offsets]):
            return
        folder, size = tempfile.gettempdir(), sum(map(self._bytes, new))
        size *= int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # each process keeps a whole file
        if 0 < (free := shutil.disk_usage(folder).free) < size:  # some network mounts report 0
            raise UserError(
                f"the features of {len(new):,} images take {size_text(size)}, but {folder} has "
                f"{size_text(free)} free. {_REMEDY}"
            )
        if not self.keeps_tower:
            pictures = len({image.picture.digest for image in new})
            notice(f"images: {pictures:,} to encode, once each, into {size_text(size)} in {folder}")
        # The tower's last blocks can outgrow fp16.
        dtype = torch.float32 if self.dtype == torch.float16 else self.dtype
        tower = self.tower or TOWERS[type(self.shape)](self.weights, self.shape, self.device, dtype)
        if self.keeps_tower:
            self.tower = tower

        def encode(image: ImageToken) -> bytes:
            poll()
            features = tower.encode(image).to(self.dtype)
            if not features.isfinite().all():
                raise UserError(
                    f"{image.picture.where}: the vision tower's output is not finite. "
                    "Check the model's weights, or set bf16: false."
                )
            return features.contiguous().cpu().view(torch.uint8).numpy().tobytes()

        for image, content in zip(tqdm(new, "images", leave=False, disable=None), spread(encode, new)):
            try:
                offset = self.file.seek(0, 2)
                self.file.write(content)
                self.file.flush()
            except OSError as error:
                raise UserError(
                    f"cannot keep image features in {folder}: {error.strerror}. {_REMEDY}"
                ) from None
            self.offsets[image] = offset

    def forget(self) -> None:
        """Drops every image's features, and gives back their room on the disk."""
        self.offsets.clear()
        self.file.truncate(0)

    def __getitem__(self, image: int) -> Tensor:
        """[1 + K, cells, width], on the CPU."""
        content = torch.empty(self._bytes(image), dtype=torch.uint8)
        self.file.seek(self.offsets[image])
        self.file.readinto(content.numpy().data)
        return content.view(self.dtype).view(1 + len(self.shape.deepstack), -1, self.shape.out_width)

    def seen(self, tokens: Sequence[int], places: Sequence[Place]) -> Seen | None:
        """A pass may start or end within an image, so a token's place says which cell it is."""
        if not (at := [index for index, token in enumerate(tokens) if token < 0]):
            return None
        features = []
        for image, indices in groupby(at, key=tokens.__getitem__):
            columns, mine = grid_of(image)[1], (places[index] for index in indices)
            cells = [(row - time) * columns + column - time for time, row, column in mine]
            features.append(self[image][:, cells])
        return Seen(torch.tensor(at, device=self.device), torch.cat(features, 1).to(self.device))

    def _bytes(self, image: int) -> int:
        return math.prod(grid_of(image)) * self.shape.token_values * self.dtype.itemsize
