"""Biology as a task: its questions, its split by tissue, and the verifiers as their reward."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from minirlhf.bio.blind import blind_policies
from minirlhf.bio.closing import closing_lines, with_request
from minirlhf.bio.evidence.wording import SOURCE, TableLookup
from minirlhf.bio.names import key, listing
from minirlhf.bio.questions import build_questions, tissues_to_ask
from minirlhf.bio.recall import recall_questions
from minirlhf.bio.report import add_biology
from minirlhf.bio.truth import Truth, is_bio_row, read_truth
from minirlhf.bio.verifiers import Verifiers
from minirlhf.config import EvalConfig, TaskConfig
from minirlhf.data.forms import content
from minirlhf.data.row import Row, places
from minirlhf.data.split import Split, split_by_position, split_rows
from minirlhf.errors import UserError, notice, warn
from minirlhf.evaluation.blind import BlindPolicy
from minirlhf.evaluation.candidates import Candidate
from minirlhf.evaluation.tables import Section
from minirlhf.rewards.builtin import Judge
from minirlhf.rewards.combined import Reward, Rewards, one_by_one
from minirlhf.rewards.score import Score
from minirlhf.task import Clusters, Task, read_given, warn_unused

__all__ = ["BiologyTask", "Verifiers", "build_questions"]


class BiologyTask(Task):
    def split_prompts(self, config: TaskConfig, given: Iterable[Any] | None, held_out: list[Row]) -> Split:
        if given is not None:
            warn_unused(config, "rows were passed in Python", "fgsea_dir")
        elif config.fgsea_dir:
            return _questions(config, config.fgsea_dir, held_out)

        rows = read_given(config, given)
        rows, by_tissue = _hold_out_tissues(rows, config, held_out)
        if not (rows or isinstance(config, EvalConfig)):
            raise UserError("hold_out_tissues leaves no row to train on. Name fewer tissues.")
        if not by_tissue:
            return (rows, held_out) if held_out else split_rows(rows, config)
        if held_out:
            notice(f"{len(by_tissue)} rows of hold_out_tissues are left out; eval_dataset_path is evaluated.")
        else:
            warn_unused(config, "hold_out_tissues is set", "test_size")
        return rows, held_out or by_tissue

    def as_asked(self, config: TaskConfig, rows: list[Row], rewards: Rewards) -> list[Row]:
        """Every prompt that the verifiers score asks for the closing lines."""
        return [_asking(row, config) for row in rows] if "verifiers" in rewards.names else rows

    def own_rewards(self, config: TaskConfig, splits: list[list[Row]], alone: bool) -> list[Reward]:
        named = config.active_verifiers is not None or config.verifier_weights is not None
        listed_by_rows = alone and any("applicable_verifiers" in row for row in splits[0])
        if not (named or config.fgsea_dir or listed_by_rows):
            return []
        judge = _verifiers(config, [row for part in splits for row in part], alone)
        return [Reward("verifiers", 1.0, one_by_one(judge))]

    def constant_answers(self) -> list[str]:
        guesses = [closing_lines(way, f"{chance}%", {}) for way in ("up", "down") for chance in (20, 50, 80)]
        return [*guesses, "I do not know."]

    def environment_factory(self, rows: Sequence[Row]) -> Callable[[], Any] | None:
        return TableLookup if any(row.get("source") == f"{SOURCE}-tool" for row in rows) else None

    def blind_policies(
        self, config: EvalConfig, rows: Sequence[Row], trained: Sequence[Row]
    ) -> list[BlindPolicy]:
        asked = [truth.question if (truth := _truth(row, config)) else None for row in rows]
        known = [truth for row in trained if (truth := _truth(row, config))]
        return blind_policies(asked, known) if any(asked) else []

    def clusters(self, config: EvalConfig, rows: Sequence[Row]) -> Clusters:
        """Questions with evidence show the same table rows many times, so a pathway's count as one."""
        truths = [_truth(row, config) for row in rows]
        if not all(truth and truth.tables for truth in truths):
            return super().clusters(config, rows)
        return Clusters("pathway", [truth.question.pathway for truth in truths if truth])

    def groups(self, config: EvalConfig, rows: Sequence[Row]) -> dict[str, list[str | None]]:
        truths = [_truth(row, config) for row in rows]
        return {"tissue": [listing(sorted(truth.question.tissues)) if truth else None for truth in truths]}

    def report(
        self,
        config: EvalConfig,
        candidates: Sequence[Candidate],
        trained: Sequence[Row],
        results: dict[str, Any],
        samples: Sequence[dict[str, Any]],
    ) -> list[Section]:
        sides = [prompt.row for prompt in candidates[0].prompts], trained
        asked, seen = ([truth.question for row in rows if (truth := _truth(row, config))] for rows in sides)
        return add_biology(results, asked, seen) if asked else []


def _truth(row: Row, config: TaskConfig) -> Truth | None:
    """Returns None for a row that the verifiers cannot score."""
    if not is_bio_row(row):
        return None
    try:
        truth = read_truth({**row, "prompt": row.get(config.prompt_column)})
    except UserError:  # it stops a job elsewhere, if the verifiers are to score it
        return None
    return truth if truth.label else None


def _asking(row: Row, config: TaskConfig) -> Row:
    if not (truth := _truth(row, config)):
        return row
    prompt = content(row, config.prompt_column)
    if (asking := with_request(prompt, truth.question)) == prompt:
        return row
    asked = copy.copy(row)
    column = config.prompt_column
    asked[next((name for name in row if name.lower() == column.lower()), column)] = asking
    asked.as_read = row
    return asked


def _questions(config: TaskConfig, folder: str, held_out: list[Row]) -> Split:
    if config.dataset_path or config.datasets:
        raise UserError("dataset_path and fgsea_dir are both set. Keep one of them.")
    reason = "hold_out_tissues is set" if config.hold_out_tissues else "fgsea_dir is set"
    warn_unused(config, reason, "test_size")
    # None holds out a tenth of the pathways, which eval_dataset_path makes needless.
    tissues = (config.hold_out_tissues or []) if held_out else config.hold_out_tissues
    if config.data_version == 1:
        train, own_held_out = _first_questions(config, folder, tissues)
        return train, held_out or own_held_out
    questions = build_questions(folder, config.pathway_db, tissues, config.split_seed)
    notice(questions.balance())
    return questions.train, held_out or questions.held_out


def _first_questions(config: TaskConfig, folder: str, hold_out: list[str] | None) -> Split:
    """Returns the rows that release 0.1.0 built, which had no evidence, so that its stopped runs resume."""
    sides = tissues_to_ask(folder, config.pathway_db, hold_out)
    train, held_out = (list(recall_questions(tissues, config.split_seed)) for tissues in sides)
    if hold_out is not None:
        return train, held_out
    return split_by_position(
        train, 0.1, config.split_seed, lambda row: read_truth(row).question.pathway or row["tissue"]
    )


def _hold_out_tissues(rows: list[Row], config: TaskConfig, held_out: list[Row]) -> Split:
    def tissue(row: Row) -> str:
        return key(str(row.get("tissue") or ""))

    def gives_away(row: Row) -> bool:
        """A comparison's `tissue` is "multi", but its ground truth has each tissue's direction."""
        if not (truth := _truth(row, config)):
            return False
        shown = [*truth.question.tissues, *(block.tissue for block in truth.tables)]
        return any(key(name) in wanted for name in shown)

    wanted = list(map(key, config.hold_out_tissues or []))
    if not wanted:
        return rows, []
    present = set(map(tissue, rows + held_out)) - {""}
    if absent := [name for name in wanted if name not in present]:
        found = f"The rows have {', '.join(sorted(present)[:20])}." if present else "No row has a 'tissue'."
        warn(f"hold_out_tissues: there are no rows of {', '.join(absent)} to hold out. {found}")
    train: list[Row] = []
    leaks: list[Row] = []
    for row in rows:
        if tissue(row) not in wanted:
            (leaks if config.data_version != 1 and gives_away(row) else train).append(row)
    if leaks:
        notice(f"{len(leaks)} rows are left out, as they show results of a held-out tissue: {places(leaks)}.")
    return train, [row for row in rows if tissue(row) in wanted]


def _verifiers(config: TaskConfig, rows: list[Row], alone: bool) -> Judge:
    verifiers = Verifiers(config.active_verifiers, config.verifier_weights)
    each = config.use_multi_reward or isinstance(config, EvalConfig)

    def judge(row: Row, text: str, ids: Sequence[int]) -> Score:
        # Beside other rewards, the rows may be a mix of tasks.
        if not (alone or is_bio_row(row) or row.get("applicable_verifiers")):
            return Score(None, parts=dict.fromkeys(verifiers.names) if each else {})
        asked = Row({**row, "prompt": row[config.prompt_column]}, row.source, row.position)
        verdict = verifiers.score(asked, text)
        return Score(
            reward=verdict.reward,
            parts=dict(verdict.scores) if each else {},
            reasons={
                name: why for name, why in verdict.reasons.items() if verdict.scores.get(name) is not None
            },
            confidence=verdict.confidence,
            correct=verdict.correct,
            answer=verdict.answer,
            label=verdict.label,
            kind=verdict.kind,
        )

    idle = [row for row in rows if judge(row, "", ()).reward is None]  # a malformed row fails here
    problem = f"of the verifiers {', '.join(verifiers.names)} applies to"
    if len(idle) == len(rows):
        raise UserError(f"None {problem} any row. Check active_verifiers, and the rows' ground_truth.")
    if idle:
        warn(f"none {problem} {len(idle)} rows: {places(idle)}.")
    return judge
