"""The one reader of what a model wrote: it divides a turn into its thinking, its reply and its tool calls.

Rewards, tools, `eval` and `chat` all go by it. A call inside a thought is only considered, a thought that
never closes leaves no reply, and a marker inside a JSON string is text.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from minirlhf.data.call_forms import Call, CallForm


class Thought(NamedTuple):
    """How a family marks its thinking."""

    opener: str
    closer: str
    form: str  # a whole block, as its template writes one


TAGS = Thought("<think>", "</think>", "<think>\n{}\n</think>\n\n")  # Qwen's, and that of models with none
BRACKETS = Thought("[THINK]", "[/THINK]", "[THINK]{}[/THINK]")  # Mistral's
CHANNEL = Thought("<|channel>thought", "<channel|>", "<|channel>thought\n{}\n<channel|>")  # Gemma 4's
THOUGHTS = (TAGS, BRACKETS, CHANNEL)
_BY_MARKER = {marker: thought for thought in THOUGHTS for marker in (thought.opener, thought.closer)}
_MARKERS = "|".join(map(re.escape, _BY_MARKER))


class Turn(str):
    """A turn's text as the model wrote it, less the calls that were read. It knows its parts."""

    thinking: str | None = None  # None if there is no think block
    reply: str = ""
    calls: Sequence[Call] = ()  # the malformed ones too, whose text stays in the reply
    opened: Thought | None = None  # by the prompt

    def as_message(self) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": self.reply}
        if self.thinking is not None:
            message["reasoning_content"] = self.thinking
        if made := [call.as_entry() for call in self.calls if not call.problem]:
            message["tool_calls"] = made
        return message

    def in_tags(self) -> str:
        """Returns the text with <think> for its family's markers, and for one that the prompt supplied."""
        is_unopened = self.opened and not self.startswith(self.opened.opener)
        text = f"{TAGS.opener}\n{self}" if is_unopened else str(self)
        for thought in THOUGHTS:
            text = text.replace(thought.opener, TAGS.opener).replace(thought.closer, TAGS.closer)
        return text


def as_turn(text: str) -> Turn:
    """Returns a sampled turn as it is. Any other text, such as a constant answer, is read by itself."""
    return text if isinstance(text, Turn) else read_turn(text)


def read_turn(text: str, opened: Thought | None = None, call_form: CallForm | None = None) -> Turn:
    """`opened` is the thought that the prompt left open. With no `call_form`, a call is text."""
    markers = f"{_MARKERS}|{call_form.opener}" if call_form else _MARKERS
    thoughts: list[str] = []
    calls: list[Call] = []
    shown, reply, rest, thought = "", "", text, opened
    while rest or thought:
        before, marker, rest = split_at(re.escape(thought.closer) if thought else markers, rest)
        shown += before
        if thought:
            thoughts.append(before.strip().removeprefix(thought.opener))
            shown += marker or ""
            reply, thought = reply if marker else "", None
        elif marker is None:
            reply += before
        elif marker not in _BY_MARKER and call_form:
            read, after = call_form.read(rest)
            calls += read
            if any(call.problem for call in read):  # its first character goes too, or it would be met again
                end = len(rest) - len(rest.lstrip()) + 1
                kept, rest = marker + rest[:end], rest[end:]
                shown, reply = shown + kept, reply + before + kept
            else:
                reply, rest = reply + before, after.lstrip().removeprefix(call_form.closer)
        elif marker == _BY_MARKER[marker].opener:
            shown, reply, thought = shown + marker, reply + before, _BY_MARKER[marker]
        elif thoughts or any(call.problem for call in calls):  # a stray closer
            shown, reply = shown + marker, reply + before + marker
        else:  # some models leave the opener out, so all that came before was thinking
            shown, reply, calls = text[: len(text) - len(rest)], "", []
            thoughts.append(shown.removesuffix(marker))
    turn = Turn(shown.strip() if calls else shown)
    turn.thinking = "\n\n".join(part.strip() for part in thoughts) if thoughts else None
    turn.reply = reply.strip() if thoughts or calls else reply
    turn.calls, turn.opened = calls, opened
    return turn


def split_at(marker: str, text: str) -> tuple[str, str | None, str]:
    """Returns the text around the first match of a pattern outside JSON, and that match, or None."""
    pattern, at = re.compile(rf'({marker})|[{{\[]\s*"', re.DOTALL), 0
    while found := pattern.search(text, at):
        if found[1] is not None:
            return text[: found.start()], found[1], text[found.end() :]
        at = found.end()
        with suppress(ValueError, RecursionError):
            at = json.JSONDecoder().raw_decode(text, found.start())[1]
    return text, None, ""


def open_thought(prompt: str, begun: str = "") -> Thought | None:
    """Returns the thought that a prompt ends in. `begun` is the start of the answer, where a row gives one.

    An opener that any other text follows is only mentioned, as in a question about the format.
    """
    for thought in THOUGHTS:
        _, opener, rest = prompt.rpartition(thought.opener)
        if opener and thought.closer not in rest and rest.strip() in begun:
            return thought
    return None
