"""Read what an answer claims: which direction or verdict, of which pathway, in which tissue or mission.

A sentence is cut into clauses. Each cue word in a clause makes a claim, unless it describes
something else ("elevated corticosterone"). A clause that names no pathway or tissue takes them
from the clauses around it; with none there either, the claim is about what was asked.
"""

import re
from dataclasses import dataclass, field, replace

from minirlhf.bio import vocabulary as v

_TOKEN = re.compile(r"@[ptm]:\w+|[a-z][a-z0-9]*|[,;:()\[\]]")
_JOINS = {",", "and", ":", "(", ")", "[", "]"}  # a list of names may run on across these
_TURNS = {";", "but", "whereas", "while", "although", "though", "yet", "however", "except", "so"}
_REASONS = {"because", "since", "which", "where", "when", "whose", "unlike", "if", "whether", "unless"}
_BACKGROUND = {"normally", "usually", "typically", "ordinarily", "expect", "expected", "expecting"}
_CONCLUSIONS = {"answer", "overall", "conclusion", "summary", "verdict", "final"}
_DISMISSED = re.compile(
    r"\b(?:is|are|was|were|seems|would be|can be|has been|does|did) (?:\w+ly )?(?:false|wrong|incorrect|"
    r"unlikely|unsupported|untrue|absent|ruled out|excluded|a myth|not (?:\w+ly )?(?:observed|seen|found|"
    r"supported|detected|evident|true|correct|likely|the case|significant|shown|present|occur|happen|what))\b"
)
_WINDOW = 24  # words on either side of a cue that can bear on it


@dataclass(frozen=True)
class Claim:
    value: str  # up, down, agree or differ
    denied: bool
    firm: bool  # False for a passing mention, which counts only if nothing firm was said
    pathways: frozenset[str]  # empty: what was asked
    tissues: frozenset[str]
    missions: frozenset[str]
    between: str  # "missions" or "tissues", where an agree or differ claim says which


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
        clause.words.append(token)
        if token.startswith("@") and clause.opener != "unlike":
            kind = {"p": "pathways", "t": "tissues", "m": "missions"}[token[1]]
            setattr(clause, kind, getattr(clause, kind) | {token[3:]})
    return [clause for clause in clauses if clause.words]


def _is_neutral(word: str) -> bool:
    return word in v.NEUTRAL or word in v.CUES or word.startswith("@") or word.endswith("ly")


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
        if len(family.intersection(said)) >= max(4, len(said) / 3):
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
    for clause, following in zip(clauses, [*clauses[1:], None]):
        if clause.has_cue:
            owner = clause
            continue
        labels_next = following is not None and following.opener == ":"
        if clause.opener not in _JOINS or not clause.is_bare or v.NEGATIONS.intersection(clause.words):
            owner = None
        for kind in ("pathways", "tissues", "missions"):
            if owner is None or labels_next or not getattr(clause, kind):
                continue
            first_cue = next(i for i, word in enumerate(owner.words) if word in v.CUES)
            names_after_cue = any(word.startswith(f"@{kind[0]}") for word in owner.words[first_cue:])
            is_header = clause.opener in ":([" or (following is None and kind != "pathways")
            if names_after_cue or (is_header and not getattr(owner, kind)):
                setattr(owner, kind, getattr(owner, kind) | getattr(clause, kind))
                setattr(clause, kind, frozenset())
                owner.words = [*owner.words[: first_cue + _WINDOW], f"@{kind[0]}:"][: 2 * _WINDOW + first_cue]


def _read_sentence(clauses: list[Clause], topic: Clause, reading: Reading) -> None:
    """Add the sentence's claims to `reading`. `topic` holds the names in force, and is updated."""
    waiting = Clause("")  # names and negations of the clauses since the last cue
    last: list[Claim] = []
    aside = False  # within a reason or a relative clause
    for previous, clause, following in zip([None, *clauses], clauses, [*clauses[1:], None]):
        if clause.opener not in _JOINS or clause.words[0] in v.COPULAS or previous is clauses[0]:
            aside = clause.opener in _REASONS and not (clause.opener == "where" and waiting.tissues)
        if clause.opener in _TURNS:
            waiting = Clause("")
        for kind in ("pathways", "tissues", "missions"):
            setattr(waiting, kind, getattr(waiting, kind) | getattr(clause, kind))
            if getattr(waiting, kind) and not aside and (clause.has_cue or not last):
                setattr(topic, kind, getattr(waiting, kind))
        if not clause.has_cue:
            if not aside and not last and not clause.is_bare and not waiting.pathways:
                topic.words = clause.words  # what a later "it" may stand for
                reading.other_subjects += len(clauses) > 12
            if clause.words[0] == "not" and clause.is_bare and (clause.tissues or clause.missions):
                names = {"tissues": clause.tissues or topic.tissues, "missions": clause.missions}
                reading.claims += [replace(claim, denied=True, **names) for claim in last[-2:]]
            elif clause.words[-1] in v.NEGATIONS - {"no"} or "that" in clause.words[-3:]:
                waiting.words = [word for word in clause.words if word in v.NEGATIONS][-1:]
            continue
        if clause.opener in ("if", "whether", "unless", "unlike"):
            continue
        if waiting.pathways:
            topic.words = []
        labelled = clause.opener == ":" and previous is not None and len(previous.words) <= 6
        subject = previous.words if previous and labelled and not previous.has_cue else []
        answered_no = (
            following is not None and following.opener == ":" and following.words in (["no"], ["false"])
        )
        lead = waiting.words if clause.opener in _JOINS else []
        last = []
        for index, word in enumerate(clause.words):
            if word in v.CUES:
                before = subject + lead + clause.words[max(0, index - _WINDOW) : index]
                after = clause.words[index + 1 : index + _WINDOW]
                claim = _read_cue(word, before, after, clause, topic, waiting, aside)
                if claim is None:
                    reading.other_subjects += word in v.UP or word in v.DOWN
                else:
                    last.append(replace(claim, denied=claim.denied != answered_no))
        if not last and not clause.pathways:
            topic.words = clause.words
        reading.claims += last
        waiting = Clause("")


def _read_cue(
    cue: str, before: list[str], after: list[str], clause: Clause, topic: Clause, named: Clause, aside: bool
) -> Claim | None:
    """The claim that one cue word makes; None if it describes something that is no pathway."""
    value = "down" if cue in v.DOWN else "differ" if cue in v.DIFFER else "agree" if cue in v.AGREE else "up"
    is_direction = value in ("up", "down")
    is_predicate = not v.COPULAS.isdisjoint(before[-3:]) and not cue.endswith(("ion", "ing"))
    is_predicate &= not before or before[-1] not in ("a", "an", "the", "with", "of", "by", "to")
    target = _object(cue, after, is_predicate)
    pathways = frozenset(word[3:] for word in target if word.startswith("@p:") and word[3:])
    foreign_subject = not all(map(_is_neutral, before))
    names_before = any(word.startswith("@p:") for word in before)
    firm = cue not in v.FAINT_UP and _BACKGROUND.isdisjoint(before)

    if pathways and is_direction:  # "spaceflight represses DNA repair"
        firm &= not (foreign_subject or names_before or aside) or "regulat" in cue
        pathways |= named.pathways if not names_before and clause.pathways > pathways else frozenset()
    elif not all(map(_is_neutral, target)):  # "elevated corticosterone"
        if is_direction and not (names_before and v.CUES.isdisjoint(before) and cue.endswith("ed")):
            return None
        firm = False
    elif names_before:
        since_name = before[max(i for i, word in enumerate(before) if word.startswith("@p:")) :]
        firm &= all(map(_is_neutral, since_name)) or (is_predicate and v.CUES.isdisjoint(since_name))
        firm &= not aside or is_predicate
    elif foreign_subject:  # "corticosterone is elevated"
        if is_direction and (is_predicate or not _is_neutral(before[-1])) and "it" not in before[-4:]:
            return None
        firm = False
    else:
        firm &= not aside and ("regulat" in cue or not topic.words)

    negations = sum(word in v.NEGATIONS for word in before if word not in ("neither", "nor"))
    denied = negations % 2 == 1 or "neither" in before or "nor" in before
    denied |= bool(_DISMISSED.search(" ".join(after)))
    around = before[-6:] + after[:6]
    between = next((noun + "s" for noun in ("mission", "tissue") if {noun, noun + "s"} & {*around}), "")
    return Claim(
        value,
        denied,
        firm,
        pathways or named.pathways or topic.pathways,
        named.tissues or topic.tissues,
        named.missions or topic.missions,
        between,
    )


def _object(cue: str, after: list[str], is_predicate: bool) -> list[str]:
    """The words that a cue acts on: "represses [DNA repair genes]", "a fall in [body mass]"."""
    if is_predicate:
        return []
    is_noun = cue.endswith(("ion", "ment")) or cue in ("increase", "decrease", "decline", "drop", "rise")
    is_noun |= cue in ("fall", "loss", "dip", "surge")
    if after[:1] == ["of"] or (is_noun and after[:1] == ["in"]):
        after = after[1:]
    elif is_noun and cue.endswith(("ion", "ment")):
        return []
    target = []
    for word in after:
        if word in v.FUNCTION_WORDS and word not in ("the", "a", "an", "its", "their", "both"):
            if word == "of" and target:  # "reduced expression of [VEGF]"
                continue
            break
        target.append(word)
    return target
