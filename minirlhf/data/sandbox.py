"""Runs a chat template, and gives the text that transformers' `apply_chat_template` gives.

The template comes with a downloaded model, so it gets no loader (no files), no attributes of Python's
internals, and read-only messages.
"""

import functools
import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from minirlhf.errors import UserError


def run_template(source: str, variables: Mapping[str, Any], where: str) -> str:
    try:
        return _compile(source).render({"tools": None, "documents": None, **variables})
    except jinja2.TemplateSyntaxError as error:
        raise UserError(
            f"The model's chat template is broken at its line {error.lineno}: {error.message} "
            "Name a working one with chat_template_path."
        ) from error
    except Exception as error:  # a template can raise whatever its expressions can
        raise UserError(f"{where}: the model's chat template refused this chat: {error}") from error


def literal(value: object) -> str:
    """A JSON value in Jinja, so that braces in a user's text stay text. It joins no escaped surrogates."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(key)}: {literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False, default=str)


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
    template = sandbox.from_string(source)
    template.globals = dict(template.globals)  # every rendering copies them, which is slow for a ChainMap
    return template
