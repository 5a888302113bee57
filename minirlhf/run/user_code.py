"""Checksums of the user's rewards, losses and tools. Their code may change in mid-run, but never unsaid."""

import hashlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from minirlhf.files import read_text
from minirlhf.rewards.function import function_name


def code_checksums(functions: Sequence[Any]) -> dict[str, str]:
    """Returns a checksum by name: of the whole file for `file.py:name`, and of its source for a function."""
    sources: dict[str, str] = {}
    for entry in (entry for setting in functions for entry in _entries(setting)):
        if callable(entry):
            name, source = function_name(entry), _source(entry)
        elif ".py:" in entry:
            file, _, name = entry.rpartition(":")
            source = read_text(file)
        else:  # built in
            continue
        if source:
            sources[name] = sources.get(name, "") + source
    return {name: hashlib.sha256(source.encode()).hexdigest()[:12] for name, source in sources.items()}


def changed_code(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    """Returns the names whose code differs, as words. A run from before checksums were kept has none."""
    return ", ".join(name for name in before if name in now and before[name] != now[name])


def _entries(setting: Any) -> Iterator[Any]:
    if isinstance(setting, dict):
        yield from setting.values()
    elif isinstance(setting, list):
        yield from setting
    elif setting is not None:
        yield setting


def _source(function: Callable[..., Any]) -> str:
    """Returns an empty text where Python kept no source, as for compiled code."""
    while isinstance(function, partial):
        function = function.func
    is_instance = not (inspect.isroutine(function) or inspect.isclass(function))
    try:
        return inspect.getsource(type(function) if is_instance else function)
    except (OSError, TypeError):
        return ""
