"""Reads text and JSON as people really save them, and writes files whole or not at all."""

import glob
import gzip
import hashlib
import io
import json
import os
import re
import secrets
import sys
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from minirlhf.errors import UserError, suggest

MAX_FILE_BYTES = 8 << 30
MAX_DEPTH = 64
# Repetitive rows compress very well, so a small gzip file gets a generous floor.
GZIP_RATIO, GZIP_FLOOR = 200, 256 << 20

AnyPath = str | os.PathLike[str]

_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook. Unpack it, or save the sheet as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV UTF-8",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer, not the file itself. Run: git lfs pull",
}
_JSON_RULES = 'JSON has no comments and no trailing commas, and its text needs plain "double quotes".'
_SURROGATE = re.compile("[\ud800-\udfff]")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


def read_bytes(path: AnyPath, limit: int = MAX_FILE_BYTES) -> bytes:
    """A file's content, unpacked if it is gzip."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            too_big = os.fstat(file.fileno()).st_size > limit
            data = None if too_big else _read_up_to(file, limit)
    except FileNotFoundError:
        raise UserError(f"{path}: no such file.{suggest_neighbour(path)}") from None
    except IsADirectoryError:
        raise UserError(f"{path} is a folder. Name a file in it.") from None
    except (OSError, ValueError) as error:  # ValueError: a NUL in the name
        raise UserError(f"{path}: cannot read it: {getattr(error, 'strerror', error)}.") from None
    if data is None:
        raise UserError(f"{path} is over the limit of {limit:,} bytes. Is it the right file?")
    if not data.startswith(b"\x1f\x8b"):
        return data
    limit = min(limit, max(GZIP_FLOOR, GZIP_RATIO * len(data)))
    try:
        unpacked = _read_up_to(gzip.GzipFile(fileobj=io.BytesIO(data)), limit)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path}: the gzip data is damaged or cut off ({error}). Copy it again.") from None
    if unpacked is None:
        raise UserError(f"{path} unpacks to over {limit:,} bytes. If that is right, run gunzip on it first.")
    return unpacked


def _read_up_to(file: io.BufferedIOBase, limit: int) -> bytes | None:
    """In chunks, as a pipe or a gzip stream does not tell its size. None if it is over the limit."""
    buffer = io.BytesIO()
    while chunk := file.read(1 << 20):
        buffer.write(chunk)
        if buffer.tell() > limit:
            return None
    return buffer.getvalue()


def suggest_neighbour(path: AnyPath, only_folders: bool = False) -> str:
    """A sentence that names the likeliest match in a mistyped path's folder; empty if nothing is near."""
    others = Path(path).parent.glob("*")
    return suggest(Path(path).name, (other.name for other in others if other.is_dir() or not only_folders))


def decode_text(data: bytes, path: AnyPath) -> str:
    """UTF-8, UTF-16 or UTF-32 bytes as text, with no byte-order mark and plain newlines."""
    for start, kind in _NOT_TEXT.items():
        if data.startswith(start):
            raise UserError(f"{path} is {kind}.")
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise UserError(
            f"{path} line {line}: byte 0x{error.object[error.start]:02x} is not valid "
            f"{error.encoding.upper()}. Save the file as UTF-8 (in Excel, 'CSV UTF-8')."
        ) from None
    text = text.lstrip("\ufeff")
    if "\r" in text:  # \r\r\n is what Python's csv module writes to a text file on Windows
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"{path} line {line} holds a NUL byte: the file is damaged, or is not text.")
    return text


def read_text(path: AnyPath, limit: int = MAX_FILE_BYTES) -> str:
    return decode_text(read_bytes(path, limit), path)


def without_fence(text: str) -> str:
    """Drop the ``` lines around a file pasted from a chat or a README. Line numbers stay the same."""
    if (opening := re.match(r"```\w*(?=\n)", text)) and text.rstrip().endswith("\n```"):
        return text[opening.end() : text.rindex("```")]
    return text


def check_value(value: object, where: str, depth: int = 0) -> int:
    """Refuse what would crash later: deep nesting, and text that UTF-8 cannot hold. Counts characters."""
    if isinstance(value, str):
        if not value.isascii() and (half := _SURROGATE.search(value)):
            raise UserError(
                f"{where}: {half[0]!a} is a broken character (a lone surrogate), as when an emoji is "
                "cut in half. Remove it."
            )
        return len(value)
    if not isinstance(value, list | tuple | dict):
        return 1
    if depth >= MAX_DEPTH:
        raise UserError(f"{where}: values are nested over {MAX_DEPTH} deep. Flatten them.")
    items = (*value, *value.values()) if isinstance(value, dict) else value
    return sum(check_value(item, where, depth + 1) for item in items)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = {sys.intern(key): value for key, value in pairs}  # a million rows share their keys
    if len(values) < len(pairs):
        raise KeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def scan_json(text: str, start: int, path: AnyPath, line: int) -> tuple[Any, int]:
    """The JSON value that begins at `start`, on `line` of the file, and the offset of its end."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        stop = line + text.count("\n", start, error.pos)
        began = f", in the value that starts on line {line}" if stop != line else ""
        cause = f"{error.msg.removesuffix(' at')}. {_JSON_RULES}"
        if error.pos >= len(text.rstrip()):
            cause = "the file ends early. Was it cut off?"
        raise UserError(
            f"{path} line {stop}: not valid JSON at column {error.colno}{began}: {cause}"
        ) from None
    except KeyError as error:
        raise UserError(f"{path} line {line}: the object has the key {error} twice. Keep one.") from None
    except RecursionError:
        raise UserError(
            f"{path} line {line}: values are nested over {MAX_DEPTH} deep. Flatten them."
        ) from None
    except ValueError:
        raise UserError(f"{path} line {line}: a number has too many digits. Put it in quotes.") from None
    brackets = text.count("[", start, end) + text.count("{", start, end)
    if brackets > MAX_DEPTH or _SURROGATE_ESCAPE.search(text, start, end):  # most values need no walk
        check_value(value, f"{path} line {line}")
    return value, end


def read_json(path: AnyPath) -> dict[str, Any]:
    """A file that holds one JSON object, such as config.json."""
    text = read_text(path)
    start = len(text) - len(text.lstrip())
    if start == len(text):
        raise UserError(f"{path} is empty, but should hold a JSON object.")
    value, end = scan_json(text, start, path, text.count("\n", 0, start) + 1)
    if rest := text[end:].lstrip():
        line = text.count("\n", 0, len(text) - len(rest)) + 1
        raise UserError(f"{path} line {line}: there is more text after the JSON ends. Remove it.")
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object, {{...}}, not a {type(value).__name__}.")
    return value


def read_optional_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file that may be absent; then it is empty."""
    return read_json(path) if path.is_file() else {}


def cache_home() -> Path:
    """The folder of what can be made again, such as compiled kernels and a video's frames."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "minirlhf")


def file_digest(path: AnyPath) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()


def is_stream(path: AnyPath) -> bool:
    """True for a pipe or a device, which has no content to replace."""
    is_standard = os.fspath(path).startswith(("/dev/std", "/dev/fd/"))
    return is_standard or (os.path.exists(path) and not os.path.isfile(path))


def write_atomically(path: AnyPath, data: str | bytes) -> None:
    """Replaces a file, so that a crash or a full disk leaves the old content or the new, never a part."""
    with staged_file(path, data.encode() if isinstance(data, str) else data):
        pass


@contextmanager
def staged_file(path: AnyPath, content: bytes) -> Iterator[None]:
    """Writes the content beside `path`, and moves it there once the block has ended without an error."""
    if is_stream(path):
        yield
        with open(path, "ab") as stream:
            stream.write(content)
        return
    target = Path(os.path.realpath(path))  # write through a link, not over it
    temporary = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.tmp")
    try:
        with naming(path):
            target.parent.mkdir(parents=True, exist_ok=True)
            with open(temporary, "xb") as file:
                with suppress(OSError):  # a new file, or a mount that has no permissions
                    temporary.chmod(target.stat().st_mode & 0o777)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        yield
        with naming(path):
            os.replace(temporary, target)
    finally:
        with suppress(OSError):
            temporary.unlink()


def remove_leftovers(path: AnyPath) -> None:
    """Removes what a killed process had staged for this file."""
    target = Path(os.path.realpath(path))
    for leftover in target.parent.glob(f".{glob.escape(target.name[:50])}.{'[0-9a-f]' * 8}.tmp"):
        leftover.unlink(missing_ok=True)


@contextmanager
def naming(path: AnyPath) -> Iterator[None]:
    """Makes an error name the user's file, not the temporary one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
