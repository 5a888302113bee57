"""From rows to what the loops train on: prompts (GRPO), examples (SFT) and pairs (DPO).

An answer's ids always follow the very ids that its prompt has at generation. A row that is too
long is left out and reported, never cut.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from minirlhf.config import DPOConfig, SamplingConfig, SFTConfig
from minirlhf.data import forms
from minirlhf.data.chat import Message
from minirlhf.data.forms import row_key
from minirlhf.data.prompts import PromptFormat
from minirlhf.data.rows import Row
from minirlhf.errors import UserError, notice, warn

__all__ = ["Example", "Pair", "Prompt", "encode_dpo", "encode_prompts", "encode_sft", "row_key"]

Turn = tuple[list[int], list[int]]  # a prompt's ids and its answer's


@dataclass(frozen=True)
class Prompt:
    row: Row
    prompt: str | list[Message]  # as the row has it, for the reward functions
    ids: list[int]


@dataclass(frozen=True)
class Example:
    row: Row
    ids: list[int]
    trained: list[bool]  # per token: is predicting it in the loss? Never the first, always the last


@dataclass(frozen=True)
class Pair:
    row: Row
    prompt: list[int]
    chosen: list[int]
    rejected: list[int]


def places(rows: Sequence[Row]) -> str:
    more = f" and {len(rows) - 3} more" if len(rows) > 3 else ""
    return ", ".join(row.where for row in rows[:3]) + more


def _warn_about(rows: Sequence[Row], problem: str) -> None:
    if rows:
        warn(f"{len(rows)} {'row has' if len(rows) == 1 else 'rows have'} {problem}: {places(rows)}.")


class _Limit:
    """A length limit, which remembers the rows that it turned away."""

    def __init__(self, config: object, key: str) -> None:
        self.key = key
        self.tokens: int | None = getattr(config, key)
        self.left_out: list[Row] = []
        self.longest = 0

    def admits(self, row: Row, ids: list[int]) -> bool:
        if self.tokens is None or len(ids) <= self.tokens:
            return True
        if (length := sum(token >= 0 for token in ids)) <= self.tokens:  # max_pixels limits the images
            return True
        self.left_out.append(row)
        self.longest = max(self.longest, length)
        return False

    def report(self, total: int) -> str:
        return (
            f"{len(self.left_out)} of {total} rows left out, longer than {self.key}={self.tokens} tokens: "
            f"{places(self.left_out)}. Set {self.key} to {self.longest} to keep them."
        )


def _report(kept: Sequence[Any], rows: Sequence[Row], *limits: _Limit) -> None:
    reports = [limit.report(len(rows)) for limit in limits if limit.left_out]
    if not kept:
        raise UserError(" ".join(["No rows to use.", *reports]))
    for report in reports:
        warn(report)


def encode_prompts(rows: Sequence[Row], format: PromptFormat, config: SamplingConfig) -> list[Prompt]:
    limit, prompts = _Limit(config, "max_prompt_length"), []
    for row in rows:
        prompt = forms.content(row, config.prompt_column)
        ids = format.for_row(row).with_images(row, prompt).encode(prompt, row.where)
        if limit.admits(row, ids):
            prompts.append(Prompt(row, prompt, ids))
    _report(prompts, rows, limit)
    return prompts


def encode_sft(rows: Sequence[Row], format: PromptFormat, config: SFTConfig) -> list[Example]:
    limit = _Limit(config, "max_length")
    examples: list[Example] = []
    unanswered, empty, unmarked = [], [], []
    for row in rows:
        columns = forms.sft_columns(row, config.prompt_column)
        if columns == ("text",):
            text = forms.text(row, "text")
            _refuse_images(row, format, "'text'")
            start = _text_answer_start(row, text, format, config)
            if start is None:
                unmarked.append(row)
            turns = [_text_turn(row, text, start, format)]
        else:
            prompt, rest = _sft_chat(row, columns, format, config)
            turns = list(_chat_turns(row, prompt, rest, format.for_row(row).with_images(row, prompt, rest)))
            if rest[-1]["role"] != "assistant":
                unanswered.append(row)
        if any(len(answer) == 1 for _, answer in turns):
            empty.append(row)
        joined = _join(row, turns, config.completion_only_loss)
        if limit.admits(row, max((example.ids for example in joined), key=len)):
            examples += joined
    _report(examples, rows, limit)
    _warn_about(empty, "an empty answer, which teaches the model to stop at once")
    _warn_about(unanswered, "turns after the last answer, which are not trained on")
    if unmarked and config.completion_only_loss:
        notice(
            f"Nothing marks where the answer starts in {len(unmarked)} 'text' rows, so every token of them "
            "is trained. To train on answers alone, set prompt_template or response_template."
        )
    return examples


def _refuse_images(row: Row, format: PromptFormat, columns: str) -> None:
    if format.with_images(row).images:
        raise UserError(
            f"{row.where}: a whole text in {columns} leaves no place for the images. "
            "Give the prompt a column of its own, or use messages."
        )


def _sft_chat(
    row: Row, columns: tuple[str, ...], format: PromptFormat, config: SFTConfig
) -> tuple[str | list[Message], list[Message]]:
    """The row's prompt, and the turns after it, of which the assistant's are trained."""
    if not columns:
        raise UserError(
            f"{row.where}: SFT needs 'text', '{config.prompt_column}' and 'completion', 'messages', or "
            f"'instruction' and 'output', filled in. This row has: {', '.join(map(str, row))}."
        )
    if columns == ("messages",):
        chat = forms.content(row, "messages")
        if isinstance(chat, str):
            raise UserError(
                f"{row.where}: 'messages' must be a list of messages, each with role and content."
            )
        return chat[:1], chat[1:]
    alpaca = columns[-1] == "input"
    prompt = forms.alpaca_prompt(row, format.template) if alpaca else forms.content(row, columns[0])
    return prompt, forms.as_turns(forms.content(row, columns[1]), "assistant")


def _chat_turns(
    row: Row, prompt: str | list[Message], rest: list[Message], format: PromptFormat
) -> Iterator[Turn]:
    if all(message["role"] != "assistant" for message in rest):
        raise UserError(f"{row.where}: nothing to train on, as no assistant turn follows a question.")
    for message in rest:
        if message["role"] == "assistant":
            yield _turn(row, prompt, message, format)
            format = replace(format, continues=False)  # an assistant turn right after it is a new one
        prompt = [*forms.as_turns(prompt, "user"), message]


def _turn(row: Row, prompt: str | list[Message], answer: Message, format: PromptFormat) -> Turn:
    before, after = format.render(prompt, row.where), format.render_answer(prompt, answer, row.where)
    return format.encode_text(before, row.where), format.encode_answer(before, after, row.where)


def _text_answer_start(row: Row, text: str, format: PromptFormat, config: SFTConfig) -> int | None:
    if marker := config.response_template:
        start = text.rfind(marker) + len(marker) if marker in text else None
    else:
        marker = (format.template or "").partition("{prompt}")[2]
        start = format.answer_start(text)
    if start is None and marker and config.completion_only_loss:
        raise UserError(
            f"{row.where}: the text lacks {marker!r}, after which the answer starts. Fix the row, set "
            "response_template to the marker that the rows use, or set completion_only_loss to false."
        )
    return start


def _text_turn(row: Row, text: str, start: int | None, format: PromptFormat) -> Turn:
    if start is not None:
        before = text[:start]
        return format.encode_text(before, row.where), format.encode_answer(before, text[start:], row.where)
    ids = format.end_once(format.encode_text(text, row.where))
    if len(ids) < 2 or not text.strip():
        raise UserError(f"{row.where}: the text is empty. Fill it in or remove the row.")
    return ids[:1], ids[1:]


def _join(row: Row, turns: Sequence[Turn], answers_only: bool) -> list[Example]:
    """One example, and another wherever the template has rewritten the turns before an answer."""
    examples: list[Example] = []
    ids: list[int] = []
    trained: list[bool] = []
    for prompt, answer in turns:
        if prompt[: len(ids)] != ids:
            examples.append(Example(row, ids, trained))
            trained = [False] * forms.common_length(prompt, ids)  # the last example has these
        predicted = [not answers_only and token >= 0 for token in prompt[len(trained) :]]  # never an image
        trained = trained + predicted + [True] * len(answer)
        trained[0] = False
        ids = prompt + answer
    return [*examples, Example(row, ids, trained)]


def encode_dpo(rows: Sequence[Row], format: PromptFormat, config: DPOConfig) -> list[Pair]:
    prompt_limit, limit = _Limit(config, "max_prompt_length"), _Limit(config, "max_length")
    pairs = []
    for row in rows:
        pair = _pair(row, format.for_row(row), config.prompt_column)
        longer = pair.prompt + max(pair.chosen, pair.rejected, key=len)
        # Both limits hear of the row, so that their remedies together keep it.
        if all([prompt_limit.admits(row, pair.prompt), limit.admits(row, longer)]):
            pairs.append(pair)
    _report(pairs, rows, prompt_limit, limit)
    _warn_about([p.row for p in pairs if p.chosen == p.rejected], "the same answer chosen and rejected")
    _warn_about([p.row for p in pairs if len(p.chosen) == 1], "an empty chosen answer")
    return pairs


def _pair(row: Row, format: PromptFormat, prompt_column: str) -> Pair:
    chosen, rejected = forms.content(row, "chosen"), forms.content(row, "rejected")
    if isinstance(chosen, str) and isinstance(rejected, str) and row.get(prompt_column) is None:
        _refuse_images(row, format, "'chosen' and 'rejected'")
        before, answers = _split_texts(row, chosen, rejected, format, prompt_column)
    else:
        *history, good = forms.as_turns(chosen, "assistant")
        *other_history, bad = forms.as_turns(rejected, "assistant")
        if history != other_history or {good["role"], bad["role"]} != {"assistant"}:
            raise UserError(
                f"{row.where}: 'chosen' and 'rejected' must each end with an assistant turn, "
                "and differ in that turn alone."
            )
        prompt = _pair_prompt(row, history, prompt_column)
        format = format.with_images(row, prompt)
        before = format.render(prompt, row.where)
        answers = [format.render_answer(prompt, answer, row.where) for answer in (good, bad)]
    answer_ids = [format.encode_answer(before, answer, row.where) for answer in answers]
    return Pair(row, format.encode_text(before, row.where), *answer_ids)


def _pair_prompt(row: Row, history: list[Message], prompt_column: str) -> str | list[Message]:
    """`history` is what both answers' chats start with: the whole prompt, or more turns after it."""
    if history and (not row.get(prompt_column) or history[0]["role"] in ("system", "user")):
        return history  # a prompt column beside whole chats only repeats their question
    prompt = forms.content(row, prompt_column)
    return [*forms.as_turns(prompt, "user"), *history] if history else prompt


def _split_texts(
    row: Row, chosen: str, rejected: str, format: PromptFormat, prompt_column: str
) -> tuple[str, list[str]]:
    """Two whole texts as their prompt and two answers. The prompt is finished text, so it is not wrapped."""
    start = format.answer_start(chosen)
    if start is None or not rejected.startswith(chosen[:start]):
        start = forms.shared_start(chosen, rejected)
    # Two bare answers often start alike too, and their first words must not pass for the prompt.
    lookalike = next((name for name in ("question", "instruction", "input", "query") if row.get(name)), None)
    if lookalike and str(row[lookalike]).strip() not in chosen[:start]:
        raise UserError(
            f"{row.where}: there is no '{prompt_column}', but there is '{lookalike}'. "
            f"If that is the prompt, set prompt_column to {lookalike}; if not, remove it."
        )
    if not chosen[:start].strip():
        raise UserError(
            f"{row.where}: there is no '{prompt_column}', and 'chosen' and 'rejected' do not start with the "
            "same text. Add the prompt, or name its column with prompt_column."
        )
    return chosen[:start], [chosen[start:], rejected[start:]]
