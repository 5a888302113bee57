"""A case as a row: its question, its ground truth, the tool that reads that, and a short worked answer."""

import json
from typing import Any

from minirlhf.bio.closing import closing_lines
from minirlhf.bio.evidence.cases import Case
from minirlhf.bio.evidence.excerpt import Block, shown_numbers, stored_blocks, table_text
from minirlhf.bio.names import display_name, key, listing, spoken
from minirlhf.bio.truth import read_truth
from minirlhf.turns.schemas import tool_schema

SOURCE = "minirlhf-evidence-1"  # the number is the version of the wording and of the rules for labels
_QUESTIONS = {
    "direction": "{pathway}, {places}: do the missions say up, down or none, or disagree?",
    "comparison": "{pathway}, {places}: are the directions the same or opposite?",
}
_RULES = "Only padj < 0.05 counts. End with Answer: and Confidence: lines."
_VERIFIERS = {"direction": ["V1", "V2", "V4"], "comparison": ["V1", "V2", "V3", "V4"]}


class TableLookup:
    """The environment of `--evidence tool`. Each row carries its own tables, so a job needs no other file."""

    def reset(self, ground_truth: Any) -> None:
        self._blocks = read_truth({"ground_truth": ground_truth}).tables

    def lookup(self, pathway: str) -> str:  # its docstring is what the model is told, so it is short
        """A pathway's fGSEA results."""
        wanted = key(display_name(pathway))
        found = [block for block in self._blocks if key(display_name(block.pathway)) == wanted]
        if not found:
            raise ValueError("There are no results for that pathway. Spell it as the question does.")
        return table_text(found)


def question_row(case: Case, evidence: str) -> dict[str, Any]:
    """Returns the row for GRPO and evaluation. `evidence` is "table" or "tool"."""
    pathway = case.asked[0].pathway
    tissues = [block.tissue for block in case.asked]
    places = listing([_place(block, names_missions=evidence == "tool") for block in case.asked])
    question = _QUESTIONS[case.kind].format(pathway=display_name(pathway), places=places)
    truth = {
        "pathway": pathway,
        "tissues": tissues,
        "answer": case.label,
        "tables": stored_blocks(case.shown),
    }
    row = {
        "prompt": f"{question} {_RULES}",
        "ground_truth": json.dumps(truth),
        "question_type": case.kind,
        "applicable_verifiers": json.dumps(_VERIFIERS[case.kind]),
        "source": f"{SOURCE}-{evidence}",
        "tissue": tissues[0] if len(tissues) == 1 else "multi",
    }
    if evidence == "table":
        row["evidence"] = table_text(case.shown)  # the part of the prompt that an evaluation swaps
        row["prompt"] = f"{row['evidence']}\n\n{row['prompt']}"
    return row


def sft_row(case: Case, question: dict[str, Any]) -> dict[str, Any]:
    """Returns a case's `question_row` with its worked answer."""
    if "evidence" in question:
        return {"prompt": question["prompt"], "completion": worked_answer(case)}
    environment = TableLookup()
    environment.reset(question["ground_truth"])
    pathway = display_name(case.asked[0].pathway)
    call = {"type": "function", "function": {"name": "lookup", "arguments": {"pathway": pathway}}}
    messages = [
        {"role": "user", "content": question["prompt"]},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "lookup", "content": environment.lookup(pathway)},
        {"role": "assistant", "content": worked_answer(case)},
    ]
    return {"messages": messages, "tools": [tool_schema(environment.lookup)]}


def worked_answer(case: Case) -> str:
    """Returns what SFT teaches: the rows that matter, each with its vote, and the closing lines."""
    lines = []
    for block in case.asked:
        lines.append(block.heading)
        for mission, enrichment in block.missions.items():
            lines.append(" ".join([mission, *shown_numbers(enrichment), enrichment.vote]))
        if case.kind == "comparison" and len(block.missions) > 1:
            lines.append(f"So {block.direction}")
    return "\n".join([*lines, closing_lines(str(case.label), "high", {})])


def _place(block: Block, names_missions: bool) -> str:
    tissue = spoken(block.tissue)
    return f"{tissue} ({', '.join(block.missions)})" if names_missions else tissue
