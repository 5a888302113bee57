"""The few table rows that go with one question: as the model sees them, and as a row stores them."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import ROUND_DOWN, Decimal
from typing import Any

from minirlhf.bio.fgsea import Enrichment
from minirlhf.bio.names import display_name, spoken

COLUMNS = "mission NES padj genes"


@dataclass(frozen=True)
class Block:
    """One pathway in one tissue, in some of its missions. Each has both an NES and a padj."""

    pathway: str
    tissue: str
    missions: dict[str, Enrichment]

    @property
    def heading(self) -> str:
        return f"{display_name(self.pathway)}, {spoken(self.tissue)}:"

    @property
    def direction(self) -> str:
        """Up or down if the significant missions all say so, else disagree or none."""
        votes = {enrichment.vote for enrichment in self.missions.values()} - {"none"}
        if len(votes) > 1:
            return "disagree"
        return votes.pop() if votes else "none"


def shown_numbers(enrichment: Enrichment) -> tuple[str, str]:
    """Returns NES and padj as text. padj is rounded down, so that it stays on its side of 0.05."""
    padj = Decimal(str(enrichment.padj)).quantize(Decimal("0.01"), ROUND_DOWN)
    return f"{enrichment.nes:+.1f}", str(padj)


def table_text(blocks: Sequence[Block]) -> str:
    """Returns the blocks as the prompt or the tool shows them."""
    has_genes = any(found.genes for block in blocks for found in block.missions.values())
    lines = [COLUMNS if has_genes else COLUMNS.removesuffix(" genes")]
    for block in blocks:
        lines.append(block.heading)
        for mission, enrichment in block.missions.items():
            lines.append(" ".join([mission, *shown_numbers(enrichment), *enrichment.genes]))
    return "\n".join(lines)


def stored_blocks(blocks: Sequence[Block]) -> dict[str, Any]:
    """Returns the blocks as ground_truth holds them: tissue, pathway, mission, then [NES, padj, genes]."""
    tables: dict[str, Any] = {}
    for block in blocks:
        missions = {name: (found.nes, found.padj, found.genes) for name, found in block.missions.items()}
        tables.setdefault(block.tissue, {})[block.pathway] = missions
    return tables


def read_blocks(tables: Any) -> list[Block]:
    """Returns what `stored_blocks` was given. Another shape raises AttributeError, TypeError, ValueError."""
    blocks = []
    for tissue, pathways in tables.items():
        for pathway, missions in pathways.items():
            enrichments = {
                mission: Enrichment(float(nes), float(padj), tuple(map(str, genes)))
                for mission, (nes, padj, genes) in missions.items()
            }
            blocks.append(Block(pathway, tissue, enrichments))
    return blocks
