"""Reads rows as chats for one model, and tells the user what of them the model will not see."""

from dataclasses import replace
from typing import Any

from minirlhf.config import SamplingConfig
from minirlhf.data.forms import INSTRUCTION, Chat, Forms
from minirlhf.data.habits import probe
from minirlhf.data.messages import KEYS, Message
from minirlhf.data.prompts import PromptFormat
from minirlhf.data.row import Row, few, places
from minirlhf.data.tool_format import with_tools
from minirlhf.errors import notice

_MOST_NAMES = 50


class ChatReader:
    def __init__(self, format: PromptFormat, config: Any) -> None:
        self.format, self.config = format, config
        self.forms = Forms(config, INSTRUCTION in (format.template or ""), format.is_finished)
        self.other_keys: dict[str, Message] = {}  # in the order met, each with a message that has it

    def format_for(self, row: Row, chat: Chat) -> PromptFormat:
        """Returns the format with this row's tools, template variables and images."""
        for message in chat.messages:
            if len(message) > 2:
                known = KEYS | {"name"} if message["role"] == "tool" else KEYS
                self.other_keys.update({key: message for key in message if key not in known})
        format = self.format
        if chat.variables:
            format = replace(format, variables={**format.variables, **chat.variables})
        if chat.has_tools:
            format.used_for.add("tools")
            format = with_tools(format)
        elif chat.from_text and not format.sends_chat and not isinstance(chat.prompt, str):
            format = replace(format, wraps_turns=True)
        return format.with_images(row, chat.prompt, *chat.answers)

    def announce(self) -> None:
        if columns := list(self.forms.unused_columns):
            use = "the prompts" if isinstance(self.config, SamplingConfig) else "training"
            notice(f"Columns not used in {use}: {few(columns, _MOST_NAMES)}.")
        if keys := [str(key) for key in self.other_keys if not self._template_reads(key)]:
            notice(f"Message keys not used by the chat template: {few(keys, _MOST_NAMES)}.")
        if rows := self.forms.with_references:
            notice(f"The last assistant turn is not part of the prompt in {len(rows)} chats: {places(rows)}.")

    def _template_reads(self, key: str) -> bool:
        source, message = self.format.tokenizer.chat_template or "", self.other_keys[key]
        without = {name: value for name, value in message.items() if name != key}
        return probe(source, message) != probe(source, without)
