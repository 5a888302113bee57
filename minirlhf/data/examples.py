"""From rows to what the loops train on: prompts (GRPO), examples (SFT) and pairs (DPO).

An answer's ids always follow the very ids that its prompt has at generation. Whatever a row holds and
the model does not see is announced, or is an error.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from minirlhf.config import DPOConfig, SamplingConfig, SFTConfig
from minirlhf.data.forms import Chat, WholeTexts, as_turns, common_length, content
from minirlhf.data.limits import LeftOut
from minirlhf.data.marks import FAILURE, MARKS, WEIGHTS, wanted_rows
from minirlhf.data.messages import Message, is_trained
from minirlhf.data.prompts import PromptFormat
from minirlhf.data.reader import ChatReader
from minirlhf.data.row import Row, places
from minirlhf.errors import UserError, notice, warn

__all__ = ["Example", "Pair", "Prompt", "encode_dpo", "encode_prompts", "encode_sft", "places"]

Turn = tuple[list[int], list[int]]  # a prompt's ids and its answer's


@dataclass(frozen=True, slots=True)
class Prompt:
    row: Row
    prompt: str | list[Message]  # as the row has it, for the reward functions
    ids: list[int]


@dataclass(frozen=True, slots=True)
class Example:
    row: Row
    ids: list[int]
    trained: list[bool]  # per token: is predicting it in the loss? Never the first, always the last


@dataclass(frozen=True, slots=True)
class Pair:
    row: Row
    prompt: list[int]
    chosen: list[int]
    rejected: list[int]
    scored: list[bool] | None = None  # of chosen + rejected, where others speak between an answer's turns


def token_count(item: Prompt | Example | Pair) -> int:
    """Returns the length that `max_length` limits, or for a prompt `max_prompt_length`."""
    if not isinstance(item, Pair):
        return len(item.ids)
    return len(item.prompt) + max(len(item.chosen), len(item.rejected))


def encode_prompts(rows: Sequence[Row], format: PromptFormat, config: SamplingConfig) -> list[Prompt]:
    reader, left_out = ChatReader(format, config), LeftOut(rows, config)
    prompts = []
    for row in rows:
        with left_out.if_faulty(row):
            chat = reader.forms.prompt(row)
            if left_out.is_far_too_long(row, "max_prompt_length", chat.characters):
                continue
            row_format = reader.format_for(row, chat)
            ids = row_format.encode(chat.prompt, row.where)
            row_format.require_shown(chat.prompt, [], row.where)
            if not left_out.is_too_long(row, "max_prompt_length", ids):
                # A reward gets text for a text prompt, whatever `system` and `history` add to it.
                is_extended = chat.from_text and not isinstance(chat.prompt, str)
                asked = content(row, config.prompt_column) if is_extended else chat.prompt
                prompts.append(Prompt(row, asked, ids))
    left_out.report(prompts)
    reader.announce()
    return prompts


def encode_sft(rows: Sequence[Row], format: PromptFormat, config: SFTConfig) -> list[Example]:
    reader, left_out = ChatReader(format, config), LeftOut(rows, config)
    keeps_all = config.data_version == 1  # release 0.1.0 trained on empty answers and failed episodes
    examples: list[Example] = []
    unanswered, unmarked = [], []
    for row in wanted_rows(rows, MARKS if keeps_all else (*MARKS, FAILURE), left_out):
        with left_out.if_faulty(row):
            chat = reader.forms.example(row)
            if left_out.is_far_too_long(row, "max_length", chat.characters):
                continue
            answers_only = config.completion_only_loss
            if isinstance(chat, WholeTexts):
                start = _answer_start(row, chat.texts[0], format, config)
                unmarked += [row] * (start is None)
                turns = [_text_turn(row, chat.texts[0], start, format)]
                is_empty = _is_blank(turns[0][1], format) and start is not None
            else:
                turns = _chat_turns(row, chat, reader.format_for(row, chat))
                answers_only = answers_only or any("weight" in turn for turn in chat.messages)
                unanswered += [row] * (chat.answers[0][-1]["role"] != "assistant")
                is_empty = _has_empty_answer(chat.answers[0])
            if not turns:
                left_out.add(row, "as every answer has weight 0")
            elif is_empty and not keeps_all:
                left_out.add(row, "as an empty answer would teach the model to stop at once")
            else:
                joined = _join(row, turns, answers_only)
                if not left_out.is_too_long(row, "max_length", max((each.ids for each in joined), key=len)):
                    examples += joined

    left_out.report(examples)
    reader.announce()
    if unanswered:
        notice(
            f"{len(unanswered)} rows have turns after the last answer, left untrained: {places(unanswered)}."
        )
    if unmarked and config.completion_only_loss:
        notice(
            f"Nothing marks where the answer starts in {len(unmarked)} 'text' rows, so every token of them "
            "is trained. To train on answers alone, set prompt_template or response_template."
        )
    return examples


def _has_empty_answer(messages: list[Message]) -> bool:
    answers = [turn for turn in messages if is_trained(turn) and not turn.get("tool_calls")]
    texts = (f"{turn['content'] or ''}{turn.get('reasoning_content') or ''}" for turn in answers)
    return not all(map(str.strip, texts))


def _is_blank(answer: list[int], format: PromptFormat) -> bool:
    return len(answer) < 16 and not format.tokenizer.decode(answer[:-1], skip_special=False).strip()


def _chat_turns(row: Row, chat: Chat, format: PromptFormat) -> list[Turn]:
    """Returns each trained answer after its own prompt."""
    [messages] = chat.answers
    if all(message["role"] != "assistant" for message in messages):
        raise UserError(f"{row.where}: nothing to train on, as no assistant turn follows a question.")
    turns = []
    prompt, turn_format = chat.prompt, format
    for position, message in enumerate(messages):
        if position:
            prompt = [*as_turns(chat.prompt, "user"), *messages[:position]]
        if position == 1:
            turn_format = replace(format, continues=False)  # only the row's prompt can begin an answer
        if is_trained(message):
            turns.append(turn_format.encode_exchange(prompt, message, row.where))
    if turns:
        format.require_shown(chat.prompt, messages, row.where)
    return turns


def _answer_start(row: Row, text: str, format: PromptFormat, config: SFTConfig) -> int | None:
    """Returns where the trained part of a whole text starts, or None if nothing marks it."""
    _refuse_images(row, format)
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


def _refuse_images(row: Row, format: PromptFormat) -> None:
    if format.with_images(row).images:
        raise UserError(
            f"{row.where}: a whole text, which holds both prompt and answer, leaves no place for the images. "
            "Give the prompt a column of its own, or use messages."
        )


def _text_turn(row: Row, text: str, start: int | None, format: PromptFormat) -> Turn:
    if start is not None:
        before = text[:start]
        return format.encode_text(before, row.where), format.encode_answer(before, text[start:], row.where)
    ids = format.end_once(format.encode_text(text, row.where))
    if len(ids) < 2 or not text.strip():
        raise UserError(f"{row.where}: the text is empty. Fill it in or remove the row.")
    return ids[:1], ids[1:]


def _join(row: Row, turns: Sequence[Turn], answers_only: bool) -> list[Example]:
    """Returns one example, and another wherever the template has rewritten the turns before an answer."""
    examples: list[Example] = []
    ids: list[int] = []
    trained: list[bool] = []
    for prompt, answer in turns:
        if prompt[: len(ids)] != ids:
            examples.append(Example(row, ids, trained))
            trained = [False] * common_length(prompt, ids)  # the last example has these
        predicted = [not answers_only and token >= 0 for token in prompt[len(trained) :]]  # never an image
        trained = trained + predicted + [True] * len(answer)
        trained[0] = False
        ids = prompt + answer
    return [*examples, Example(row, ids, trained)]


def encode_dpo(rows: Sequence[Row], format: PromptFormat, config: DPOConfig) -> list[Pair]:
    reader, left_out = ChatReader(format, config), LeftOut(rows, config)
    keeps_all = config.data_version == 1
    pairs, text_pairs = [], []
    for row in wanted_rows(rows, WEIGHTS, left_out):
        with left_out.if_faulty(row):
            chat = reader.forms.pair(row)
            if left_out.is_far_too_long(row, "max_length", chat.characters // 2):  # it holds two answers
                continue
            if isinstance(chat, WholeTexts):
                pair = _text_pair(row, chat.texts, format, config)
                text_pairs.append(pair)
                is_empty = _is_blank(pair.chosen, format)
            else:
                pair = _chat_pair(row, chat, reader.format_for(row, chat))
                is_empty = _has_empty_answer(chat.answers[0])
            longer = pair.prompt + max(pair.chosen, pair.rejected, key=len)
            lengths = {"max_prompt_length": pair.prompt, "max_length": longer}
            if is_empty and not keeps_all:
                left_out.add(row, "as the chosen answer is empty")
            elif pair.chosen == pair.rejected and not keeps_all:
                left_out.add(row, "as the same answer is chosen and rejected")
            # Both limits hear of the row, so that their remedies together keep it.
            elif not sum(left_out.is_too_long(row, key, ids) for key, ids in lengths.items()):
                pairs.append(pair)
    left_out.report(pairs)
    reader.announce()
    if text_pairs and reader.forms.unused_columns:
        first = text_pairs[0]
        warn(
            f"With no '{config.prompt_column}', a pair's prompt is the text that both sides start with: "
            f"{format.tokenizer.decode(first.prompt)!r:.80} in {first.row.where}. "
            "If an unused column holds the prompt, name it as prompt_column."
        )
    return pairs


def _text_pair(row: Row, texts: list[str], format: PromptFormat, config: DPOConfig) -> Pair:
    """Returns two whole texts as a pair. Its prompt is what both start with, and is not wrapped again."""
    _refuse_images(row, format)
    start = format.answer_start(texts[0])
    if start is None or not texts[1].startswith(texts[0][:start]):
        start = _shared_words(*texts)
    prompt = texts[0][:start]
    if not prompt.strip():
        raise UserError(
            f"{row.where}: there is no '{config.prompt_column}', and 'chosen' and 'rejected' do not start "
            "with the same text. Add the prompt, or name its column with prompt_column."
        )
    prompt_ids = format.encode_text(prompt, row.where)
    chosen, rejected = (format.encode_answer(prompt, text[start:], row.where) for text in texts)
    return Pair(row, prompt_ids, chosen, rejected)


def _shared_words(chosen: str, rejected: str) -> int:
    """Returns the length of the whole words that two texts start with. A space goes with the next word."""
    common = chosen[: common_length(chosen, rejected)]
    end = max(common.rfind(" "), common.rfind("\n") + 1, 0)
    return end or len(common)  # Chinese has no spaces


def _chat_pair(row: Row, chat: Chat, format: PromptFormat) -> Pair:
    prompt, chosen, chosen_scored = _side(row, chat.prompt, chat.answers[0], format)
    _, rejected, rejected_scored = _side(row, chat.prompt, chat.answers[1], format)
    scored = chosen_scored + rejected_scored
    return Pair(row, prompt, chosen, rejected, None if all(scored) else scored)


def _side(
    row: Row, prompt: str | list[Message], messages: list[Message], format: PromptFormat
) -> tuple[list[int], list[int], list[bool]]:
    """Returns the prompt's ids, one side's, and which of those are scored.

    A side is one sequence, as in a rollout: its earlier turns stay as they were written.
    """
    prompt_ids, ids = format.encode_exchange(prompt, messages[0], row.where)
    scored = [is_trained(messages[0])] * len(ids)
    others: list[Message] = []  # the turns since the last answer
    for position, message in enumerate(messages[1:], 1):
        if message["role"] != "assistant":
            others.append(message)
            continue
        history = [*as_turns(prompt, "user"), *messages[:position]]
        later = replace(format, continues=False)
        between = later.encode_between(history, len(others), row.where)
        _, answer = later.encode_exchange(history, message, row.where)
        ids += between + answer
        scored += [False] * len(between) + [is_trained(message)] * len(answer)
        others = []
    format.require_shown(prompt, messages, row.where)
    return prompt_ids, ids, scored
