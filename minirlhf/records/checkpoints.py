"""`checkpoint-N` folders. One appears by a rename once all of it is on disk. Nothing in it is pickled."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from minirlhf.errors import UserError, warn
from minirlhf.files import file_digest, naming
from minirlhf.records.migration import migrated

FORMAT_VERSION = 3
MANIFEST, STATE, OPTIMIZER = "manifest.json", "state.json", "optimizer.safetensors"
Content = bytes | Iterator[bytes | memoryview]  # whole, or in pieces
Files = Iterable[tuple[str, Content]]


def checkpoints(folder: Path) -> list[Path]:
    """Returns the folder's checkpoints, oldest first."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.partition("-")[2]))


def write_folder(target: Path, files: Files) -> None:
    """Writes the files and a manifest of their checksums. A failure leaves nothing behind."""
    partial = target.with_name(f".partial-{target.name}")
    try:
        with naming(target):
            partial.mkdir()
            digests = {name: _write(partial / name, content) for name, content in files}
            manifest = {"format_version": FORMAT_VERSION, "sha256": digests}
            _write(partial / MANIFEST, json.dumps(manifest, indent=2).encode())
            _sync(partial)
            partial.rename(target)
            _sync(target.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def try_writing(folder: Path, files: Files) -> None:
    """Writes a checkpoint and removes it again, to learn early whether this disk can take one."""
    trial = folder / ".partial-trial"  # a name that `sweep` removes after a kill
    with naming(f"a trial checkpoint in {folder}"):
        write_folder(trial, files)
    shutil.rmtree(trial, ignore_errors=True)


def prune(folder: Path, keep: int | None) -> None:
    """Removes all but the latest `keep` checkpoints. None keeps all."""
    if keep is None:
        return
    for path in checkpoints(folder)[:-keep]:
        hidden = path.rename(path.with_name(f".partial-{path.name}"))  # so none is ever seen half removed
        shutil.rmtree(hidden, ignore_errors=True)


def sweep(folder: Path) -> None:
    """Removes what a killed run left half written."""
    for path in folder.glob(".partial-*"):
        shutil.rmtree(path, ignore_errors=True)
    for path in (*folder.glob(".*.????????.tmp"), *folder.glob("best/.*.????????.tmp")):
        path.unlink()


def latest_whole(folder: Path) -> Path | None:
    """Returns the latest checkpoint whose checksums match. Damaged ones after it are set aside."""
    damaged: dict[Path, str] = {}
    for path in reversed(checkpoints(folder)):
        if fault := fault_of(path):
            damaged[path] = fault
            continue
        for other, fault in damaged.items():
            aside = set_aside(other)
            warn(f"{other} is damaged ({fault}); falling back to {path.name}. It is kept as {aside.name}.")
        return path
    if damaged:
        path, fault = next(iter(damaged.items()))
        raise UserError(
            f"{path} is damaged ({fault}), and no checkpoint before it is whole. Restore it from a copy, "
            "or start again by removing it or choosing another output_dir."
        )
    return None


def set_aside(damaged: Path) -> Path:
    """Renames a damaged file or folder, which is its owner's to delete, and returns its new path."""
    aside = damaged
    while aside.exists():
        aside = aside.with_name(f"damaged-{aside.name}")
    return damaged.rename(aside)


def read_state(checkpoint: Path) -> dict[str, Any]:
    """Returns what state.json holds, in today's format."""
    return migrated(json.loads((checkpoint / STATE).read_bytes()))


def fault_of(checkpoint: Path) -> str | None:
    """Returns what is wrong with a checkpoint, or None if it is whole."""
    try:
        manifest = json.loads((checkpoint / MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise UserError(f"{checkpoint} was written by a newer minirlhf. Upgrade to resume from it.")
        for name in dict.fromkeys([STATE, OPTIMIZER, *manifest["sha256"]]):
            if Path(name).name != name or file_digest(checkpoint / name) != manifest["sha256"][name]:
                return f"{name} does not match its checksum"
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except (ValueError, KeyError, TypeError):
        return f"{MANIFEST} cannot be read"
    return None


def _write(path: Path, content: Content) -> str:
    """Writes a file through to the disk, and returns its checksum."""
    digest = hashlib.sha256()
    with open(path, "xb") as file:
        for piece in [content] if isinstance(content, bytes) else content:
            file.write(piece)
            digest.update(piece)
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        pass  # some network mounts cannot sync a folder
    finally:
        os.close(descriptor)
