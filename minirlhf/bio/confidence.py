"""Read the confidence that an answer states, in words, percentages, decimals or fractions."""

import re
from dataclasses import dataclass
from functools import lru_cache

_LEVELS = {"very high": 0.95, "high": 0.85, "medium": 0.55, "low": 0.25, "very low": 0.1, "zero": 0.0}
_SYNONYMS = {
    "very high": "extremely high|near certain|certain|complete|absolute|full|total",
    "high": "strong|great|highly|a lot of|good|considerable|substantial",
    "medium": "moderate|moderately|intermediate|middling|reasonable|fair",
    "low": "weak|little|limited|poor|uncertain",
    "very low": "extremely low|very little|minimal|hardly any|almost no",
    "zero": "none|no",
}
_LEVEL_OF = {word: _LEVELS[level] for level, more in _SYNONYMS.items() for word in [level, *more.split("|")]}
_WORD = "|".join(sorted(_LEVEL_OF, key=len, reverse=True))
_ONES = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_TENS = ("ten", "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_SPELT_VALUE = dict(zip(_ONES + _TENS, [*range(1, 10), *range(10, 100, 10)]))
_ANY_SPELT = "|".join(_SPELT_VALUE)
_SPELT = re.compile(
    rf"\b(?:{_ANY_SPELT})(?:[ -](?:{_ANY_SPELT}))?(?= (?:percent|per cent|out of|chances? in))|"
    rf"(?:(?<=out of )|(?<=chances in )|(?<=chance in ))(?:{_ANY_SPELT})\b"
)
_NUMBER = r"(?<![\w.])-?(?:\d{1,4}(?:[.,]\d{1,20})?|\.\d{1,20})(?!\d)"
_VALUE = (
    rf"(?:{_NUMBER}(?:%? ?(?:-|to) ?\d{{1,3}}(?:\.\d{{1,3}})?)?"
    r"(?: ?(?:%|percent|per cent)| ?(?:/|out of) ?\d{1,3}| in 10{1,2}\b)?"
    rf"|\b(?:not (?:very |that )?)?(?:{_WORD})(?:(?:[ -]to[ -]|[ /-]| or )(?:{_WORD}))?\b)"
)
_HEDGE = (
    r"(?:(?:about|around|roughly|approximately|only|just|fairly|quite|rather|relatively|maybe) |[~≈<>] ?)"
)
# A second value straight after the first: "high (85%)", but also "20% or 90%".
_GLOSS = rf"(?:(?:,? or | ?[(,:;=/-] ?| ){_HEDGE}?(?P<gloss>{_VALUE})(?= ?(?:[).,;\n]|$|or |\d)))?"
_NOT_STATISTICS = r"(?! ?(?:interval|limit|bound|band))"
_LABELLED = re.compile(
    rf"\b(?:confidence|(?:un)?certainty|conf|(?:probability|likelihood|chances?|odds)(?= ?[:=]| (?:that|"
    rf"of being)|(?<=ty) (?:of|at|is) {_HEDGE}?(?:0?\.\d|\d{{1,3}}%)))\b{_NOT_STATISTICS}"
    r"(?: (?:level|score|rating|estimate))?(?: ?\([^()\n]{1,20}\))?"
    r"(?P<about> (?:in|for|on|about|that|of being|regarding) [^\n.:;,]{1,80}?(?= is| ?:| at))?"
    rf"(?:[\s:=,;(\[]|- |\b(?:is|of|at|as|remains|would be|here|on balance|value|set|on the|stands|sits|"
    rf"seems|was|would|be|to|remain|therefore|thus|still|now|though|however|rated|assessed|overall|"
    rf"somewhat)\b){{1,12}}"
    rf"{_HEDGE}{{0,2}}(?P<value>{_VALUE}){_GLOSS}"
)
_LEADING = re.compile(
    rf"(?P<no>\bnot (?:have|say (?:\w{{1,8}} )?with|with) )?(?P<value>{_VALUE})(?: (?:level|degree) of)?"
    r"(?: |-(?=confidence (?:answer|call|guess|prediction|conclusion|claim|assessment|"
    r"estimate|result|finding)))(?:confidence|certainty|"
    rf"(?<=[%t\d] )(?:confident|sure|certain|chance|probability|likely))\b{_NOT_STATISTICS}(?! ?[:=]){_GLOSS}"
)
_DEGREES = {
    0.95: "absolutely|completely|totally|extremely|entirely|almost|virtually",
    0.85: "very|highly|quite|really",
    0.65: "fairly|reasonably|pretty|rather|relatively|mostly",
    0.55: "moderately|somewhat|partly",
    0.25: "slightly|barely|hardly|less|far from",
}
_DEGREE_OF = {word: value for value, group in _DEGREES.items() for word in group.split("|")}
_SELF_REPORT = re.compile(
    r"\b(?P<no>not (?:be |feel |say for )?(?:at all |too |so |that |particularly )?)?"
    rf"(?:(?P<degree>{'|'.join(_DEGREE_OF)}) )?"
    r"(?:confident|(?<!make )sure|certain(?= ?(?:[.,;!)\n]|$|that\b|about\b|of\b|it\b|the\b)))\b"
)
_TONE = {
    0.25: re.compile(
        r"\b(?:uncertain|unsure|(?:could|may|might) (?:\w{1,8} )?be wrong|(?:just|only|wild|more than)"
        r" (?:a )?guess|guessing|tentative(?:ly)?|(?:grain|pinch) of salt|not bet|"
        r"(?:lack|without) (?:any )?confidence|speculative|(?:i|have (?:my|some|serious)) doubts?)\b"
    ),
    0.95: re.compile(
        r"\b(?:definitely|certainly|undoubtedly|unquestionably|"
        r"(?:no|little|(?:without|beyond)(?: a| any)?) doubt)\b"
    ),
    0.65: re.compile(r"\b(?:probably|likely) (?:\w{1,12} )?(?:up|down|activated|suppressed)"),
    0.5: re.compile(r"\b(?:coin (?:flip|toss)|toss-up|50[/-]50|fifty-fifty)\b"),
    0.4: re.compile(r"\b(?:possibly|perhaps|maybe|might be) (?:\w{1,12} )?(?:up|down|activated|suppressed)"),
}
_EVIDENCE = {  # the weakest sign of all, used only where there is no other
    0.25: re.compile(r"\bevidence (?:\w{1,8} )?is (?:\w{1,8} )?(?:weak|thin|limited|scant|sparse|shaky)"),
    0.85: re.compile(r"\bevidence (?:\w{1,8} )?is (?:very )?(?:strong|solid|robust|compelling|overwhelming)"),
}
_SIDE_ISSUE = re.compile(
    r" ?\(?(?:in|for|on|about|of|regarding) (?:the |its |this )?(?:exact |precise |proposed |underlying )?"
    r"(?:magnitude|mechanis|size|effect size|explanation|cause)"
)
_OF_ERROR = re.compile(
    r" ?(?:(?:that )?(?:i am|this is|it is)|of(?: being)?) (?:wrong|mistaken|incorrect|error)"
)
_SCALE = re.compile(r"(?:\bscale (?:of|from) |\()[01] ?(?:-|to) ?(\d{1,3})\b(?!\.\d|%)")
_CHANCE_OF_A_DIRECTION = re.compile(
    r"(\d{1,3})% (?:chance|probability|likely)[a-z ]{0,30}? (up|down)(?:regulat\w{2,3})?\b|"
    r"\b(up|down)(?:regulat\w{2,3})?[ ,:(]{1,3}(?:(?:probability|likelihood|chance):? )?(\d{1,3})%"
)
_IN_DISAGREEMENT = re.compile(
    r"[^\n.;,:]{0,60}\b(?:disagree|conflict|inconsistent|not consistent|mixed|var[yi])"
)


@dataclass(frozen=True)
class Confidence:
    value: float | None
    problem: str = ""  # why a stated confidence has no value


@lru_cache(maxsize=256)
def read_confidence(text: str, in_one_direction: bool = False) -> tuple[Confidence, str]:
    """The confidence in plain `text`, and the text without the words that state it.

    With `in_one_direction`, the question asks how sure it is that one direction holds, so
    "90% sure that the missions disagree" states 0.1.
    """
    numbers: list[float] = []
    levels: list[float] = []

    def take(found: re.Match[str]) -> str:
        parts = found.groupdict()
        about = parts.get("about") or text[found.end() : found.end() + 90]
        if not _SIDE_ISSUE.match(about):
            flip = bool(in_one_direction and _IN_DISAGREEMENT.match(about))
            if _OF_ERROR.match(about) or "uncertainty" in found[0]:
                flip = not flip
            for stated in filter(None, [parts.get("value", found[0]), parts.get("gloss")]):
                is_number = any(character.isdigit() for character in stated)
                if is_number:
                    value = _number(stated, scale)
                else:
                    value = _level(stated) if "value" in parts else _degree(found)
                if "value" in parts and parts.get("no"):  # "I do not have high confidence"
                    value, is_number = _LEVELS["low"], False
                (numbers if is_number else levels).append(1 - value if flip else value)
        return f" {parts.get('about') or ''} "

    text = _SPELT.sub(lambda found: str(sum(_SPELT_VALUE[word] for word in re.split("[ -]", found[0]))), text)
    text = re.sub(r"\b(\d{1,3}) chances? in (\d{1,3})\b", r"confidence \1/\2", text)
    scale = next(map(float, _SCALE.findall(text)), 0.0)
    for pattern in (_LEADING, _LABELLED, _SELF_REPORT):
        text = pattern.sub(take, text)
    for hints in (_TONE, _EVIDENCE):
        if not numbers and not levels:
            levels = [value for value, pattern in hints.items() if pattern.search(text)]
    return _reconcile(numbers, levels), text


def likelier_direction(text: str) -> str:
    """Rewrites "70% chance of up, 30% chance of down" as the likelier direction, with that confidence."""
    found = _CHANCE_OF_A_DIRECTION.findall(text)
    chances = {after or before: int(first or last) for first, after, before, last in found}
    if len(found) != 2 or len(chances) != 2 or sum(chances.values()) != 100 or chances["up"] == 50:
        return text
    direction = "up" if chances["up"] > 50 else "down"
    return (
        f"{_CHANCE_OF_A_DIRECTION.sub(' ', text)}\n{direction}regulated.\nconfidence: {chances[direction]}%"
    )


def _reconcile(numbers: list[float], levels: list[float]) -> Confidence:
    """A number is more exact than a word, but all that was stated must tell one story."""
    stated = numbers + levels
    if not stated:
        return Confidence(None)
    if not all(0 <= value <= 1 for value in stated):
        return Confidence(None, "states a confidence that is no one value from 0 to 100%")
    if max(stated) - min(stated) > 0.255 or (numbers and max(numbers) - min(numbers) > 0.011):
        return Confidence(None, "states conflicting confidences")
    return Confidence(stated[0])


def _number(stated: str, scale: float) -> float:
    """`scale` is the top of the scale that the answer names, or 0 if it names none."""
    figures = [float(figure.replace(",", ".")) for figure in re.findall(r"\d*[.,]?\d+", stated)]
    scale = figures.pop() if re.search("/|out of|in", stated) else scale
    value = sum(figures) / len(figures)  # the middle of a range
    if "%" in stated or "cent" in stated:
        scale = 100
    scale = scale or (1 if value <= 1 else 10 if value <= 10 else 100)
    return -1.0 if stated.startswith("-") else value / scale


def _level(stated: str) -> float:
    values = [_LEVEL_OF[word] for word in re.findall(rf"\b(?:{_WORD})\b", stated)]
    if stated.startswith("not "):
        return _LEVELS["low" if values[0] > 0.5 else "medium"]
    if stated.startswith("moderately "):  # "moderately high"
        return (values[0] + values[-1]) / 2
    return sum(values) / len(values) if max(values) - min(values) < 0.5 else -1.0


def _degree(found: re.Match[str]) -> float:
    value = _DEGREE_OF.get(found["degree"], _LEVELS["high"])
    if found["no"]:  # "not entirely sure" is milder than "not sure"
        return _LEVELS["medium" if value > 0.9 else "low"]
    return value
