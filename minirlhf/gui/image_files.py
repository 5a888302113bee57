"""Screenshots as files: checking them, and keeping those that come without a file in the user's cache."""

import hashlib
import os
import re
from pathlib import Path

from minirlhf.data.images import Picture
from minirlhf.errors import UserError, require
from minirlhf.files import cache_home, write_atomically

_SUFFIXES = {b"\x89PNG": ".png", b"\xff\xd8": ".jpg", b"RIFF": ".webp"}


def cache_folder() -> Path:
    return (cache_home() / "screenshots").resolve()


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


def image_size(path: Path) -> tuple[int, int]:
    """Returns a screenshot's width and height, as the model will see it. A broken file is found here."""
    require("PIL.Image", "gui", "Reading screenshots")
    if not os.path.isfile(path):
        raise UserError(f"the screenshot {path} does not exist. Copy it there, or correct its path.")
    name = "the embedded screenshot" if path.parent == cache_folder() else str(path)
    height, width = Picture(path.read_bytes(), "", name).size()
    return width, height
