"""Reads the number that a text gives as its answer. Where that is no plain number, it reads none.

A number is plain if it is a decimal, a fraction or a mixed number, perhaps times a power of ten.
One that is part of anything more, such as 2^{10}, 5\\sqrt{2} or (4, 9), is not.
"""

import decimal
import re
import unicodedata
from fractions import Fraction

from minirlhf.rewards.marks import is_prose, marked_answer

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)\]%-])-[$€£]?)?"  # not the dash of 10-3
    r"(?:(?P<whole>\d+) (?=\d+/\d))?"
    rf"(?P<value>{_DIGITS})"
    r"(?:(?:[eE]| ?[×x*·] ?10\^)(?P<exponent>[-+]?\d{1,3})(?![\d^]|\.\d))?"
    rf"(?: ?/ ?(?P<divisor>-?{_DIGITS}))?",
    re.ASCII,
)
_ENDS_IN_INTEGER = re.compile(r"(?:\A|#### )(0|-?[1-9][0-9]{0,99})\Z")
_MOST_DIGITS = 1000

_PART = rf"(?:\{{ *(-?{_DIGITS}) *\}}|(\d))"
_LATEX_FRACTION = re.compile(rf"(?:(?<![\d.,])(\d+) ?)?\\[cdt]?frac *{_PART} *{_PART}")
_VULGAR = {"½": "1/2", "⅓": "1/3", "⅔": "2/3", "¼": "1/4", "¾": "3/4", "⅛": "1/8"}
_SPELLINGS = (  # each is rewritten in turn
    (r"\{,\}|,\\!|(?<=\d)(?:\\,|\\ |[\u2009\u202f\u00a0])(?=\d{3}(?!\d))", ","),
    (r"(?<=\d)\{\.\}|(?<=\d)．(?=\d)", "."),
    ("[⁄∕]", "/"),
    (r"\b[Nn]egative (?=\$?\d)", "-"),
    (r"[−–](?=[\d$\\.])|−", "-"),
    (r"\\(?=[$%])|\\!|\\displaystyle|\\left|\\right|\*\*(?!\d)|(?<![\d)])\*\*", ""),
    (r"\\[,;: ]|\\q?quad|~", " "),
    (r"\\times|\\cdot", "×"),
    (r"\^\{?\\circ\}?|\\degree", "°"),
    (r"\\(?:text[a-z]*|math[a-z]{2}|mbox)\s*\{([^{}]*)\}", r" \1 "),
    (r"(?<=10\^)\{([-+]?\d+)\}", r"\1"),
    (r"(?<=[a-z]{2}| m) ?(?:\^[23](?!\d)|\^\{[23]\}|[²³])", ""),  # a unit such as cm^2
    (r"(?:^|(?<=[={$(]))\s*- +(?=[\d\\])", "-"),
)
# What, beside a number, makes it part of a larger expression.
_BOUND_BEFORE = re.compile(
    r"""(?:
        (?: [\^_/√∛±] | \*\* | sqrt                       # a power, an index, a divisor or a root
          | \b(?:ln|log|exp|sin|cos|tan|minus)             # a function in plain letters
          | [≤≥≠] | [ ][<>!]= | [ ][<>][ ]                 # a bound
          | \\(?!approx|boxed|fbox|implies|therefore|to\b|\w+arrow)[a-zA-Z]+ (?:_\{?\w+\}?)?  # a function
          | \\[a-z]*frac\{.*\}                             # the second half of a fraction
          | \\[a-z]*binom\{.*\} | sqrt\[.*\]
        ) [ {(\[+-]*
      | (?: [\d)}π] | (?<![^\W\d])[a-z] ) [ ]? [×*·÷+] [ ]?  # the last term of a sum or a product
      | (?: [\dπ] | (?<![a-zA-Z'’])[a-z] ) [ ]? - [ ]?     # that of a difference, a range or a date
      | \d[ ]x[ ] | (?: [\d)-] | \b[a-z] ) \(              # a factor or an argument
      | \d[:.] | \d[eE][-+]?                               # a time, a version or an exponent
      | \d[,'’]                                            # the tail of 1,5 or 1'000
      | (?<![\\a-zA-Z]) (?!Rs|USD|EUR|GBP|INR) [a-zA-Z]+   # the end of a name, such as CO2
    )\Z""",
    re.VERBOSE,
)
_BOUND_AFTER = re.compile(
    r"""[)}]* [ ]?
        (?: \^ | \*\*\d | [√π⁰¹²³⁴-⁹⁻⅐-⅞]                  # a power, a root or a constant
          | \\(?![()\[\]\\]|approx|end)                    # any other LaTeX
          | /[ ]?(?:[\d\\(]|[nxy]\b) | [×*·÷+][ ]?[a-z\\(]\b  # a further term
        )
      | :\d | \.\d | \.\\[a-z] | [eE][-+]?\d                # a time, a version or a repeating decimal
      | [ ]?(?:pi|sqrt)\b | [a-z]\^ | \(                    # a factor
      | (?![ghlms])[a-z]\b | [abxyz][abcxyz]+\b             # a variable, and not a unit
      | [ ]?-[ ]?[nxyz]\b                                   # a further term
      | [KMB]\b | [ ]*(?i:hundred|thousand|[mb]illion|trillion|dozen|squared|cubed|factorial)""",
    re.VERBOSE,
)
_MORE_MATHS = re.compile(r"[<>≤≥∞π√^+×]|^!|\\[a-zA-Z]|\b[a-z] ?-|- ?[a-z]\b|[(\[].*,.*[)\]]")
_NEXT_EQUATION = re.compile(r"(?:[,;]|\bor\b|\band\b|\\\\)[\s$]*[a-zA-Z](?:_\{?\w\}?)? *=")
_IN_BRACKETS = re.compile(r"[(\[{][^()\[\]{}a-zA-Z]*\d *[,;] *-?[\d.]+ *[)\]}]")


def read_final_number(text: str) -> str | None:
    """Returns the last marked number, or else the last number, spelt so that equal values are equal texts."""
    if (marked := marked_answer(text)) is not None:
        return read_only_number(marked)
    plain = _plain(text)
    numbers = list(_NUMBER.finditer(plain))
    return _value(numbers[-1], plain) if numbers else None


def read_only_number(text: str) -> str | None:
    """Returns the number that a short answer is, or the result of its equation, if it holds no other."""
    if _NEXT_EQUATION.search(_plain(text.partition("=")[2])):  # x = 3 or x = 5
        return None
    plain = _plain(re.split(r"=|\\approx|≈", re.sub(r"[<>!]=", "<", text))[-1])
    numbers = list(_NUMBER.finditer(plain))
    if len(numbers) != 1:
        return None
    [number] = numbers
    around = plain[: number.start()].strip().removeprefix("+") + plain[number.end() :]
    return None if _MORE_MATHS.search(around) else _value(number, plain)


def read_label(text: str) -> str | None:
    """Returns the number in an answer column: a marked one, the only one, or the last of a sentence."""
    if whole := _ENDS_IN_INTEGER.search(text):  # most do, and a file may have a million
        return whole[1]
    is_worked = marked_answer(text) is not None or is_prose(text)
    return read_final_number(text) if is_worked else read_only_number(text)


def _plain(text: str) -> str:
    """Returns the text with LaTeX's and Unicode's spellings of plain numbers made ASCII."""
    text = re.sub(r"(?![0-9])\d", lambda digit: str(unicodedata.decimal(digit[0])), text)
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    text = re.sub(f" ?([{''.join(_VULGAR)}])", lambda match: " " + _VULGAR[match[1]], text)
    return _LATEX_FRACTION.sub(_as_slash, text)


def _as_slash(fraction: re.Match[str]) -> str:
    whole, *parts = fraction.groups()
    top, bottom = (part for part in parts if part)
    follows_minus = fraction.string[: fraction.start()].endswith("-")
    if (whole and not top.isdigit()) or (follows_minus and top.startswith("-")):
        return fraction[0]
    end = " " if fraction.string[fraction.end() :][:1].isdigit() else ""
    return f"{whole} {top}/{bottom}{end}" if whole else f"{top}/{bottom}{end}"


def _value(number: re.Match[str], text: str) -> str | None:
    start, end = number.span()
    if end - start > _MOST_DIGITS:
        return None
    before = text[max(start - 60, 0) : start]
    if _BOUND_BEFORE.search(before) or _BOUND_AFTER.match(text, end):
        return None
    is_digit_group = re.search(r"\d \Z", before) and re.match(r"\d{3}(?!\d)", number[0])  # 12 000
    is_fractional_part = re.search(r"\d and \Z", before) and number["divisor"]  # 2 and 1/2
    goes_on = "." in number["value"] and text.startswith(("...", "…"), end)  # 0.333...
    pairs = _IN_BRACKETS.finditer(before + text[start : end + 2])
    ends_a_pair = any(pair.end() > len(before) + end - start for pair in pairs)  # (4, 9)
    if is_digit_group or is_fractional_part or goes_on or ends_a_pair:
        return None

    value = Fraction(number["value"].replace(",", "")) * Fraction(10) ** int(number["exponent"] or 0)
    divisor = Fraction((number["divisor"] or "1").replace(",", ""))
    if not divisor or (number["whole"] and value >= divisor):
        return None
    value = int(number["whole"] or 0) + value / divisor
    exact = decimal.Context(prec=max(100, end - start), traps=[])
    digits = exact.divide(value.numerator, value.denominator).normalize(exact)
    return f"{exact.minus(digits) if number['minus'] else digits:f}"
