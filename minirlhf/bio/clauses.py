"""Cut a sentence into clauses, each with the pathways, tissues and missions that it names."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import dropwhile, groupby

from minirlhf.bio import lexicon

_TOKEN = re.compile(r"@[ptm]:\w+|[a-z][a-z0-9]*|[,;:()\[\]]")
JOINS = {",", "and", ":", "(", ")", "[", "]"}  # a list of names may run on across these
TURNS = {";", "but", "whereas", "while", "although", "though", "yet", "however", "except", "so", "unless"}
REASONS = {"because", "since", "which", "where", "when", "whose", "unlike", "if", "whether", "why"}
_INSIDE = {"in", "within", "inside", "under"}
KINDS = ("pathways", "tissues", "missions")


@dataclass
class Clause:
    opener: str  # the comma or conjunction before it
    words: list[str] = field(default_factory=list)
    pathways: frozenset[str] = frozenset()
    tissues: frozenset[str] = frozenset()
    missions: frozenset[str] = frozenset()
    sentence: int = 0  # its sentence's place in the answer

    @property
    def text(self) -> str:
        return " ".join([self.opener, *self.words]).strip()

    @property
    def has_cue(self) -> bool:
        return not lexicon.CUES.isdisjoint(self.words)

    @property
    def is_bare(self) -> bool:
        """Nothing but names and neutral words: an item of a list, a label or a heading."""
        return not self.has_cue and all(map(is_neutral, self.words))


@dataclass(frozen=True)
class Claim:
    value: str  # up, down, agree or differ
    denied: bool
    firm: bool  # False for a passing mention, which counts only if nothing firm was said
    named: bool  # its own clause names a pathway
    between: str  # "missions" or "tissues", where an agree or differ claim says which
    pathways: frozenset[str] = frozenset()  # empty: what was asked
    tissues: frozenset[str] = frozenset()
    missions: frozenset[str] = frozenset()
    is_plain: bool = False  # its clause has only neutral words, so no disease, drug or other setting
    in_tissue: bool = False  # the words that lead up to it name a tissue
    in_flight: bool = False  # they speak of flight
    clause: int = 0  # where its cue word is: the clause of the answer, and the word of that clause
    word: int = 0
    conclusion: int = 0  # the number of the conclusion that states it, from 1; 0 if none does


def join_lists(sentences: list[str]) -> list[str]:
    """Make one sentence of "downregulated:" and the names on the lines below it."""
    groups: list[list[str]] = []
    is_open = False
    for sentence in sentences:
        said = _TOKEN.findall(sentence)
        has_cue = not lexicon.CUES.isdisjoint(said)
        if is_open and "@" in sentence and not has_cue and ":" not in said and len(said) <= 6:
            groups[-1].append(sentence)
        else:
            groups.append([sentence])
            is_open = (has_cue and said[-1] == ":" and "@p:" not in sentence) or (
                has_cue and said[-2:] == ["in", ":"]
            )
    return [f"{first} {' and '.join(items)}" for first, *items in groups]


def split_clauses(sentence: str) -> list[Clause]:
    tokens = _pair_respectively(_TOKEN.findall(_simplify(sentence)))
    clauses = [Clause("")]
    for index, token in enumerate(tokens):
        clause = clauses[-1]
        if token in ("where", "which") and len(clauses) > 1 and clauses[-2].opener == "unlike":
            token = "unlike"  # "unlike the skin, where it rises"
        if token in JOINS or token in TURNS or token in REASONS:
            if clause.words:
                clauses.append(Clause(token))
            elif token not in JOINS or clause.opener == ")":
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


@lru_cache(maxsize=1024)  # a group's completions share many sentences
def _simplify(sentence: str) -> str:
    sentence = " ".join(sentence.split())
    for pattern, replacement in lexicon.PHRASES:
        sentence = pattern.sub(replacement, sentence)
    return sentence


def name_former_and_latter(sentences: list[str]) -> list[str]:
    """Puts a tissue for each of those words, where its sentence, or else the one before, names two."""
    named = []
    for before, sentence in zip(["", *sentences], sentences):
        tissues = re.findall(r"@t:\w+", sentence) or re.findall(r"@t:\w+", before)
        if len(tissues) == len(set(tissues)) == 2:
            sentence = sentence.replace("the former", tissues[0]).replace("the latter", tissues[1])
        named.append(sentence)
    return named


def _pair_respectively(tokens: list[str]) -> list[str]:
    """ "A and B are up and down, respectively" as "A up; B down"."""
    cues = [token for token in tokens if token in lexicon.DIRECTIONS]
    if "respectively" in tokens and len(cues) > 1 and lexicon.NEGATIONS.isdisjoint(tokens):
        for kind in ("@t", "@p", "@m"):
            names = [token for token in tokens if token.startswith(kind)]
            if len(names) == len(cues):
                shared = [token for token in tokens if token.startswith("@") and not token.startswith(kind)]
                return shared + [word for name, cue in zip(names, cues) for word in (name, "is", cue, ";")]
    return tokens


def _starts_next_pair(clause: Clause, token: str) -> bool:
    """Pairs with nothing between them: "eye down liver up", "up in eye versus down in liver"."""
    recent = [word for word in clause.words[-4:] if word not in ("in", "the", "versus", "vs")]
    roles = ["cue" if word in lexicon.DIRECTIONS else word[:2] for word in [*recent[-2:], token]]
    return roles == ["cue", "@t", "cue"] or (roles == ["@t", "cue", "@t"] and clause.words[-1] == recent[-1])


def is_neutral(word: str) -> bool:
    is_known = word in lexicon.NEUTRAL or word.removesuffix("s") in lexicon.NEUTRAL or word in lexicon.CUES
    return is_known or word.startswith("@") or word.endswith("ly") or len(word) == 1


def _is_place(tokens: list[str], index: int) -> bool:
    """True of "in the liver" and "liver: down"; false of "muscle unloading"."""
    following = tokens[index + 1] if index + 1 < len(tokens) else ","
    ends_phrase = following in JOINS or following in TURNS or following in REASONS
    return ends_phrase or is_neutral(following) or not _INSIDE.isdisjoint(tokens[max(0, index - 3) : index])


def runs_on(said: list[str]) -> bool:
    """Nine words in a row with no "of", "the" or "is" among them, which English hardly ever has."""
    runs = groupby(said, key=lexicon.FUNCTION_WORDS.__contains__)
    return any(not is_joining and len(list(run)) >= 9 for is_joining, run in runs)


def is_keyword_list(clauses: list[Clause]) -> bool:
    """Words strung together, many cues of one family in few words, or three in a row."""
    said = [word for clause in clauses for word in clause.words]
    if any(runs_on(clause.words) for clause in clauses):
        return True
    is_unjoined = lexicon.FUNCTION_WORDS.isdisjoint(said) and all(c.opener != ":" for c in clauses)
    if is_unjoined and sum(len(c.words) == 1 and c.words[0][0] != "@" for c in clauses) >= 5:
        return True
    cues = [  # in prose, a cue with an object of its own is at work: "inhibits autophagy"
        word
        for clause in clauses
        for word, following in zip(clause.words, [*clause.words[1:], "it"])
        if is_unjoined or is_neutral(following)
    ]
    for family in (lexicon.DIRECTIONS, lexicon.AGREE | lexicon.DIFFER):
        if len(family.intersection(cues)) >= (3 if is_unjoined else max(4, len(said) / 3)):
            return True
        in_a_row = 0
        for clause in clauses:
            in_a_row *= clause.opener == ","
            for word in clause.words:
                in_a_row = in_a_row + 1 if word in family else 0
                if in_a_row == 3:
                    return True
    return False


def share_names(clauses: list[Clause]) -> None:
    """Give the items of a list to the cue before them: "down in eye, kidney and liver"."""
    owner: Clause | None = None
    open_lists: set[str] = set()  # the kinds of name that follow the owner's cue
    for clause, following in zip(clauses, [*clauses[1:], None]):
        if clause.has_cue:
            owner = clause
            after_cue = dropwhile(lambda word: word not in lexicon.CUES, clause.words)
            open_lists = {word[1] for word in after_cue if word.startswith("@")}
            continue
        if clause.opener not in JOINS or not clause.is_bare or not lexicon.NEGATIONS.isdisjoint(clause.words):
            owner = None
        if owner is None or (following and following.opener == ":" and clause.opener != "and"):
            continue  # "..., liver: up" starts a new item
        for kind in KINDS:
            completes = clause.opener in (":", "(", "[") or (following is None and kind != "pathways")
            if getattr(clause, kind) and (kind[0] in open_lists or (completes and not getattr(owner, kind))):
                setattr(owner, kind, getattr(owner, kind) | getattr(clause, kind))
                setattr(clause, kind, frozenset())
                open_lists.add(kind[0])
