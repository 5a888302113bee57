"""Draws the cases to ask about, equally many with each answer.

A case is a pathway, one or two tissues, and a few of their missions. The same pathway and tissue
come up with several answers, so remembering them does not help; reading the numbers does.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from minirlhf.bio.evidence.excerpt import Block
from minirlhf.bio.fgsea import Tissue
from minirlhf.bio.truth import EVIDENCE_OPTIONS
from minirlhf.errors import UserError

EVIDENCE = ("table", "tool")
_RANGES = {"rows": (6, 1_000_000), "missions": (2, 100), "distractors": (0, 100), "genes": (0, 100)}
PATIENCE = 20_000  # after this many draws that bring nothing new, the tables have no more to give


@dataclass(frozen=True)
class Design:
    """How many questions there are, and how much each shows."""

    evidence: str = "table"  # "table" puts the numbers in the prompt, "tool" behind a tool
    rows: int = 3000  # training questions; a tenth as many are held out
    missions: int = 3  # the most table rows that bear on a question; a comparison shares them out
    distractors: int = 1  # table rows that do not
    genes: int = 0  # leading-edge genes in a table row

    def __post_init__(self) -> None:
        if self.evidence not in EVIDENCE:
            raise UserError(f"evidence is {self.evidence!r}. Use table or tool, or None for no evidence.")
        for name, (least, most) in _RANGES.items():
            if not least <= getattr(self, name) <= most:
                raise UserError(f"{name} is {getattr(self, name)}. It must be from {least} to {most:,}.")


@dataclass(frozen=True)
class Case:
    asked: list[Block]  # one tissue, or the two that are compared
    shown: list[Block]  # those and the distracting ones, in a random order

    @property
    def kind(self) -> str:
        return "direction" if len(self.asked) == 1 else "comparison"

    @property
    def label(self) -> str | None:
        """The right answer, or None for a comparison in which a tissue has no one direction."""
        directions = [block.direction for block in self.asked]
        if self.kind == "direction":
            return directions[0]
        if not set(directions) <= {"up", "down"}:
            return None
        return "same" if directions[0] == directions[1] else "opposite"


def usable_blocks(tissues: Sequence[Tissue], genes: int) -> list[Block]:
    """Returns each pathway and tissue that has numbers from two missions or more."""
    blocks = []
    for tissue in tissues:
        for pathway in tissue.pathways():
            missions = {
                mission: replace(found, genes=found.genes[:genes])
                for mission, results in tissue.missions.items()
                if (found := results.get(pathway)) and found.nes is not None and found.padj is not None
            }
            if len(missions) >= 2:
                blocks.append(Block(pathway, tissue.name, missions))
    return blocks


def balanced_cases(blocks: Sequence[Block], count: int, design: Design, rng: random.Random) -> list[Case]:
    """Returns up to `count` cases that give different prompts. Any run of them is balanced too."""
    by_pathway: dict[str, list[Block]] = {}
    for block in blocks:
        by_pathway.setdefault(block.pathway, []).append(block)
    can_compare = any(len(same_pathway) > 1 for same_pathway in by_pathway.values())
    kinds = list(EVIDENCE_OPTIONS) if can_compare else ["direction"]
    found: dict[str, dict[str, Case]] = {label: {} for kind in kinds for label in EVIDENCE_OPTIONS[kind]}
    wanted = max(1, count // len(found))

    fruitless = 0
    while blocks and fruitless < PATIENCE and any(len(cases) < wanted for cases in found.values()):
        fruitless += 1
        case = _draw(rng.choice(kinds), blocks, by_pathway, design, rng)
        if case is None or case.label is None or len(found[case.label]) == wanted:
            continue
        visible = case.asked + case.shown if design.evidence == "table" else case.asked
        identity = repr([(block.heading, list(block.missions)) for block in visible])
        if identity not in found[case.label]:
            found[case.label][identity] = case
            fruitless = 0

    # A question form with a single answer could be answered blind, so it is left out.
    kinds = [kind for kind in kinds if sum(bool(found[label]) for label in EVIDENCE_OPTIONS[kind]) > 1]
    columns = [found[label].values() for kind in kinds for label in EVIDENCE_OPTIONS[kind] if found[label]]
    return [case for one_of_each in zip(*columns) for case in rng.sample(one_of_each, len(one_of_each))]


def _draw(
    kind: str, blocks: Sequence[Block], by_pathway: dict[str, list[Block]], design: Design, rng: random.Random
) -> Case | None:
    first = rng.choice(blocks)
    other_tissues = [block for block in by_pathway[first.pathway] if block is not first]
    rng.shuffle(other_tissues)
    if kind == "direction":
        asked = [_some_missions(first, rng.randint(2, design.missions), rng)]
    elif other_tissues:
        asked = [_some_missions(block, design.missions // 2, rng) for block in (first, other_tissues.pop())]
    else:
        return None

    # Distracting rows are of the same pathway in another tissue, or of another pathway, which only a
    # wrong call of the tool would show.
    same_pathway_share = 0.5 if design.evidence == "table" else 1.0
    shown = list(asked)
    missing = design.distractors
    for block in rng.sample(blocks, min(len(blocks), design.distractors + len(asked))):
        if other_tissues and rng.random() < same_pathway_share:
            block = other_tissues.pop()
        if missing and all(block.heading != other.heading for other in shown):
            shown.append(_some_missions(block, min(missing, len(asked[0].missions)), rng))
            missing -= len(shown[-1].missions)
    rng.shuffle(shown)
    return Case(asked, shown)


def _some_missions(block: Block, count: int, rng: random.Random) -> Block:
    names = rng.sample(list(block.missions), min(count, len(block.missions)))
    return Block(block.pathway, block.tissue, {name: block.missions[name] for name in names})
