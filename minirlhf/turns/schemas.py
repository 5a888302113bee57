"""A tool's JSON schema, from its name, type hints and Google-style docstring.

The result is that of transformers' `get_json_schema`, so a model sees the prompt that TRL would show it.
"""

import enum
import functools
import inspect
import json
import re
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from minirlhf.data.tool_format import Schema
from minirlhf.errors import UserError
from minirlhf.rewards.function import function_name
from minirlhf.rewards.guard import describe

JSON_TYPES: dict[Any, str] = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    NoneType: "null",
    list: "array",
    tuple: "array",
    dict: "object",
}


class _NotJson(Exception):
    """A type hint describes something that a model cannot write."""


def tool_schema(function: Callable[..., Any]) -> Schema:
    name = function_name(function)
    documented, fixed = _unwrapped(function)
    if not inspect.isroutine(documented):
        raise UserError(f"The tool '{name}' is not a function. A class goes in environment_factory.")
    docstring = inspect.getdoc(documented)
    if not docstring:
        raise UserError(f"The tool '{name}' has no docstring, from which the model learns its use. Add one.")
    hints = type_hints(function)
    sections = _sections(docstring)
    notes = _argument_notes(sections.get("Args", ""))
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in fixed]
    properties = {p.name: _property(name, p, hints, notes.get(p.name)) for p in parameters}
    arguments: Schema = {"type": "object", "properties": properties}
    if required := [p.name for p in parameters if p.default is p.empty]:
        arguments["required"] = required

    schema: Schema = {"name": name, "description": sections[""].strip(), "parameters": arguments}
    if "return" in hints:
        try:
            schema["return"] = _of_type(hints["return"])
            if "Returns" in sections:
                schema["return"]["description"] = sections["Returns"].strip()
        except _NotJson:
            pass  # the model only reads a result's text, so any type will do
    return {"type": "function", "function": schema}


def type_hints(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return get_type_hints(_unwrapped(function)[0])
    except Exception as error:  # a hint in quotes is evaluated, and can raise anything
        name = function_name(function)
        raise UserError(f"The type hints of the tool '{name}' cannot be read: {describe(error)}.") from None


def _unwrapped(function: Callable[..., Any]) -> tuple[Callable[..., Any], set[str]]:
    """Returns the function inside any partials, and the names of the arguments that they fix."""
    fixed: set[str] = set()
    while isinstance(function, functools.partial):
        fixed |= set(function.keywords)
        function = function.func
    return function, fixed


def _sections(docstring: str) -> dict[str, str]:
    """Returns the text under each heading, and the description before them under ""."""
    description, *rest = re.split(r"^[ \t]*(Args|Returns|Raises):", docstring, flags=re.MULTILINE)
    return {"": description, **dict(zip(rest[::2], rest[1::2]))}


def _argument_notes(section: str) -> dict[str, str]:
    """Returns each argument's description. A line that is indented further goes on with the last one."""
    notes: dict[str, str] = {}
    name, indent = "", len(section)
    for line in filter(str.strip, section.splitlines()):
        start = re.match(r"(\s*)(\w+)\s*(?:\([^()]*\))?:(.*)", line)
        if start and len(start[1]) <= indent:
            name, indent = start[2], len(start[1])
            notes[name] = start[3].strip()
        elif name:
            notes[name] = f"{notes[name]} {line.strip()}".strip()
    return notes


def _property(tool: str, parameter: inspect.Parameter, hints: dict[str, Any], note: str | None) -> Schema:
    where = f"The argument '{parameter.name}' of the tool '{tool}'"
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise UserError(f"{where} cannot be given by name, as a model gives it. Make it a plain argument.")
    if parameter.name not in hints:
        raise UserError(f"{where} has no type hint. Add one, as in {parameter.name}: str.")
    try:
        schema = _of_type(hints[parameter.name])
    except _NotJson as error:
        raise UserError(
            f"{where} has the type {error}, which JSON lacks. Use str, int, float, bool, Literal, an Enum, "
            "or lists, tuples, dicts and unions of them."
        ) from None
    if note is None:
        return schema
    if choices := re.search(r"\(choices:\s*(.*)\)$", note, flags=re.IGNORECASE):
        try:
            schema["enum"] = [c.strip() if isinstance(c, str) else c for c in json.loads(choices[1])]
        except (ValueError, TypeError):
            raise UserError(f'{where} has unreadable choices. Write (choices: ["a", "b"]).') from None
        note = note[: choices.start()].strip()
    return schema | {"description": note}


def _of_type(hint: Any) -> Schema:
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if hint is Any:
        return {}
    if origin in (Union, UnionType):
        return _of_union(arguments)
    if origin is Literal:
        return _of_values(list(arguments))
    if inspect.isclass(origin) and issubclass(origin, enum.Enum):
        return _of_values([member.value for member in origin])
    if origin not in JSON_TYPES:
        raise _NotJson(getattr(hint, "__name__", hint))
    schema: Schema = {"type": JSON_TYPES[origin]}
    if arguments and (origin is list or arguments[-1] is ...):
        schema["items"] = _of_type(arguments[0])
    elif arguments and origin is tuple:
        schema["prefixItems"] = [_of_type(argument) for argument in arguments]
    elif arguments and origin is dict:
        schema["additionalProperties"] = _of_type(arguments[-1])
    return schema


def _of_union(members: tuple[Any, ...]) -> Schema:
    options = [_of_type(member) for member in members if member is not NoneType]
    if len(options) == 1:
        schema = options[0]
    elif all(set(option) == {"type"} for option in options):
        schema = {"type": _one_or_all(sorted({option["type"] for option in options}))}
    else:
        schema = {"anyOf": options}
    return schema | {"nullable": True} if NoneType in members else schema


def _of_values(values: list[Any]) -> Schema:
    types = dict.fromkeys(_of_type(type(value))["type"] for value in values)
    return {"type": _one_or_all(list(types)), "enum": values}


def _one_or_all(names: list[str]) -> str | list[str]:
    return names[0] if len(names) == 1 else names
