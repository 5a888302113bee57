"""Rewards that compare answers as mathematics, through the math-verify library."""

import functools
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from minirlhf.config import TaskConfig
from minirlhf.errors import require
from minirlhf.rewards.answers import Judge, Splits, answer_judge
from minirlhf.rewards.guard import on_main_thread
from minirlhf.rewards.marks import final_formula
from minirlhf.rewards.numbers import read_final_number, read_label, read_only_number

_SECONDS = 5  # for reading one text, and for one comparison
_DECIMAL = re.compile(r"(?<![\w.])(?:\d*\.\d+(?:[eE][-+]?\d{1,3})?|\d+[eE][-+]?\d{1,3})(?![\d.])")
_UNIT = re.compile(
    r"(?<=[\w})])(?:\\?[ ,;])?\\(?:text|mbox)\{(?! ?(?:hundred|thousand|.illion))[^{}\d]+\}(?:\^.)?$"
)
_WORDS = re.compile(r"[^\W\d_]{2,}(?:[ '-][^\W\d_]+)*")
_WORD_IN_A_LIST = re.compile(
    r"(?<![\\\w^])(?!pi\b|inf|oo\b)([a-zA-Z]{2,})(?= ?,)|(?<=,) ?([a-zA-Z]{3,})(?=\W*$)"
)
Check = Callable[[str, str], tuple[str | None, bool]]  # of a label and a text: its answer, and if it is right


def math_answer(config: TaskConfig, splits: Splits) -> Judge:
    return _judge("math_answer", config.answer_column, splits, _compare_exactly)


def accuracy_reward(config: TaskConfig, splits: Splits) -> Judge:
    """TRL's and open-r1's: the answer must be in LaTeX, as in a box, and is compared to six decimals."""
    is_unset = config.answer_column == TaskConfig.answer_column
    column = "solution" if is_unset and "solution" in splits[0][0] else config.answer_column
    return _judge("accuracy_reward", column, splits, _compare_as_trl)


def _judge(reward: str, column: str, splits: Splits, check: Check) -> Judge:
    require("math_verify", "math", f"The reward {reward}")

    def compare(labels: list[str], reply: str) -> tuple[str | None, str, bool]:
        answers, verdicts = zip(*(check(label, reply) for label in labels))
        return answers[0], _number(labels[0]) or final_formula(labels[0]), any(verdicts)

    return answer_judge(reward, column, splits, compare)


def _compare_exactly(label: str, text: str) -> tuple[str | None, bool]:
    """Two plain numbers are compared as `final_number` does, and words as words. The rest is algebra."""
    expected, formula = final_formula(label), final_formula(text)
    if (value := _number(label)) is not None:
        number = read_final_number(text)
        if number is not None or read_only_number(formula) is not None:  # such as the 2 of "2 million"
            return number, number == value
    if formula and _bare(formula) == _bare(expected):
        return formula, True
    if not formula or all(_WORDS.fullmatch(_bare(one)) for one in (expected, formula)):
        return formula or None, False  # as algebra, "taste" and "state" would be one product
    gold, found = (_parsed(_exact(one)) for one in (expected, formula))
    return formula, _are_equal(gold, found)


def _number(label: str) -> str | None:
    """Returns the plain number that a label is. An equation or a list is more than the number in it."""
    return None if re.search(r"=|[a-zA-Z],|, ?[a-zA-Z]", final_formula(label)) else read_label(label)


def _bare(formula: str) -> str:
    """Returns a formula without what cannot change it: fonts, spacing, and the case of words."""
    text = re.sub(r"\\(?:text[a-z]*|math[a-z]{2}|mbox)\s*\{([^{}]*)\}", r"\1", formula)
    text = re.sub(r" (?=\W)|(?<=\W) ", "", " ".join(text.split()))
    return text.casefold() if _WORDS.fullmatch(text) else text


def _exact(formula: str) -> str:
    """Returns the formula with its decimals as fractions, its listed words as text, and no unit.

    The library would round a decimal, multiply the letters of a word, and take the ab of 2ab for a unit.
    """
    formula = _UNIT.sub("", formula)
    formula = _WORD_IN_A_LIST.sub(lambda word: f"\\text{{{word[1] or word[2]}}}", formula)
    return _DECIMAL.sub(
        lambda d: "{{\\frac{{{}}}{{{}}}}}".format(*Fraction(d[0]).as_integer_ratio()), formula
    )


def _are_equal(gold: list[Any], found: list[Any]) -> bool:
    import math_verify

    if not math_verify.verify(gold, found, numeric_precision=100, timeout_seconds=_time_limit()):
        return False
    # The library takes a tiny difference for none, as between 1/99! and 1/100!.
    are_numbers = all(getattr(one[0], "is_number", False) and one[0].is_finite for one in (gold, found))
    return not are_numbers or gold[0].doit().equals(found[0].doit()) is not False


@functools.lru_cache(maxsize=4096)
def _parsed(formula: str) -> list[Any]:
    return _read_latex(f"\\boxed{{{formula}}}", malformed_operators=True, nits=True)


def _compare_as_trl(label: str, text: str) -> tuple[str | None, bool]:
    import math_verify

    found = _read_latex(text, units=True)
    is_right = math_verify.verify(_parsed(final_formula(label)), found, timeout_seconds=_time_limit())
    return str(found[-1]) if found else None, is_right


def _read_latex(text: str, **repairs: bool) -> list[Any]:
    """Returns what math-verify finds in a text. `repairs` are the switches of its NormalizationConfig."""
    import math_verify
    from latex2sympy2_extended import NormalizationConfig

    target = math_verify.LatexExtractionConfig(
        try_extract_without_anchor=False,
        boxed_match_priority=0,
        normalization_config=NormalizationConfig(**repairs),
    )
    return math_verify.parse(text, [target], extraction_mode="first_match", parsing_timeout=_time_limit())


def _time_limit() -> Any:
    """The library's limit is an alarm signal, which only the main thread can set."""
    return _SECONDS if on_main_thread() else None
