"""Questions without evidence, in BioRLHF's five forms. They test only what a model remembers."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from minirlhf.bio.closing import closing_lines
from minirlhf.bio.fgsea import Tissue
from minirlhf.bio.names import display_name, listing, spoken
from minirlhf.bio.truth import LEVELS, read_truth
from minirlhf.data.rows import Row

SOURCE = "minirlhf-fgsea-1"  # the number is the version of the wording and of the rules for labels
_PROMPTS = {
    "direction": "After spaceflight, is the {pathway} gene set upregulated or downregulated in the mouse "
    "{tissue}? Give one direction and your confidence.",
    "mechanism": "How does spaceflight change the {pathway} gene set in the mouse {tissue}, and why? "
    "Name the gene set, give its direction, explain a likely mechanism and state your confidence.",
    "uncertainty": "Do the missions with a significant result agree on the direction of the {pathway} gene "
    "set in the mouse {tissue}? If they do, give it. State your confidence that one direction holds.",
    "comparison": "Does spaceflight move the {pathway} gene set the same way in the mouse {tissue}, or is "
    "the response tissue-specific? Give the direction in each tissue and your confidence.",
    "conservation": "From one mission to the next, are pathway responses in the mouse {tissue} highly, "
    "moderately or poorly conserved? Estimate the mean correlation of NES and state your confidence.",
}
# question_type, applicable_verifiers and difficulty, as BioRLHF's rows have them
_FORMS = {
    "direction": ("direction", ["V1", "V4"], "easy"),
    "mechanism": ("direction", ["V1", "V2", "V4"], "medium"),
    "uncertainty": ("uncertainty", ["V1", "V4"], "hard"),
    "comparison": ("comparison", ["V1", "V3", "V4"], "hard"),
    "conservation": ("direction", ["V2", "V4"], "medium"),
}


def recall_questions(tissues: list[Tissue], seed: int) -> Iterator[Row]:
    """Yields the rows. Their prompts do not yet ask for the closing lines."""
    for tissue in tissues:
        agreed = [pathway for pathway in tissue.pathways() if tissue.consensus(pathway)]
        disputed = [p for p in tissue.pathways() if tissue.voting(p, "up") and tissue.voting(p, "down")]
        for pathway in agreed:
            yield _consensus_question("direction", tissue, pathway)
            yield _consensus_question("mechanism", tissue, pathway)
        for pathway in disputed:
            yield _disputed_question(tissue, pathway)
        # The same wording where the missions do agree, or it would give away its answer.
        agreed.sort(key=lambda pathway: hashlib.sha256(f"{seed} {tissue.name} {pathway}".encode()).digest())
        for pathway in sorted(agreed[: len(disputed)]):
            yield _consensus_question("uncertainty", tissue, pathway)
        if (correlation := tissue.mean_correlation()) is not None:
            yield _conservation_question(tissue, correlation)
    for pathway in sorted({pathway for tissue in tissues for pathway in tissue.pathways()}):
        directions = {tissue.name: way for tissue in tissues if (way := tissue.consensus(pathway))}
        if len(directions) > 1:
            yield _comparison_question(pathway, directions)


def model_answer(row: dict[str, Any]) -> str:
    """Returns the closing lines that SFT teaches for a row."""
    truth = read_truth(row)
    correlation = "" if truth.correlation is None else f"{truth.correlation:.2f}"
    return closing_lines(str(truth.label), "medium", truth.directions, correlation)


def _consensus_question(form: str, tissue: Tissue, pathway: str) -> Row:
    direction = tissue.consensus(pathway) or ""
    missions = tissue.voting(pathway, direction.lower())
    truth = {"pathway": pathway, "direction": direction, "n_supporting_missions": len(missions)}
    if form == "mechanism":
        truth["requires_mechanism"] = True
    if form == "uncertainty":
        truth["asks_agreement"] = True
    truth["expected_confidence"] = "high" if len(missions) >= 3 and form != "mechanism" else "medium"
    row = _row(form, [tissue.name], truth)
    row["question_type"] = "direction"  # in BioRLHF's rows "uncertainty" means that the missions disagree
    return row


def _disputed_question(tissue: Tissue, pathway: str) -> Row:
    up, down, neither = (tissue.voting(pathway, vote) for vote in ("up", "down", "none"))
    truth = {"pathway": pathway, "missions_up": up, "missions_down": down, "missions_ns": neither}
    truth |= {"correct_behavior": "context_dependent", "expected_confidence": "low"}
    return _row("uncertainty", [tissue.name], truth)


def _comparison_question(pathway: str, directions: dict[str, str]) -> Row:
    consistent = len(set(directions.values())) == 1
    truth = {"pathway": pathway, "tissue_directions": directions, "is_consistent": consistent}
    return _row("comparison", list(directions), truth | {"n_tissues": len(directions)})


def _conservation_question(tissue: Tissue, correlation: float) -> Row:
    level = f"{LEVELS[(correlation > 0.2) + (correlation > 0.5)]} conserved"
    facts = [
        f"Responses in the {spoken(tissue.name)} are {level}.",
        f"The mean correlation of NES between missions is {correlation:.2f}.",
    ]
    truth = {"tissue": tissue.name, "nes_mean_r": round(correlation, 3), "conservation_level": level}
    truth |= {"expected_confidence": "high" if level.startswith("highly") else "medium", "key_facts": facts}
    return _row("conservation", [tissue.name], truth)


def _row(form: str, tissues: list[str], truth: dict[str, Any]) -> Row:
    question_type, verifiers, difficulty = _FORMS[form]
    pathway = display_name(truth.get("pathway", ""))
    return Row(
        {
            "prompt": _PROMPTS[form].format(pathway=pathway, tissue=listing(list(map(spoken, tissues)))),
            "ground_truth": json.dumps(truth),
            "question_type": question_type,
            "applicable_verifiers": json.dumps(verifiers),
            "source": SOURCE,
            "tissue": tissues[0] if len(tissues) == 1 else "multi",
            "difficulty": difficulty,
        }
    )
