"""`minirlhf bio questions` and `minirlhf bio score`. Neither loads a model."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from minirlhf.bio.evidence.cases import EVIDENCE, Design
from minirlhf.bio.names import DATABASES
from minirlhf.bio.questions import build_questions
from minirlhf.bio.truth import read_truth
from minirlhf.bio.verifiers import Verifiers
from minirlhf.data.rows import Row, column, read_rows
from minirlhf.errors import UserError, notice
from minirlhf.records.outputs import write_outputs

_SIZES = {
    "rows": "training questions",
    "missions": "the most table rows that bear on a question",
    "distractors": "table rows that do not",
    "genes": "leading-edge genes in a table row",
}


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="minirlhf bio", description="Biology questions and verifiers.")
    commands = parser.add_subparsers(dest="command", required=True)
    questions = commands.add_parser(
        "questions", help="turn fGSEA tables into training, held-out and SFT rows"
    )
    questions.add_argument("fgsea_dir", help="holds TISSUE/MISSION_fgsea_DB.csv")
    questions.add_argument(
        "--output", required=True, help="folder for train.jsonl, heldout.jsonl and sft.jsonl"
    )
    questions.add_argument("--hold-out", nargs="+", metavar="TISSUE", help="default: a tenth of the pathways")
    questions.add_argument("--pathway-db", choices=DATABASES, default="hallmark", help="default: hallmark")
    questions.add_argument("--seed", type=int, default=42, help="default: 42")
    questions.add_argument(
        "--evidence",
        choices=[*EVIDENCE, "none"],
        default="table",
        help="show the numbers in the prompt, behind a tool, or not at all; default: table",
    )
    for name, meaning in _SIZES.items():
        default = getattr(Design, name)
        questions.add_argument(f"--{name}", type=int, help=f"{meaning}; default: {default}")
    score = commands.add_parser("score", help="score rows that have a completion column; prints JSON Lines")
    score.add_argument("rows", help="JSON, JSON Lines, CSV or Parquet")
    score.add_argument("--verifiers", nargs="+", metavar="V", help="default: V1 V2 V3 V4")
    score.add_argument("--weights", nargs="+", type=float, metavar="W", help="default: 0.35 0.30 0.15 0.20")
    arguments = parser.parse_args(argv)
    if arguments.command == "questions":
        _write_questions(arguments)
    else:
        _score_rows(arguments)


def _split_commas(names: list[str] | None) -> list[str] | None:
    return names and [part for name in names for part in name.split(",") if part.strip()]


def _write_questions(arguments: argparse.Namespace) -> None:
    hold_out = _split_commas(arguments.hold_out)
    sizes = {name: size for name in _SIZES if (size := getattr(arguments, name)) is not None}
    questions = build_questions(
        arguments.fgsea_dir,
        arguments.pathway_db,
        hold_out,
        arguments.seed,
        evidence=None if arguments.evidence == "none" else arguments.evidence,
        **sizes,
    )
    output = Path(arguments.output).expanduser()
    files = {"train.jsonl": questions.train, "heldout.jsonl": questions.held_out, "sft.jsonl": questions.sft}
    write_outputs(
        "bio questions",
        {output / name: "".join(json.dumps(row) + "\n" for row in rows) for name, rows in files.items()},
    )
    print(questions.balance())
    notice(f"Wrote train.jsonl, heldout.jsonl and sft.jsonl to {output}")


def _score_rows(arguments: argparse.Namespace) -> None:
    verifiers = Verifiers(_split_commas(arguments.verifiers), arguments.weights)
    rows = read_rows(arguments.rows)
    for row in rows:  # all first, so that a bad row leaves no half of an output
        read_truth(row)
        _completion(row)
    for row in rows:
        verdict = asdict(verifiers.score(row, _completion(row)))
        print(json.dumps(verdict))


def _completion(row: Row) -> str:
    completion = column(row, "completion")
    if isinstance(completion, list) and completion and isinstance(completion[-1], dict):  # chat messages
        completion = completion[-1].get("content")
    if not isinstance(completion, str):
        raise UserError(f'{row.where}: completion must be text. For no answer, write "".')
    return completion
