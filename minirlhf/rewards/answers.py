"""The one judge of the rewards that compare a reply with a row's answer."""

import unicodedata
from collections.abc import Callable, Sequence

from minirlhf.config import TaskConfig
from minirlhf.data.row import Row, column, places
from minirlhf.data.turn import as_turn
from minirlhf.errors import UserError, warn
from minirlhf.rewards.score import Score

Judge = Callable[[Row, str, Sequence[int]], Score]  # of a row, a completion's text and its ids
Splits = Sequence[Sequence[Row]]  # the training rows and the held-out ones
MakeJudge = Callable[[TaskConfig, Splits], Judge]
# Takes a row's labels and a reply. Returns the reply's answer, the label to show, and whether it is right.
Compare = Callable[[list[str], str], tuple[str | None, str, bool]]


def plain(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def accepted_answers(row: Row, name: str) -> list[str]:
    """Returns the answers in a column: one value, a list of them, or the last turn of a chat."""
    value = row.get(name)
    values = value if isinstance(value, list) else [value]
    if values and isinstance(values[-1], dict) and "content" in values[-1]:
        values = [values[-1]["content"]]
    if any(isinstance(item, dict | list) for item in values):
        hint = f" To reach inside, set answer_column to {name}.KEY." if isinstance(value, dict) else ""
        raise UserError(
            f"{row.where}: '{name}' must be text, a number or a list of them, but is {value!r:.80}.{hint}"
        )
    filled = [plain(str(item)) for item in values if item is not None and item == item]  # NaN is blank
    return [text for text in filled if text]


def answer_judge(
    reward: str,
    name: str,
    splits: Splits,
    compare: Compare,
    labels_of: Callable[[Row, str], list[str]] = accepted_answers,
    needs: str = "a value",
) -> Judge:
    """Returns a judge of a turn's reply alone, which so takes no answer from its thinking.

    It does not apply to a row with no label in the column `name`. A file of only such rows is refused.
    """
    for rows in splits:
        if unread := [row for row in rows if not labels_of(row, name)]:
            problem = f"finds {unread[0].get(name)!r:.80} in '{name}', but needs {needs}"
            if len(unread) == len(rows):
                try:
                    column(rows[0], name)
                except UserError as error:
                    raise UserError(f"{error} {reward} reads the answer there; set answer_column.") from None
                remedy = "Fix the rows, or set answer_column."
                raise UserError(f"{rows[0].where}: {reward} {problem}. No row has that. {remedy}")
            warn(f"{reward} does not apply to {len(unread)} rows: {places(unread)}. It {problem}.")

    def judge(row: Row, text: str, ids: Sequence[int]) -> Score:
        if not (labels := labels_of(row, name)):
            return Score(None)
        answer, label, correct = compare(labels, as_turn(text).reply)
        given = "no answer" if answer is None else f"answered {answer!r:.80}"
        reason = f"{given}; expected {label!r:.80}"
        return Score(float(correct), reasons={reward: reason}, correct=correct, answer=answer, label=label)

    return judge
