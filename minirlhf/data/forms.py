"""The one step from a row, in any form that people publish, to a chat. No tokens yet.

A row itself is never changed: fingerprints, splits and rewards see it as it was read.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from minirlhf.data.cells import Cells
from minirlhf.data.images import image_columns
from minirlhf.data.marks import good_marks
from minirlhf.data.messages import Message, as_messages, is_trained, messages_in
from minirlhf.data.row import Row, column
from minirlhf.data.tool_calls import as_schemas, from_json
from minirlhf.errors import UserError

INSTRUCTION, INPUT, RESPONSE = "### Instruction:", "### Input:", "### Response:"
CHAT_COLUMNS = ("messages", "conversations", "conversation", "input.messages")

_SYSTEM_COLUMNS = ("system", "system_prompt")
_TOOL_COLUMNS = ("tools", "functions", "input.tools")
_OTHER_QUESTIONS = ("question", "problem", "instruction", "input", "query")


@dataclass(frozen=True)
class Chat:
    """What a row shows to the model, and what it should answer."""

    prompt: str | list[Message]  # text is one question, which PromptFormat wraps or sends as a user turn
    answers: list[list[Message]] = field(default_factory=list)  # later turns: one list in SFT, two in DPO
    variables: dict[str, Any] = field(default_factory=dict)  # for the chat template, such as tools
    from_text: bool = False  # its turns were text columns, so a prompt_template applies to them

    @property
    def messages(self) -> list[Message]:
        turns = [turn for answer in self.answers for turn in answer]
        return turns if isinstance(self.prompt, str) else self.prompt + turns

    @property
    def has_tools(self) -> bool:
        in_turns = any("tool_calls" in turn or turn["role"] == "tool" for turn in self.messages)
        return in_turns or "tools" in self.variables

    @property
    def characters(self) -> int:
        """The length of its texts."""
        texts = [turn["content"] for turn in self.messages if isinstance(turn["content"], str)]
        return sum(map(len, texts)) + (len(self.prompt) if isinstance(self.prompt, str) else 0)


class WholeTexts(NamedTuple):
    """Finished texts that each hold a prompt and its answer: one for SFT, two for DPO."""

    texts: list[str]

    @property
    def characters(self) -> int:
        return sum(map(len, self.texts))


@dataclass(frozen=True)
class Forms:
    """Reads rows as chats, and remembers what it left unread."""

    config: Any  # any config that has prompt_column
    input_heading: bool = False  # whether Alpaca's `input` goes under its heading
    is_finished: Callable[[str], bool] = lambda text: False  # whether a prompt is in its template already
    unused_columns: dict[str, None] = field(default_factory=dict)  # in the order met
    with_references: list[Row] = field(default_factory=list)  # prompts whose chat ended in its answer

    def prompt(self, row: Row) -> Chat:
        """Returns a row to sample for."""
        cells = Cells(row)
        name = prompt_source(cells, self.config.prompt_column)
        prompt = self._question(cells, name)
        is_whole_chat = name != self.config.prompt_column and len(prompt) > 1
        if is_whole_chat and isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            self.with_references.append(row)
            prompt = prompt[:-1]
        if answer_column := getattr(self.config, "answer_column", None):
            cells.mark(answer_column)  # rewards read it
        return self._chat(cells, prompt, [])

    def example(self, row: Row) -> Chat | WholeTexts:
        """Returns a row for SFT."""
        cells, config = Cells(row), self.config
        cells.mark(*good_marks(row))
        named = config.dataset_text_field  # no other column takes its place
        columns = (named,) if named else sft_columns(row, config.prompt_column, config.completion_column)
        if not columns:
            raise UserError(
                f"{row.where}: SFT needs 'text', '{config.prompt_column}' and '{config.completion_column}', "
                "'messages', or 'instruction' and 'output', filled in. prompt_column and completion_column "
                f"name other columns. This row has: {', '.join(map(str, row))}."
            )
        is_text = not isinstance(cells.take(named), list) if named else columns == ("text",)
        if is_text and messages_in(cells.text(columns[0])) is None:
            self._note_unused(cells)
            return WholeTexts([cells.text(columns[0])])
        if len(columns) == 1:
            prompt, answer = _split_at_first_answer(cells.messages(columns[0]))
            return self._chat(cells, prompt, [answer])
        answer = as_turns(cells.content(columns[1]), "assistant")
        return self._chat(cells, self._question(cells, columns[0]), [answer], trains_history=True)

    def pair(self, row: Row) -> Chat | WholeTexts:
        """Returns a row for DPO."""
        cells, prompt_column = Cells(row), self.config.prompt_column
        names = dpo_columns(cells, self.config.chosen_column, self.config.rejected_column)
        chosen, rejected = (cells.content(name) for name in names)
        source = prompt_source(cells, prompt_column)
        has_prompt = cells.get(source) is not None and source not in names
        if names == ("messages", "rejected_response"):  # it takes the place of the last answer
            chosen = cells.messages("messages")
            rejected = chosen[:-1] + as_turns(rejected, "assistant")
        if isinstance(chosen, str) and isinstance(rejected, str) and not has_prompt:
            _refuse_other_question(cells, chosen, rejected, prompt_column)
            self._note_unused(cells)
            return WholeTexts([chosen, rejected])

        history, answers = _split_pair(chosen, rejected, names, row.where)
        prompt_leads = has_prompt and cells.filled(source) and _leads_into(cells.get(source), history)
        if history and not prompt_leads:
            for name in (prompt_column, *CHAT_COLUMNS):
                cells.mark_if_repeated(name, history + answers[0])
            return self._chat(cells, history, answers)
        prompt = self._question(cells, source if has_prompt else prompt_column)
        if history:
            prompt = as_turns(prompt, "user") + history
        elif source in CHAT_COLUMNS and prompt[-1] in (answers[0][-1], answers[1][-1]):
            prompt = prompt[:-1]  # the chat holds one of the answers as well
        elif source != prompt_column and isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            raise UserError(
                f"{row.where}: '{source}' ends with an answer that is neither '{names[0]}' nor '{names[1]}'. "
                f"Remove that turn; or, if both go on from it, set prompt_column to {source}."
            )
        return self._chat(cells, prompt, answers)

    def _question(self, cells: Cells, name: str) -> str | list[Message]:
        """Returns a prompt column. Alpaca's `input`, or Dolly's `context`, joins its `instruction`."""
        if name in CHAT_COLUMNS and name != self.config.prompt_column:
            return cells.messages(name)
        question = cells.content(name)
        if name.lower() != "instruction" or not isinstance(question, str):
            return question
        is_dolly = cells.get("input") is None and cells.filled("response")
        extra_column = "context" if is_dolly else "input"
        if cells.get(extra_column) is None:
            return question
        extra = cells.text(extra_column)
        if not question:
            return extra
        heading = f"{INPUT}\n" if self.input_heading else ""
        return f"{question}\n\n{heading}{extra}" if extra.strip() else question

    def _chat(
        self,
        cells: Cells,
        prompt: str | list[Message],
        answers: list[list[Message]],
        trains_history: bool = False,
    ) -> Chat:
        """Returns the chat with what the row's other columns add: earlier turns, a system turn and tools."""
        from_text = isinstance(prompt, str)
        if not cells.unused():  # as in most rows, there are no other columns
            return Chat(prompt, answers, {}, from_text)
        if not (isinstance(prompt, str) and self.is_finished(prompt)):
            if history := _history(cells):
                turns = history + as_turns(prompt, "user")
                prompt = turns
                if trains_history:  # as LLaMA-Factory and ms-swift do, whose column it is
                    prompt, earlier = _split_at_first_answer(turns)
                    answers = [earlier + answers[0]]
            prompt = _with_system_turn(cells, prompt)
        if with_images := image_columns(cells.row):
            cells.mark(*with_images)
            prompt, *answers = _with_image_parts([prompt, *answers])
        chat = Chat(prompt, answers, template_variables(cells), from_text)
        self._note_unused(cells)
        return chat

    def _note_unused(self, cells: Cells) -> None:
        if cells.row.position:  # any other row was built by a task, for its own use
            self.unused_columns.update(cells.unused())


def as_turns(value: str | list[Message], role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def content(row: Row, name: str) -> str | list[Message]:
    """Returns a row's prompt as it has it, text or messages. `name` is prompt_column."""
    value = dict.get(row, name)
    if isinstance(value, str) and messages_in(value) is None:  # as in most rows
        return value
    cells = Cells(row)
    return cells.content(prompt_source(cells, name))


def prompt_source(cells: Cells, prompt_column: str) -> str:
    """Returns the column that holds the prompt. A name that the user chose has no stand-in."""
    if prompt_column != "prompt" or cells.get(prompt_column) is not None:
        return prompt_column
    if chat_column := next(filter(cells.filled, CHAT_COLUMNS), None):
        return chat_column
    if cells.filled("query") and cells.filled("response"):  # ms-swift's
        return "query"
    return "instruction" if cells.filled("instruction") else prompt_column


def sft_columns(row: Row, prompt_column: str, completion_column: str = "completion") -> tuple[str, ...]:
    """Returns the columns that SFT reads from this row; none if it is in no known form."""
    cells = Cells(row)
    forms: list[tuple[str, ...]] = [(prompt_column, completion_column)]
    if completion_column != "completion":  # a column that the user named is never passed over
        forms.append((prompt_source(cells, prompt_column), completion_column))
    else:
        forms += [("messages",), ("text",), ("instruction", "output"), ("conversations",), ("conversation",)]
        forms += [(prompt_column, "response"), ("instruction", "response"), ("query", "response")]
        forms += [(prompt_column, "output")]
    for form in forms:
        if cells.filled(form[0]) and cells.get(form[-1]) is not None:
            return form
    has_only_input = cells.get("instruction") == "" and cells.filled("input")
    if has_only_input and completion_column == "completion" and cells.get("output") is not None:
        return ("instruction", "output")
    return ()


def is_pair(row: Row) -> bool:
    """Whether the row has a chosen and a rejected answer under any of their usual names."""
    cells = Cells(row)
    return cells.get(dpo_columns(cells, "chosen", "rejected")[0]) is not None


def dpo_columns(cells: Cells, chosen_column: str, rejected_column: str) -> tuple[str, str]:
    """Returns the columns that hold a pair's two sides."""
    named = (chosen_column, rejected_column)
    if named != ("chosen", "rejected") or cells.get("chosen") is not None:
        return named
    forms = [("preferred_output", "non_preferred_output")]  # OpenAI's
    forms += [("messages", "rejected_messages"), ("messages", "rejected_response")]  # ms-swift's
    forms += [("response", "rejected_response"), ("chosen_response", "rejected_response")]
    forms += [("chosen_messages", "rejected_messages")]  # LLaMA-Factory's
    return next((form for form in forms if all(cells.get(name) is not None for name in form)), named)


def _split_at_first_answer(chat: list[Message]) -> tuple[list[Message], list[Message]]:
    """The prompt runs to the first user turn, so a greeting that opens the chat is not trained."""
    first_question = next((at for at, turn in enumerate(chat) if turn["role"] == "user"), 0)
    return chat[: first_question + 1], chat[first_question + 1 :]


def _split_pair(
    chosen: str | list[Message], rejected: str | list[Message], names: tuple[str, str], where: str
) -> tuple[list[Message], list[list[Message]]]:
    """Returns the turns that both sides start with, and each side's own."""
    sides = [as_turns(chosen, "assistant"), as_turns(rejected, "assistant")]
    shared = common_length(sides[0][:-1], sides[1][:-1])
    answers = [side[shared:] for side in sides]
    if any(turns[0]["role"] != "assistant" or turns[-1]["role"] != "assistant" for turns in answers):
        raise UserError(
            f"{where}: '{names[0]}' and '{names[1]}' must each end with an assistant turn, "
            "and differ in that turn alone or from an earlier assistant turn on."
        )
    if not all(any(map(is_trained, turns)) for turns in answers):
        raise UserError(f"{where}: an answer has weight 0, which leaves nothing to compare. Remove the row.")
    return sides[0][:shared], answers


def _leads_into(prompt: Any, history: list[Message]) -> bool:
    """Whether a pair's prompt comes before the turns that its sides share, as they do not repeat it."""
    if not history or history[0]["role"] == "assistant":
        return True
    last = prompt[-1] if isinstance(prompt, list) and isinstance(prompt[-1], dict) else {}
    is_repeated = any(turn["content"] == last.get("content") for turn in history)
    return last.get("role") == "system" and history[0]["role"] == "user" and not is_repeated


def _refuse_other_question(cells: Cells, chosen: str, rejected: str, prompt_column: str) -> None:
    """Two bare answers often start alike too, and their first words must not pass for the prompt."""
    if prompt_column != "prompt":
        column(cells.row, prompt_column)  # raises if it is misspelt
    shared = chosen[: common_length(chosen, rejected)]
    for name in filter(cells.filled, _OTHER_QUESTIONS):
        if str(cells.get(name)).strip() not in shared:
            raise UserError(
                f"{cells.row.where}: there is no '{prompt_column}', but there is '{name}'. "
                f"If that is the prompt, set prompt_column to {name}; if not, remove it."
            )
        cells.mark(name)


def _history(cells: Cells) -> list[Message]:
    """Returns the turns in `history`: pairs of a question and its answer, or messages."""
    history = cells.get("history")
    if isinstance(history, str) and re.match(r'\s*\[\s*(\[\s*"|\{\s*"|\])', history):
        history = from_json(history, f"{cells.row.where}: 'history'")
    if not isinstance(history, list):  # any other text is an ordinary column
        return []
    cells.mark("history")
    turns = []
    for item in history:
        if isinstance(item, list) and len(item) == 2:
            turns += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
        else:
            turns.append(item)
    return as_messages(turns, f"{cells.row.where}, 'history'") if turns else []


def _with_system_turn(cells: Cells, prompt: str | list[Message]) -> str | list[Message]:
    name = next(filter(cells.filled, _SYSTEM_COLUMNS), None)
    if name is None or not isinstance(cells.get(name), str):
        return prompt
    turns = as_turns(prompt, "user")
    if turns[0]["role"] == "system":
        cells.mark_if_repeated(name, turns)
        return prompt
    return [{"role": "system", "content": cells.text(name)}, *turns]


def _with_image_parts(chats: list[Any]) -> list[Any]:
    """LLaMA-Factory and ms-swift write <image> where each of a row's images goes."""

    def with_parts(turn: Message) -> Message:
        if turn["role"] != "user" or not isinstance(turn["content"], str) or "<image>" not in turn["content"]:
            return turn
        pieces = filter(None, re.split("(<image>)", turn["content"]))
        parts = [
            {"type": "image"} if text == "<image>" else {"type": "text", "text": text} for text in pieces
        ]
        return turn | {"content": parts}

    return [chat if isinstance(chat, str) else list(map(with_parts, chat)) for chat in chats]


def template_variables(cells: Cells) -> dict[str, Any]:
    """Returns what a row hands to the chat template: its tools, and TRL's `chat_template_kwargs`."""
    where, variables = cells.row.where, {}
    if cells.filled("chat_template_kwargs"):
        options = from_json(cells.take("chat_template_kwargs"), f"{where}: 'chat_template_kwargs'")
        if not isinstance(options, dict):
            raise UserError(f"{where}: 'chat_template_kwargs' must be an object, but is {options!r:.80}.")
        variables.update(options)
    if isinstance(cells.get("enable_thinking"), bool):  # verl's
        variables["enable_thinking"] = cells.take("enable_thinking")
    tools = variables.pop("tools", None)
    name = next(filter(cells.filled, _TOOL_COLUMNS), None)
    if schemas := as_schemas(cells.take(name) if name else tools, f"{where}, '{name or 'tools'}'"):
        variables["tools"] = schemas
    return variables


def shared_variables(rows: Sequence[Row]) -> dict[str, Any]:
    """Returns the template variables on which all rows agree, to be saved as if the config had set them."""
    shared: dict[str, Any] = {}
    for number, row in enumerate(rows):
        cells = {name: row.get(name) for name in ("chat_template_kwargs", "enable_thinking")}
        own = template_variables(Cells(Row(cells, row.source, row.position)))
        shared = {key: value for key, value in own.items() if not number or shared.get(key) == value}
        if not shared:
            break
    return {key: value for key, value in shared.items() if key != "tools"}


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    differences = (position for position, (a, b) in enumerate(zip(first, second)) if a != b)
    return next(differences, min(len(first), len(second)))
