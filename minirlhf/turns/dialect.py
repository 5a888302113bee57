"""How one model converses: its sampled ids become a turn, and the replies to it become ids.

Sampled ids are decoded only to be read. The chat is never rendered again, since a template may rewrite
earlier turns and a tokenizer may cut the same text another way. A reply's ids come from a stand-in chat.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from minirlhf.data.call_forms import CALL_FORMS, Call, CallForm
from minirlhf.data.chat import QUESTION, Message
from minirlhf.data.prompts import PromptFormat
from minirlhf.data.turn import Turn, open_thought, read_turn
from minirlhf.errors import UserError

WHERE = "A tool call"


class Dialect:
    def __init__(self, format: PromptFormat, more_eos_ids: Iterable[int], has_tools: bool) -> None:
        """`format` comes from `with_tools`."""
        self.tokenizer = format.tokenizer
        self.eos_ids = format.tokenizer.eos_ids | set(more_eos_ids)
        # Without the tools, which Mistral's template would list again at every user turn.
        self.format = replace(format, variables={**format.variables, "tools": None})
        self.call_form = self._find_call_form() if has_tools else None

    def read(self, before: Sequence[int], ids: Sequence[int], prompt: object, calls_before: int = 0) -> Turn:
        turn = self.format.read(before, ids, self.eos_ids, prompt, self.call_form)
        if self.format.chat.habits.needs_ids:
            turn.calls = [_with_id(call, number) for number, call in enumerate(turn.calls, calls_before)]
        return turn

    def reply_ids(self, replies: Sequence[Message], has_ended: bool) -> list[int]:
        """Returns the ids from the end of the model's turn to the start of its next one.

        `has_ended` says that the model sampled its end-of-turn token. After a stop string, we supply it.
        """
        replies = [reply | {"content": self.tokenizer.as_text(reply["content"])} for reply in replies]
        ids = self.tokenizer.encode("".join(self.format.chat.between(replies, WHERE)))
        end = next((position for position, token in enumerate(ids) if token in self.eos_ids), None)
        if end is None:
            raise UserError(
                "The chat template ends the model's turns with no token at which sampling stops. "
                "Add the id of its end-of-turn token to eos_token_ids."
            )
        return ids[end + 1 :] if has_ended else ids[end:]

    def cut(self, text: str, room: int) -> str:
        """Returns the text, or else enough of it to show that it cannot fit in `room` tokens."""
        size = 4 * (room + 8)  # a few tokens more, as those at the cut may differ from the whole text's
        while size < len(text) and len(self.tokenizer.encode(text[:size])) < room + 8:
            size *= 2
        return text[:size]

    def written(self, answer: Message) -> tuple[str, str]:
        """Returns a stand-in prompt, and the text with which this model would give the answer after it."""
        return self.format.chat.exchange([QUESTION], answer, WHERE)

    def _find_call_form(self) -> CallForm:
        """Returns the form in which a call is found again in the text that the template makes of it."""
        call = Call("probe", {"word": "x"})
        prompt, text = self.written({"role": "assistant", "content": "", "tool_calls": [call.as_entry()]})
        for form in CALL_FORMS:
            found = read_turn(text, open_thought(prompt), form).calls
            if [(one.name, one.arguments) for one in found] == [(call.name, call.arguments)]:
                return form
        raise UserError(
            f"The model's chat template writes a tool call as {text[-200:]!r}. minirlhf reads the calls of "
            "Mistral, Llama 3, Qwen and Gemma 4. Name a template with one of those, or one that knows no "
            "tools, with chat_template_path."
        )


def _with_id(call: Call, number: int) -> Call:
    """Mistral's template insists on an id of nine letters and digits."""
    is_valid = re.fullmatch(r"[A-Za-z0-9]{9}", call.id or "")
    return call if is_valid else replace(call, id=f"call{number % 10**5:05}")
