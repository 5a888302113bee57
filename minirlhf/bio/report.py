"""What an evaluation's report says of biology questions."""

from collections.abc import Sequence
from typing import Any

from minirlhf.bio.fgsea import SIGNIFICANCE
from minirlhf.bio.names import database_of, listing, spoken
from minirlhf.bio.truth import Question
from minirlhf.bio.verifiers import MEANINGS
from minirlhf.evaluation.tables import Section, by_group


def add_biology(
    results: dict[str, Any], asked: Sequence[Question], trained: Sequence[Question]
) -> list[Section]:
    """Adds to results.json what was asked about, and returns the report's sections."""
    tissues, seen = ({name for question in side for name in question.tissues} for side in (asked, trained))
    databases = sorted({database_of(question.pathway) or "" for question in asked} - {""})
    results["biology"] = {
        "tissues": sorted(tissues),
        "held_out_tissues": sorted(tissues - seen) if trained else None,
        "pathway_dbs": databases,
        "padj_below": SIGNIFICANCE,
    }
    sides = {"Held-out tissues": tissues - seen, "Tissues that training had too": tissues & seen}
    if not trained:
        sides = {"Tissues (with no training rows to tell whether they were held out)": tissues}
    facts = [f"{side}: {listing(sorted(map(spoken, names)))}." for side, names in sides.items() if names]
    facts.append(
        f"Gene sets: {listing(databases) or 'not named'}. A mission counts where padj < {SIGNIFICANCE}."
    )
    used = {name for figures in results["models"].values() for name in figures["rewards"]}
    meanings = "\n".join(f"{name}. {meaning}" for name, meaning in MEANINGS.items() if name in used)
    sections = [
        Section("Verifiers", meanings),
        Section("By tissue", " ".join(facts), by_group(results, "tissue")),
    ]
    return [section for section in sections if section.note]
