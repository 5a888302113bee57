"""Checks a config's values against its annotations, and gives each the type that its field asks for.

Files and command lines hand over text, so only the field decides whether `007` is a name or a number.
"""

import dataclasses
import functools
import inspect
import math
import numbers
import os
import re
import reprlib
from collections.abc import Callable, Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from minirlhf.errors import UserError, suggest
from minirlhf.files import check_value

BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
Function = str | Callable[..., Any]  # path/to/file.py:name; in Python, also the function itself
FUNCTION_KEYS = ("reward_funcs", "advantage_func", "loss_func", "tools", "environment_factory")
INPUT_PATHS = (
    "dataset_path",
    "eval_dataset_path",
    "episodes_path",
    "fgsea_dir",
    "sft_model_path",
    "chat_template_path",
    *FUNCTION_KEYS,
)
PATHS = (*INPUT_PATHS, "model_name", "adapters", "output_dir", "output_path")
_NAMES = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}


def field_types(cls: type) -> dict[str, Any]:
    return _field_types(cls)


@cache
def _field_types(cls: type) -> dict[str, Any]:
    hints = get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """The members of a union, or the annotation alone."""
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def check_types(config: object) -> None:
    """Check every field of a dataclass, frozen or not, and normalise it in place."""
    cls: type = type(config)
    for key, annotation in field_types(cls).items():
        value = convert(key, getattr(config, key), annotation)
        object.__setattr__(config, key, _expand_home(key, value) if key in PATHS else value)


def as_settings(config: Any) -> dict[str, Any]:
    """Returns a config's keys and values for a file, in which a function is `file.py:name`."""

    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return [plain(item) for item in value]
        if isinstance(value, dict):
            return {name: plain(item) for name, item in value.items()}
        return _function_entry(value) if callable(value) else value

    return {field.name: plain(getattr(config, field.name)) for field in dataclasses.fields(config)}


def _function_entry(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    named = function if hasattr(function, "__name__") else type(function)
    file = getattr(inspect.getmodule(named), "__file__", None) or "<python>"
    return f"{file}:{named.__name__}"


def _expand_home(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_expand_home(key, item) for item in value]
    if isinstance(value, dict):
        return {name: _expand_home(key, item) for name, item in value.items()}
    if not isinstance(value, str):
        return value
    if re.search(r"[\x00-\x1f]", value):
        raise UserError(f"{key} holds a control character: {value!r}. Write a path with /, not a backslash.")
    return os.path.expanduser(value)


def convert(key: str, value: Any, annotation: Any) -> Any:
    """`value` as the annotation's type, or a message that starts with `key`."""
    options = alternatives(annotation)
    if annotation is Any or (value is None and NoneType in options):
        return value
    for option in options:
        origin, arguments = get_origin(option), get_args(option)
        if origin is Callable and callable(value):
            return value
        if origin is list and isinstance(value, list | tuple):
            return [convert(f"{key} item {i}", item, arguments[0]) for i, item in enumerate(value, 1)]
        if origin in (dict, Mapping) and isinstance(value, Mapping):
            return {
                convert(f"{key} name", name, arguments[0]): convert(f"{key} of {name!r}", item, arguments[1])
                for name, item in value.items()
            }
        if (scalar := _scalar(value, option)) is not None:
            check_value(scalar, key)
            return scalar
    wanted = " or ".join(describe(option) for option in options if option is not NoneType)
    raise UserError(f"{key} must be {wanted}, but is {reprlib.repr(value)}.{_hint(value, options)}")


def _scalar(value: Any, option: Any) -> Any:
    """`value` as one scalar type; None if it is not one."""
    word = str(value).strip().lower() if isinstance(value, str | bool) else None
    if get_origin(option) is Literal:
        return next((choice for choice in get_args(option) if str(choice).lower() == word), None)
    if option is bool:
        return bool(value) if isinstance(value, int) and value in (0, 1) else BOOLEANS.get(word or "")
    if isinstance(value, bool):
        return None
    if option is str:
        return str(os.fspath(value)) if isinstance(value, str | os.PathLike) else None
    if option in (int, float) and isinstance(value, str | numbers.Real):
        return _number(value, option)
    return None


def _number(value: Any, option: type) -> float | None:
    if isinstance(value, str):
        value = value.strip().replace("\N{MINUS SIGN}", "-")
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    if option is float:
        return number if math.isfinite(number) else None
    if not number.is_integer() or abs(number) > 2**64:
        return None
    try:
        return int(value)  # exact, where a float would round a long seed
    except ValueError:
        return int(number)  # 1e3 or 8.0


def describe(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    kinds = {list: "a list", dict: "name: value pairs", Mapping: "name: value pairs", Callable: "a function"}
    return kinds.get(origin) or _NAMES.get(annotation, str(annotation))


def _hint(value: Any, options: tuple[Any, ...]) -> str:
    if str in options and isinstance(value, list | dict | numbers.Real):
        return " Put it in quotes."
    if not isinstance(value, str):
        return ""
    if {int, float} & set(options) and re.fullmatch(r"[-+]?[\d.]*,[\d.,eE+-]+", value):
        return " Write numbers with a decimal point and no commas."
    return suggest(
        value, [str(c) for option in options if get_origin(option) is Literal for c in get_args(option)]
    )


def parse_bytes(size: str, key: str = "memory_limit") -> int:
    """'10GiB', '10G' or '10' are 10 GiB; '512M' is 512 MiB; '10GB' is 10^10 bytes."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(IB|B)?)?", size.strip().upper())
    if not match or not 0 < float(match[1]) < 1e15:
        raise UserError(f"{key}: cannot read {size!r} as a size. Write it like 10GiB or 512MiB.")
    base = 1000 if match[3] == "B" else 1024
    return int(float(match[1]) * base ** (" KMGT".index(match[2] or "G")))
