"""Data that refers to images, rewritten so that it finds them on another machine.

A path may be absolute, or lead out of the data's folder, so copying that folder would not do.
"""

import functools
import json
import posixpath
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from minirlhf.data.images import image_columns, pictures
from minirlhf.data.rows import Row
from minirlhf.errors import UserError

Send = Callable[[Path], str]  # takes a file along, and returns its place in the job's folder


def portable_episodes(name: str, mask: Sequence[str], place: str, send: Send) -> bytes:
    """The Parquet file to put at `place`. A capture's frames go along, but not its video or raw events."""
    from minirlhf.gui.export import as_parquet
    from minirlhf.gui.load import load_episodes

    episodes = load_episodes(name, mask)
    return as_parquet(
        episodes, lambda screenshot: posixpath.relpath(send(screenshot), posixpath.dirname(place))
    )


def portable_rows(rows: Sequence[Row], place: str, send: Send) -> bytes | None:
    """The JSON Lines file to put at `place`, or None if the rows name no image file."""
    if not any(isinstance(picture.source, Path) for row in rows for picture in pictures(row)):
        return None

    def line(row: Row) -> str:
        values, sources = dict(row), [picture.source for picture in pictures(row)]
        if sources:
            folder, column = posixpath.dirname(place), image_columns(row)[0]
            paths = [posixpath.relpath(send(s), folder) if isinstance(s, Path) else s for s in sources]
            values[column] = paths[0] if len(paths) == 1 and not isinstance(row[column], list) else paths
        return json.dumps(values, default=functools.partial(_refuse, row)) + "\n"

    return "".join(map(line, rows)).encode()


def _refuse(row: Row, value: object) -> NoReturn:
    raise UserError(
        f"{row.where}: rows that name image files are sent as JSON, which cannot hold a value of type "
        f"{type(value).__name__}. Make that column text, or put every image's bytes into the Parquet file."
    )
