"""What one chat template can do and expects, found by rendering probes, and messages adapted to that."""

import functools
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from minirlhf.data.call_forms import Call
from minirlhf.data.messages import JsonText, Message, with_inline_thinking, with_thinking_apart
from minirlhf.data.sandbox import run_template
from minirlhf.data.turn import TAGS, THOUGHTS, Thought
from minirlhf.errors import UserError

_PROBE, _OTHER = "MINIRLHF0PROBE", "MINIRLHF0OTHER"
_ANSWER = {"role": "assistant", "content": _OTHER}
_IN_PARTS = "content"  # as the key of thinking: it is a part of the content, beside the text
_ID_LENGTH = 9


@dataclass(frozen=True)
class Habits:
    reasoning_key: str | None = None  # where it reads thinking; None: from a think block in the content
    thought: Thought | None = None  # how it marks thinking; None if it knows none
    lists_tools: bool = False
    shows_calls: bool = False
    shows_results: bool = False
    needs_ids: bool = False  # on every call and result. Mistral's must be nine letters and digits
    calls_as_text: bool = False  # DeepSeek's: arguments are JSON text, and a call's content is None
    encodes_results: bool = False  # Llama's: it writes a result as JSON, so an object must reach it as one

    def adapt(self, messages: Sequence[Message]) -> list[Message]:
        """Returns a chat of our form as this template wants it."""
        adapted = [*map(self._adapt, messages)]
        return _with_short_ids(adapted) if self.needs_ids else adapted

    def _adapt(self, message: Message) -> Message:
        if self.encodes_results and isinstance(message["content"], JsonText):
            return message | {"content": json.loads(message["content"])}
        if message["role"] != "assistant":
            return message
        if self.thought not in (None, TAGS):
            message = with_thinking_apart(message)
        if self.reasoning_key is None:
            message = with_inline_thinking(message, self.thought or TAGS)
        elif "reasoning_content" in message:
            thinking = message["reasoning_content"]
            if self.reasoning_key == _IN_PARTS:
                thinking = [
                    {"type": "thinking", "thinking": thinking},
                    {"type": "text", "text": message["content"]},
                ]
            message = message | {self.reasoning_key: thinking}
        if self.calls_as_text and "tool_calls" in message:
            calls = [_with_text_arguments(call) for call in message["tool_calls"]]
            message = message | {"content": message["content"] or None, "tool_calls": calls}
        return message


@functools.lru_cache(maxsize=8)
def habits_of(source: str) -> Habits:
    return _with_thinking(source, _with_tools(source))


def probe(source: str, *turns: Message, **variables: Any) -> str:
    """Returns the text of a question and these turns; nothing if the template refuses them."""
    chat = [{"role": "user", "content": "?"}, *turns]
    fixed = {"messages": chat, "add_generation_prompt": not turns, "bos_token": "", "eos_token": ""}
    try:
        return run_template(source, {"enable_thinking": True, **variables, **fixed}, "")
    except UserError:
        return ""


def _calling(*names: str) -> Message:
    calls = [Call(name, {"x": 1}).as_entry() for name in names]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _with_tools(source: str) -> Habits:
    habits, calling = Habits(), _calling(_PROBE)
    for calls_as_text, needs_ids in product((False, True), repeat=2):
        tried = Habits(shows_calls=True, needs_ids=needs_ids, calls_as_text=calls_as_text)
        if _PROBE in probe(source, *tried.adapt([calling])):
            habits = tried
            break

    result = {"role": "tool", "content": "!"}
    twice = probe(source, *habits.adapt([_calling(_PROBE, _OTHER), result, result]))
    answered = probe(source, *habits.adapt([calling, result | {"content": f'"{_OTHER}"'}]))
    function = {"name": _PROBE, "description": "!", "parameters": {"type": "object", "properties": {}}}
    return replace(
        habits,
        lists_tools=_PROBE in probe(source, tools=[{"type": "function", "function": function}]),
        shows_results=_OTHER in answered,
        encodes_results=f'\\"{_OTHER}' in answered,
        # With no ids, Gemma 4's gives every result the last call's name.
        needs_ids=habits.needs_ids or twice.count(_PROBE) != twice.count(_OTHER),
    )


def _with_thinking(source: str, habits: Habits) -> Habits:
    shown = probe(source) + probe(source, enable_thinking=False)
    keys = ("reasoning_content", "thinking", "reasoning", _IN_PARTS)
    for key, answer in product(keys, (_ANSWER, _calling("f"))):  # some show thinking only beside a call
        tried = replace(habits, reasoning_key=key)
        text = probe(source, *tried.adapt([answer | {"reasoning_content": _PROBE}]))
        if _PROBE in text and repr(_PROBE) not in text:  # a list of parts may be printed as Python does
            habits, shown = tried, text
            break
    for thought in THOUGHTS:
        finished = probe(source, _ANSWER | {"content": thought.form.format(_PROBE) + _OTHER})
        is_stripped = _OTHER in finished and _PROBE not in finished
        if thought.opener in shown or is_stripped:
            return replace(habits, thought=thought)
    return habits


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _with_short_ids(messages: list[Message]) -> list[Message]:
    """A result gets the new id of the call that it names, or else of the first that is unanswered."""
    result = []
    unanswered: list[tuple[Any, str]] = []  # each call's id as written, and its new one
    for message in messages:
        if calls := message.get("tool_calls"):
            renamed = [call | {"id": _short_id(call, index)} for index, call in enumerate(calls)]
            unanswered = [(call.get("id"), new["id"]) for call, new in zip(calls, renamed)]
            message = message | {"tool_calls": renamed}
        elif message["role"] == "tool":
            written = message.get("tool_call_id")
            named = [index for index, (old, _) in enumerate(unanswered) if old == str(written)]
            if unanswered:
                _, new_id = unanswered.pop(named[0] if named else 0)
            else:
                new_id = _short_id({"id": str(written), "function": written}, 0)
            message = message | {"tool_call_id": new_id}
        result.append(message)
    return result


def _short_id(call: dict[str, Any], index: int) -> str:
    """A new id comes from the call's content, so that a chat has the same ids in every form."""
    written = call.get("id", "")
    if len(written) == _ID_LENGTH and written.isalnum():
        return written
    content = json.dumps([index, call["function"]], sort_keys=True, default=str)
    return hashlib.sha256(content.encode()).hexdigest()[:_ID_LENGTH]
