"""Chats: checking a list of messages, and rendering it with the model's template in a sandbox.

`render` gives the text of transformers' `apply_chat_template`. The template comes with a downloaded
model, so it gets no loader (no files), no attributes of Python's internals, and read-only messages.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from minirlhf.errors import UserError

Message = dict[str, Any]

_SEAM = "MINIRLHF0SEAM0OF0A0TURN"  # marks a place in a turn, to find it again in the rendered text
_ROLES = ("system", "developer", "user", "assistant", "tool", "tool_results", "ipython")
_PARTS = ("text", "image")


def as_messages(value: Any, where: str) -> list[Message]:
    """`value` as a chat whose turns each have a role and text, or parts if an image is among them."""
    if not isinstance(value, list) or not value:
        raise UserError(f'{where}: expected a list of messages like {{"role": "user", "content": "Hi"}}.')
    return [_as_message(item, f"{where}, message {number}") for number, item in enumerate(value, 1)]


def _as_message(item: Any, where: str) -> Message:
    if not isinstance(item, dict) or "role" not in item:
        found = f"has {', '.join(map(str, item))}" if isinstance(item, dict) else "is not an object"
        raise UserError(f"{where}: needs the keys role and content, but {found}.")
    # Parquet gives every message every key, with None where it had no value.
    message = {key: value for key, value in item.items() if value is not None}
    role = str(item["role"]).strip().lower()
    if role not in _ROLES:
        raise UserError(f"{where}: unknown role {item['role']!r}. Use system, user, assistant or tool.")
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list) and all(isinstance(p, dict) and p.get("type") in _PARTS for p in content):
        texts = [None if part["type"] == "image" else str(part.get("text") or "") for part in content]
        if None in texts:
            if role not in ("user", "tool"):
                raise UserError(f"{where}: an image is in a turn of the {role}. Move it to a user turn.")
            parts = [{"type": "image"} if text is None else {"type": "text", "text": text} for text in texts]
            return message | {"role": role, "content": parts}
        content = "".join(map(str, texts))
    if type(content) in (int, float):
        content = str(content)
    if not isinstance(content, str):
        raise UserError(f"{where}: content must be text, but is {content!r:.80}.")
    return message | {"role": role, "content": content}


class _GenerationTag(Extension):
    """`{% generation %}` marks answers for transformers. We find them otherwise, and keep the body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"it uses '{attribute}', which a template may not")


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # jinja's own escapes HTML


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    sandbox.filters["tojson"] = _tojson
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return sandbox.from_string(source)


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    variables: Mapping[str, Any]  # the special tokens, and a row's tools
    continues: bool = True  # whether a prompt's final assistant turn is still open

    def render(self, messages: Sequence[Message], where: str, add_generation_prompt: bool = False) -> str:
        variables = {"tools": None, "documents": None, **self.variables}
        variables.update(messages=list(messages), add_generation_prompt=add_generation_prompt)
        try:
            return _compile(self.source).render(variables)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"The model's chat template is broken at its line {error.lineno}: {error.message} "
                "Put a working chat_template.jinja in the model's folder."
            ) from error
        except Exception as error:  # a template can raise whatever its expressions can
            raise UserError(f"{where}: the model's chat template refused this chat: {error}") from error

    def prompt(self, messages: Sequence[Message], where: str) -> str:
        """The text that generation starts from. A final assistant turn is left open."""
        *history, last = messages
        if last["role"] != "assistant" or not self.continues:
            return self.render(messages, where, add_generation_prompt=True)
        if not history:
            raise UserError(f"{where}: the prompt is only an assistant turn. Put a user turn before it.")
        begun, seam, rest = self._turn(history, _extended(last, _SEAM + " "), where).partition(_SEAM)
        if not seam:
            raise UserError(f"{where}: the chat template hides the last turn, so it cannot be continued.")
        template_trims = not rest.startswith(" ")
        return self.render(history, where, True) + (begun.rstrip() if template_trims else begun)

    def answer(self, prompt: Sequence[Message], answer: Message, where: str) -> str:
        """The text that follows `self.prompt(prompt)` when the model answers so, with the turn's end."""
        *history, last = prompt
        if last["role"] != "assistant" or not self.continues:
            return self._turn(prompt, answer, where)
        whole = self._turn(history, answer | _extended(last, answer["content"]), where)
        begun = self.prompt(prompt, where)[len(self.render(history, where, True)) :]
        if whole.startswith(begun):
            return whole[len(begun) :]
        return answer["content"] + self._turn_end(where)

    def _turn(self, history: Sequence[Message], answer: Message, where: str) -> str:
        # Mistral's template drops the system prompt once an answer follows, so the two texts of the
        # real chat have no common start. An answer reads the same after a stand-in question.
        for before in (history, [{"role": "user", "content": "?"}]):
            prompt, whole = self.render(before, where, True), self.render([*before, answer], where)
            turn = whole[len(prompt) :]
            kept = answer.get("tool_calls") or _squeeze(answer["content"]) in _squeeze(turn)
            if whole.startswith(prompt) and kept:
                return turn
        # Some reasoning templates open "<think>" in the prompt, and strip it from finished turns.
        if answer.get("tool_calls"):
            raise UserError(f"{where}: cannot tell where this chat template starts a tool call.")
        content: str = answer["content"]
        sizes = range(min(len(prompt), len(content)), -1, -1)
        opened = next(size for size in sizes if prompt.endswith(content[:size]))
        return content[opened:] + self._turn_end(where)

    def _turn_end(self, where: str) -> str:
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _SEAM}]
        return self.render(chat, where).partition(_SEAM)[2]


def _extended(message: Message, text: str) -> Message:
    return message | {"content": message["content"] + text}


def _squeeze(text: str) -> str:
    return "".join(text.split())
