"""A row's `ground_truth` and `applicable_verifiers`, checked and parsed."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from minirlhf.bio.evidence.excerpt import Block, read_blocks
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


def is_bio_row(row: Mapping[str, Any]) -> bool:
    """Other tasks have a `ground_truth` column too, so a second sign is needed."""
    if "ground_truth" not in row:
        return False
    signs = ("pathway", "tissue_directions", "conservation_level", "key_facts", "correct_behavior")
    truth = str(row["ground_truth"])
    return "applicable_verifiers" in row or any(f'"{s}":' in truth or f"'{s}':" in truth for s in signs)


def read_truth(row: Mapping[str, Any]) -> Truth:
    row = row if isinstance(row, Row) else Row(row)
    fields = _Fields(_parsed(row, "ground_truth", dict, '{"pathway": "...", "direction": "UP"}'), row.where)
    by_tissue = fields.get("tissue_directions", dict) or {}
    by_tissue = {
        name: fields.direction(value, f"tissue_directions.{name}") for name, value in by_tissue.items()
    }
    tissue = fields.get("tissue", str) or row.get("tissue") or ""
    if not isinstance(tissue, str):
        raise UserError(f"{row.where}: tissue must be text, such as liver.")
    tissues = [] if key(tissue) in ("", "multi", "general", "none", "na", "unknown", "all") else [tissue]
    kind, label = _kind_and_label(fields, by_tissue, str(row.get("question_type", "")).strip().lower())
    tables = _tables(fields)
    question = Question(
        kind=kind,
        options=(EVIDENCE_OPTIONS if tables else OPTIONS)[kind],
        prompt=_prompt_text(row.get("prompt")),
        pathway=(fields.get("pathway", str) or "").strip(),
        tissues=tuple(sorted(by_tissue) or fields.texts("tissues") or tissues),
    )
    return Truth(question, label, _listed(row), by_tissue, fields.get("nes_mean_r", int | float), tables)


@dataclass
class _Fields:
    """The ground truth, with a message for each value of a wrong type."""

    values: dict[str, Any]
    where: str

    def refuse(self, name: str, value: object, wanted: str) -> UserError:
        return UserError(f"{self.where}: {name} in ground_truth is {str(value)[:60]!r}. It must be {wanted}.")

    def get(self, name: str, kind: Any) -> Any:
        value = self.values.get(name)
        if value is None or isinstance(value, kind):
            return value
        wanted = {str: "text", dict: "a JSON object", bool: "true or false"}.get(kind, "a number")
        raise self.refuse(name, value, wanted)

    def texts(self, name: str) -> list[str]:
        value = self.values.get(name)
        items = [] if value is None else value if isinstance(value, list) else [value]
        if not all(isinstance(item, str | int | float) for item in items):
            raise self.refuse(name, value, "text or a list of texts")
        return [str(item) for item in items if str(item).strip()]

    def direction(self, value: object, name: str) -> str:
        direction = str(value).strip().lower().removesuffix("regulated").rstrip("-")
        if direction not in ("up", "down"):
            raise self.refuse(name, value, "UP or DOWN")
        return direction


def _kind_and_label(fields: _Fields, by_tissue: dict[str, str], question_type: str) -> tuple[str, str | None]:
    behaviour = fields.get("correct_behavior", str)
    if _tables(fields):
        label = fields.get("answer", str)
        kinds = [kind for kind, options in EVIDENCE_OPTIONS.items() if label in options]
        if not kinds:
            raise fields.refuse("answer", label, "up, down, disagree, none, same or opposite")
        return kinds[0], label
    if by_tissue:
        consistent = len(set(by_tissue.values())) == 1
        if fields.get("is_consistent", bool) not in (None, consistent):
            raise fields.refuse("is_consistent", not consistent, f"{consistent}, given tissue_directions")
        return "comparison", "consistent" if consistent else "tissue-specific"
    if (direction := fields.values.get("direction")) is not None:
        kind = "mechanism" if fields.get("requires_mechanism", bool) else "direction"
        kind = "uncertainty" if fields.get("asks_agreement", bool) or question_type == "uncertainty" else kind
        return kind, fields.direction(direction, "direction")
    if level := fields.get("conservation_level", str):
        word = level.strip().lower().removesuffix("conserved").strip(" _-")
        if word not in LEVELS:
            raise fields.refuse("conservation_level", level, "highly, moderately or poorly conserved")
        return "conservation", word
    if behaviour == "acknowledge_unknown":
        return "direction", UNKNOWN
    if fields.values.get("contexts"):
        return "open", None
    if behaviour == "context_dependent" or question_type in ("uncertainty", "context_dependent"):
        return "uncertainty", "disagree"
    return "open", None


def _tables(fields: _Fields) -> list[Block]:
    tables = fields.get("tables", dict) or {}
    try:
        return read_blocks(tables)
    except (AttributeError, TypeError, ValueError):
        raise fields.refuse("tables", tables, "{tissue: {pathway: {mission: [NES, padj, genes]}}}") from None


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
