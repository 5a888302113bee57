"""Finds the rows that mark themselves as not to be learnt from, by a weight of 0, a label or a failure."""

from collections.abc import Sequence

from minirlhf.data.limits import LeftOut
from minirlhf.data.row import Row

WEIGHTS = ("weight", "loss_weight", "sample_weight")
MARKS = ("label", "kto_tag", *WEIGHTS)
FAILURE = "success"  # false in an agent's failed episodes
_BAD, _GOOD = ("false", "0", "0.0"), ("true", "1", "1.0")


def wanted_rows(rows: Sequence[Row], marks: Sequence[str], left_out: LeftOut) -> list[Row]:
    """Returns the rows that none of these columns marks as unwanted."""
    unwanted = unwanted_rows(rows, marks)
    for row in rows:
        if name := unwanted.get(id(row)):
            reason = f"as they are marked unwanted ({name}: {row[name]})"
            left_out.add(row, reason, "If the column means something else, rename it.")
    return [row for row in rows if id(row) not in unwanted]


def unwanted_rows(rows: Sequence[Row], marks: Sequence[str] = MARKS) -> dict[int, str]:
    """Returns the `id` of each unwanted row, with the column that marks it."""
    marked = [(row, name) for row in rows for name in row if name.lower() in marks]
    found = [(row, name) for row, name in marked if _word(row[name]) in _BAD]
    if any(name.lower() == "label" for _, name in found) and not _labels_are_verdicts(rows):
        found = [(row, name) for row, name in found if name.lower() != "label" or _word(row[name]) == "false"]
    return {id(row): name for row, name in found}


def good_marks(row: Row) -> list[str]:
    """Returns the columns that say no more than that this row is one to learn from."""
    marks = [name for name in row if name.lower() in (*MARKS, FAILURE)]
    return [name for name in marks if _word(row[name]) == "true"]


def _labels_are_verdicts(rows: Sequence[Row]) -> bool:
    """Whether `label` holds 0 and 1 for bad and good answers, and not the classes that the answers name."""
    answers: dict[bool, set[str]] = {False: set(), True: set()}
    for row in rows:
        label, answer = _word(row.get("label")), row.get("completion") or row.get("messages")
        if label not in _BAD + _GOOD or answer is None:  # KTO's data has one of these two columns
            return False
        answers[label in _GOOD].add(str(answer[-1] if isinstance(answer, list) and answer else answer))
    one_answer_a_label = len(answers[False]) == len(answers[True]) == 1 and answers[False] != answers[True]
    return bool(answers[True]) and not (one_answer_a_label and len(rows) > 2)


def _word(value: object) -> str:
    return str(value).strip().lower()
