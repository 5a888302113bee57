"""The forms in which models write a tool call. A call is parsed as data, and never executed.

TAGGED_JSON  <tool_call>{"name": "add", "arguments": {...}}</tool_call>    Qwen2.5, Qwen3, the plain format
TAGGED_XML   <tool_call><function=add><parameter=a>1</parameter></function></tool_call>    Qwen3.5
MISTRAL      [TOOL_CALLS] [{"name": "add", "arguments": {...}}]    or    [TOOL_CALLS]add[ARGS]{...}
GEMMA        <|tool_call>call:add{a:1,unit:<|"|>m<|"|>}<tool_call|>
LLAMA        {"name": "add", "parameters": {...}}    as the whole reply
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Call:
    name: str = "unknown"
    arguments: dict[str, Any] = field(default_factory=dict)
    id: str | None = None  # Mistral's models number their calls
    problem: str | None = None  # why the call cannot be read
    is_untyped: bool = False  # in XML every value is text, and only the tool knows whether 3 is a number

    def as_entry(self) -> dict[str, Any]:
        """Returns the call as a message's `tool_calls` hold it."""
        function = {"name": self.name, "arguments": self.arguments}
        entry: dict[str, Any] = {"type": "function", "function": function}
        return entry | {"id": self.id} if self.id else entry


Reading = tuple[list[Call], str]  # the calls that a text starts with, and the rest of it


class CallForm(NamedTuple):
    opener: str  # a regular expression
    read: Callable[[str], Reading]  # of the text after the opener
    closer: str = ""


def _read_json(text: str, **head: str | None) -> Reading:
    """With a `head`, which is the call's name and id, the JSON holds the arguments alone."""
    calls: list[Call] = []
    while not calls or re.match(r"[\s,;]*\{", text):
        text = text.lstrip(" \t\r\n,;")
        try:
            value, end = json.JSONDecoder().raw_decode(text)
            json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # no NaN, no half of a character
        except (ValueError, RecursionError) as error:
            problem = f"The call is not valid JSON: {getattr(error, 'msg', 'bad value')}."
            return [*calls, Call(problem=problem)], text
        if head:
            value = {**head, "arguments": value}
        calls += map(_as_call, value if isinstance(value, list) and value else [value])
        text = text[end:]
    return calls, text


def _as_call(value: Any) -> Call:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return Call(problem='The call must be a JSON object with a "name".')
    arguments = value.get("arguments", value.get("parameters", {}))
    if not isinstance(arguments, dict):
        return Call(value["name"], problem="The call's arguments must be a JSON object.")
    return Call(value["name"], arguments, value["id"] if isinstance(value.get("id"), str) else None)


def _read_mistral(text: str) -> Reading:
    if head := re.match(r"\s*([\w.-]+)(?:\[CALL_ID\](\w*))?\[ARGS\]", text):
        return _read_json(text[head.end() :], name=head[1], id=head[2])
    return _read_json(text)


# A value may hold the closing tag, so it ends only where the next parameter or the call's end follows.
_PARAMETER = re.compile(
    r"\s*<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>(?=\s*<(?:parameter=|/function>))", re.S
)


def _read_xml(text: str) -> Reading:
    if head := re.match(r"\s*<function=([^<>\n]+)>", text):
        arguments, at = {}, head.end()
        while parameter := _PARAMETER.match(text, at):
            arguments[parameter[1]], at = parameter[2], parameter.end()
        if end := re.match(r"\s*</function>", text[at:]):
            return [Call(head[1], arguments, is_untyped=True)], text[at + end.end() :]
    problem = "Write a call as <function=NAME><parameter=NAME>VALUE</parameter></function>."
    return [Call(problem=problem)], text


_QUOTE = re.escape('<|"|>')
_GEMMA_TEXT = rf"{_QUOTE}((?:(?!{_QUOTE}).)*){_QUOTE}"
_GEMMA_CALL = re.compile(rf"\s*call:([\w.-]+)(\{{(?:{_GEMMA_TEXT}|[^<])*\}})", re.S)
_GEMMA_WORD = re.compile(rf'{_GEMMA_TEXT}|(?<=[{{,])\s*([^{{}}\[\],:<"]+)(?=:)|\bNone\b', re.S)


def _read_gemma(text: str) -> Reading:
    """Its arguments are JSON, but for bare keys, a quotation mark of its own, and None for null."""
    if not (call := _GEMMA_CALL.match(text)):
        return [Call(problem='Write a call as call:NAME{KEY:VALUE}, with text between <|"|> marks.')], text
    arguments = _GEMMA_WORD.sub(lambda word: json.dumps(word[2] or word[1]), call[2])
    return _read_json(arguments, name=call[1])[0], text[call.end() :]


TAGGED_JSON = CallForm("<tool_call>", _read_json, "</tool_call>")
TAGGED_XML = CallForm("<tool_call>|(?=<function=)", _read_xml, "</tool_call>")
MISTRAL = CallForm(r"\[TOOL_CALLS\]", _read_mistral)
GEMMA = CallForm(r"<\|tool_call>", _read_gemma, "<tool_call|>")
# Nothing need mark a call here, so a reply that is some other JSON counts as an answer.
LLAMA = CallForm(r'<\|python_tag\|>|\A\s*(?=\{.*?"name")(?=.*?"(?:parameters|arguments)")', _read_json)
CALL_FORMS = (TAGGED_JSON, TAGGED_XML, MISTRAL, GEMMA, LLAMA)
