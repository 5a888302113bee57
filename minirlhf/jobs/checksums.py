"""Checksums of a job's rows, by which a run knows them again."""

import hashlib
import json
from collections.abc import Iterable, Sequence

from minirlhf.data.images import with_digests
from minirlhf.data.row import Row


def rows_checksum(rows: Sequence[Row]) -> str:
    """Returns what a run's identity says of its training rows."""
    return f"{len(rows)} training rows, checksum {fingerprint_rows(rows)[:12]}"


def fingerprint_rows(rows: Iterable[Row]) -> str:
    """Of the rows' content, so that the same rows in another file or encoding count as the same.

    Not of their ids: some chat templates hold today's date.
    """
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps(with_digests(row.as_read or row), sort_keys=True, default=_stable).encode())
    return digest.hexdigest()


def _stable(value: object) -> str:
    """An object's default text holds its address, which differs from run to run."""
    return type(value).__name__ if " at 0x" in str(value) else str(value)
