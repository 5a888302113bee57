"""Takes frames from a capture's video."""

import io
import json
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from minirlhf.errors import UserError, require
from minirlhf.files import file_digest, write_atomically
from minirlhf.gui.image_files import cache_folder, store

Frame = tuple[float, Path]  # its time, and its file


def frames_before(video: Path, times: Sequence[float]) -> list[Frame | None]:
    """For each time, the last frame at or before it. A video is decoded once, not once a run."""
    index = cache_folder() / f"{file_digest(video)}.frames.json"
    known: dict[str, Any] = {}
    with suppress(OSError, ValueError, TypeError):  # absent or damaged
        saved = dict(json.loads(index.read_bytes()))
        known = {
            time: frame for time, frame in saved.items() if not frame or _is_whole(index.parent / frame[1])
        }
    if wanted := sorted({time for time in times if repr(time) not in known}):
        for time, frame in zip(wanted, _decode(video, wanted)):
            known[repr(time)] = frame and (frame[0], frame[1].name)
        write_atomically(index, json.dumps(known))
    found = [known[repr(time)] for time in times]
    return [(frame[0], index.parent / frame[1]) if frame else None for frame in found]


def _is_whole(path: Path) -> bool:
    return path.is_file() and file_digest(path) == path.stem


def _decode(video: Path, times: list[float]) -> list[Frame | None]:
    """In one pass, which holds two frames at a time. `times` ascend."""
    if not video.stat().st_size:
        raise UserError(f"{video} is not a readable video: it is empty. Copy or record it again.")
    av = require("av", "gui", f"Reading {video}")
    found: list[Frame | None] = []
    shown = None

    def take(total: int) -> None:
        if count := total - len(found):
            found.extend([None if shown is None else (shown.time, store(_png(shown)))] * count)

    try:
        # As a file object of a fixed format, so that its name or content cannot point FFmpeg elsewhere.
        with open(video, "rb") as file, av.open(file, format="mp4") as container:
            for frame in container.decode(video=0):
                if frame.time is not None:
                    take(max(len(found), bisect_left(times, frame.time)))
                    shown = frame
            take(len(times))
    except (av.FFmpegError, IndexError) as error:  # IndexError: it has no video stream
        cause = getattr(error, "strerror", None) or "it holds no pictures"
        raise UserError(f"{video} is not a readable video: {cause}. Copy or record it again.") from None
    return found


def _png(frame: Any) -> bytes:
    content = io.BytesIO()
    frame.to_image().save(content, "PNG", compress_level=1)
    return content.getvalue()
