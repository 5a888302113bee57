"""How a prompt is shown to the model. Every stage goes through here, so their ids cannot drift apart.

A text prompt is wrapped in `prompt_template` if there is one; else it is sent as a user turn if
`use_chat_template`; else it stays plain. Text that is already in that form is left alone. Messages
go through the chat template.
"""

import functools
import json
import os
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from minirlhf.config import ModelConfig, TrainConfig
from minirlhf.data.alpaca import ALPACA_TEMPLATE, template_of
from minirlhf.data.call_forms import CallForm
from minirlhf.data.cells import Cells
from minirlhf.data.chat import ChatTemplate, Message, as_messages
from minirlhf.data.dropped import require_shown
from minirlhf.data.forms import INSTRUCTION, RESPONSE, as_turns, shared_variables, template_variables
from minirlhf.data.hub import model_folder
from minirlhf.data.image_tokens import count_parts, marks, with_marks
from minirlhf.data.images import Picture, image_columns, pictures
from minirlhf.data.messages import is_trained, with_inline_thinking
from minirlhf.data.rows import Row
from minirlhf.data.sandbox import literal
from minirlhf.data.tokenizer import Tokenizer, read_chat_template
from minirlhf.data.turn import THOUGHTS, Turn, open_thought, read_turn
from minirlhf.errors import UserError, notice, warn
from minirlhf.files import check_value, read_text

__all__ = ["ALPACA_TEMPLATE", "PromptFormat", "choose_format"]

MAX_TEMPLATE_BYTES = 1 << 20
CUE_TOKENS = 32  # at a prompt's end: enough to hold the marker that opens a thought


@dataclass(frozen=True)
class PromptFormat:
    tokenizer: Tokenizer
    template: str | None  # "" is switched off, which later stages inherit; None is unset
    use_chat_template: bool
    system_prompt: str | None
    variables: Mapping[str, Any] = field(default_factory=dict)  # chat_template_kwargs, and a row's tools
    continues: bool = True  # whether a prompt's final assistant turn is still open
    images: tuple[Picture, ...] = ()  # one row's; see `with_images`
    images_lead: bool = False  # nothing says where they go, so they open the first user turn
    wraps_turns: bool = False  # one row's messages were text columns, and are shown as text prompts are
    own_template: str | None = None  # the chat template that took the place of the model's
    # "tools" once a row has had any, and "episodes" once all prompts have been chats for their sake. All
    # copies of a format share this set, from which the saved template learns what it must show.
    used_for: set[str] = field(default_factory=set, compare=False)

    @property
    def sends_chat(self) -> bool:
        """Whether a text prompt is sent as a user turn."""
        return self.use_chat_template and not self.template

    def encode(self, prompt: str | list[Message], where: str) -> list[int]:
        """The ids that generation starts from."""
        return self.encode_text(self.render(prompt, where), where)

    def render(self, prompt: str | list[Message], where: str) -> str:
        shown = self._shown(prompt, where)
        return shown if isinstance(shown, str) else self.chat.prompt(shown, where)

    def render_finished(self, chat: list[Message], where: str) -> str:
        """A whole chat as the template shows it."""
        return self.chat.render(as_turns(self._shown(chat, where), "user"), where)

    def encode_exchange(
        self, prompt: str | list[Message], answer: Message, where: str
    ) -> tuple[list[int], list[int]]:
        """The ids of `encode(prompt)`, and those that follow when the model gives this answer."""
        shown = self._shown(prompt, where)
        if not isinstance(shown, str):
            before, after = self.chat.exchange(shown, answer, where)
        elif answer.get("tool_calls"):
            raise UserError(f"{where}: a tool call needs a chat template, but this prompt is plain text.")
        else:
            before, after = shown, with_inline_thinking(answer)["content"]
        return self.encode_text(before, where), self.encode_answer(before, after, where)

    def encode_between(self, messages: list[Message], count: int, where: str) -> list[int]:
        """The ids from one answer's EOS to the next answer, over the last `count` messages."""
        if count_parts([messages[len(messages) - count :]]):
            raise UserError(
                f"{where}: an image stands between the turns of an answer. Move it to the prompt."
            )
        chat = self.chat.habits.adapt(as_turns(self._shown(messages, where), "user"))  # results get their ids
        return self.tokenizer.encode_after(*self.chat.between(chat[len(chat) - count :], where))

    def require_shown(self, prompt: str | list[Message], turns: list[Message], where: str) -> None:
        """Refuses a prompt, with the turns that follow it, of which the chat template drops anything."""
        is_bare = isinstance(prompt, str) and not (turns[1:] or self.variables)
        if is_bare and all(len(turn) == 2 for turn in turns) and self._shows_bare_questions:
            return
        if isinstance(self._shown(prompt, where), str) and not turns[1:]:
            tools = [tool["function"]["name"] for tool in self.variables.get("tools") or ()]
            if any(name not in prompt for name in tools):
                raise UserError(f"{where}: the prompt is in its template already, with no place for tools.")
            return
        trained = [position for position, turn in enumerate(turns) if is_trained(turn)]
        turns = turns[: trained[-1] + 1] if trained else []
        history = as_turns(prompt, "user")
        if turns and history[-1]["role"] == turns[0]["role"] == "assistant":
            history = history[:-1] or history  # a begun answer and its end are one turn
        chat = self._shown(history + turns, where)
        if not isinstance(chat, str):
            start = len(chat) - len(turns)
            require_shown(self.chat, chat, [start + position for position in trained], where)

    def encode_text(self, text: str, where: str) -> list[int]:
        """The ids of rendered text that starts a sequence: exactly one BOS where the model has one."""
        check_value(text, where)
        imaging, encode = self.tokenizer.imaging, self.tokenizer.encode
        ids = imaging.encode(text, self.images, encode) if imaging and self.images else encode(text)
        bos = self.tokenizer.bos_id
        if bos is not None:
            while ids[:1] == [bos]:
                del ids[0]
            ids.insert(0, bos)
        if not ids:
            raise UserError(f"{where}: the prompt has no tokens. Fill it in or remove the row.")
        return ids

    def encode_answer(self, before: str, answer: str, where: str) -> list[int]:
        """The ids of an answer after the rendered text `before`, ending in exactly one EOS."""
        check_value(before + answer, where)
        return self.end_once(self.tokenizer.encode_after(before, answer))

    def end_once(self, ids: list[int]) -> list[int]:
        """`ids` up to the EOS that they end with, or with one added."""
        end = None
        for position in reversed(range(len(ids))):  # over trailing EOS tokens and the space between them
            if ids[position] in self.tokenizer.eos_ids:
                end = position
            elif self.tokenizer.decode([ids[position]], skip_special=False).strip():
                break
        return [*ids, self.tokenizer.eos_id] if end is None else ids[: end + 1]

    def decode_completion(self, prompt_ids: Sequence[int], completion_ids: Sequence[int]) -> str:
        """A completion's text for people. Of its special tokens, only those that mark thinking stay."""
        return self.tokenizer.decode_following(prompt_ids, completion_ids, self._thought_ids)

    def read(
        self,
        before: Sequence[int],
        ids: Sequence[int],
        eos_ids: Iterable[int] = (),
        prompt: object = "",
        call_form: CallForm | None = None,
    ) -> Turn:
        """The turn that `ids` are after the ids `before`, with its added special tokens, such as <answer>.

        `prompt` is the row's, which may have begun the answer.
        """
        last = prompt[-1] if isinstance(prompt, list) else {}
        begun = with_inline_thinking(last)["content"] if last.get("role") == "assistant" else ""
        cue = self.tokenizer.decode(before[-CUE_TOKENS - len(begun.encode()) :], skip_special=False)
        text = self.tokenizer.decode_following(before, ids, self.tokenizer.added_ids.difference(eos_ids))
        return read_turn(text, open_thought(cue, begun), call_form)

    @functools.cached_property
    def _thought_ids(self) -> frozenset[int]:
        marked = "".join(thought.opener + thought.closer for thought in THOUGHTS)
        return self.tokenizer.added_ids.intersection(self.tokenizer.encode(marked))

    def for_row(self, row: Row) -> "PromptFormat":
        """This format with the row's `tools` and `chat_template_kwargs` handed to the chat template."""
        return replace(self, variables={**self.variables, **template_variables(Cells(row))})

    def with_images(self, row: Row, *turns: str | list[Message]) -> "PromptFormat":
        """This format with the row's images. `turns` are all that may hold a place for one."""
        parts = count_parts(turns)
        if not (parts or image_columns(row)):
            return self
        if not self.tokenizer.imaging:
            raise UserError(
                f"{row.where} has images, but this model reads text alone. Set model_name to a Qwen2.5-VL, "
                "Qwen3-VL or SmolVLM model, or rename the column that holds them."
            )
        images = pictures(row)
        if parts not in (0, len(images)):
            raise UserError(
                f"{row.where}: the messages have {parts} image part(s), but the column 'images' has "
                f"{len(images)}. List one image there for each part, in order."
            )
        return replace(self, images=images, images_lead=not parts)

    def answer_start(self, text: str) -> int | None:
        """Where the template ends in a wrapped text; after the last question, if it holds several."""
        head, tail = self._ends
        last_tail = max(text.rfind(tail.strip()), 0)
        question = max(text.rfind(head.strip(), 0, last_tail), 0) if head.strip() else 0
        for marker in (tail, tail.lstrip(), tail.strip()):
            if marker and (start := text.find(marker, question)) >= 0:
                return start + len(marker)
        return None

    def describe(self) -> str:
        if self.template:
            line = f"Text prompts are wrapped in {self.template!r}"
        elif self.use_chat_template:
            line = "Text prompts are sent as a user turn of the model's chat template"
        else:
            line = "Text prompts are sent as plain text"
        if self.system_prompt:
            line += f"; chats start with the system prompt {textwrap.shorten(self.system_prompt, 80)!r}"
        if self.variables:
            line += f"; chat_template_kwargs is {json.dumps(dict(self.variables), default=str):.200}"
        return line + "."

    def settings(self) -> dict[str, Any]:
        """What is saved with an adapter, for `choose_format` to inherit."""
        imaging = self.tokenizer.imaging
        return {
            **({"min_pixels": imaging.min_pixels, "max_pixels": imaging.max_pixels} if imaging else {}),
            "prompt_template": self.template,
            "use_chat_template": self.use_chat_template,
            "system_prompt": self.system_prompt,
            "chat_template_kwargs": dict(self.variables) or None,
            **({"used_for": sorted(self.used_for)} if self.used_for else {}),
            **({} if self.own_template is None else {"chat_template": self.own_template}),
        }

    def wrapping_template(self, before_each: str = "") -> str:
        """The chat template under which each question is wrapped as a text prompt is."""
        head, tail = map(literal, self._ends)
        end = literal(self.tokenizer.special_tokens["eos_token"] + "\n\n")
        return (
            f"{{% for message in messages %}}\n{before_each}"
            f"{{% if message['role'] == 'user' %}}{{{{ {head} + message['content'] + {tail} }}}}"
            f"{{% elif message['role'] == 'assistant' %}}{{{{ message['content'] + {end} }}}}"
            "{% elif message['role'] == 'system' %}{{ message['content'] + '\\n\\n' }}{% else %}"
            "{{ raise_exception('This model was trained on system, user and assistant turns alone.') }}"
            "{% endif %}{% endfor %}"
        )

    def is_finished(self, prompt: str) -> bool:
        """Whether a text prompt is in its template already."""
        if self.sends_chat:
            return self._without_bos(prompt).startswith(self._chat_openings)
        return bool(self.template) and self._is_wrapped(prompt)

    @functools.cached_property
    def _shows_bare_questions(self) -> bool:
        """Whether nothing is lost of a lone text prompt, which spares checking each such row."""
        if not self.sends_chat:
            return True
        question = "MINIRLHF0QUESTION"
        text = self.render(question, "A test question")
        return question in text and (self.system_prompt or "").strip() in text

    @functools.cached_property
    def chat(self) -> ChatTemplate:
        variables = {**self.tokenizer.special_tokens, **self.variables}
        if self.wraps_turns:
            return ChatTemplate(self.wrapping_template(), variables, self.continues)
        as_turn = self.tokenizer.imaging.as_turn if self.tokenizer.imaging else dict
        return ChatTemplate(self.tokenizer.chat_template or "", variables, self.continues, as_turn)

    @property
    def _ends(self) -> tuple[str, str]:
        head, _, tail = (self.template or "").partition("{prompt}")
        return head, tail

    def _shown(self, prompt: str | list[Message], where: str) -> str | list[Message]:
        """The prompt as finished text, or as the messages for the chat template."""
        leading, numbered = len(self.images) * self.images_lead, bool(self.variables.get("add_vision_id"))
        if isinstance(prompt, str):
            if not (prompt.strip() or leading):
                raise UserError(f"{where}: the prompt is empty. Fill it in or remove the row.")
            if self.is_finished(prompt):
                if leading:
                    raise UserError(
                        f"{where}: the prompt is already in its template, which leaves no place for the "
                        "images. Give the bare question, or messages."
                    )
                return prompt
            if not self.sends_chat:
                return (marks(0, leading, numbered) + prompt).join(self._ends)
            prompt = [{"role": "user", "content": prompt}]
        messages = as_messages(prompt, where)
        if self.images:
            messages = with_marks(messages, leading, numbered, where)
        if self.wraps_turns:
            return messages
        if not self.tokenizer.chat_template:
            if self.template and [message["role"] for message in messages] == ["user"]:
                return replace(self, images_lead=False)._shown(messages[0]["content"], where)
            raise UserError(
                f"{where}: these are chat messages, but the model has no chat template. Use its instruct "
                "version, name a template with chat_template_path, or, for a single user turn, set "
                "prompt_template."
            )
        if self.system_prompt and all(message["role"] != "system" for message in messages):
            messages.insert(0, {"role": "system", "content": self.system_prompt})
        return messages

    def _is_wrapped(self, text: str) -> bool:
        head, tail = (self._without_bos(end).rstrip() for end in self._ends)
        if INSTRUCTION in head and RESPONSE in tail:  # Alpaca's preamble varies from row to row
            return RESPONSE in text.partition(INSTRUCTION)[2]
        text = self._without_bos(text)
        if not head:
            return text.rstrip().endswith(tail) and bool(tail or text.endswith(self._ends[1]))
        return text.startswith(head) and tail in text[len(head) :]

    def _without_bos(self, text: str) -> str:
        bos = self.tokenizer.bos_text
        return text.lstrip().removeprefix(bos).lstrip()

    @functools.cached_property
    def _chat_openings(self) -> tuple[str, ...]:
        """The markers, such as [INST] or <|im_start|>, that a rendered chat starts with."""
        openings = []
        for roles in (["user"], ["system", "user"]):
            try:
                text = self.chat.render([{"role": role, "content": "?"} for role in roles], "", True)
            except UserError:  # no system turns; a broken template shows when a row is rendered
                continue
            openings += re.findall(r"\A(?:<[^>\s]+>|\[[^\]\s]+\])", self._without_bos(text))
        return tuple(openings)


def choose_format(
    tokenizer: Tokenizer,
    config: ModelConfig,
    inherited: Mapping[str, Any],
    rows: Sequence[Row] = (),
    prompt_column: str = "prompt",
) -> PromptFormat:
    """The config wins, then the earlier stage's `settings()`, then what the rows show, then the default."""

    def setting(key: str, kind: type) -> Any:
        value = inherited.get(key) if getattr(config, key) is None else getattr(config, key)
        if value is not None and not isinstance(value, kind):
            raise UserError(f"The adapter was saved with {key}: {value!r}. Set {key} in the config.")
        return value

    own_template = _read_template(config.chat_template_path) or setting("chat_template", str)
    if own_template:
        tokenizer = replace(tokenizer, chat_template=own_template)
    template = setting("prompt_template", str)
    if template and template.count("{prompt}") != 1:
        raise UserError("The adapter's prompt_template lacks {prompt}. Set prompt_template in the config.")
    columns = (prompt_column, getattr(config, "completion_column", "completion"))
    if template is None and not own_template and (template := template_of(rows, *columns)):
        notice(f'The rows are in Alpaca form, so prompt_template is {template!r}. Set it to "" for none.')
    use_chat = setting("use_chat_template", bool)
    if use_chat is None:
        use_chat = tokenizer.chat_template is not None
    if use_chat and not template and tokenizer.chat_template is None:
        raise UserError(
            "use_chat_template is true, but the model has no chat template. Set it to false, "
            "or name one with chat_template_path."
        )
    if template and config.use_chat_template:
        warn('prompt_template comes before use_chat_template for text prompts. Set it to "" to send a chat.')
    if config.system_prompt and (template or not use_chat):
        warn("system_prompt is for chats, and text prompts are not sent as one. Put it in prompt_template.")
    if tokenizer.imaging:
        imaging = tokenizer.imaging
        least = setting("min_pixels", int) or imaging.min_pixels
        most = setting("max_pixels", int) or imaging.max_pixels
        if least > most:  # the one that the config sets moves the other
            least = most = config.min_pixels or most
        tokenizer = replace(tokenizer, imaging=replace(imaging, min_pixels=least, max_pixels=most))
    elif config.min_pixels or config.max_pixels:
        warn("min_pixels and max_pixels have no effect, as this model reads text alone.")
    system_prompt = setting("system_prompt", str)
    variables = (setting("chat_template_kwargs", dict) or {}) | shared_variables(rows)
    lasting = ("tools",) if isinstance(config, TrainConfig) else ("tools", "episodes")  # it has its own rows
    used_for = {use for use in lasting if use in str(inherited.get("used_for"))}
    return PromptFormat(
        tokenizer, template, use_chat, system_prompt, variables, own_template=own_template, used_for=used_for
    )


def _read_template(path: str | None) -> str | None:
    """Returns the template in a Jinja file, or that of a model's folder or hub name, as in TRL."""
    if not path:
        return None
    if os.path.isfile(path) or path.endswith((".jinja", ".jinja2", ".j2", ".txt")):
        template: str | None = read_text(path, MAX_TEMPLATE_BYTES)
    else:
        template = read_chat_template(model_folder(path, weights=False))
    if not template or "messages" not in template:
        raise UserError(f"chat_template_path: {path} holds no Jinja template that reads `messages`.")
    return template
