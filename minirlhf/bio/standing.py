"""Which of an answer's claims stand: a conclusion outranks what precedes it, and background yields to both.

`claims.py` finds every claim. These rules rank them, and where none
applies, two opposite claims remain a conflict, and the answer counts as no claim.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from minirlhf.bio import lexicon
from minirlhf.bio.clauses import Claim, Clause, is_neutral

CONCLUSION = re.compile(
    r"\b(?:(?<!to )answer|overall|conclu(?:sion|de)|summary|verdict|final|on balance|together|therefore|thus|"
    r"bottom line|"
    # A correction is a conclusion too.
    r"actually|correct(?:ion| myself)|wait|reconsider\w{0,3}|reflection|second thoughts?|closer|oops|sorry|"
    r"i meant?|or rather|edit|revis(?:e|ed|ing)|i now)\b|^so\b|^; no$"
)
_SUPPOSITION = re.compile(
    r"\b(?:initial(?:ly)?|(?:at|i) first|first (?:instinct|thought|guess)|tempting|naively|"
    r"i (?:had )?(?:thought|expected)|i was \w{1,12} to|assum\w{1,3} that|assumed|"
    r"we (?:might|would|may|could) (?:expect|assume|think|guess)|(?:one|you) (?:might|would|may|could)|"
    r"(?:earlier|older|previous) [\w ]{1,40}(?:ed|found) that)\b"
)
_REVERSAL = re.compile(r"\bthe (?:opposite|reverse|other way)\b")
_HABITUAL = {"normally", "usually", "typically", "ordinarily", "generally", "often"}
_SETTINGS = {"in", "during", "under", "after", "upon", "by", "to"}
_TURNS = {"but", "however", "yet"}
_CONCESSIONS = {"although", "though", "while"}
_OBJECTIONS = {"actually", "not", "otherwise"}
_ORDINALS = {"first": 0, "former": 0, "second": 1, "latter": 1}
_OPPOSITE = {"up": "down", "down": "up"}


def weigh(claims: Sequence[Claim], clauses: Sequence[Clause]) -> list[Claim]:
    """Returns the claims that stand, in order. `clauses` are those of the whole answer."""
    conclusions = _conclusions(claims, clauses)
    turns = _next_turns(clauses)
    weighed: list[Claim] = []
    for claim, following in zip(claims, [*claims[1:], None]):
        clause = clauses[claim.clause]
        lead_up = _lead_up(clauses, claim.clause)
        supposed = bool(_SUPPOSITION.search(" ".join(earlier.text for earlier in lead_up)))
        background = not claim.missions and _is_background(claim, lead_up, clauses)
        if not (supposed or background):
            claim = _with_setting(claim, lead_up)
        if supposed or background or clause.opener == "although" or _is_mention(claim, clause):
            claim = replace(claim, firm=False, named=claim.named or claim.firm)
        elif claim.firm or (claim.is_plain and "it" not in clause.words):
            claim = replace(claim, conclusion=conclusions[claim.clause])

        turn = turns[claim.clause]
        after_turn = _rest_of_sentence(clauses, turn) if turn is not None else []
        is_set_aside = bool(after_turn) and (supposed or (background and _is_placed(after_turn)))
        is_given_up = supposed and (lead_up[0].opener in _CONCESSIONS or _opposes(following, claim))
        if not (is_set_aside or is_given_up):
            weighed.append(claim)

        # "I expected a rise, but the data point the other way." "Up in the eye; in the skin, the reverse."
        tissues = frozenset[str]().union(*(later.tissues for later in after_turn))
        is_elsewhere = bool(tissues and claim.tissues) and tissues.isdisjoint(claim.tissues)
        is_last = claim.value in _OPPOSITE and (following is None or following.value not in _OPPOSITE)
        if is_last and (is_set_aside or is_elsewhere) and any(map(_reverses, after_turn)):
            opposite = replace(claim, value=_OPPOSITE[claim.value], firm=True, clause=len(clauses))
            weighed.append(replace(opposite, tissues=tissues or claim.tissues))
    return weighed + _choice(claims, clauses, conclusions)


def last_word(claims: Sequence[Claim]) -> list[Claim]:
    """Returns the claims from the last conclusion on, or all of them if none is a conclusion."""
    last = max((claim.conclusion for claim in claims if not claim.denied), default=0)
    start = next((index for index, claim in enumerate(claims) if last and claim.conclusion == last), 0)
    return list(claims[start:])


def most_direct(claims: Sequence[Claim]) -> list[Claim]:
    """Returns the claims less the directions that answer the question less directly than another does."""
    stated = [claim for claim in claims if claim.firm or claim.named or claim.is_plain or claim.in_flight]
    best = max(filter(_is_ranked, stated), key=_directness, default=None)
    if best is None:
        return list(claims)

    def yields(claim: Claim) -> bool:
        contradicts = claim.is_plain and claim.firm and claim.clause > best.clause  # so neither is the answer
        is_less_direct = _is_ranked(claim) and _directness(claim) < _directness(best)
        return is_less_direct and not (contradicts or claim.conclusion)

    return [claim for claim in claims if not yields(claim)]


def _with_setting(claim: Claim, lead_up: Sequence[Clause]) -> Claim:
    said = [word for clause in lead_up for word in clause.words]
    return replace(
        claim,
        is_plain=all(map(is_neutral, lead_up[-1].words)),
        in_tissue=any(word.startswith("@t") for word in said),
        in_flight=not lexicon.FLIGHT.isdisjoint(said),
    )


def _is_ranked(claim: Claim) -> bool:
    return claim.value in _OPPOSITE and not claim.denied and not claim.missions


def _directness(claim: Claim) -> int:
    """Adds up the signs that a claim is the answer and no background. Flight alone is the weakest."""
    return 3 * claim.is_plain + 3 * claim.in_tissue + 2 * claim.in_flight


def _opposes(later: Claim | None, earlier: Claim) -> bool:
    if later is None or later.denied or later.pathways != earlier.pathways:
        return False
    return later.value == _OPPOSITE.get(earlier.value)


def _conclusions(claims: Sequence[Claim], clauses: Sequence[Clause]) -> list[int]:
    """Returns for each clause the number of the conclusion that it is part of, from 1, or else 0.

    A conclusion runs to the end of its sentence, or of the next one after a heading such as "Verdict:".
    """
    claiming = {clauses[claim.clause].sentence for claim in claims}
    numbers = []
    number, last_sentence = 0, -1
    for clause in clauses:
        may_begin = clause.sentence > last_sentence or clause.opener in _TURNS
        if may_begin and CONCLUSION.search(clause.text):
            number += 1
            is_heading = clause.sentence not in claiming and len(clause.words) <= 4
            last_sentence = clause.sentence + is_heading
        numbers.append(number if clause.sentence <= last_sentence else 0)
    return numbers


def _reverses(clause: Clause) -> bool:
    return bool(_REVERSAL.search(clause.text)) and lexicon.NEGATIONS.isdisjoint(clause.words)


def _next_turns(clauses: Sequence[Clause]) -> list[int | None]:
    """Returns for each clause the next one that turns against it: "but", "not", "the opposite"."""
    turns: list[int | None] = []
    turn = None
    for index in reversed(range(len(clauses))):
        turns.append(turn)
        clause = clauses[index]
        if clause.opener in _TURNS or not _OBJECTIONS.isdisjoint(clause.words) or _reverses(clause):
            turn = index
    return turns[::-1]


def _lead_up(clauses: Sequence[Clause], index: int) -> Sequence[Clause]:
    """Returns a clause and the few before it in its sentence, back to a turn or another claim."""
    start = index
    while start > max(0, index - 4) and clauses[start].opener not in _TURNS:
        earlier = clauses[start - 1]
        if earlier.sentence != clauses[index].sentence or earlier.has_cue:
            break
        start -= 1
    return clauses[start : index + 1]


def _rest_of_sentence(clauses: Sequence[Clause], index: int) -> list[Clause]:
    """Returns the clauses around a turn. "In flight, however, ..." begins before its turn."""
    near = clauses[max(0, index - 1) : index + 6]
    same = [clause for clause in near if clause.sentence == clauses[index].sentence]
    return same[1:] if same[0] is not clauses[index] and same[0].has_cue else same


def _is_placed(clauses: Sequence[Clause]) -> bool:
    """Whether the clauses speak of a tissue, a mission or flight."""
    return any(
        word[:2] in ("@t", "@m") or word in lexicon.FLIGHT for clause in clauses for word in clause.words
    )


def _is_background(claim: Claim, lead_up: Sequence[Clause], clauses: Sequence[Clause]) -> bool:
    """Whether a claim is about pathways in general: "usually rises", "is induced by hypoxia", "when ..."."""
    clause = lead_up[-1]
    said = [word for earlier in lead_up for word in earlier.words]
    if (
        lead_up[0].opener == "if"
        or clause.opener == "when"
        or clause.words[max(0, claim.word - 2) : claim.word] == ["that", "are"]
    ):
        return True
    if not _HABITUAL.isdisjoint(said):
        return not any(word.startswith("@t") for word in said)
    if _is_placed(lead_up):
        return False
    has_setting = any(
        word in _SETTINGS and not all(map(is_neutral, said[index + 1 : index + 4]))
        for index, word in enumerate(said)
    )
    return has_setting or any(
        later.opener == "when" for later in clauses[claim.clause + 1 : claim.clause + 2]
    )


def _is_mention(claim: Claim, clause: Clause) -> bool:
    """Whether the direction is part of the subject of another statement: "Notch activation is essential"."""
    is_subject = clause.words[claim.word].endswith("ion") or (claim.word == 0 and bool(clause.pathways))
    is_subject &= lexicon.COPULAS.isdisjoint(clause.words[: claim.word]) and claim.word <= 3
    says_more = not all(map(is_neutral, clause.words[claim.word :]))
    return is_subject and says_more and lexicon.FLIGHT.isdisjoint(clause.words)


def _choice(claims: Sequence[Claim], clauses: Sequence[Clause], conclusions: Sequence[int]) -> list[Claim]:
    """Returns the claim that is picked, after both directions were set out: "I favour the first"."""
    directions = [claim for claim in claims if claim.value in _OPPOSITE and not claim.denied]
    directions = [claim for claim in directions if claim.firm] or directions
    if len(directions) != 2 or directions[0].value == directions[1].value:
        return []
    for index in reversed(range(directions[1].clause + 1, len(clauses))):
        words = clauses[index].words
        picked = [
            _ORDINALS[word] for before, word in pairwise(words) if before == "the" and word in _ORDINALS
        ]
        is_verdict = conclusions[index] or "i" in words
        if len(picked) == 1 and is_verdict and lexicon.NEGATIONS.isdisjoint(words) and "less" not in words:
            return [replace(directions[picked[0]], firm=True, clause=index, conclusion=max(conclusions) + 1)]
    return []
