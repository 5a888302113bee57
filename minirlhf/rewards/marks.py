"""Finds where a text gives its answer. `final_number` and `math_answer` both look here."""

import re

_MARK = re.compile(
    r"(?P<box>\\(?:boxed|fbox)\s*\{)"
    r"|<answer>(?=(?P<tagged>(?:(?!</?answer>).){0,2000})(?:</answer>|\Z))"
    r"|####(?![ *]*(?:\d+[.)] +\S|[^\W\d]))\s*(?P<line>[^\n#]{1,200})",  # not a heading: "#### 1. Add"
    re.DOTALL,
)
_LONGEST_BOX = 2000
_ANSWER_IS = re.compile(r"\banswer\W{0,3}(?:is\b:?|:)", re.IGNORECASE)
_SET_APART = re.compile(r"(?<!\\)\$+([^$]+)\$+|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)
_BOLD = re.compile(r"(?<![\w)])\*\*(.+?)\*\*")  # and not the power in 2**3
# The range is East Asian scripts.
_WORD = re.compile(r"(?<!\S)[^\W\d_]{2,}[.,:;]?(?!\S)|[\u3000-\ud7af，：]+|\n")


def marked_answer(text: str) -> str | None:
    """Returns the last answer in a box, in answer tags or after ####; None if the text marks none.

    A box that never closes gives "": it withdraws the earlier answers, and is none itself.
    """
    for mark in reversed(list(_MARK.finditer(text))):
        marked = _box(text, mark.end()) if mark["box"] else mark["tagged"] or mark["line"] or ""
        if marked is None:
            return ""
        is_placeholder = not marked.strip(". \n") or (mark["line"] and not re.search(r"[\d½⅓⅔¼¾⅛]", marked))
        if not is_placeholder:  # as in an echo of "put it in \boxed{}"
            return marked
    return None


def final_formula(text: str) -> str:
    """Returns the marked answer; or else a short reply whole, or the last formula of a longer one."""
    marked = marked_answer(text)
    text = _ANSWER_IS.split(text if marked is None else marked)[-1]
    if is_prose(text) or re.search("[\u3000-\ud7af]", text):
        text = _last_formula(text)
    return re.sub(r"(?<!\\)\$|\\[()\[\]]", "", _BOLD.sub(r"\1", text)).strip("* \n").removesuffix(".").strip()


def is_prose(text: str) -> bool:
    """Whether it has two words or more, besides LaTeX's and those that only join numbers."""
    words = re.findall(r"(?<![\\{a-zA-Z])[a-zA-Z]{2,}", re.sub(r"\\text\{[^{}]*\}", "", text))
    return len([word for word in words if word not in ("and", "or", "to")]) > 1


def _last_formula(sentences: str) -> str:
    """Returns what is last set apart as LaTeX or in bold, unless a number follows it between the words."""
    apart = [*_SET_APART.finditer(sentences)] or [*_BOLD.finditer(sentences)]
    rest = sentences[apart[-1].end() :] if apart else sentences
    formulas = [stretch for stretch in _WORD.split(rest) if re.search(r"[\d\\]", stretch)]
    return formulas[-1] if formulas else apart[-1][0] if apart else sentences


def _box(text: str, start: int) -> str | None:
    """Returns what stands between a brace and its partner; None if it never closes."""
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, start, start + _LONGEST_BOX):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)  # \{ is a set's brace
        if depth == 0:
            return text[start : brace.start()]
    return None
