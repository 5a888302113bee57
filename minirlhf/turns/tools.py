"""Makes a call. Whatever goes wrong in it goes back to the model as text, in TRL's form."""

import ast
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from pydantic import ConfigDict, TypeAdapter, ValidationError

from minirlhf.data.call_forms import Call
from minirlhf.data.tool_format import Schema
from minirlhf.errors import UserError
from minirlhf.rewards.guard import Failure, Guard, describe
from minirlhf.turns.schemas import tool_schema, type_hints

FAILURES = ("malformed", "unknown", "raised", "timed_out")
_LENIENT = ConfigDict(coerce_numbers_to_str=True)


class Result(NamedTuple):
    text: str
    failure: str | None = None  # one of FAILURES


class Tool(NamedTuple):
    function: Callable[..., Any]
    schema: Schema
    types: dict[str, TypeAdapter[Any]]  # of its arguments
    is_method: bool  # of an environment, whose state it may change

    @staticmethod
    def of(function: Callable[..., Any], is_method: bool = False) -> "Tool":
        schema, hints = tool_schema(function), type_hints(function)
        names = schema["function"]["parameters"]["properties"]
        types = {name: TypeAdapter(hints[name], config=_LENIENT) for name in names}
        return Tool(function, schema, types, is_method)


def make_call(call: Call, tools: Mapping[str, Tool], guard: Guard) -> Result:
    if call.problem:
        return _failure("malformed", call.problem)
    if call.name not in tools:
        return _failure("unknown", f"Tool {call.name} not found.")
    tool, arguments = tools[call.name], {}
    required = tool.schema["function"]["parameters"].get("required", ())
    for name, value in call.arguments.items():
        # An optional argument may be null, as `n: int = None` is.
        is_unchecked = name not in tool.types or (value is None and name not in required)
        try:
            arguments[name] = value if is_unchecked else _as_hinted(value, tool.types[name])
        except ValidationError as error:
            return _failure("raised", f"Argument {name}: {error.errors()[0]['msg']}.")
    return result_of(partial(tool.function, **arguments), guard) or Result("None")


def result_of(function: Callable[[], Any], guard: Guard) -> Result | None:
    """Returns what a call into the user's code gave, or how it failed. None stays None."""
    try:
        value = guard.call(function)
        return None if value is None else Result(guard.call(partial(as_text, value)))  # __str__ is theirs too
    except Failure as failure:
        if (error := failure.error) is None:
            return _failure("timed_out", f"No result came within {guard.seconds:g} seconds.")
        return _failure("raised", (isinstance(error, Exception) and str(error)) or describe(error))


def as_text(value: Any) -> str:
    """Returns a result or an observation as text. A list of TRL's content blocks gives their texts."""
    is_blocks = isinstance(value, list) and value and all(isinstance(block, dict) for block in value)
    if is_blocks and any(block.get("type") == "image" for block in value):
        raise UserError("A tool or an environment returned an image, but only text can follow a prompt.")
    if is_blocks and all(block.get("type") == "text" and "text" in block for block in value):
        value = "".join(str(block["text"]) for block in value)
    return str(value).encode(errors="replace").decode()  # a tokenizer refuses half of a character


def with_types(call: Call, tools: Mapping[str, Tool]) -> Call:
    """Returns an XML call as JSON would give it: 3 is a number where the tool takes one, and else text."""
    if not call.is_untyped or call.name not in tools:
        return call
    arguments = dict(call.arguments)
    for name, wanted in tools[call.name].types.items():
        if name in arguments and not isinstance(value := _parsed(arguments[name]), str):
            with suppress(ValidationError):
                wanted.validate_json(json.dumps(value), strict=True)
                arguments[name] = value
    return replace(call, arguments=arguments)


def _as_hinted(value: Any, wanted: TypeAdapter[Any]) -> Any:
    """Returns a new value of the hinted type, so that a tool cannot edit the transcript."""
    try:
        hinted = wanted.validate_json(json.dumps(value))
    except ValidationError:  # models also put a list or a null in quotes
        hinted = wanted.validate_json(json.dumps(_parsed(value) if isinstance(value, str) else value))
    return value if (type(value), type(hinted)) == (int, float) else hinted  # `float` admits an int


def _parsed(text: str) -> Any:
    """Returns the value that a text spells in JSON or Python (Qwen3.5 writes True), or else the text."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(parse(text.strip()), allow_nan=False))
    return text


def _failure(kind: str, message: str) -> Result:
    return Result(as_text({"error": message}), kind)
