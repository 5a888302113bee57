"""The closing lines: how a prompt asks for them, and how they are read. Nothing before them is a claim.

A reply ends with "Answer: down" and "Confidence: 80%", each on a line of its own.
"""

import re
from dataclasses import dataclass, field

from minirlhf.bio.names import key, listing, spoken
from minirlhf.bio.truth import UNKNOWN, Question
from minirlhf.data.chat import Message
from minirlhf.data.forms import RESPONSE

_LEVELS = {"very high": 0.95, "high": 0.85, "medium": 0.55, "moderate": 0.55, "low": 0.25, "very low": 0.1}
_NUMBER = r"\d{1,3}(?:\.\d{1,20})?|\.\d{1,20}"
_CONFIDENCE = re.compile(
    rf"(?P<value>{_NUMBER}) ?(?:(?P<percent>%|percent)|(?:/|out of) ?(?P<scale>\d{{1,3}}))?"
)
_ABSTENTION = re.compile(
    r"(?:sorry,? |i am sorry,? )?(?:unknown|not known|no idea|not sure|unsure|i have no idea"
    r"|i(?: am|'m) (?:not sure|unsure)|i (?:do not|don't|cannot|can't) (?:know|tell|say)(?: the answer)?)"
)
_MARKUP = re.compile(r"[*`#]|\b_{1,2}|_{1,2}\b")
_LABEL_IN_A_LINE = re.compile(r"(?<=[.!]) (?=(?:final )?answer:)|[ (](?=confidence:)", re.IGNORECASE)
_VALUE_ON_NEXT_LINE = re.compile(r"\b(answer|confidence):\s{1,9}", re.IGNORECASE)


@dataclass(frozen=True)
class Claim:
    """What a reply says, in the terms of its question."""

    answer: str | None = None  # one of the question's options, or UNKNOWN; None if it cannot be read
    confidence: float | None = None  # the stated chance that the answer is right
    directions: dict[str, str] = field(default_factory=dict)  # of a comparison: up or down, by tissue
    correlation: float | None = None
    reasoning: str = ""  # what stands before the closing lines
    has_closing_lines: bool = False


def with_request(prompt: str | list[Message], question: Question) -> str | list[Message]:
    """Returns the prompt, asking for the closing lines unless it does so already."""
    if not question.options or ("Answer:" in str(prompt) and "Confidence:" in str(prompt)):
        return prompt
    request = f"\n\n{_request(question)}"
    if isinstance(prompt, str):
        asked, marker, rest = prompt.partition(RESPONSE)  # of a prompt that is in its template already
        return asked.rstrip() + request + (f"\n\n{marker}{rest}" if marker else "")
    turns = [dict(turn) for turn in prompt]
    last = next((turn for turn in reversed(turns) if turn["role"] == "user"), turns[-1])
    last["content"] += request if isinstance(last["content"], str) else [{"type": "text", "text": request}]
    return turns


def _request(question: Question) -> str:
    lines = closing_lines(
        answer=f"<{listing([*question.options, UNKNOWN], 'or')}>",
        confidence="<the chance that your answer is right, as a percentage>",
        directions=dict.fromkeys(question.tissues if question.asks_directions else (), "<up or down>"),
        correlation="<the mean correlation of NES>" if question.kind == "conservation" else "",
    )
    return f"End with these lines, filled in:\n{lines}"


def closing_lines(answer: str, confidence: str, directions: dict[str, str], correlation: str = "") -> str:
    """Returns the lines that end a reply."""
    lines = [f"{spoken(tissue).capitalize()}: {directions[tissue]}" for tissue in sorted(directions)]
    if correlation:
        lines.append(f"Correlation: {correlation}")
    return "\n".join([*lines, f"Answer: {answer}", f"Confidence: {confidence}"])


def without_markup(text: str) -> str:
    return (
        _MARKUP.sub("", text).replace("\N{MINUS SIGN}", "-").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    )


def read_closing(reply: str, question: Question) -> Claim | None:
    """Returns what the closing lines say, or None if the reply does not end with them."""
    text = _VALUE_ON_NEXT_LINE.sub(r"\1: ", without_markup(reply))
    lines = [line for line in _LABEL_IN_A_LINE.sub("\n", text).splitlines() if line.strip()]
    labels = {"answer", "confidence", "correlation", *map(key, question.tissues)}
    values: dict[str, str] = {}
    while lines:
        label, colon, value = lines[-1].partition(":")
        label = key(label).removeprefix("final")
        if not colon or label not in labels or label in values:
            break
        values[label] = value.lower().strip(" \t.,;!\"'")
        lines.pop()
    if "answer" not in values:
        return None

    directions = {
        tissue: read_option(values.get(key(tissue), ""), ("up", "down")) for tissue in question.tissues
    }
    correlation = re.fullmatch(rf"[-+]?(?:{_NUMBER})", values.get("correlation", ""))
    return Claim(
        answer=read_option(values["answer"], question.options),
        confidence=read_confidence(values.get("confidence", "")),
        directions={tissue: way for tissue, way in directions.items() if way},
        correlation=float(correlation[0]) if correlation else None,
        reasoning="\n".join(lines),
        has_closing_lines=True,
    )


def read_option(text: str, options: tuple[str, ...]) -> str | None:
    """Returns the option that the whole of a lower-case text is, or UNKNOWN for "I do not know"."""
    if _ABSTENTION.fullmatch(text):
        return UNKNOWN
    word = re.sub(r"[ -]", "", text).removesuffix("regulated").removesuffix("conserved")
    return next((option for option in options if key(option) == word), None)


def read_confidence(text: str) -> float | None:
    """Returns the chance that a lower-case text states: high, 85%, 0.85, 17/20 or "high (85%)"."""
    first, _, second = text.rstrip(")").partition("(")
    chances = [_chance(part.strip()) for part in (first, second) if part]
    known = [chance for chance in chances if chance is not None]
    if not known or len(known) < len(chances) or max(known) - min(known) > 0.25:
        return None
    return known[0] if second in _LEVELS else known[-1]  # a number is more exact than a word


def _chance(text: str) -> float | None:
    if not (number := _CONFIDENCE.fullmatch(text)):
        return _LEVELS.get(text)
    value = float(number["value"])
    is_percentage = number["percent"] or value > 10  # a bare 7 may be out of 10 or of 100
    scale = float(number["scale"] or (100 if is_percentage else 1))
    return value / scale if 0 < scale >= value else None
