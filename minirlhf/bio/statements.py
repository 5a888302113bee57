"""A strict reader for a reply without closing lines: "Hypoxia is downregulated in the liver."

Every clause must be a plain statement about what was asked, or a confidence. One word more makes the
whole reply unreadable, since that word may deny, doubt or withdraw the rest. So there is no rule for
negation here, and no reason to add one: a reply that needs it should end with the closing lines.
"""

import re

from minirlhf.bio.closing import Claim, read_confidence, read_option, without_markup
from minirlhf.bio.names import display_name, key, spoken
from minirlhf.bio.truth import UNKNOWN, Question

MAX_CHARACTERS = 1000
_UP = "up[ -]?regulated|activated|increased|elevated|induced|up"
_DOWN = "down[ -]?regulated|suppressed|decreased|reduced|repressed|inhibited|down"

# The text is in lower case, with PATHWAY for the pathway that was asked about, and T0, T1... for its tissues.
_CLAUSE_END = re.compile(
    rf"[.!;](?:\s|$)|\n|(?:, |,? (?:and|but|while|whereas) |(?<=specific): |(?<=consistent): )"
    rf"(?=(?:{_UP}|{_DOWN})\b|PATHWAY)|[,(] ?(?=confidence)|,? (?=with .{{1,12}} confidence)"
)
_CIRCUMSTANCE = re.compile(
    r"^T\d+:"
    r"|\bin (?:both )?(?:the )?(?:mouse )?T\d+(?:(?:,|,? and) (?:in )?(?:the )?T\d+)*(?: tissues?)?"
    r"(?: of (?:flown|spaceflight) mice)?"
    r"|\b(?:during|after|in|under|by) (?:space ?)?flight(?: conditions)?"
    r"|\bbased on (?:the )?(?:gene set enrichment analysis|gsea(?: results)?)"
)
_STATEMENT = re.compile(
    r"(?:(?:the )?(?:PATHWAY(?: pathway| gene set| genes| signaling| response)?|it|they|pathway|responses?)"
    r" (?:is|are|was|were|go|goes) (?:significantly |strongly )?|(?:the )?missions )?(?P<value>.+)"
)
_CONFIDENCE = re.compile(
    r"(?:my |the )?confidence(?: level)?(?: is|:)? (.+)|with (.+) confidence|i am (?:about )?(.+) confident"
)


def read_statements(reply: str, question: Question) -> Claim:
    """Returns what a reply of plain statements says. Any other reply has no answer."""
    if len(reply) > MAX_CHARACTERS:
        return Claim()
    answers: list[str | None] = []
    confidences: list[float | None] = []
    directions: list[tuple[str, str]] = []
    for clause in _clauses(reply, question):
        if stated := _CONFIDENCE.fullmatch(clause):
            confidences.append(read_confidence("".join(stated.groups(""))))
            continue
        value = _value(clause, question)
        tissues = [question.tissues[int(number)] for number in re.findall(r"T(\d+)", clause)]
        if question.asks_directions and value in ("up", "down") and tissues:
            directions += [(tissue, value) for tissue in tissues]
        else:
            answers.append(value)

    if None in answers or None in confidences or len(answers) > 1 or len(confidences) > 1:
        return Claim()
    answer = next(iter(answers), None)
    if answer == UNKNOWN and not directions:
        return Claim(UNKNOWN)
    if question.kind == "mechanism":  # BioRLHF's prompts state the direction, so to state it is an echo
        return Claim()
    if question.asks_directions:
        answer = _verdict(question, answer, directions)
    if answer not in question.options:
        return Claim()
    # In "The missions disagree. Confidence: low", that may be the confidence in any one direction.
    confidence = None if answer == "disagree" else next(iter(confidences), None)
    return Claim(answer, confidence, dict(directions))


def _clauses(reply: str, question: Question) -> list[str]:
    text = without_markup(reply).lower()
    names = {"PATHWAY": display_name(question.pathway)}
    names |= {f"T{number}": spoken(tissue) for number, tissue in enumerate(question.tissues)}
    for token, name in names.items():
        if key(name):  # however its parts are joined: IL2 STAT5, IL-2/STAT5
            text = re.sub(rf"\b{'[ /-]?'.join(key(name))}\b", token, text)
    clauses = (" ".join(clause.split()).removeprefix("- ") for clause in _CLAUSE_END.split(text))
    return [clause for clause in clauses if clause]


def _value(clause: str, question: Question) -> str | None:
    """Returns the direction or the option that a clause states, or None if it says anything else."""
    bare = " ".join(_CIRCUMSTANCE.sub(" ", clause).replace(",", " ").split())
    if not (statement := _STATEMENT.fullmatch(bare)):
        return None
    if re.fullmatch(_UP, statement["value"]):
        return "up"
    if re.fullmatch(_DOWN, statement["value"]):
        return "down"
    return read_option(statement["value"], question.options)


def _verdict(question: Question, stated: str | None, directions: list[tuple[str, str]]) -> str | None:
    """Returns a comparison's answer, if each tissue has one direction and `stated` agrees with them."""
    if sorted(tissue for tissue, _ in directions) != sorted(question.tissues):
        return None
    alike, unlike = question.options
    implied = alike if len({way for _, way in directions}) == 1 else unlike
    return implied if stated in (None, implied) else None
