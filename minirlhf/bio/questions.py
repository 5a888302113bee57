"""Builds the training, held-out and SFT rows from a folder of fGSEA tables."""

import hashlib
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from minirlhf.bio.closing import with_request
from minirlhf.bio.evidence.cases import Design, balanced_cases, usable_blocks
from minirlhf.bio.evidence.excerpt import Block
from minirlhf.bio.evidence.wording import question_row, sft_row
from minirlhf.bio.fgsea import Tissue, read_tissues
from minirlhf.bio.names import DATABASES, key
from minirlhf.bio.recall import model_answer, recall_questions
from minirlhf.bio.truth import OPTIONS, read_truth
from minirlhf.data.rows import Row
from minirlhf.errors import UserError, suggest, warn
from minirlhf.files import AnyPath

_Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Questions:
    train: list[Row]
    held_out: list[Row]
    sft: list[Row]  # `prompt` and `completion`, one for each training row

    def balance(self) -> str:
        """Returns a table of how many questions of each kind have each answer."""
        train, held_out = (
            Counter((truth.question.kind, truth.label) for truth in map(read_truth, rows))
            for rows in (self.train, self.held_out)
        )
        table: list[Sequence[object]] = [("kind", "answer", "train", "held out")]
        for group in sorted(train | held_out, key=lambda group: (list(OPTIONS).index(group[0]), group[1])):
            table.append((*group, train[group], held_out[group]))
        table.append(("all", "", len(self.train), len(self.held_out)))
        return "\n".join("{:<14}{:<17}{:>6}{:>10}".format(*line) for line in table)


def build_questions(
    fgsea_dir: AnyPath,
    pathway_db: str = "hallmark",
    hold_out: Sequence[str] | None = None,
    seed: int = 42,
    *,
    evidence: str | None = "table",
    **sizes: int,
) -> Questions:
    """Returns questions about the tables, with the `hold_out` tissues kept for evaluation.

    With `hold_out` None, a tenth of the pathways are kept instead. `evidence` is "table", "tool" or None.
    With evidence, `sizes` may set rows, missions, distractors and genes (see Design).
    """
    if sizes and not evidence:
        raise UserError(f"{min(sizes)} is for questions with evidence. Set evidence to table or tool.")
    design = Design(evidence, **sizes) if evidence else None
    tissues, held_tissues = tissues_to_ask(fgsea_dir, pathway_db, hold_out)
    held_pathways = _tenth_of_pathways(tissues + held_tissues, seed) if hold_out is None else set()
    if design:
        train, held_out, sft = _evidence_questions(tissues, held_tissues, held_pathways, seed, design)
    else:
        train, held_out, sft = _recall_questions(tissues, held_tissues, held_pathways, seed)
    needs = "A tissue needs two missions or more, and some significant results."
    if not train:
        raise UserError(f"The tables that are not held out give no training questions. {needs}")
    if not held_out and (held_tissues or held_pathways):
        warn(f"the tables that are held out give no questions. {needs}")
    if not design:
        warn("without evidence, a model cannot work the answers out. Expect none to beat a blind template.")
    return Questions(
        _numbered(train, "training question"),
        _numbered(held_out, "held-out question"),
        _numbered(sft, "SFT row"),
    )


def tissues_to_ask(
    fgsea_dir: AnyPath, pathway_db: str, hold_out: Sequence[str] | None
) -> tuple[list[Tissue], list[Tissue]]:
    """Returns the tissues to train on, and those held out."""
    if pathway_db not in DATABASES:
        raise UserError(f"pathway_db is {pathway_db!r}. Use one of {', '.join(DATABASES)}.")
    tissues = read_tissues(fgsea_dir, pathway_db)
    names = {key(tissue.name): tissue.name for tissue in tissues}
    for name in hold_out or ():
        if key(name) not in names:
            raise UserError(
                f"Cannot hold out {name!r}: {fgsea_dir} has {pathway_db} tables for "
                f"{', '.join(names.values())}.{suggest(name.lower(), names.values())}"
            )
    held = set(map(key, hold_out or ()))
    return [t for t in tissues if key(t.name) not in held], [t for t in tissues if key(t.name) in held]


def _tenth_of_pathways(tissues: list[Tissue], seed: int) -> set[str]:
    """A pathway's side follows from its name and the seed alone, so more tables never move it."""
    pathways = {pathway for tissue in tissues for pathway in tissue.pathways()}
    return {name for name in pathways if hashlib.sha256(f"{seed} {name}".encode()).digest()[0] < 256 / 10}


def _evidence_questions(
    tissues: list[Tissue], held_tissues: list[Tissue], held_pathways: set[str], seed: int, design: Design
) -> tuple[_Rows, _Rows, _Rows]:
    """No table row is on both sides, even as a distraction."""
    train_blocks: list[Block] = []
    held_blocks = usable_blocks(held_tissues, design.genes)
    for block in usable_blocks(tissues, design.genes):
        (held_blocks if block.pathway in held_pathways else train_blocks).append(block)

    rng = random.Random(seed)
    cases = balanced_cases(train_blocks, design.rows, design, rng)
    held_cases = balanced_cases(held_blocks, design.rows // 10, design, rng)
    train = [question_row(case, design.evidence) for case in cases]
    held_out = [question_row(case, design.evidence) for case in held_cases]
    return train, held_out, list(map(sft_row, cases, train))


def _recall_questions(
    tissues: list[Tissue], held_tissues: list[Tissue], held_pathways: set[str], seed: int
) -> tuple[_Rows, _Rows, _Rows]:
    train: _Rows = []
    held_out: _Rows = list(recall_questions(held_tissues, seed))
    for row in recall_questions(tissues, seed):
        (held_out if read_truth(row).question.pathway in held_pathways else train).append(row)
    for asked in train + held_out:
        asked["prompt"] = with_request(asked["prompt"], read_truth(asked).question)
    return train, held_out, [{"prompt": row["prompt"], "completion": model_answer(row)} for row in train]


def _numbered(rows: _Rows, source: str) -> list[Row]:
    return [Row(row, source, position) for position, row in enumerate(rows, 1)]
