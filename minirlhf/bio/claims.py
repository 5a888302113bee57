"""Read what an answer claims: which direction or verdict, of which pathway, in which tissue or mission.

A sentence is cut into clauses. Each cue word in a clause makes a claim, unless it describes
something else ("elevated corticosterone"). A clause that names no pathway or tissue takes them
from the clauses around it; with none there either, the claim is about what was asked.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import dropwhile, takewhile

from minirlhf.bio import vocabulary as v

_TOKEN = re.compile(r"@[ptm]:\w+|[a-z][a-z0-9]*|[,;:()\[\]]")
_JOINS = {",", "and", ":", "(", ")", "[", "]"}  # a list of names may run on across these
_TURNS = {";", "but", "whereas", "while", "although", "though", "yet", "however", "except", "so", "unless"}
_REASONS = {"because", "since", "which", "where", "when", "whose", "unlike", "if", "whether"}
_BACKGROUND = {"when", "normally", "usually", "typically", "ordinarily", "expect", "expected", "expecting"}
_CONCLUSIONS = {"answer", "overall", "conclusion", "summary", "verdict", "final"}
_THE_REST = {"other", "others", "rest", "remaining", "elsewhere"}
_DISMISSED = re.compile(
    r"\b(?:is|are|was|were|seems|would be|can be|has been|have been|does|did) (?:\w+ly )?"
    r"(?:false|wrong|incorrect|refuted|rejected|disproved|mistaken|doubtful|"
    r"unlikely|unsupported|untrue|absent|ruled out|excluded|a myth|not (?:\w+ly )?(?:observed|seen|found|"
    r"supported|detected|evident|true|correct|likely|the case|significant|shown|present|occur|happen|what))\b"
)
_CHANGES = {"increase", "decrease", "decline", "drop", "rise", "fall", "loss", "dip", "surge"}
_DETERMINERS = {"the", "a", "an", "its", "their", "both"}
_VALUES = {"down": v.DOWN, "differ": v.DIFFER, "agree": v.AGREE}
_KINDS = ("pathways", "tissues", "missions")
_WINDOW = 24  # words on either side of a cue that can bear on it


@dataclass(frozen=True)
class Claim:
    value: str  # up, down, agree or differ
    denied: bool
    firm: bool  # False for a passing mention, which counts only if nothing firm was said
    between: str  # "missions" or "tissues", where an agree or differ claim says which
    pathways: frozenset[str] = frozenset()  # empty: what was asked
    tissues: frozenset[str] = frozenset()
    missions: frozenset[str] = frozenset()


@dataclass
class Clause:
    opener: str  # the comma or conjunction before it
    words: list[str] = field(default_factory=list)
    pathways: frozenset[str] = frozenset()
    tissues: frozenset[str] = frozenset()
    missions: frozenset[str] = frozenset()

    @property
    def has_cue(self) -> bool:
        return not v.CUES.isdisjoint(self.words)

    @property
    def is_bare(self) -> bool:
        """Nothing but names and neutral words: an item of a list, a label or a heading."""
        return not self.has_cue and all(map(_is_neutral, self.words))


@dataclass
class Reading:
    claims: list[Claim] = field(default_factory=list)
    pathways: list[str] = field(default_factory=list)  # those named, in order of first mention
    other_subjects: int = 0  # directions given to things that are no known pathway
    stuffed: bool = False  # a string of cue words was found, and skipped
    retracted: bool = False


def read_claims(marked: list[str]) -> Reading:
    """`marked` holds the answer's sentences, after `names.mark_names`."""
    reading = Reading()
    text = "\n".join(marked)
    reading.pathways = list(dict.fromkeys(re.findall(r"@p:(\w+)", text)))
    topic = Clause("", pathways=_only_field(text, "pathway", "p"), tissues=_only_field(text, "tissue", "t"))
    heading = replace(topic)
    for sentence in marked:
        clauses = split_clauses(sentence)
        if _is_keyword_list(clauses):
            reading.stuffed = True
            continue
        if reading.claims and v.RETRACTION.search(sentence):
            reading.retracted = True
        if not clauses:
            continue
        if _CONCLUSIONS.intersection(clauses[0].words):
            topic = Clause("")
        elif clauses[0].pathways:
            topic.tissues, topic.missions = heading.tissues, heading.missions
        _share_names(clauses)
        before = len(reading.claims)
        _read_sentence(clauses, topic, reading)
        if len(reading.claims) > before:
            reading.retracted |= bool(v.RETRACTION.search(sentence[sentence.find(",") + 1 :]))
            topic.missions = heading.missions
        elif all(clause.is_bare for clause in clauses) and v.NEGATIONS.isdisjoint(sentence.split()):
            heading = replace(topic)
        else:
            topic.tissues, topic.missions = heading.tissues, frozenset()
    return reading


def split_clauses(sentence: str) -> list[Clause]:
    sentence = " ".join(sentence.split())
    for pattern, replacement in v.PHRASES:
        sentence = pattern.sub(replacement, sentence)
    tokens = _TOKEN.findall(sentence)
    clauses = [Clause("")]
    for index, token in enumerate(tokens):
        clause = clauses[-1]
        if token in _JOINS or token in _TURNS or token in _REASONS:
            if clause.words:
                clauses.append(Clause(token))
            elif token not in _JOINS or clause.opener == ")":
                clause.opener = token
            continue
        if token.startswith("@t:") and not _is_place(tokens, index):
            token = token[3:]
        if _starts_next_pair(clause, token):
            clauses.append(clause := Clause(","))
        clause.words.append(token)
        if token.startswith("@") and clause.opener != "unlike":
            kind = {"p": "pathways", "t": "tissues", "m": "missions"}[token[1]]
            setattr(clause, kind, getattr(clause, kind) | {token[3:]})
    return [clause for clause in clauses if clause.words]


def _starts_next_pair(clause: Clause, token: str) -> bool:
    """Pairs with nothing between them: "eye down liver up", "up in eye versus down in liver"."""
    recent = [word for word in clause.words[-4:] if word not in ("in", "the", "versus", "vs")]
    roles = ["cue" if word in v.UP or word in v.DOWN else word[:2] for word in [*recent[-2:], token]]
    return roles == ["cue", "@t", "cue"] or (roles == ["@t", "cue", "@t"] and clause.words[-1] == recent[-1])


def _is_neutral(word: str) -> bool:
    return (
        word in v.NEUTRAL or word in v.CUES or word.startswith("@") or word.endswith("ly") or len(word) == 1
    )


def _is_place(tokens: list[str], index: int) -> bool:
    """True of "in the liver" and "liver: down"; false of "muscle unloading"."""
    following = tokens[index + 1] if index + 1 < len(tokens) else ","
    ends_phrase = following in _JOINS or following in _TURNS or following in _REASONS
    return ends_phrase or _is_neutral(following) or "in" in tokens[max(0, index - 3) : index]


def _only_field(text: str, label: str, kind: str) -> frozenset[str]:
    """The value of a `tissue: ...` field holds for the whole answer, if there is just one."""
    values = frozenset(re.findall(rf"\b{label} ?: {{0,3}}(?:mouse |hallmark )? ?@{kind}:(\w+)", text))
    return values if len(values) == 1 else frozenset()


def _is_keyword_list(clauses: list[Clause]) -> bool:
    said = [word for clause in clauses for word in clause.words]
    for family in (v.UP | v.DOWN, v.AGREE | v.DIFFER):
        is_unjoined = v.FUNCTION_WORDS.isdisjoint(said) and all(c.opener != ":" for c in clauses)
        if len(family.intersection(said)) >= (3 if is_unjoined else max(4, len(said) / 3)):
            return True
        in_a_row = 0
        for clause in clauses:
            in_a_row *= clause.opener == ","
            for word in clause.words:
                in_a_row = in_a_row + 1 if word in family else 0
                if in_a_row == 3:
                    return True
    return False


def _share_names(clauses: list[Clause]) -> None:
    """Give the items of a list to the cue before them: "down in eye, kidney and liver"."""
    owner: Clause | None = None
    open_lists: set[str] = set()  # the kinds of name that follow the owner's cue
    for clause, following in zip(clauses, [*clauses[1:], None]):
        if clause.has_cue:
            owner = clause
            after_cue = dropwhile(lambda word: word not in v.CUES, clause.words)
            open_lists = {word[1] for word in after_cue if word.startswith("@")}
            continue
        if clause.opener not in _JOINS or not clause.is_bare or not v.NEGATIONS.isdisjoint(clause.words):
            owner = None
        if owner is None or (following and following.opener == ":" and clause.opener != "and"):
            continue  # "..., liver: up" starts a new item
        for kind in _KINDS:
            completes = clause.opener in (":", "(", "[") or (following is None and kind != "pathways")
            if getattr(clause, kind) and (kind[0] in open_lists or (completes and not getattr(owner, kind))):
                setattr(owner, kind, getattr(owner, kind) | getattr(clause, kind))
                setattr(clause, kind, frozenset())
                open_lists.add(kind[0])


def _read_sentence(clauses: list[Clause], topic: Clause, reading: Reading) -> None:
    """Add the sentence's claims to `reading`. `topic` holds the names in force, and is updated."""
    named = Clause("")  # the names in the clauses since the last cue
    last: list[Claim] = []  # of the last clause that had a cue
    aside = False  # within a reason or a relative clause
    for index, clause in enumerate(clauses):
        if clause.opener not in _JOINS or clause.words[0] in v.COPULAS or index == 1:
            aside = clause.opener in _REASONS and not (clause.opener == "where" and named.tissues)
        if clause.opener in _TURNS:
            named = Clause("")
        for kind in _KINDS:
            setattr(named, kind, getattr(named, kind) | getattr(clause, kind))
            if getattr(named, kind) and not aside and (clause.has_cue or not last):
                setattr(topic, kind, getattr(named, kind))

        if not clause.has_cue:
            is_statement = not v.COPULAS.isdisjoint(clause.words)
            if not (aside or last or clause.is_bare or named.pathways):
                reading.other_subjects += len(clauses) > 12
                if (is_statement or clause is clauses[-1]) and not {"i", "we"} & {*clause.words}:
                    topic.words = clause.words  # what a later "it" may stand for
            if is_statement:  # so it was no item of a list
                named.pathways = frozenset()
            if (clause.words[0] == "not" or clause.opener == "except") and clause.is_bare and clause.tissues:
                reading.claims += [replace(claim, denied=True, tissues=clause.tissues) for claim in last[-2:]]
        elif clause.opener not in ("if", "whether", "unlike"):
            if named.pathways:
                topic.words = []
            if not named.tissues and _THE_REST.intersection(clause.words):
                topic.tissues = frozenset()
            found = list(_read_clause(clauses, index, topic, aside))
            last = [_place(claim, named, topic) for claim in found if claim]
            reading.claims += last
            reading.other_subjects += len(found) - len(last)
            if not last and not clause.pathways:
                topic.words = clause.words
            named = Clause("")


def _place(claim: Claim, named: Clause, topic: Clause) -> Claim:
    return replace(
        claim,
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
    if index and clause.opener == "," and clause.words[0] in v.COPULAS and not clauses[0].pathways:
        aside = True  # "a few genes, such as Spp1, are increased"
    for position, cue in enumerate(clause.words):
        if cue not in v.CUES:
            continue
        before = lead + clause.words[max(0, position - _WINDOW) : position]
        after = clause.words[position + 1 : position + _WINDOW]
        value = next((value for value, words in _VALUES.items() if cue in words), "up")
        target = [] if _is_predicate(cue, before) else _object(cue, after)
        firm = _is_firm(cue, before, target, topic, aside)
        if firm is None:
            yield None
            continue
        around = {*before, *after}
        if cue.endswith("ion") and not (clause.tissues or around & v.FLIGHT or all(map(_is_neutral, after))):
            firm = False  # background: "activation of p53 can arrest the cell cycle"
        pathways = frozenset(word[3:] for word in target if word.startswith("@p:") and word[3:])
        if pathways and not any(word.startswith("@p:") for word in before):
            pathways = frozenset()  # all that the clause names: "represses A and B"
        near = {word.removesuffix("s") for word in before[-6:] + after[:6]}
        yield Claim(
            value,
            denied=_is_denied(before, after) != answered_no,
            firm=firm and cue not in v.FAINT_UP and _BACKGROUND.isdisjoint([clause.opener, *before]),
            between="missions" if "mission" in near else "tissues" if "tissue" in near else "",
            pathways=pathways,
        )


def _lead_in(earlier: list[Clause], clause: Clause) -> list[str]:
    """Words of earlier clauses that govern this one: a label, or a negation cut off by an insertion."""
    if not earlier or clause.opener not in _JOINS:
        return []
    if clause.opener == ":" and not earlier[-1].has_cue and len(earlier[-1].words) <= 6:
        return [] if earlier[-1].words == ["no"] else earlier[-1].words
    for other in reversed(earlier):
        if other.has_cue:
            break
        ends_open = other.words[-1] in ("not", "never") or "that" in other.words[-3:]
        if (ends_open or clause.words[0] == "that") and not v.NEGATIONS.isdisjoint(other.words[-_WINDOW:]):
            return ["not"]  # "is not, in fact, down"; "no sign that A, B or C is down"
        if other.opener not in _JOINS:
            break
    return []


def _is_denied(before: list[str], after: list[str]) -> bool:
    if "neither" in before or "nor" in before or _DISMISSED.search(" ".join(after)):
        return True
    return sum(word in v.NEGATIONS for word in before) % 2 == 1


def _is_predicate(cue: str, before: list[str]) -> bool:
    """True of "is strongly reduced"; false of "is a reduced ..." and "is reducing ..."."""
    if v.COPULAS.isdisjoint(before[-3:]) or cue.endswith(("ion", "ing")):
        return False
    return before[-1] not in ("a", "an", "the", "with", "of", "by", "to")


def _is_firm(cue: str, before: list[str], target: list[str], topic: Clause, aside: bool) -> bool | None:
    """Whether the cue is squarely about a pathway (True), loosely (False), or about something else (None)."""
    is_direction = cue not in v.AGREE and cue not in v.DIFFER
    is_predicate, is_technical = _is_predicate(cue, before), "regulat" in cue
    names = [index for index, word in enumerate(before) if word.startswith("@p:")]
    plain_subject = all(map(_is_neutral, before))
    if is_direction and any(word.startswith("@p:") for word in target):  # "flight represses DNA repair"
        return is_technical or (plain_subject and not names and not aside)
    if not all(map(_is_neutral, target)) or "exposure" in target:  # "elevated corticosterone"
        may_be_pathway = names and v.CUES.isdisjoint(before) and (cue.endswith("ed") or not is_direction)
        return False if may_be_pathway else None
    if names:  # "DNA repair is reduced"
        since = before[names[-1] :]
        direct = all(map(_is_neutral, since)) or (is_predicate and v.CUES.isdisjoint(since))
        return direct and (is_predicate or not aside)
    if not plain_subject:
        if "it" in before[-4:]:  # "after some thought I believe it is reduced"
            return is_predicate and not aside
        content = [word for word in before if word not in v.FUNCTION_WORDS]
        phrase = list(takewhile(lambda word: word not in v.FUNCTION_WORDS, reversed(before)))
        if is_direction and is_predicate:  # "corticosterone is elevated"
            return None
        head = content[-1:] if not is_direction else phrase[:1] if is_technical else phrase
        return False if all(map(_is_neutral, head)) else None
    if topic.words and not is_technical:  # the last subject was something else
        return None if not topic.pathways and {"it", "they"} & {*before} else False
    has_object = any(not word.startswith("@") for word in target)  # "this increases the response"
    return not aside and (is_technical or not has_object or not {"it", "pathway", "set"}.isdisjoint(before))


def _object(cue: str, after: list[str]) -> list[str]:
    """The words that a cue acts on: "represses [DNA repair genes]", "a fall in [body mass]"."""
    is_noun = cue.endswith(("ion", "ment"))
    if after[:1] == ["of"] or (after[:1] == ["in"] and (is_noun or cue in _CHANGES)):
        after = after[1:]
    elif is_noun:
        return []
    target: list[str] = []
    for word in after:
        if word == "of" and target:  # "reduced expression of [VEGF]"
            continue
        if (target and word in v.CUES) or (word in v.FUNCTION_WORDS and word not in _DETERMINERS):
            break
        target.append(word)
    return target
