"""Finds the numbers, missions and genes that an answer cites and its question's tables do not hold."""

import re
from collections.abc import Sequence

from minirlhf.bio.evidence.excerpt import COLUMNS, Block, shown_numbers
from minirlhf.bio.fgsea import SIGNIFICANCE, Enrichment
from minirlhf.bio.names import display_name, key

_NUMBER = r"(?<![\w.])[-+]?(?:\d{0,9}\.\d{1,20}(?:e[-+]?\d{1,3})?|\d{1,9}e-\d{1,3})(?!\d| ?%)"
_WHOLE_NUMBER = r"(?:(?<=NES )|(?<=NES of )|(?<=NES is )|(?<=NES = )|(?<=NES=))[-+]?\d{1,9}\b(?!\.\d)"
_MISSION = r"\b(?:[A-Z]{2,5}-|(?i:rr|mhu|sts|bion|glds|osd)[ /-]?)\d{1,3}(?:_\w{1,20})?\b"
_SYMBOL = r"[A-Z][A-Za-z0-9]{1,14}(?:-[A-Z]\w{0,6})?\b"
# A gene is known by its shape (Col4a1), by a capital in mid-sentence (Ldha), or by a label before it.
_GENE = rf"\b(?=[A-Za-z]{{1,9}}\d){_SYMBOL}|(?:(?<=[a-z\d,] )|(?<=\())[A-Z][a-z]{{1,6}}\b(?!:)"
_GENE_LIST = re.compile(
    rf"(?i:\b(?:genes?|leading.edge))(?: are| is| includes?| such as| like)?:? \(?"
    rf"((?:{_SYMBOL},? ?(?:and )?){{1,50}})"
)
_PLAIN_WORDS = f"{COLUMNS} mission up down none not no so yes both the only earth space"


def invented_facts(reasoning: str, blocks: Sequence[Block]) -> list[str]:
    """Returns the numbers, missions and genes that `reasoning` states and the tables do not hold.

    In a sentence that names a mission, a number or gene must be from a row of a mission that it names.
    """
    rows = [(key(mission), found) for block in blocks for mission, found in block.missions.items()]
    missions = {mission for block in blocks for mission in block.missions}
    names = missions | {display_name(block.pathway) for block in blocks} | {block.tissue for block in blocks}
    plain_words = {key(word) for word in re.split(r"[ _-]", " ".join([_PLAIN_WORDS, *names]))}
    known = "|".join(map(re.escape, sorted(missions, key=len, reverse=True)))
    genes = "|".join(re.escape(gene) for _, found in rows for gene in found.genes) or "(?!)"
    facts = re.compile(
        rf"(?P<gene_shown>\b(?:{genes})\b)|(?P<mission>\b(?:{known})\b|{_MISSION})|"
        rf"(?P<number>{_NUMBER}|{_WHOLE_NUMBER})|(?P<gene>{_GENE})"
    )

    invented = []
    for sentence in re.split(r"\n|[.;] ", reasoning):
        stated = [(fact.lastgroup, fact[0]) for fact in facts.finditer(sentence)]
        for listed in _GENE_LIST.findall(sentence):
            stated += [("gene", gene) for gene in re.findall(_SYMBOL, listed)]
        named = {key(text) for kind, text in stated if kind == "mission"}
        sources = [found for mission, found in rows if mission in named] or [found for _, found in rows]
        for kind, text in stated:
            if kind == "mission":
                is_true = key(text) in plain_words or any(key(text) == mission for mission, _ in rows)
            elif kind == "number":
                is_true = float(text) == SIGNIFICANCE or any(_is_from(text, found) for found in sources)
            else:
                is_shown = any(key(text) == key(gene) for found in sources for gene in found.genes)
                is_true = is_shown or key(text) in plain_words
            if not is_true:
                invented.append(text)
    return list(dict.fromkeys(invented))


def _is_from(number: str, enrichment: Enrichment) -> bool:
    """Whether `number` is the row's NES or padj, as shown or rounded to the digits that it gives."""
    digits, _, exponent = number.partition("e")
    decimals = len(digits.partition(".")[2]) - int(exponent or 0)
    tolerance = 0.5001 * 10.0 ** -max(decimals, 0)
    values = [*map(float, shown_numbers(enrichment)), enrichment.nes, enrichment.padj]
    return any(abs(float(number) - value) <= tolerance for value in values if value is not None)
