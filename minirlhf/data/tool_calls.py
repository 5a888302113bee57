"""Tool schemas and tool calls, from the spellings that people publish into the one that templates read.

schema  {"type": "function", "function": {"name": ..., "description": ..., "parameters": {...}}}
call    {"type": "function", "function": {"name": ..., "arguments": {...}}}, perhaps with an "id"
"""

import json
from typing import Any

from minirlhf.data.row import MalformedRow
from minirlhf.errors import UserError
from minirlhf.files import check_value

Schema = dict[str, Any]
Call = dict[str, Any]

_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")
CALL_KEYS = frozenset(("name", "type", "id", "call_id", "index", "function", *_ARGUMENT_KEYS))


def from_json(value: Any, where: str) -> Any:
    """Returns what JSON text stands for, however often it was encoded. Blank text is None."""
    while isinstance(value, str):
        if not value.strip():
            return None
        try:
            value = json.loads(value, strict=False)
        except (ValueError, RecursionError) as error:
            raise MalformedRow(
                f"{where} is not valid JSON ({error}): {value!r:.80}. Write it with json.dumps."
            ) from None
        check_value(value, where)
    return value


def as_schemas(value: Any, where: str) -> list[Schema]:
    """Returns the tools that a column offers: one or a list, each an object or JSON text."""
    schemas = []
    for tool in _objects(value, where):
        # OpenAI's Responses form keeps the wrapper's `type` beside the function's own keys.
        unwrapped = {key: item for key, item in tool.items() if (key, item) != ("type", "function")}
        function = from_json(tool.get("function"), where) or unwrapped
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise UserError(
                f"{where}: a tool needs a name, and may have a description and parameters, but this is "
                f"{tool!r:.80}. If the column holds something else, rename it."
            )
        function = {"parameters" if key == "input_schema" else key: item for key, item in function.items()}
        if isinstance(function.get("parameters"), str):
            function["parameters"] = from_json(function["parameters"], where) or {}
        wrapper = tool if tool.get("function") else {}
        schemas.append({"type": "function", **wrapper, "function": function})
    return schemas


def as_calls(value: Any, where: str) -> list[Call]:
    """Returns the calls of one turn: one or a list, each an object or JSON text.

    Keys that are no part of a call go under "others", for the caller to take away.
    """
    calls = []
    for written in _objects(value, where):
        function = from_json(written.get("function"), where) or written
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise UserError(f"{where}: a tool call needs a name and arguments, but is {written!r:.80}.")
        given = [function[key] for key in _ARGUMENT_KEYS if function.get(key) is not None]
        strange = function.keys() - CALL_KEYS
        if not given and strange:
            raise UserError(f"{where}: a tool call has '{min(strange)}' but no arguments. Rename that key.")
        arguments = from_json(given[0], f"{where}: the tool call's arguments") if given else None
        if not isinstance(arguments, dict | None):
            raise UserError(f"{where}: a tool call's arguments must be an object, but are {arguments!r:.80}.")
        called = {"name": function["name"], "arguments": arguments or {}}
        call: Call = {"type": "function", "function": called}
        keys = (written | function).items()
        call["others"] = {key: item for key, item in keys if key not in CALL_KEYS and item is not None}
        call_id = written.get("call_id") or written.get("id")
        calls.append({"id": str(call_id), **call} if call_id else call)
    return calls


def without_nulls(value: Any) -> Any:
    """Returns a value as it was before Arrow gave each object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def has_null_property(tools: Any) -> bool:
    """Whether a schema has a null parameter. JSON Schema has none, so the row has been through Arrow."""
    if isinstance(tools, list):
        return any(map(has_null_property, tools))
    if not isinstance(tools, dict):
        return False
    properties = tools.get("properties")
    if isinstance(properties, dict) and None in properties.values():
        return True
    return any(map(has_null_property, tools.values()))


def _objects(value: Any, where: str) -> list[dict[str, Any]]:
    value = from_json(value, where)
    if value is None:
        return []
    objects = [from_json(item, where) for item in value] if isinstance(value, list) else [value]
    for item in objects:
        if not isinstance(item, dict):
            raise UserError(f"{where}: expected objects that have a name, but found {item!r:.80}.")
    return objects
