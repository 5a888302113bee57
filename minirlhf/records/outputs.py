"""The files that a command writes for its user. It replaces only what it wrote itself, and that whole.

A hidden ledger in each folder lists the checksum of what was written there, by which command and under which
name. So a file that was edited since, or that another command wrote, counts as the user's.
"""

import hashlib
import json
import os
import secrets
import shutil
import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from minirlhf.errors import UserError
from minirlhf.files import AnyPath, file_digest, is_stream, remove_leftovers, staged_file
from minirlhf.records.folder import LOCK, is_live, locked

LEDGER, LEDGER_VERSION = ".minirlhf-outputs", 1


def check_outputs(command: str, paths: Iterable[Path], inputs: Iterable[AnyPath | None] = ()) -> None:
    """Raises unless the command may write these files. Call it before the work begins."""
    read = [os.path.expanduser(path) for path in inputs if path]
    for path in paths:
        if path.is_dir():
            raise UserError(f"{path} is a folder. Name a file for the output.")
        if is_stream(path):
            continue
        parent = next(parent for parent in path.resolve().parents if parent.exists())
        if not (parent.is_dir() and os.access(parent, os.W_OK)):
            raise UserError(f"cannot write inside {parent}. Choose another folder for the output.")
        if not path.exists():
            continue
        if any(os.path.exists(other) and path.samefile(other) for other in read):
            raise UserError(f"{path} is one of the files that are read. Choose another output.")
        if path.stat().st_size and not _has_written(command, path.resolve()):
            raise UserError(
                f"{path} exists, and is not as `minirlhf {command}` wrote it, so it is not replaced. "
                "Remove it, or choose another output."
            )


def write_outputs(command: str, files: Mapping[Path, str | bytes]) -> None:
    """Writes the files. None takes its place until all are on the disk."""
    check_outputs(command, files)
    with ExitStack() as stack:
        for path, data in files.items():
            content = data.encode() if isinstance(data, str) else data
            stack.enter_context(staged_file(path, content))
            if not is_stream(path):
                with open(path.resolve().with_name(LEDGER), "ab") as ledger:  # commands may run side by side
                    ledger.write(_entry(command, path.resolve(), hashlib.sha256(content).hexdigest()))
    for path in files:
        remove_leftovers(path)
        if journal := journal_path(path):
            journal.unlink(missing_ok=True)


def journal_path(output: Path) -> Path | None:
    """Returns the hidden file that keeps finished completions until `output` is written. A pipe has none."""
    return None if is_stream(output) else output.absolute().with_name(f".{output.name}.unfinished")


@contextmanager
def staging_folder(output: Path) -> Iterator[Path]:
    """Yields an empty folder beside `output`, in which to build what is too large to hold in memory.

    Whatever has not been renamed out of it goes when the block ends, by an error or a signal too. What a
    kill leaves is removed by the next call, so enter it before looking for free space.
    """
    stem = f"{output.name[:50]}.partial-"
    for leftover in output.parent.glob(f"*.partial-{'[0-9a-f]' * 8}"):
        is_ours = leftover.name.startswith(stem) or (leftover / LOCK).exists()
        if is_ours and not is_live(leftover):
            shutil.rmtree(leftover, ignore_errors=True)
    holder = output.with_name(stem + secrets.token_hex(4))
    is_main_thread = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
            if is_main_thread and signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.SIG_DFL)
                signal.signal(number, lambda number, _: sys.exit(128 + number))
        stack.callback(shutil.rmtree, holder, ignore_errors=True)
        stack.enter_context(locked(holder))
        (holder / "files").mkdir()
        yield holder / "files"


def _has_written(command: str, path: Path) -> bool:
    ledger = path.with_name(LEDGER)
    return ledger.is_file() and _entry(command, path, file_digest(path)) in ledger.read_bytes()


def _entry(command: str, path: Path, digest: str) -> bytes:
    entry = {"format_version": LEDGER_VERSION, "command": command, "name": path.name, "sha256": digest}
    return json.dumps(entry).encode() + b"\n"
