"""The built-in rewards. Each scores one completion from 0 to 1, and says why."""

import re
from collections import defaultdict
from collections.abc import Sequence

from minirlhf.config import TaskConfig
from minirlhf.data.rows import Row
from minirlhf.data.turn import as_turn
from minirlhf.errors import UserError, warn
from minirlhf.rewards.answers import (
    Judge,
    MakeJudge,
    Splits,
    accepted_answers,
    check_answers,
    compared,
    plain,
)
from minirlhf.rewards.maths import math_answer
from minirlhf.rewards.numbers import read_final_number, read_label
from minirlhf.rewards.recipes import OPEN_R1_REWARDS, TRL_REWARDS, of_reply
from minirlhf.rewards.score import Score

__all__ = ["BUILT_IN", "OURS", "Judge", "MakeJudge", "Splits", "read_final_number"]

_COMMA_NUMBER = re.compile(r"[-+−]?(?:\d{1,3}(?:\.\d{3})+|\d+)(?:,\d+)?")
_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2},\d{3}")
_POINT_OR_LATEX = re.compile(r"\d\.\d|\\")
_THOUGHT_MARKER = re.compile(r"[</]think|think>|THINK\\?\]|channel\\?\|?>")  # in a pattern
_IN_TABLE = re.compile(r"\.(csv|tsv|txt)(\.gz)? line$", re.IGNORECASE)  # of a row's source


def final_number(config: TaskConfig, splits: Splits) -> Judge:
    name = config.answer_column
    comma_files = _decimal_comma_files(splits, name)

    def label_of(row: Row) -> str | None:
        answers = accepted_answers(row, name)
        if len(answers) != 1:
            return None
        [text] = answers
        if row.source in comma_files and isinstance(row[name], str) and _COMMA_NUMBER.fullmatch(text):
            text = text.replace(".", "").replace(",", ".")
        return read_label(text)

    def judge(row: Row, text: str, ids: Sequence[int]) -> Score:
        if (label := label_of(row)) is None:
            return Score(None)
        answer = read_final_number(text)
        return compared("final_number", answer, label, answer == label)

    for rows in splits:
        check_answers("final_number", rows, name, lambda row: label_of(row) is not None, "one number")
    return judge


def _decimal_comma_files(splits: Splits, name: str) -> set[str]:
    """Returns the files in which 1,125 is a little over one. An answer such as 2,3 may also be a list."""
    decimals: dict[str, list[Row]] = defaultdict(list)
    thousands: dict[str, int] = defaultdict(int)
    with_points = set()
    for rows in splits:
        for row in rows:
            for text in accepted_answers(row, name):
                if _THOUSANDS.fullmatch(text):
                    thousands[row.source] += 1
                elif "," in text and _COMMA_NUMBER.fullmatch(text):
                    decimals[row.source].append(row)
                elif _POINT_OR_LATEX.search(text) and not _COMMA_NUMBER.fullmatch(text):
                    with_points.add(row.source)

    files = set()
    for source, found in decimals.items():
        # A spreadsheet writes the decimal mark of its language; a program's file needs more evidence.
        if source not in with_points and (_IN_TABLE.search(source) or len(found) > thousands[source]):
            files.add(source)
            warn(
                f"final_number reads this file's answers with decimal commas, as {found[0].where} has "
                f"{found[0][name]!r:.40}. If that is a list, use math_answer."
            )
    return files


def exact_match(config: TaskConfig, splits: Splits) -> Judge:
    def judge(row: Row, text: str, ids: Sequence[int]) -> Score:
        if not (accepted := accepted_answers(row, config.answer_column)):
            return Score(None)
        answer = plain(text)
        return compared("exact_match", answer or None, accepted[0], answer in accepted)

    for rows in splits:
        check_answers("exact_match", rows, config.answer_column, lambda row: True)
    return judge


def regex(config: TaskConfig, splits: Splits) -> Judge:
    if not config.reward_pattern:
        raise UserError("The regex reward needs reward_pattern. Set it to what a completion must contain.")
    if "\b" in config.reward_pattern:
        raise UserError(
            r"reward_pattern holds a backspace. In YAML write \b in 'single quotes'; in JSON, \\b."
        )
    try:
        pattern = re.compile(config.reward_pattern, re.DOTALL)
    except (re.error, OverflowError, RecursionError) as error:
        raise UserError(f"reward_pattern is not a valid regular expression: {error}.") from None

    is_about_thinking = _THOUGHT_MARKER.search(config.reward_pattern)

    def judge(row: Row, text: str, ids: Sequence[int]) -> Score:
        turn = as_turn(text)
        found = any(map(pattern.search, (turn, turn.in_tags()) if is_about_thinking else (turn.reply,)))
        return Score(float(found), reasons={"regex": "matches" if found else "does not match"})

    return judge


def length(config: TaskConfig, splits: Splits) -> Judge:
    if (target := config.reward_target_length) is None:
        raise UserError("The length reward needs reward_target_length. Set it to a number of tokens.")

    def judge(row: Row, text: str, ids: Sequence[int]) -> Score:
        # A ratio never flattens out, so a group that is far off still has a best completion.
        ratio = min(len(ids), target) / max(len(ids), target)
        return Score(ratio, reasons={"length": f"{len(ids)} tokens; the target is {target}"})

    return judge


OURS = {make.__name__: of_reply(make) for make in (final_number, math_answer, exact_match)}
OURS |= {"regex": regex, "length": length}
BUILT_IN: dict[str, MakeJudge] = {**OURS, **TRL_REWARDS, **OPEN_R1_REWARDS}
