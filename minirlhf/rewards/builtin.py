"""The built-in rewards. Each scores one completion from 0 to 1, and says why."""

import re
from collections import defaultdict
from collections.abc import Sequence

from minirlhf.config import TaskConfig
from minirlhf.data.rows import Row
from minirlhf.data.turn import as_turn
from minirlhf.errors import UserError, warn
from minirlhf.rewards.answers import Judge, MakeJudge, Splits, accepted_answers, answer_judge, plain
from minirlhf.rewards.maths import math_answer
from minirlhf.rewards.numbers import read_final_number, read_label
from minirlhf.rewards.recipes import OPEN_R1_REWARDS, TRL_REWARDS
from minirlhf.rewards.score import Score

__all__ = ["BUILT_IN", "OURS", "Judge", "MakeJudge", "Splits"]

_COMMA_NUMBER = re.compile(r"[-+−]?(?:\d{1,3}(?:\.\d{3})+|\d+)(?:,\d+)?")
_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2},\d{3}")
_POINT_OR_LATEX = re.compile(r"\d\.\d|\\")
_THOUGHT_MARKER = re.compile(r"[</]think|think>|THINK\\?\]|channel\\?\|?>")  # in a pattern
_IN_TABLE = re.compile(r"\.(csv|tsv|txt)(\.gz)? line$", re.IGNORECASE)  # of a row's source


def final_number(config: TaskConfig, splits: Splits) -> Judge:
    comma_files = _decimal_comma_files(splits, config.answer_column)

    def labels_of(row: Row, name: str) -> list[str]:
        answers = accepted_answers(row, name)
        if len(answers) != 1:
            return []
        [text] = answers
        if row.source in comma_files and isinstance(row[name], str) and _COMMA_NUMBER.fullmatch(text):
            text = text.replace(".", "").replace(",", ".")
        label = read_label(text)
        return [] if label is None else [label]

    def compare(labels: list[str], reply: str) -> tuple[str | None, str, bool]:
        answer = read_final_number(reply)
        return answer, labels[0], answer in labels

    needs = "one number (math_answer reads LaTeX, sets and intervals)"
    return answer_judge("final_number", config.answer_column, splits, compare, labels_of, needs)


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
    def compare(labels: list[str], reply: str) -> tuple[str | None, str, bool]:
        answer = plain(reply)
        return answer or None, labels[0], answer in labels

    return answer_judge("exact_match", config.answer_column, splits, compare)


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


OURS = {make.__name__: make for make in (final_number, math_answer, exact_match, regex, length)}
BUILT_IN: dict[str, MakeJudge] = {**OURS, **TRL_REWARDS, **OPEN_R1_REWARDS}
