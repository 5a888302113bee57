"""Row forms: which columns a row has, and the prompt and answers in them. No tokens yet."""

import json
from collections.abc import Hashable, Sequence
from typing import Any

from minirlhf.config import DPOConfig, SFTConfig
from minirlhf.data.chat import Message, as_messages
from minirlhf.data.images import pictures, with_digests
from minirlhf.data.rows import Row, column
from minirlhf.errors import UserError

INSTRUCTION, INPUT, RESPONSE = "### Instruction:", "### Input:", "### Response:"


def content(row: Row, name: str) -> str | list[Message]:
    """A column that must be there, as text or as messages."""
    value = column(row, name)
    if isinstance(value, str):
        return value
    if type(value) in (int, float):
        return str(value)
    if isinstance(value, list | dict):
        return as_messages(value if isinstance(value, list) else [value], f"{row.where}, '{name}'")
    raise UserError(f"{row.where}: '{name}' must be text or a list of messages, but is {value!r:.80}.")


def text(row: Row, name: str) -> str:
    value = content(row, name)
    if not isinstance(value, str):
        raise UserError(f"{row.where}: '{name}' must be text. Put a chat in the column 'messages'.")
    return value


def template_variables(row: Row) -> dict[str, Any]:
    """What a row hands to the chat template, in TRL's columns `chat_template_kwargs` and `tools`."""
    options, tools = row.get("chat_template_kwargs"), row.get("tools")
    if isinstance(tools, str) and tools.lstrip().startswith("[{"):
        try:
            tools = json.loads(tools)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{row.where}: 'tools' is not valid JSON ({error}).") from error
    if options and not isinstance(options, dict):
        raise UserError(f"{row.where}: 'chat_template_kwargs' must be an object, but is {options!r:.80}.")
    schemas = isinstance(tools, list) and tools and all(isinstance(tool, dict) for tool in tools)
    return {**(options or {}), **({"tools": tools} if schemas else {})}


def sft_columns(row: Row, prompt_column: str) -> tuple[str, ...]:
    """The columns that SFT reads from this row; none if it is in no known form."""
    for form in ((prompt_column, "completion"), ("messages",), ("text",), ("instruction", "output")):
        if row.get(form[0]) not in (None, "") and row.get(form[-1]) is not None:
            return (*form, "input") if form[-1] == "output" else form
    return ()


def alpaca_prompt(row: Row, template: str | None) -> str:
    instruction = text(row, "instruction")
    extra = "" if row.get("input") is None else text(row, "input")
    heading = f"{INPUT}\n" if INSTRUCTION in (template or "") else ""
    return f"{instruction}\n\n{heading}{extra}" if extra.strip() else instruction


def as_turns(value: str | list[Message], role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    differences = (position for position, (a, b) in enumerate(zip(first, second)) if a != b)
    return next(differences, min(len(first), len(second)))


def shared_start(chosen: str, rejected: str) -> int:
    """The length of the whole words that two texts start with. A space goes with the word after it."""
    common = chosen[: common_length(chosen, rejected)]
    end = max(common.rfind(" "), common.rfind("\n") + 1, 0)
    return end or len(common)  # Chinese has no spaces


def row_key(row: Row, config: Any) -> Hashable:
    """Equal for rows that train the same thing, whatever their other columns hold."""
    names: tuple[str, ...] = (getattr(config, "prompt_column", "prompt"),)
    if isinstance(config, SFTConfig):
        names = sft_columns(row, config.prompt_column)
    elif isinstance(config, DPOConfig):
        names += ("chosen", "rejected")
    values = [row.get(name) for name in names]
    filled = [
        value.strip() if isinstance(value, str) else value for value in values if value not in (None, "")
    ]
    digests = [picture.digest for picture in pictures(row)]
    return json.dumps([filled or with_digests(row), digests], sort_keys=True, default=str)
