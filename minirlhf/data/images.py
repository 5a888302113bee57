"""A row's images: where they are, what tells one from another, and their pixels. Only those need Pillow."""

import ast
import hashlib
import io
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minirlhf.data.cells import is_blank
from minirlhf.data.row import Row
from minirlhf.errors import UserError, require

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff")
_MAY_BE_TURNED = re.compile(rb"eXIf|type exif|adobe\.xmp")  # a PNG's chunks that can hold an orientation


@dataclass(frozen=True)
class Picture:
    source: Any = field(repr=False)  # a Path, a file's bytes or a PIL image
    digest: str  # of its content, so a copy or a moved file is the same picture
    where: str

    def size(self) -> tuple[int, int]:
        """Its upright height and width. A broken file is found here."""
        if not _is_pil(self.source):
            data = self._bytes()
            with self._opened(data) as image:
                if image.format == "PNG" and not _MAY_BE_TURNED.search(data):
                    image.verify()  # its checksums spare decoding it
                    return image.height, image.width
        upright = self.rgb()
        return upright.height, upright.width

    def rgb(self) -> Any:
        """As a PIL image: turned as its EXIF says, and on white where it is transparent."""
        with self._opened(self.source if _is_pil(self.source) else self._bytes()) as image:
            from PIL import Image, ImageOps

            image = ImageOps.exif_transpose(image)
            if "A" in image.getbands() or image.info.get("transparency") is not None:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")

    def _bytes(self) -> bytes:
        if isinstance(self.source, bytes):
            return self.source
        data = _read(self.source, self.where)
        if hashlib.sha256(data).hexdigest() != self.digest:
            raise UserError(
                f"{self.where}: {self.source} changed while it was in use. Run the command again."
            )
        return data

    @contextmanager
    def _opened(self, content: Any) -> Iterator[Any]:
        pillow = require("PIL.Image", "vision", "Reading images")
        try:
            yield content if _is_pil(content) else pillow.open(io.BytesIO(content))
        except MemoryError:
            raise
        except Exception as error:  # each of Pillow's decoders fails in its own way
            name = self.source if isinstance(self.source, Path) else "it"
            cause = "no known format" if isinstance(error, pillow.UnidentifiedImageError) else error
            raise UserError(
                f"{self.where}: {name} is not a readable image ({cause}). Replace it, or remove the row."
            ) from None


def image_columns(row: Row) -> list[str]:
    """The columns that hold this row's images. Text in `image` that names none is an ordinary column."""
    found = []
    for name, value in row.items():
        if name.lower() in ("image", "images") and not _is_empty(value):
            ordinary = name.lower() == "image" and isinstance(value, str | int | float)
            has_suffix = ordinary and str(value).strip().lower().endswith(SUFFIXES)
            if not ordinary or has_suffix or os.path.isfile(_path(value, row)):
                found.append(name)
    return found


def pictures(row: Row) -> tuple[Picture, ...]:
    """In order. Each file is read for its checksum, once for the row."""
    if row.pictures is None:
        columns = image_columns(row)
        if columns[1:]:
            raise UserError(f"{row.where} has both '{columns[0]}' and '{columns[1]}'. Keep one of them.")
        listed = _as_list(row[columns[0]]) if columns else []
        numbered = enumerate(listed, 1)
        row.pictures = tuple(_picture(item, row, f"{row.where}, image {n}") for n, item in numbered)
    return row.pictures


def with_digests(row: Row) -> dict[str, Any]:
    """The row with checksums in place of its images: equal wherever the files lie."""
    if not pictures(row):
        return row
    return {**row, image_columns(row)[0]: [picture.digest for picture in pictures(row)]}


def with_full_paths(row: Row, column: str) -> Any:
    """A column's value for a user's function, which could not tell where a relative path starts."""
    value = row.get(column)
    if not row.pictures or column.lower() != image_columns(row)[0].lower():
        return value
    given = _as_list(value)
    found = [str(new.source) if isinstance(old, str) else old for old, new in zip(given, row.pictures)]
    return found[0] if given[0] is value else found


def _is_empty(value: Any) -> bool:
    return value.strip() in ("", "[]") if isinstance(value, str) else is_blank(value)


def _is_pil(value: Any) -> bool:
    return hasattr(value, "getbands")


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, str) and re.fullmatch(r"\s*\[.*\]\s*", value):  # a table's cell
        with suppress(ValueError, SyntaxError, RecursionError):
            value = ast.literal_eval(value.strip())
    if getattr(value, "ndim", None) == 1:  # pandas' list
        value = value.tolist()
    return list(value) if isinstance(value, list | tuple) else [value]


def _path(name: Any, row: Row) -> str:
    """As written, or else without a cell's padding and Windows' backslashes."""
    spellings = (str(name), str(name).strip().replace("\\", "/"))
    paths = [os.path.join(row.folder, os.path.expanduser(each.removeprefix("file://"))) for each in spellings]
    return next(filter(os.path.exists, paths), paths[0])


def _picture(value: Any, row: Row, where: str) -> Picture:
    if isinstance(value, Mapping) and (value.get("bytes") or value.get("path")):  # as `datasets` stores one
        value = value.get("bytes") or value["path"]
    if isinstance(value, str) and re.match(r"https?://|data:", value):
        raise UserError(
            f"{where}: {value[:60]!r} is not fetched. Save the image as a file, and give its path."
        )
    if isinstance(value, str | os.PathLike):
        value = Path(_path(value, row)).absolute()
        content = _read(value, where)
    elif isinstance(value, bytes | bytearray):
        value = content = bytes(value)
    elif _is_pil(value):
        upright = Picture(value, "", where).rgb()
        content = repr(upright.size).encode() + upright.tobytes()
    else:
        raise UserError(
            f"{where}: expected a file's path, its bytes or a PIL image, but found {value!r:.60}. "
            "If this column holds no images, rename it."
        )
    return Picture(value, hashlib.sha256(content).hexdigest(), where)


def _read(path: Path, where: str) -> bytes:
    try:
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise UserError(
            f"{where}: cannot read {path}: {getattr(error, 'strerror', error)}. Correct the path; "
            "a relative one starts at the data file's folder. To train on text alone, rename the column."
        ) from None
