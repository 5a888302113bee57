"""Checksums of the user's rewards, losses and tools, by which a run knows them again.

A `file.py:name` is known by its syntax tree, which is the same on every machine. A function that is passed in
Python is known by its byte code and by every value that it reaches: bound arguments, defaults, closures,
globals and attributes. Each of those is a part with a checksum of its own, so a message can name it.
"""

import ast
import dis
import enum
import hashlib
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any

from minirlhf.config.types import named_part
from minirlhf.errors import UserError
from minirlhf.files import file_digest, read_text

Parts = Iterator[tuple[str, str]]  # a dotted path, and a text that stands for what is there
_LIBRARIES = (sysconfig.get_path("stdlib"), f"{Path(__file__).parents[1]}/", "<frozen")
_SAMPLED = 4096  # numbers of an array
_NAMED_ITEMS, _NAMED_DEPTH = 32, 6  # a larger dict, or whatever lies deeper, is one part


def function_checksums(functions: Mapping[str, Any]) -> dict[str, str]:
    """Returns a checksum for each part. No value is kept, as one may be a secret."""
    parts: dict[str, str] = {}
    for label, entry in entries(functions):
        found = _file_parts(entry) if isinstance(entry, str) else _Walk().parts(entry, name_of(entry))
        parts |= {f"{label}: {path}": _checksum(text) for path, text in found}
    return parts


def changed_parts(functions: Mapping[str, Any], before: Mapping[str, str | None]) -> list[str]:
    """Returns the parts of functions in memory that are no longer as before. No file is read again."""
    in_memory = {label: entry for label, entry in entries(functions) if not isinstance(entry, str)}
    now = function_checksums(in_memory)
    return [part for part in before if part.partition(": ")[0] in in_memory and now.get(part) != before[part]]


def source_checksums(functions: Mapping[str, Any]) -> dict[str, str]:
    """Returns what release 0.1.0 stored in their place: by name, a checksum of the file or the source."""
    sources: dict[str, str] = {}
    for _, entry in entries(functions):
        with suppress(OSError, TypeError):  # a built-in reward, or Python kept no source
            is_file = isinstance(entry, str) and ".py:" in entry
            source = read_text(entry.rpartition(":")[0]) if is_file else inspect.getsource(named_part(entry))
            sources[name_of(entry)] = sources.get(name_of(entry), "") + source
    return {name: _checksum(source) for name, source in sources.items()}


def entries(functions: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields each function or name under these config keys, with a label such as `tools 2`."""
    for key, setting in functions.items():
        if isinstance(setting, list | dict):
            items = setting.items() if isinstance(setting, dict) else enumerate(setting, 1)
            yield from ((f"{key} {place}", entry) for place, entry in items)
        elif setting is not None:
            yield key, setting


def name_of(entry: Any) -> str:
    if isinstance(entry, str):  # without its file, or a reward model's place
        return Path(entry.rpartition(":")[2]).name
    return str(named_part(entry).__name__).strip("<>")


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]


def _is_library(file: str | None) -> bool:
    return file is None or file.startswith(_LIBRARIES) or "-packages/" in file


def _file_parts(entry: str) -> Parts:
    """Yields what `file.py:name` or `module.name` uses of its file, and of those imported beside it."""
    file, _, name = entry.rpartition(":" if ".py:" in entry else ".")
    if ".py:" not in entry:
        file = getattr(sys.modules.get(file), "__file__", "")
        if not file or _is_library(file):  # one of ours, or an installed package's
            return
    files, words = [Path(file)], {name}
    for path in files:  # which grows
        try:
            used = _used_statements(ast.parse(read_text(path)), words)
            text = _tree_text(used)
        except (SyntaxError, UserError, RecursionError):  # then its bytes stand for it
            used, text = [], file_digest(path)
        yield name if path == files[0] else f"{name}, in {path.name}", text
        for node in (node for statement in used for node in ast.walk(statement)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                package = getattr(node, "module", None) or ""
                modules = [package, *(f"{package}.{alias.name}".strip(".") for alias in node.names)]
                roots = (path.parent, files[0].parent)
                stems = [root / module.replace(".", "/") for root in roots for module in modules if module]
                beside = [file for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py")]
                files += [file for file in dict.fromkeys(beside) if file.is_file() and file not in files]


def _used_statements(module: ast.Module, words: set[str]) -> list[ast.stmt]:
    """Returns a file's statements without the functions that nothing mentions. `words` gains all mentions."""

    def is_used(node: ast.stmt) -> bool:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            return node.name in words or bool(node.decorator_list)  # a decorator may register it
        return not (isinstance(node, ast.If) and "__main__" in ast.unparse(node.test))

    used: list[ast.stmt] = []
    while used != (found := [*filter(is_used, module.body)]):
        used = found
        words.update(re.findall(r"\w+", "\n".join(map(ast.unparse, used))))
    return used


def _tree_text(node: Any) -> str:
    """Like ast.dump, but without the empty fields that each Python adds."""
    if isinstance(node, ast.AST):
        filled = [(key, value) for key, value in ast.iter_fields(node) if value not in (None, [])]
        return f"{type(node).__name__}({', '.join(f'{key}={_tree_text(value)}' for key, value in filled)})"
    return f"[{', '.join(map(_tree_text, node))}]" if isinstance(node, list) else ascii(node)


class _Walk:
    """Goes from one function through all that it can reach, and stops at the libraries' insides."""

    def __init__(self) -> None:
        self.seen: dict[int, Any] = {}  # the values too, so that no id is used again
        self.words = {"name_or_path", "__wrapped__"}  # attributes that count; the user's code adds its own

    def parts(self, value: Any, path: str) -> Parts:
        if isinstance(value, str | bytes | int | float | enum.Enum | None):
            yield path, ascii(value)
            return
        if id(value) in self.seen and not isinstance(value, tuple | frozenset):  # Python may share those
            return
        self.seen[id(value)] = value
        try:
            text, children = self.opened(value)
            if path.count(".") >= _NAMED_DEPTH:
                text, children = text + self.text([*children.items()]), {}
        except Exception:  # any object may be here, and one that cannot be read must not stop a run
            text, children = type(value).__name__, {}
        yield path, f"{text} {sorted(children)}"
        for name, child in children.items():
            yield from self.parts(child, f"{path}.{name}")

    def text(self, value: Any) -> str:
        return repr([text for _, text in self.parts(value, "")])

    def opened(self, value: Any) -> tuple[str, Mapping[str, Any]]:
        """Returns a text for the value itself, and the values within it that are parts of their own."""
        kind = type(value)
        if isinstance(value, dict):
            if len(value) <= _NAMED_ITEMS and all(isinstance(k, str) and k.isidentifier() for k in value):
                return "dict", dict(value)
            return repr(sorted(map(self.text, [*value.items()]))), {}
        if isinstance(value, set | frozenset):
            return repr(sorted(map(self.text, [*value]))), {}
        if isinstance(value, list | tuple):
            return repr([*map(self.text, value)]), {}
        if isinstance(value, CodeType):
            return self.text((value.co_code, value.co_consts, value.co_names, value.co_varnames)), {}
        if isinstance(value, FunctionType):
            return self.function(value)
        if isinstance(value, partial):
            return "partial", {"func": value.func, "args": value.args, **value.keywords}
        if isinstance(value, MethodType):
            return "method", {"func": value.__func__, "self": value.__self__}
        if isinstance(value, BuiltinMethodType | MethodWrapperType):  # such as a pattern's `search`
            return value.__name__, {"self": value.__self__}
        if isinstance(value, property):
            return "property", {"get": value.fget}
        if isinstance(value, re.Pattern):
            return self.text((value.pattern, value.flags)), {}
        if hasattr(kind, "reshape") and hasattr(kind, "tolist"):  # an array or a tensor
            flat = value.reshape(-1)
            return self.text((tuple(value.shape), flat[:: 1 + len(flat) // _SAMPLED].tolist())), {}
        for method in ("state_dict", "to_numpy"):  # a reward model, or a table
            if hasattr(kind, method):
                return self.text(getattr(value, method)()), {"class": kind}
        return self.other(value)

    def function(self, function: FunctionType) -> tuple[str, Mapping[str, Any]]:
        code = function.__code__
        reached = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            with suppress(ValueError):  # not yet assigned
                reached[name] = cell.cell_contents
        if _is_library(code.co_filename):
            return function.__qualname__, reached
        steps = [step for inner in _codes(code) for step in dis.get_instructions(inner)]
        self.words.update(name for inner in _codes(code) for name in inner.co_names)
        assigned = {step.argval for step in steps if step.opname == "STORE_GLOBAL"}  # state, as a lazy model
        for name in (step.argval for step in steps if step.opname == "LOAD_GLOBAL"):
            if name in function.__globals__ and name not in assigned and not name.startswith("__"):
                reached[name] = function.__globals__[name]
        defaults = zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1])
        return self.text(code), vars(function) | dict(defaults) | (function.__kwdefaults__ or {}) | reached

    def other(self, value: Any) -> tuple[str, Mapping[str, Any]]:
        """Opens a module, a class or an instance. Of a library's, only what the user's code names counts."""
        owner = value if isinstance(value, type | ModuleType) else type(value)
        module = inspect.getmodule(owner)
        is_script = module is None or module.__name__ == "__main__"  # a notebook's has no file
        is_own = is_script or not _is_library(getattr(module, "__file__", None))
        if value is owner and not is_own:
            return owner.__name__, {}
        slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
        held = {name: item for name, item in getattr(value, "__dict__", slots).items() if name != "_abc_impl"}
        held = {name: item for name, item in held.items() if not name.startswith("__") or callable(item)}
        if isinstance(value, type):
            return owner.__name__, held | {"bases": value.__bases__}
        if is_own and not isinstance(value, ModuleType):
            return owner.__name__, {"class": owner, **held}
        if isinstance(value, staticmethod | classmethod):
            return owner.__name__, {"func": value.__func__}
        if not hasattr(value, "__dict__") and not re.search(r"^<| at 0x", repr(value)):  # a date, or a path
            return repr(value), {}
        # A library's reward keeps its arguments as attributes.
        public = {name for name in held if callable(value) and not name.startswith("_")}
        named = {name: held[name] for name in sorted(held.keys() & (self.words | public))}
        return str(getattr(value, "__name__", owner.__name__)), named


def _codes(code: CodeType) -> Iterator[CodeType]:
    """Yields the code, and that of the functions and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)
