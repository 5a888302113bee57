"""A chat as text: the prompt that generation starts from, and an answer as the model would write it.

A template is made to show finished chats, and many show a finished turn otherwise than it was written:
they drop its thinking, move the system prompt or open the next turn. So an answer is always the text
that follows its own prompt, up to the end of its turn.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from minirlhf.data.call_forms import Call
from minirlhf.data.habits import Habits, habits_of
from minirlhf.data.messages import (
    END_THINK,
    THINK,
    Message,
    as_messages,
    split_thinking,
    with_inline_thinking,
)
from minirlhf.data.row import MalformedRow
from minirlhf.data.sandbox import run_template
from minirlhf.data.turn import TAGS, Thought, open_thought, read_turn, split_at
from minirlhf.errors import UserError

__all__ = ["QUESTION", "ChatTemplate", "Message", "as_messages"]

_SEAM = "MINIRLHF0SEAM0OF0A0TURN"  # marks a place in a turn, to find it again in the rendered text
QUESTION = {"role": "user", "content": "?"}
_SEAM_ANSWER = {"role": "assistant", "content": _SEAM}
_DEEPSEEK_CALLS, _DEEPSEEK_CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    variables: Mapping[str, Any]  # the special tokens, and a row's tools
    continues: bool = True  # whether a prompt's final assistant turn is still open
    as_turn: Callable[[Message], Message] = dict  # returns a turn as this model's template takes it

    @property
    def habits(self) -> Habits:
        return habits_of(self.source)

    def render(self, messages: Sequence[Message], where: str, add_generation_prompt: bool = False) -> str:
        adapted = [*map(self.as_turn, self.habits.adapt(messages))]
        variables = {**self.variables, "messages": adapted, "add_generation_prompt": add_generation_prompt}
        return run_template(self.source, variables, where)

    def prompt(self, messages: Sequence[Message], where: str) -> str:
        """Returns the text that generation starts from. A final assistant turn is left open."""
        *history, last = messages
        if not self._is_open(last):
            return self.render(messages, where, add_generation_prompt=True)
        if not history:
            raise UserError(f"{where}: the prompt is only an assistant turn. Put a user turn before it.")
        prompt = self.render(history, where, add_generation_prompt=True)
        return prompt + self._prefill(history, prompt, last, where)

    def exchange(self, messages: Sequence[Message], answer: Message, where: str) -> tuple[str, str]:
        """Returns `self.prompt(messages)`, and the text that follows it when the model answers so."""
        prompt = self.prompt(messages, where)
        *history, last = messages
        if not self._is_open(last):
            return prompt, self._turn(messages, prompt, answer, where)
        answer = with_inline_thinking(answer)
        if last["content"].strip() == THINK:
            answer = answer | {"content": answer["content"].removeprefix(THINK)}
        opening = self.render(history, where, add_generation_prompt=True)
        whole = opening + self._turn(history, opening, answer | _extended(last, answer["content"]), where)
        if whole.startswith(prompt):
            return prompt, whole[len(prompt) :]
        if "tool_calls" in answer:
            raise UserError(f"{where}: a tool call cannot follow a begun answer. Make them one turn.")
        return prompt, answer["content"] + self._turn_end

    def between(self, turns: Sequence[Message], where: str) -> tuple[str, str]:
        """Returns the end of an answer's turn, and the text from there over these turns to the next."""
        answers: list[Message] = [_SEAM_ANSWER]
        if turns and turns[0]["role"] == "tool":  # Gemma 4's shows a result only in the turn of its call
            call = Call(turns[0].get("name", "tool"), {_SEAM: 0}, turns[0].get("tool_call_id"))
            answers.insert(0, {"role": "assistant", "content": "", "tool_calls": [call.as_entry()]})
        for answer in answers:
            end = self._ended(self.render([QUESTION, answer], where).partition(_SEAM)[2])
            whole = self.render([QUESTION, answer, *turns], where, add_generation_prompt=True)
            text = whole.partition(_SEAM)[2]
            if text.startswith(end):
                break
        return end, text.removeprefix(end)

    @property
    def _thought(self) -> Thought:
        return self.habits.thought or TAGS

    def _is_open(self, last: Message) -> bool:
        return self.continues and last["role"] == "assistant" and "tool_calls" not in last

    def _prefill(self, history: Sequence[Message], prompt: str, begun: Message, where: str) -> str:
        """Returns a begun answer as it follows `prompt`."""
        content: str = with_inline_thinking(begun)["content"]
        is_thinking = open_thought(content, content)
        shown = None if is_thinking else self._shown(history, prompt, _extended(begun, _SEAM + " "), where)
        if shown is None:
            opened = open_thought(prompt)
            is_opened_twice = opened and content.startswith(opened.opener)
            return content.removeprefix(self._thought.opener).lstrip("\n") if is_opened_twice else content
        text, _, rest = shown.partition(_SEAM)
        template_trims = not rest.startswith(" ")
        return text.rstrip() if template_trims else text

    def _turn(self, history: Sequence[Message], prompt: str, answer: Message, where: str) -> str:
        """Returns a whole answer as it follows `prompt`, with the end of its turn."""
        self._check_thinking(history, prompt, answer, where)
        turn, opener = self._shown(history, prompt, answer, where), self._thought.opener
        # Some templates put an empty think block in front of the answer's own.
        if turn is None or turn.lstrip().startswith(self._thought.form.format("") + opener):
            return self._as_written(prompt, answer, where)
        return turn

    def _check_thinking(self, history: Sequence[Message], prompt: str, answer: Message, where: str) -> None:
        """Refuses an answer after which a think block would be open, or opened twice."""
        content, closer = answer["content"], self._thought.closer
        if content.lstrip().startswith(THINK) and not split_at(END_THINK, content)[1]:
            raise MalformedRow(
                f"{where}: the answer opens {THINK} and never closes it. Finish or remove the row."
            )
        if not (prompt.rstrip().endswith(closer) and split_thinking(answer)[0].strip()):
            return
        switched = replace(self, variables={**self.variables, "enable_thinking": True})
        if switched.render(history, where, add_generation_prompt=True).rstrip().endswith(closer):
            remedy = "Remove the thinking, or name another template with chat_template_path."
        else:
            remedy = "Set enable_thinking: true in chat_template_kwargs, the row's own if it has any."
        raise UserError(
            f"{where}: the answer has thinking, but the prompt has closed the think block already. {remedy}"
        )

    def _shown(self, history: Sequence[Message], prompt: str, answer: Message, where: str) -> str | None:
        """Returns what the template writes after `prompt`, or None if it does not show all of the answer."""
        whole, opened = self.render([*history, answer], where), open_thought(prompt)
        if not whole.startswith(prompt):
            # Mistral's template drops the system prompt once an answer follows, so the two texts of the
            # real chat have no common start. An answer reads the same after a stand-in question.
            prompt = self.render([QUESTION], where, add_generation_prompt=True)
            whole = self.render([QUESTION, answer], where)
        turn = whole[len(prompt) :]
        if not (whole.startswith(prompt) and open_thought(prompt) == opened and _shows(turn, answer)):
            return None
        if opened and (opened.closer not in turn or turn.lstrip().startswith(opened.opener)):
            return None
        reasoning = split_thinking(answer)[0]  # a short one may also stand in the reply, or in a call
        has_thought = reasoning and self.habits.thought
        if has_thought and not _holds(read_turn(turn, opened).thinking or "", reasoning):
            return None
        return self._ended(turn)

    def _as_written(self, prompt: str, answer: Message, where: str) -> str:
        """Returns an answer whose thinking the template strips from finished turns, as DeepSeek's does."""
        thought, (reasoning, reply) = self._thought, split_thinking(answer)
        opened, block = open_thought(prompt), ""
        opening = prompt[prompt.rindex(opened.opener) :] if opened else ""
        inline = answer["content"].removesuffix(reply)
        if thought is TAGS and reasoning.strip() and inline and inline.startswith(opening):
            block = inline.removeprefix(opening)  # spaced as the row has it
        elif opened or reasoning.strip():
            form = "{}" + opened.form.partition("{}")[2] if opened else thought.form
            block, reply = form.format(reasoning.strip("\n")), reply.lstrip("\n")
        if "tool_calls" not in answer:
            return block + reply + self._turn_end

        if block and not self.habits.thought:
            raise UserError(
                f"{where}: the chat template drops the thinking before a tool call. "
                "Remove it, or name another template with chat_template_path."
            )
        calling = {"role": "assistant", "content": reply, "tool_calls": answer["tool_calls"]}
        start = self.render([QUESTION], where, add_generation_prompt=True)
        start = start.rpartition(thought.opener)[0] if thought.opener in start[-40:] else start
        whole = self.render([QUESTION, calling], where)
        turn = whole[len(start) :].removeprefix(thought.form.format(""))
        if not (whole.startswith(start) and _shows(turn, calling)):
            raise UserError(
                f"{where}: the chat template drops the text beside a tool call, or the call. "
                "Remove the text, or name another template with chat_template_path."
            )
        return block + self._ended(turn)

    def _ended(self, turn: str) -> str:
        """Returns the turn with nothing after its end."""
        if _DEEPSEEK_CALLS in turn:  # its template closes the list after every call but the first
            end = _DEEPSEEK_CALLS_END + self._turn_end
            return turn.replace(end, "") + end
        written, wanted = self._ends
        return turn.removesuffix(written) + wanted if turn.endswith(written) else turn

    @property
    def _turn_end(self) -> str:
        return self._ends[1]

    @property
    def _ends(self) -> tuple[str, str]:
        texts = tuple(item for item in self.variables.items() if isinstance(item[1], str))
        return _turn_ends(self.source, texts, self.as_turn)


@functools.lru_cache(maxsize=32)
def _turn_ends(
    source: str, variables: tuple[tuple[str, str], ...], as_turn: Callable[[Message], Message]
) -> tuple[str, str]:
    """Returns what a template writes after a last answer, and the part of that which ends the turn."""
    template = ChatTemplate(source, dict(variables), as_turn=as_turn)
    _, seam, written = template.render([QUESTION, _SEAM_ANSWER], "A test chat").partition(_SEAM)
    if not seam:
        raise UserError(
            "The chat template drops the assistant's turns. Name another with chat_template_path."
        )
    end = written
    with suppress(UserError):  # many templates refuse a chat that the assistant opens
        header = template.render([_SEAM_ANSWER], "").partition(_SEAM)[0]
        header = header.removeprefix(template.variables.get("bos_token", ""))
        if header.strip():  # Llama 3.1's first template always opens the next turn
            end = end.removesuffix(header)
    return written, end.rstrip() or end


def _extended(message: Message, text: str) -> Message:
    return message | {"content": message["content"] + text}


def _shows(turn: str, answer: Message) -> bool:
    names = [call["function"]["name"] for call in answer.get("tool_calls", ())]
    return all(_holds(turn, part) for part in (*split_thinking(answer), *names))


def _holds(text: str, part: str) -> bool:
    """Whether `part` is in `text`, but for its white space, which templates trim."""
    return part.strip() in text or "".join(part.split()) in "".join(text.split())
