"""How each kind of tower wants its images: their size, and the tokens that stand for them in a prompt."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minirlhf.data.chat import Message
from minirlhf.data.image_tokens import ImageToken, Imaging, grid_of, marks, processor_settings, split_at_marks
from minirlhf.data.images import Picture
from minirlhf.errors import UserError
from minirlhf.plan.architecture_vision import QwenVision, SiglipVision, Vision
from minirlhf.plan.config_file import ConfigFile

CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
LANCZOS, BICUBIC = 1, 3  # Pillow's numbers
LONGEST_TILED_EDGE = 4096  # pixels, as in transformers
EDGE, WHOLE, SLOT = "<fake_token_around_image>", "<global-img>", "<image>"  # SmolVLM's tokens


@dataclass(frozen=True, kw_only=True)
class GridImaging(Imaging):
    """Qwen's: an image keeps its proportions, and is resized to whole cells within the pixel limits."""

    processor = "Qwen2VLImageProcessor"
    vision: QwenVision

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """Returns the rows and columns of cells that an image is resized to."""
        cell = self.vision.patch * self.vision.merge
        rows, columns = round(height / cell), round(width / cell)
        if rows * columns * cell**2 > self.max_pixels:
            scale = math.sqrt(height * width / self.max_pixels)
            return max(1, math.floor(height / scale / cell)), max(1, math.floor(width / scale / cell))
        if rows * columns * cell**2 < self.min_pixels:
            scale = math.sqrt(self.min_pixels / (height * width))
            return math.ceil(height * scale / cell), math.ceil(width * scale / cell)
        return rows, columns

    def tokens(self, picture: Picture, encode: Callable[[str], list[int]]) -> list[int]:
        cells = self.run(picture, *self.grid(*self.size(picture)))
        return [self.vision.start_id, *cells, self.vision.end_id]

    def resized(self, image: ImageToken) -> Any:
        rows, columns = grid_of(image)
        cell = self.vision.patch * self.vision.merge
        return image.picture.rgb().resize((columns * cell, rows * cell), self.resample)

    def processor_keys(self) -> dict[str, Any]:
        return super().processor_keys() | {
            "min_pixels": self.min_pixels,
            "max_pixels": self.max_pixels,
            "size": {"shortest_edge": self.min_pixels, "longest_edge": self.max_pixels},
            "patch_size": self.vision.patch,
            "merge_size": self.vision.merge,
            "temporal_patch_size": self.vision.frames,
        }


@dataclass(frozen=True, kw_only=True)
class TiledImaging(Imaging):
    """SmolVLM's: an image is stretched over square tiles, which are followed by all of it in one tile."""

    processor = "Idefics3ImageProcessor"
    vision: SiglipVision
    splits: bool  # without it there is only that last tile
    latest: dict[tuple[str, int], Any] = field(default_factory=dict, compare=False)  # see `_stretched`

    @property
    def longest_edge(self) -> int:
        """The pixels that an image's longer side gets: that of a square of whole tiles within max_pixels."""
        tile = self.vision.tile
        return max(1, min(math.isqrt(self.max_pixels), LONGEST_TILED_EDGE) // tile) * tile

    def scaled(self, picture: Picture) -> tuple[int, int]:
        """Returns an image's height and width at that edge, with the shorter side made even."""
        height, width = self.size(picture)
        edge, ratio = self.longest_edge, width / height
        shorter = int(edge / ratio) if width >= height else int(edge * ratio)
        shorter = max(1, shorter + shorter % 2)
        return (shorter, edge) if width >= height else (edge, shorter)

    def tiling(self, picture: Picture) -> tuple[int, int]:
        """Returns the rows and columns of tiles that an image is stretched over."""
        if not self.splits:
            return 1, 1
        height, width = self.scaled(picture)
        return math.ceil(height / self.vision.tile), math.ceil(width / self.vision.tile)

    def tokens(self, picture: Picture, encode: Callable[[str], list[int]]) -> list[int]:
        def tile(place: tuple[int, int] | None) -> list[int]:
            view = f"{self.longest_edge} {self.splits} {place}"
            return self.run(picture, 1, self.vision.tile_tokens, view, place)

        rows, columns = self.tiling(picture)
        ids: list[int] = []
        if rows * columns > 1:
            for row in range(rows):
                for column in range(columns):
                    ids += encode(f"{EDGE}<row_{row + 1}_col_{column + 1}>") + tile((row, column))
                ids += encode("\n\n" if row == rows - 1 else "\n")
        return ids + encode(EDGE + WHOLE) + tile(None) + encode(EDGE)

    def resized(self, image: ImageToken) -> Any:
        stretched, side = self._stretched(image.picture), self.vision.tile
        if image.tile is None:
            return stretched.resize((side, side), self.resample)
        top, left = (side * index for index in image.tile)
        return stretched.crop((left, top, left + side, top + side))

    def _stretched(self, picture: Picture) -> Any:
        """The latest is kept, since its tiles are asked for in turn."""
        key = picture.digest, self.longest_edge
        if key not in self.latest:
            (height, width), (rows, columns) = self.scaled(picture), self.tiling(picture)
            scaled = picture.rgb().resize((width, height), self.resample)  # in two steps, as it was trained
            self.latest.clear()
            side = self.vision.tile
            self.latest[key] = scaled.resize((columns * side, rows * side), self.resample)
        return self.latest[key]

    def as_turn(self, message: Message) -> Message:
        """Its templates take lists of parts, and space a turn differently if an image opens it."""
        parts: list[dict[str, str]] = []
        for piece in split_at_marks(message["content"] or ""):
            if isinstance(piece, int):
                parts += [{"type": "image"}, {"type": "text", "text": marks(piece, 1)}]
            elif piece:
                parts.append({"type": "text", "text": piece})
        return message | {"content": parts or [{"type": "text", "text": ""}]}

    def encode(self, text: str, pictures: Sequence[Picture], encode: Callable[[str], list[int]]) -> list[int]:
        for number in range(len(pictures)):  # the template has put its own placeholder before each mark
            text = text.replace(SLOT + marks(number, 1), marks(number, 1))
        return super().encode(text, pictures, encode)

    def processor_keys(self) -> dict[str, Any]:
        return super().processor_keys() | {
            "size": {"longest_edge": self.longest_edge},
            "max_image_size": {"longest_edge": self.vision.tile},
            "do_image_splitting": self.splits,
        }


def read_imaging(folders: Sequence[Path], vision: Vision) -> Imaging:
    """Reads the image processor's settings from the first folder that has them."""
    found = next(filter(None, map(processor_settings, folders)), None)
    if found is None:
        raise UserError(
            f"{folders[-1]} has no preprocessor_config.json, which says how images are resized. "
            "Copy it there from the model that this one was made from."
        )
    settings = ConfigFile(*found)
    _require(settings, do_resize=True, do_rescale=True, rescale_factor=1 / 255)
    if isinstance(vision, SiglipVision):
        return _read_tiled(settings, vision)
    assert isinstance(vision, QwenVision)
    return _read_grid(settings, vision)


def _read_grid(settings: ConfigFile, vision: QwenVision) -> GridImaging:
    _require(settings, patch_size=vision.patch, merge_size=vision.merge, temporal_patch_size=vision.frames)
    size = settings.with_values(size=settings.get("size", {})).part("size")
    return GridImaging(
        vision=vision,
        min_pixels=settings.count("min_pixels", size.get("shortest_edge", size.get("min_pixels", 3136))),
        max_pixels=settings.count("max_pixels", size.get("longest_edge", size.get("max_pixels", 1003520))),
        **_colours(settings, CLIP_MEAN, CLIP_STD, BICUBIC),
    )


def _read_tiled(settings: ConfigFile, vision: SiglipVision) -> TiledImaging:
    _require(settings, max_image_size={"longest_edge": vision.tile})
    edge = settings.part("size").count("longest_edge")
    settings.expect("longest_edge", edge % vision.tile == 0, f"a multiple of {vision.tile}")
    return TiledImaging(
        vision=vision,
        min_pixels=1,
        max_pixels=edge**2,
        splits=bool(settings.get("do_image_splitting", True)),
        **_colours(settings, (0.5,) * 3, (0.5,) * 3, LANCZOS),
    )


def _require(settings: ConfigFile, **fixed: Any) -> None:
    for key, wanted in fixed.items():
        value = settings.get(key, wanted)
        settings.expect(key, value == wanted, f"{wanted} for this model, but is {value!r}")


def _colours(
    settings: ConfigFile, mean: Sequence[float], std: Sequence[float], resample: int
) -> dict[str, Any]:
    """Returns the fields of `Imaging` for the filter and the normalisation, given their defaults."""
    found: dict[str, Any] = {"resample": settings.get("resample", resample)}
    settings.expect("resample", found["resample"] in range(6), "0 to 5")
    for key, usual, neutral in (("image_mean", mean, 0.0), ("image_std", std, 1.0)):
        value = settings.get(key, usual)
        is_three = isinstance(value, list | tuple) and len(value) == 3
        is_colour = is_three and all(type(number) in (int, float) for number in value)
        settings.expect(key, is_colour, f"three numbers, but is {value!r}")
        found[key] = tuple(value) if settings.get("do_normalize", True) else (neutral,) * 3
    return found
