"""Gives each of a config's values the type and the range that its field asks for, through pydantic.

Files and command lines hand over text, so only the field decides whether `007` is a name or a number.
"""

import dataclasses
import functools
import inspect
import os
import re
import reprlib
from collections.abc import Callable, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import TypeAdapter, ValidationError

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
_BOUNDS = {"gt": "above {:,.9g}", "ge": "{:,.9g} or more", "lt": "below {:,.9g}", "le": "at most {:,.9g}"}
_hints = functools.cache(functools.partial(get_type_hints, include_extras=True))


def field_types(cls: type) -> dict[str, Any]:
    hints = _hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """The members of a union, or the annotation alone, without their ranges."""
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    return tuple(get_args(member)[0] if get_origin(member) is Annotated else member for member in members)


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Returns the value with `function` applied to it, or to each item of its lists and dicts."""
    if isinstance(value, list | tuple):
        return [mapped(function, item) for item in value]
    if isinstance(value, Mapping):
        return {name: mapped(function, item) for name, item in value.items()}
    return function(value)


def check_types(config: object) -> None:
    """Checks every field of a dataclass, frozen or not, and converts it in place."""
    for key, annotation in field_types(type(config)).items():
        value = convert(key, getattr(config, key), annotation)
        if key in PATHS:
            value = mapped(functools.partial(_expand_home, key), value)
        object.__setattr__(config, key, value)


def as_settings(config: Any) -> dict[str, Any]:
    """Returns a config's keys and values for a file, in which a function is `file.py:name`."""
    return {key: mapped(_function_entry, getattr(config, key)) for key in field_types(type(config))}


def named_part(function: Any) -> Any:
    """Returns what has a callable's name and source: a partial's function, or an instance's class."""
    while isinstance(function, functools.partial):
        function = function.func
    return function if hasattr(function, "__name__") else type(function)


def _function_entry(function: Any) -> Any:
    if not callable(function):
        return function
    named = named_part(function)
    file = getattr(inspect.getmodule(named), "__file__", None) or "<python>"
    return f"{file}:{named.__name__}"


def _expand_home(key: str, value: Any) -> Any:
    if isinstance(value, str) and re.search(r"[\x00-\x1f]", value):
        raise UserError(f"{key} holds a control character: {value!r}. Write a path with /, not a backslash.")
    return os.path.expanduser(value) if isinstance(value, str) else value


def convert(key: str, value: Any, annotation: Any) -> Any:
    """Returns `value` as the annotation's type, or raises a message that starts with `key`."""
    options = alternatives(annotation)
    check_value(value, key)
    try:
        return _adapter(annotation).validate_python(_respelled(value, options))
    except ValidationError as error:
        broken = error.errors()[0].get("ctx", {})
    for name in broken.keys() & _BOUNDS.keys():
        raise UserError(f"{key} must be {_BOUNDS[name].format(broken[name])}, but is {value}.")
    wanted = " or ".join(describe(option) for option in options if option is not NoneType)
    raise UserError(f"{key} must be {wanted}, but is {reprlib.repr(value)}.{_hint(value, options)}")


@functools.cache
def _adapter(annotation: Any) -> Any:
    return TypeAdapter(annotation, config={"allow_inf_nan": False, "arbitrary_types_allowed": True})


def _respelled(value: Any, options: tuple[Any, ...]) -> Any:
    """Returns what people write and pydantic does not take, in a form that it does."""
    if isinstance(value, bool) and {int, float} & set(options) and bool not in options:
        return str(value)  # or it would pass for 0 or 1
    if not isinstance(value, str):
        return mapped(lambda item: os.fspath(item) if isinstance(item, os.PathLike) else item, value)
    word = value.strip().lower().replace("\N{MINUS SIGN}", "-")
    if int in options and re.fullmatch(r"(\d+\.?\d*|\.\d+)e\+?\d+|\d{20,}", word):
        return float(word)  # 1e3 is a whole number, and 10^20 is too large for one
    choices = {str(choice).lower(): choice for choice in _choices(options)}
    return choices.get(word, word if {int, float, bool} & set(options) and str not in options else str(value))


def _choices(options: tuple[Any, ...]) -> list[Any]:
    return [choice for option in options if get_origin(option) is Literal for choice in get_args(option)]


def describe(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    kinds = {list: "a list", dict: "name: value pairs", Mapping: "name: value pairs", Callable: "a function"}
    each = f" (each {_NAMES[arguments[-1]]})" if arguments and arguments[-1] in _NAMES else ""
    return kinds[origin] + each if origin in kinds else _NAMES.get(annotation, str(annotation))


def _hint(value: Any, options: tuple[Any, ...]) -> str:
    if not isinstance(value, str):
        return " Put it in quotes." if str in options and value is not None else ""
    if {int, float} & set(options) and re.fullmatch(r"[-+]?[\d.]*,[\d.,eE+-]+", value):
        return " Write numbers with a decimal point and no commas."
    return suggest(value, map(str, _choices(options)))


def parse_bytes(size: str, key: str = "memory_limit") -> int:
    """'10GiB', '10G' or '10' are 10 GiB; '512M' is 512 MiB; '10GB' is 10^10 bytes."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(IB|B)?)?", size.strip().upper())
    if not match or not 0 < float(match[1]) < 1e15:
        raise UserError(f"{key}: cannot read {size!r} as a size. Write it like 10GiB or 512MiB.")
    base = 1000 if match[3] == "B" else 1024
    return int(float(match[1]) * base ** (" KMGT".index(match[2] or "G")))
