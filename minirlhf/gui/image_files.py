"""Screenshots as files: checking them, and keeping those that come without a file in the user's cache."""

import hashlib
import os
import re
import warnings
from pathlib import Path

from minirlhf.errors import UserError, require
from minirlhf.files import write_atomically

Size = tuple[int, int]  # width and height, in pixels

_ORIENTATION = 0x0112  # EXIF's tag
_SUFFIXES = {b"\x89PNG": ".png", b"\xff\xd8": ".jpg", b"RIFF": ".webp"}


def _cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def cache_folder() -> Path:
    return (_cache_home() / "minirlhf" / "screenshots").resolve()


def store(data: bytes, folder: Path | None = None) -> Path:
    """A file with this content, named after it: written once, however many runs and steps use it."""
    suffix = next((suffix for start, suffix in _SUFFIXES.items() if data.startswith(start)), ".img")
    path = (folder or cache_folder()) / (hashlib.sha256(data).hexdigest() + suffix)
    try:
        if not path.is_file() or path.read_bytes() != data:
            write_atomically(path, data)
    except OSError as error:
        remedy = "" if folder else " Set XDG_CACHE_HOME to a folder that you can write to."
        raise OSError(error.errno, f"{error.strerror}.{remedy}", str(path.parent)) from error
    return path


def is_stored(path: Path) -> bool:
    return re.fullmatch("[0-9a-f]{64}", path.stem) is not None


class ImageChecker:
    """Reads each file through once, and keeps only its size."""

    def __init__(self) -> None:
        self._pillow = require("PIL.Image", "gui", "Reading screenshots")
        self._sizes: dict[Path, Size] = {}

    def size(self, path: Path) -> Size:
        if path not in self._sizes:
            self._sizes[path] = self._check(path)
        return self._sizes[path]

    def _check(self, path: Path) -> Size:
        if not os.path.isfile(path):
            raise UserError(f"the screenshot {path} does not exist. Copy it there, or correct its path.")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", self._pillow.DecompressionBombWarning)
                with self._pillow.open(path) as image:
                    size = image.size
                    if image.format == "PNG":
                        image.verify()  # its checksums find damage without the cost of decoding
                    else:
                        if image.getexif().get(_ORIENTATION) in (5, 6, 7, 8):  # the model sees it upright
                            size = size[::-1]
                        image.draft(None, (1, 1))
                        image.load()
        except Exception as error:  # Pillow's decoders raise many kinds
            unknown = isinstance(error, self._pillow.UnidentifiedImageError)
            cause = "it is not an image" if unknown else getattr(error, "strerror", None) or error
            name = "the embedded screenshot" if path.parent == cache_folder() else path
            raise UserError(f"{name} is broken: {str(cause).rstrip('.')}. Copy or record it again.") from None
        return size
