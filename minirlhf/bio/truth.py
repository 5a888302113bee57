"""A row's `ground_truth` and `applicable_verifiers`, checked and parsed."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ValidationError

from minirlhf.bio.evidence.excerpt import Block, Tables, read_blocks
from minirlhf.bio.names import key
from minirlhf.data.rows import Row, column
from minirlhf.errors import UserError

VERIFIERS = ("V1", "V2", "V3", "V4")
LEVELS = ("poorly", "moderately", "highly")
UNKNOWN = "unknown"  # the answer "I do not know", which every question allows
EVIDENCE_OPTIONS = {"direction": ("up", "down", "disagree", "none"), "comparison": ("same", "opposite")}
OPTIONS = {  # of the questions without evidence
    "direction": ("up", "down"),
    "mechanism": ("up", "down"),
    "uncertainty": ("up", "down", "disagree"),
    "comparison": ("consistent", "tissue-specific"),
    "conservation": LEVELS,
    "open": (),  # it has no answer that could be graded exactly
}


@dataclass(frozen=True)
class Question:
    """What a row asks. It is all that reading an answer may see, so a reading cannot lean to the label."""

    kind: str  # a key of OPTIONS
    options: tuple[str, ...]
    prompt: str
    pathway: str
    tissues: tuple[str, ...]  # those asked about; empty if the row names none

    @property
    def asks_directions(self) -> bool:
        """Whether an answer gives each tissue's direction, as in a comparison without evidence."""
        return self.options == OPTIONS["comparison"]


@dataclass(frozen=True)
class Truth:
    question: Question
    label: str | None  # one of the question's options, or UNKNOWN; None for an open question
    listed: tuple[str, ...]  # the verifiers that the row names
    directions: dict[str, str]  # of a comparison without evidence: up or down, by tissue
    correlation: float | None
    tables: list[Block]  # the evidence of a question that has some


def _word(value: object) -> str:
    """Returns "Up-regulated" as "up", and "poorly conserved" as "poorly"."""
    return str(value).strip().lower().removesuffix("regulated").removesuffix("conserved").strip(" _-")


Direction = Annotated[Literal["up", "down"], BeforeValidator(_word)]
Level = Annotated[Literal["poorly", "moderately", "highly"], BeforeValidator(_word)]


class GroundTruth(BaseModel):
    """The fields of `ground_truth` that grading reads. Those that a row has tell its kind."""

    pathway: str | None = None
    tissue: str | None = None
    tissues: list[str] | str | None = None
    tables: Tables | None = None
    answer: Any = None  # of a question with tables
    tissue_directions: dict[str, Direction] | None = None
    is_consistent: bool | None = None
    direction: Direction | None = None
    requires_mechanism: bool | None = None
    asks_agreement: bool | None = None
    conservation_level: Level | None = None
    nes_mean_r: float | None = None
    correct_behavior: str | None = None
    contexts: Any = None


def is_bio_row(row: Mapping[str, Any]) -> bool:
    """Other tasks have a `ground_truth` column too, so a second sign is needed."""
    if "ground_truth" not in row:
        return False
    signs = ("pathway", "tissue_directions", "conservation_level", "key_facts", "correct_behavior")
    truth = str(row["ground_truth"])
    return "applicable_verifiers" in row or any(f'"{s}":' in truth or f"'{s}':" in truth for s in signs)


def read_truth(row: Mapping[str, Any]) -> Truth:
    row = row if isinstance(row, Row) else Row(row)
    fields = _ground_truth(row)
    tissue = fields.tissue or row.get("tissue") or ""
    if not isinstance(tissue, str):
        raise UserError(f"{row.where}: tissue must be text, such as liver.")
    tissues = [] if key(tissue) in ("", "multi", "general", "none", "na", "unknown", "all") else [tissue]
    named = [fields.tissues] if isinstance(fields.tissues, str) else fields.tissues
    by_tissue: dict[str, str] = dict(fields.tissue_directions or {})
    kind, label = _kind_and_label(fields, row)
    question = Question(
        kind=kind,
        options=(EVIDENCE_OPTIONS if fields.tables else OPTIONS)[kind],
        prompt=_prompt_text(row.get("prompt")),
        pathway=(fields.pathway or "").strip(),
        tissues=tuple(sorted(by_tissue) or named or tissues),
    )
    tables = read_blocks(fields.tables or {})
    return Truth(question, label, _listed(row), by_tissue, fields.nes_mean_r, tables)


def _ground_truth(row: Row) -> GroundTruth:
    values = _parsed(row, "ground_truth", dict, '{"pathway": "...", "direction": "UP"}')
    try:
        return GroundTruth.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        name = ".".join(map(str, fault["loc"]))
        found = f"{name} in ground_truth is {fault['input']!r:.60}"
        raise UserError(f"{row.where}: {found}. {fault['msg']}.") from None


def _kind_and_label(fields: GroundTruth, row: Row) -> tuple[str, str | None]:
    question_type = str(row.get("question_type", "")).strip().lower()
    if fields.tables:
        for kind, options in EVIDENCE_OPTIONS.items():
            if fields.answer in options:
                return kind, fields.answer
        raise UserError(
            f"{row.where}: answer in ground_truth is {fields.answer!r:.60}. "
            "It must be up, down, disagree, none, same or opposite."
        )
    if fields.tissue_directions:
        consistent = len(set(fields.tissue_directions.values())) == 1
        if fields.is_consistent not in (None, consistent):
            raise UserError(f"{row.where}: is_consistent must be {consistent}, given tissue_directions.")
        return "comparison", "consistent" if consistent else "tissue-specific"
    if fields.direction:
        if fields.asks_agreement or question_type == "uncertainty":
            return "uncertainty", fields.direction
        return "mechanism" if fields.requires_mechanism else "direction", fields.direction
    if fields.conservation_level:
        return "conservation", fields.conservation_level
    if fields.correct_behavior == "acknowledge_unknown":
        return "direction", UNKNOWN
    if fields.contexts:
        return "open", None
    if question_type == "uncertainty" or "context_dependent" in (question_type, fields.correct_behavior):
        return "uncertainty", "disagree"
    return "open", None


def _parsed(row: Row, name: str, kind: type, example: str) -> Any:
    value = column(row, name)
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, kind):
        raise UserError(f"{row.where}: {name} must be JSON like {example}, but is {str(row[name])[:60]!r}.")
    return value


def _listed(row: Row) -> tuple[str, ...]:
    if row.get("applicable_verifiers") is None:
        return VERIFIERS
    names = tuple(str(name).strip().upper() for name in _parsed(row, "applicable_verifiers", list, '["V1"]'))
    if unknown := [name for name in names if name not in VERIFIERS]:
        raise UserError(f"{row.where}: applicable_verifiers has {unknown[0][:60]!r}. Use V1, V2, V3 or V4.")
    return names


def _prompt_text(prompt: object) -> str:
    if isinstance(prompt, list):
        return "\n".join(str(turn.get("content", "")) for turn in prompt if isinstance(turn, dict))
    return str(prompt or "")
