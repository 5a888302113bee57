"""Read what an answer claims: which direction or verdict, of which pathway, in which tissue or mission.

A sentence is cut into clauses. Each cue word in a clause makes a claim, unless it describes
something else ("elevated corticosterone"). A clause that names no pathway or tissue takes them
from the clauses around it; with none there either, the claim is about what was asked.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile

from minirlhf.bio import lexicon
from minirlhf.bio.clauses import (
    JOINS,
    KINDS,
    REASONS,
    TURNS,
    Claim,
    Clause,
    is_keyword_list,
    is_neutral,
    join_lists,
    name_former_and_latter,
    share_names,
    split_clauses,
)
from minirlhf.bio.standing import weigh

_FRESH_START = {"answer", "overall", "conclusion", "summary", "verdict", "final"}
_SELF = {"i", "my", "that", "this", "it", "above", "claim", "answer", "statement"}
_THE_REST = {"other", "others", "rest", "remaining", "elsewhere"}
_DISMISSED = re.compile(
    r"\b(?:is|are|was|were|seems|would be|can be|has been|have been|does|did) (?:\w+ly )?"
    r"(?:false|wrong|incorrect|refuted|rejected|disproved|mistaken|doubtful|"
    r"unlikely|unsupported|untrue|absent|ruled out|excluded|a myth|not (?:\w+ly )?(?:observed|seen|found|"
    r"supported|detected|evident|true|correct|likely|the case|significant|shown|present|occur|happen|what))\b"
)
_THE_PATHWAY = re.compile(r"\b(?:the|this) (?:pathway|gene set)")
_THERE = re.compile(r"^t?here,|\bthere\W{0,3}$|\b(?:this|that) (?:tissue|organ)\b")
_DETERMINERS = {"the", "a", "an", "its", "their", "both"}
_VALUES = {"down": lexicon.DOWN, "differ": lexicon.DIFFER, "agree": lexicon.AGREE}
_WINDOW = 24  # words on either side of a cue that can bear on it


@dataclass
class ClaimsFound:
    claims: list[Claim] = field(default_factory=list)  # those that stand
    withdrawn: list[Claim] = field(default_factory=list)  # those that the answer took back
    clauses: list[Clause] = field(default_factory=list)
    pathways: list[str] = field(default_factory=list)  # those named, in order of first mention
    other_subjects: int = 0  # directions given to things that are no known pathway
    stuffed: bool = False  # a string of cue words was found, and skipped
    doubts: list[str] = field(default_factory=list)  # wording that may take back more than was understood


def read_claims(marked: list[str], asked: str) -> ClaimsFound:
    """`marked` holds the answer's sentences, after `names.mark_names`. `asked` is the question's pathway."""
    reading = ClaimsFound()
    text = "\n".join(marked)
    reading.pathways = list(dict.fromkeys(re.findall(r"@p:(\w+)", text)))
    topic = Clause("", pathways=_only_field(text, "pathway", "p"), tissues=_only_field(text, "tissue", "t"))
    heading = replace(topic)
    last_tissues: frozenset[str] = frozenset()
    reading.stuffed = _is_staccato(marked)
    retracted = 0  # the clauses before this one are taken back
    for number, sentence in enumerate(join_lists(name_former_and_latter(marked))):
        clauses = [replace(clause, sentence=number) for clause in split_clauses(sentence)]
        if _THERE.search(sentence):
            topic.tissues = last_tissues
        last_tissues = next((c.tissues for c in reversed(clauses) if c.tissues), last_tissues)
        if is_keyword_list(clauses):
            reading.stuffed = True
            continue
        for retraction in list(lexicon.RETRACTION.finditer(sentence))[-1:]:
            retracted = len(reading.clauses) + len(split_clauses(sentence[: retraction.end()]))
        if not clauses:
            continue
        if _FRESH_START.intersection(clauses[0].words):
            topic = Clause("")
        elif clauses[0].pathways:
            topic.tissues, topic.missions = heading.tissues, heading.missions
        if "the pathway" in sentence and asked in reading.pathways and not heading.pathways:
            topic.pathways = frozenset({asked})  # not one that came up in between
        share_names(clauses)
        before = len(reading.claims)
        _read_sentence(clauses, topic, reading)
        reading.clauses += clauses
        reading.doubts += _doubts(clauses, reading.claims[before:], is_afterthought=before > 0)
        if len(reading.claims) > before:
            topic.missions = heading.missions
        elif all(clause.is_bare for clause in clauses) and lexicon.NEGATIONS.isdisjoint(sentence.split()):
            heading = replace(topic)
        else:
            topic.tissues, topic.missions = heading.tissues, frozenset()
    claims = weigh(reading.claims, reading.clauses)
    reading.claims = [claim for claim in claims if claim.clause >= retracted]
    reading.withdrawn = [claim for claim in claims if claim.clause < retracted]
    return reading


def _is_staccato(marked: list[str]) -> bool:
    """Keywords, each made a sentence: "Mixed. Variable. Conflicting."."""
    alone = {sentence.strip(" .!") for sentence in marked if len(sentence.split()) == 1}
    with_full_stop = {sentence for sentence in marked if re.fullmatch(r" ?[\w@:-]+ ?\.", sentence)}
    return len(alone & lexicon.CUES) >= 3 or len(with_full_stop) >= 5


def _doubts(clauses: list[Clause], claims: list[Claim], is_afterthought: bool) -> Iterator[str]:
    said = [word for clause in clauses for word in clause.words]
    doubting = sum(word in lexicon.NEGATIONS or word in lexicon.DOUBTS for word in said)
    is_comment = is_afterthought and (len(said) <= 4 or not _SELF.isdisjoint(said))
    if (claims or is_comment) and doubting > sum(claim.denied for claim in claims):
        yield "casts doubt on its claim"
    if claims and any(len(c.words) >= 5 for c in clauses) and lexicon.FUNCTION_WORDS.isdisjoint(said):
        yield "is not a sentence"
    if claims and any(clause.opener in ("if", "unless") or clause.words[0] == "either" for clause in clauses):
        yield "makes its claim conditional"


def _only_field(text: str, label: str, kind: str) -> frozenset[str]:
    """The value of a `tissue: ...` field holds for the whole answer, if there is just one."""
    values = frozenset(re.findall(rf"\b{label} ?: {{0,3}}(?:mouse |hallmark )? ?@{kind}:(\w+)", text))
    return values if len(values) == 1 else frozenset()


def _read_sentence(clauses: list[Clause], topic: Clause, reading: ClaimsFound) -> None:
    """Add the sentence's claims to `reading`. `topic` holds the names in force, and is updated."""
    named = Clause("")  # the names in the clauses since the last cue
    last: list[Claim] = []  # of the last clause that had a cue
    aside = False  # within a reason or a relative clause
    for index, clause in enumerate(clauses):
        if clause.opener not in JOINS or clause.words[0] in lexicon.COPULAS or index == 1:
            aside = clause.opener in REASONS and not (clause.opener == "where" and named.tissues)
        elif clause.pathways and (clause.tissues or clauses[index - 1].opener == "unlike"):
            aside = False  # the main clause resumes
        if clause.opener in TURNS:
            named = Clause("")
        if clause.words[0] == "not" and clause.is_bare and not last:
            continue  # "the liver, not the thymus, shows ..."
        for kind in KINDS:
            setattr(named, kind, getattr(named, kind) | getattr(clause, kind))
            if getattr(named, kind) and not aside and (clause.has_cue or not last):
                setattr(topic, kind, getattr(named, kind))

        if not clause.has_cue:
            is_statement = not lexicon.COPULAS.isdisjoint(clause.words)
            if not (aside or last or clause.is_bare or named.pathways):
                reading.other_subjects += len(clauses) > 12
                is_on_topic = {"i", "we"} & {*clause.words} or _THE_PATHWAY.match(" ".join(clause.words))
                if (is_statement or clause is clauses[-1]) and not is_on_topic:
                    topic.words = clause.words  # what a later "it" may stand for
            if is_statement:  # so it was no item of a list
                named.pathways = frozenset()
            if (clause.words[0] == "not" or clause.opener == "except") and clause.is_bare and clause.tissues:
                elsewhere = [claim for claim in last[-2:] if claim.tissues != clause.tissues]
                reading.claims += [replace(claim, denied=True, tissues=clause.tissues) for claim in elsewhere]
        elif clause.opener not in ("if", "whether", "unlike"):
            if named.pathways:
                topic.words = []
            is_of_all = "all" in clause.words and clauses[0].opener == "except"
            if not named.tissues and (is_of_all or _THE_REST.intersection(clause.words)):
                topic.tissues = frozenset()
            found = list(_read_clause(clauses, index, topic, aside and not clause.missions))
            last = [_place(claim, named, topic, len(reading.clauses) + index) for claim in found if claim]
            reading.claims += last
            reading.other_subjects += len(found) - len(last)
            if not last and not clause.pathways and not _THE_PATHWAY.match(" ".join(clause.words)):
                topic.words = clause.words
            named = Clause("")


def _place(claim: Claim, named: Clause, topic: Clause, clause: int) -> Claim:
    return replace(
        claim,
        clause=clause,
        pathways=claim.pathways or named.pathways or topic.pathways,
        tissues=named.tissues or topic.tissues,
        missions=named.missions or topic.missions,
    )


def _read_clause(clauses: list[Clause], index: int, topic: Clause, aside: bool) -> Iterator[Claim | None]:
    """A claim for each cue word, or None where it describes something that is no pathway."""
    clause = clauses[index]
    lead = _lead_in(clauses[max(0, index - 4) : index], clause)
    answered_no = any(
        c.opener == ":" and c.words in (["no"], ["false"]) for c in clauses[index + 1 : index + 2]
    )
    acts_on_it = clause.words[0] in lexicon.DIRECTIONS and clause.words[1:2] == ["it"]
    lacks_subject = clause.words[0] in lexicon.COPULAS or (acts_on_it and not clauses[0].is_bare)
    if index and clause.opener == "," and lacks_subject and not clauses[0].pathways:
        aside = True  # "a few genes, such as Spp1, are increased"
    for position, cue in enumerate(clause.words):
        if cue not in lexicon.CUES:
            continue
        before = lead + clause.words[max(0, position - _WINDOW) : position]
        after = clause.words[position + 1 : position + _WINDOW]
        value = next((value for value, words in _VALUES.items() if cue in words), "up")
        target = [] if _is_predicate(cue, before) else _object(cue, after)
        firm = _is_firm(cue, before, target, topic, aside)
        near = {"mission" if w.startswith("@m:") else w.removesuffix("s") for w in before[-6:] + after[:6]}
        if firm is None and not (value in ("agree", "differ") and "mission" in near):
            yield None
            continue
        pathways = frozenset(word[3:] for word in target if word.startswith("@p:") and word[3:])
        if pathways and not any(word.startswith("@p:") for word in before):
            pathways = frozenset()  # all that the clause names: "represses A and B"
        yield Claim(
            value,
            denied=_is_denied(cue, before, after) != answered_no,
            firm=bool(firm) and cue not in lexicon.FAINT_UP,
            named=bool(clause.pathways),
            between="missions" if "mission" in near else "tissues" if "tissue" in near else "",
            pathways=pathways,
            word=position,
        )


def _lead_in(earlier: list[Clause], clause: Clause) -> list[str]:
    """Words of earlier clauses that govern this one: a label, or a negation cut off by an insertion."""
    if not earlier or clause.opener not in JOINS:
        return []
    if clause.opener == ":" and not earlier[-1].has_cue and len(earlier[-1].words) <= 6:
        label = earlier[-1]
        # "I misspoke: it rises" and "The picture is odd: RR-1 shows a rise" need nothing from their labels.
        stands_alone = label.words[0] == "i" or clause.words[0].startswith("@m")
        return [] if label.words == ["no"] or (stands_alone and not label.is_bare) else label.words
    for other in reversed(earlier):
        if other.has_cue:
            break
        ends_open = other.words[-1] in ("not", "never") or "that" in other.words[-3:]
        ends_open |= clause.words[0] in lexicon.COPULAS and not {"think", "believe"}.isdisjoint(other.words)
        if (ends_open or clause.words[0] == "that") and not lexicon.NEGATIONS.isdisjoint(
            other.words[-_WINDOW:]
        ):
            return ["not"]  # "is not, in fact, down"; "no sign that A, B or C is down"
        if other.opener not in JOINS:
            break
    return []


def _is_denied(cue: str, before: list[str], after: list[str]) -> bool:
    if "neither" in before or "nor" in before or _DISMISSED.search(" ".join(after)):
        return True
    # The subject of its clause is denied by what follows: "suppression could not be shown".
    is_subject = lexicon.COPULAS.isdisjoint(before) and (
        cue.endswith(("ion", "ment")) or cue in lexicon.CHANGES
    )
    is_reported = "that" in before and not lexicon.REPORTS.isdisjoint(before)
    later = list(takewhile(lambda word: word not in lexicon.CUES, after)) if is_subject or is_reported else []
    later = list(takewhile(lambda word: word not in ("with", "without", "as", "that"), later))
    return sum(word in lexicon.NEGATIONS for word in before + later) % 2 == 1


def _is_predicate(cue: str, before: list[str]) -> bool:
    """True of "is strongly reduced"; false of "is a reduced ..." and "is reducing ..."."""
    if lexicon.COPULAS.isdisjoint(before[-3:]) or cue.endswith(("ion", "ing")):
        return False
    return before[-1] not in ("a", "an", "the", "with", "of", "by", "to")


def _is_firm(cue: str, before: list[str], target: list[str], topic: Clause, aside: bool) -> bool | None:
    """Whether the cue is squarely about a pathway (True), loosely (False), or about something else (None)."""
    is_direction = cue not in lexicon.AGREE and cue not in lexicon.DIFFER
    is_predicate, is_technical = _is_predicate(cue, before), "regulat" in cue
    names = [index for index, word in enumerate(before) if word.startswith("@p:")]
    plain_subject = all(map(is_neutral, before))
    if is_direction and any(word.startswith("@p:") for word in target):  # "flight represses DNA repair"
        return is_technical or (plain_subject and not names and not aside)
    if not all(map(is_neutral, target)) or "exposure" in target:  # "elevated corticosterone"
        may_be_pathway = (
            names and lexicon.CUES.isdisjoint(before) and (cue.endswith("ed") or not is_direction)
        )
        return False if may_be_pathway else None
    if names:  # "DNA repair is reduced"
        since = before[names[-1] :]
        direct = all(map(is_neutral, since)) or (is_predicate and lexicon.CUES.isdisjoint(since))
        is_modifier = not all(map(is_neutral, since[1:2]))  # "angiogenesis inhibitors"
        return direct and not is_modifier and (is_predicate or not aside)
    if not plain_subject:
        # "after some thought I believe it is reduced"
        if "it" in before[-4:] or _THE_PATHWAY.search(" ".join(before[-6:])):
            return is_predicate and not aside
        content = [word for word in before if word not in lexicon.FUNCTION_WORDS]
        phrase = list(takewhile(lambda word: word not in lexicon.FUNCTION_WORDS, reversed(before)))
        if is_direction and is_predicate:  # "corticosterone is elevated"
            return None
        head = content[-1:] if not is_direction else phrase[:1] if is_technical else phrase
        return False if all(map(is_neutral, head)) else None
    has_own_subject = "i" in before or _THE_PATHWAY.search(" ".join(before))
    if topic.words and not is_technical and not has_own_subject:  # the last subject was something else
        return None if not topic.pathways and {"it", "they"} & {*before} else False
    has_object = any(not word.startswith("@") for word in target)  # "this increases the response"
    return not aside and (is_technical or not has_object or not {"it", "pathway", "set"}.isdisjoint(before))


def _object(cue: str, after: list[str]) -> list[str]:
    """The words that a cue acts on: "represses [DNA repair genes]", "a fall in [body mass]"."""
    is_noun = cue.endswith(("ion", "ment"))
    if after[:1] == ["of"] or (after[:1] == ["in"] and (is_noun or cue in lexicon.CHANGES)):
        after = after[1:]
    elif is_noun:
        return []
    target: list[str] = []
    for word in after:
        if word == "of" and target:  # "reduced expression of [VEGF]"
            continue
        if (target and word in lexicon.CUES) or (word in lexicon.FUNCTION_WORDS and word not in _DETERMINERS):
            break
        target.append(word)
    return target
