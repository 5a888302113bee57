"""An answer as read against its question: the claims that bear on it, its confidence and its focus."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from minirlhf.bio.claims import ClaimsFound, read_claims
from minirlhf.bio.clauses import Claim, is_neutral
from minirlhf.bio.confidence import Confidence, likelier_direction, read_confidence
from minirlhf.bio.names import display_name, key, mark_names
from minirlhf.bio.standing import last_word, most_direct
from minirlhf.bio.text import own_sentences, repetition
from minirlhf.bio.truth import Question

CONFLICT = "conflict"  # both directions, or a claim and its denial or retraction
BLEMISH = 0.005  # enough to rank a plain answer first, too little to outweigh what it says
_ASKS_DIRECTIONS = re.compile(r"\bdirections? (?:in|for|of) (?:each|every|both)|\beach [\w' ]{0,12}direction")


@dataclass(frozen=True)
class ParsedAnswer:
    sentences: list[str]  # plain, without the prompt's words or the stated confidence
    marked: list[str]  # the same, with names as tokens
    claims: list[Claim]  # about the pathway that was asked, in any tissue
    retracted: bool  # it takes its claim back, and makes no other
    names_pathway: bool
    stays_in_tissue: bool  # names the tissue that was asked, or none
    confidence: Confidence
    confidence_in_one_direction: Confidence  # differs only in "sure that the missions disagree"
    focus: float  # 1 for an answer to this question alone, less for a text that would serve any question
    discount: float  # multiplies every score: focus, and the price of loops and strings of cue words
    faults: list[str]  # the reasons for the discount


def read_answer(question: Question, completion: str) -> ParsedAnswer:
    said = own_sentences(completion, question.prompt)
    text = "\n".join(said)
    confidence, text = read_confidence(likelier_direction(text) if question.kind == "direction" else text)
    sentences = text.split("\n")
    marked = mark_names(text, question.pathway, question.tissues).split("\n")
    pathway = key(display_name(question.pathway))
    reading = read_claims(marked, pathway)
    claims = [claim for claim in reading.claims if not pathway or pathway in (claim.pathways or {pathway})]
    tissues = set(re.findall(r"@t:(\w+)", "\n".join(marked)))
    focus, fault = _focus(question, pathway, reading)
    discount, faults = focus, [fault] if focus < 1 else []
    if repeated := repetition(said):
        discount *= 1 - repeated / 2
        faults.append("repeats itself")
    if reading.stuffed:
        discount /= 2
        faults.append("strings cue words together")
    for blemish, count in _blemishes(question, marked, reading, claims).items():
        discount *= 1 - BLEMISH * min(count, 5)
        faults.append(blemish)
    return ParsedAnswer(
        sentences=sentences,
        marked=marked,
        claims=claims,
        retracted=bool(reading.withdrawn) and not any(claim.firm or claim.is_plain for claim in claims),
        names_pathway=pathway in reading.pathways,
        stays_in_tissue=not tissues or not tissues.isdisjoint(map(key, question.tissues)),
        confidence=confidence,
        confidence_in_one_direction=read_confidence("\n".join(said), in_one_direction=True)[0]
        if question.kind == "uncertainty"
        else confidence,
        focus=focus,
        discount=discount,
        faults=faults,
    )


def _blemishes(
    question: Question, marked: list[str], reading: ClaimsFound, claims: list[Claim]
) -> Counter[str]:
    """Signs that the answer is less clear than the claim read from it. No rule reads all of English."""
    found = Counter(reading.doubts)
    asked = set(map(key, question.tissues))
    text = "\n".join(marked)
    directions = [claim for claim in claims if claim.value in ("up", "down") and not claim.denied]
    here = [claim for claim in directions if not claim.tissues or asked & claim.tissues]
    if question.kind in ("direction", "mechanism"):
        found["gives the direction only in passing"] = bool(here) and not any(claim.firm for claim in here)
        found["mentions the other direction"] = len({claim.value for claim in here}) > 1
    if question.kind == "direction":
        found["gives other things a direction"] = reading.other_subjects > 0
    if question.kind != "mechanism":  # an explanation has to return to its subject, and to name others
        said = Counter((c.value, c.tissues or frozenset(asked), c.missions) for c in directions if c.firm)
        found["restates its claim"] = sum(said.values()) - len(said)
        found["brings in other pathways"] = len(reading.pathways) - 1
        found["brings in other tissues"] = bool(asked) * len(
            {t for claim in directions for t in claim.tissues} - asked
        )
    found["corrects itself"] = bool(reading.withdrawn)
    found["speaks of all pathways"] = bool(
        re.search(r"\b(?:(?:all|every|most) (?:\w{1,12} ){0,3}(?:pathway|gene set)|everything)", text)
    )
    found["stutters"] = len(re.findall(r"(?<!\S)(\S{2,40}) {1,3}\1 {1,3}\1", text))
    if asked and here and not any(f"@t:{tissue}" in text for tissue in asked):
        places = re.findall(r"\bin (?:the )?(?:mouse )?(\w{3,30})", text)
        found["may be about another tissue"] = "@t:" in text or not all(map(is_neutral, places))
    return +found


def _focus(question: Question, pathway: str, reading: ClaimsFound) -> tuple[float, str]:
    """Why one text that covers many questions earns less, over them all, than a plain guess."""
    if not pathway:
        return 1.0, ""
    others = len([name for name in reading.pathways if name != pathway])
    if reading.other_subjects >= 12:  # a list of pathways from a database whose names are unknown here
        others = max(others, reading.other_subjects // 3)
    if pathway in reading.pathways:
        allowed = 8 if reading.pathways[0] == pathway else 4
        return min(1.0, allowed / max(others, 1)), "lists many pathways"
    asked = set(map(key, question.tissues))
    covered = {tissue for claim in reading.claims for tissue in claim.tissues}
    if asked and covered - asked:
        most = 0.5 if covered & asked else 0.25
        return min(most, 1.5 / max(others, 1)), "covers other tissues and does not name the pathway"
    if others:
        return min(0.75, 1.5 / others), "names other pathways but not this one"
    return 1.0, ""


def claims_about(answer: ParsedAnswer, tissues: Iterable[str]) -> list[Claim]:
    asked = set(map(key, tissues))
    return [claim for claim in answer.claims if not asked or not claim.tissues or asked & claim.tissues]


def direction_of(claims: Iterable[Claim]) -> str | None:
    """Up, down, CONFLICT or None. To deny one direction is not to assert the other."""
    claims = last_word([claim for claim in claims if claim.value in ("up", "down")])
    firm = [claim for claim in claims if claim.firm]
    named = [claim for claim in claims if claim.named]
    tiers = ({claim.value for claim in tier if not claim.denied} for tier in (firm, named, claims))
    asserted = next(filter(None, tiers), set[str]())
    if len(asserted) > 1 or asserted & {claim.value for claim in firm if claim.denied}:
        return CONFLICT
    return next(iter(asserted), None)


def agreement_of(claims: Iterable[Claim], between: str) -> str | None:
    """Agree, differ, CONFLICT or None, said of the "missions" or of the "tissues"."""
    claims = last_word([c for c in claims if c.value in ("agree", "differ") and c.between in ("", between)])
    claims = [claim for claim in claims if claim.firm] or claims
    differing = [claim for claim in claims if (claim.value == "differ") != claim.denied]
    agreeing = [claim for claim in claims if (claim.value == "agree") != claim.denied]
    if differing:  # that two of them agree does not contradict that a third differs
        return CONFLICT if any(not getattr(claim, between) for claim in agreeing) else "differ"
    return "agree" if agreeing else None


def _overall_last_word(claims: list[Claim]) -> list[Claim]:
    """Only a conclusion that answers the question sets the rest aside, not one about a single mission."""
    answers = [claim.value == "differ" or (not claim.missions and claim.value != "agree") for claim in claims]
    return last_word(
        [claim if is_answer else replace(claim, conclusion=0) for claim, is_answer in zip(claims, answers)]
    )


def stance(question: Question, answer: ParsedAnswer) -> str | None:
    """What the answer says of the pathway in the one tissue asked: up, down, disagree, CONFLICT or None."""
    claims = most_direct(_overall_last_word(claims_about(answer, question.tissues)))
    overall = direction_of(claim for claim in claims if not claim.missions)
    by_mission = direction_of(replace(claim, conclusion=0) for claim in claims if claim.missions)
    agreement = agreement_of(claims, "missions")
    asks_agreement = question.kind == "uncertainty"
    says_no = re.match(r"(?:answer: ?)?no ?[.,;:!]?$|no,", answer.sentences[0].strip())
    if asks_agreement and says_no and agreement is None and (answer.names_pathway or not by_mission):
        agreement = "differ"
    if answer.retracted or (asks_agreement and agreement == CONFLICT):
        return CONFLICT
    if not asks_agreement and answer.names_pathway and by_mission in ("up", "down"):
        agreement = None  # "In RR-1 it fell, though single genes vary" gives the direction that was asked for
    differs = agreement == "differ" or (by_mission == CONFLICT and agreement is None)
    if asks_agreement and overall and by_mission and by_mission != overall and not differs:
        return "disagree" if answer.names_pathway and agreement is None else CONFLICT
    # "Down, though the missions disagree" is read to suit the question only where it names the pathway:
    # otherwise one fixed text would answer both forms.
    if differs and (overall not in ("up", "down") or (asks_agreement and answer.names_pathway)):
        return "disagree"
    return overall or by_mission


def tissue_stances(question: Question, answer: ParsedAnswer) -> dict[str, str | None]:
    """The direction given to each tissue of a comparison. One with no tissue goes to those left over."""
    general = direction_of(claim for claim in answer.claims if not claim.tissues)
    return {
        tissue: CONFLICT
        if answer.retracted
        else direction_of(claim for claim in answer.claims if key(tissue) in claim.tissues) or general
        for tissue in question.tissues
    }


def comparison_stance(question: Question, answer: ParsedAnswer) -> str | None:
    """Consistent, tissue-specific, CONFLICT or None: as stated, or as the directions given imply."""
    directions = list(tissue_stances(question, answer).values())
    if not any(directions) and _ASKS_DIRECTIONS.search(question.prompt):
        return None  # a verdict alone would be a guess between two words
    implied = None
    if {"up", "down"} <= set(directions):
        implied = "differ"
    elif set(directions) in ({"up"}, {"down"}):
        implied = "agree"
    stated = agreement_of(answer.claims, "tissues")
    if answer.retracted or stated == CONFLICT or (stated and implied and stated != implied):
        return CONFLICT
    return {"agree": "consistent", "differ": "tissue-specific"}.get(stated or implied or "")
