"""A distillation job's teacher, and the prompts that only it sees. No torch."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from minirlhf.config import DistillConfig
from minirlhf.data.beside import Beside, find_beside, require_same_tokenizer, shares_weights
from minirlhf.data.cells import Cells
from minirlhf.data.examples import Prompt, encode_prompts
from minirlhf.data.forms import as_turns, content, prompt_source
from minirlhf.data.placeholders import cell_text, fill, names_in, require_column
from minirlhf.data.prompts import PromptFormat, choose_format
from minirlhf.data.row import Row, places
from minirlhf.data.source import Source, portable_name
from minirlhf.errors import UserError, muted, notice
from minirlhf.task import Task
from minirlhf.turns.episodes import Turns

KEY = "teacher_model_name_or_path"


class Teacher(NamedTuple):
    model: Beside
    prompt_ids: dict[int, list[int]]  # by the id of a row, where they differ from the student's


def find_teacher(
    config: DistillConfig,
    student: Source,
    format: PromptFormat,
    task: Task,
    turns: Turns | None,
    prompts: list[Prompt],
) -> Teacher:
    name, nf4 = config.teacher_model_name_or_path, config.teacher_use_4bit
    source, inherited = student if nf4 is None else replace(student, nf4=nf4), format.settings()
    if name and Path(name).expanduser().resolve().is_relative_to(Path(config.output_dir).resolve()):
        raise UserError(
            f"{KEY}: {name} lies in output_dir, which this run writes. Choose another output_dir."
        )
    if name:
        source = find_beside(KEY, name, nf4, student)
        require_same_tokenizer(student, source)
        inherited |= source.inherited  # an adapter is asked as it was trained

    rows, shown = _hinted_rows([prompt.row for prompt in prompts], config, format), prompts
    if not (turns and turns.pools):
        # The chat template stays the student's, since the completion is in it.
        tokenizer = replace(format.tokenizer, imaging=source.tokenizer.imaging)
        with muted():  # it would say again what it said of the student's prompts
            theirs = task.prompt_format(choose_format(tokenizer, config, inherited), config)
            encode = turns.encode if turns else encode_prompts
            shown = encode(rows, theirs, replace(config, max_prompt_length=None))
    elif any(row is not prompt.row for row, prompt in zip(rows, prompts)):
        raise UserError(
            "teacher_prompt_template cannot add to a prompt that an environment writes. "
            f'Set it to "{{prompt}}", and name a teacher as {KEY}.'
        )

    others = [(own, seen.ids) for own, seen in zip(prompts, shown, strict=True) if own.ids != seen.ids]
    adapters = {portable_name(model.adapter or "") for model in (source, student)}
    if not others and len(adapters) == 1 and (not name or shares_weights(source, student)):
        raise UserError(
            f"the teacher would be the student itself, with nothing to teach. Name another as {KEY}; or give "
            "the rows a privileged_context column, such as a rule or a worked answer, which only it sees."
        )
    added = max([0, *(len(ids) - len(own.ids) for own, ids in others)])
    return Teacher(Beside(KEY, source, added, teaches=True), {id(own.row): ids for own, ids in others})


def _hinted_rows(rows: list[Row], config: DistillConfig, format: PromptFormat) -> list[Row]:
    """Returns each row with its question in teacher_prompt_template. One with no hint stays as it is."""
    template = config.teacher_prompt_template
    columns = [name for name in names_in(template) if name != "prompt"]
    for name in columns:
        if template != DistillConfig.teacher_prompt_template and all(name not in row for row in rows):
            require_column("teacher_prompt_template", name, rows[0])
    has_hint = [template != "{prompt}" and all(cell_text(row, name) for name in columns) for row in rows]
    if any(has_hint) and (bare := [row for row, has in zip(rows, has_hint) if not has]):
        notice(f"The teacher sees only the question in {len(bare)} rows, which have no hint: {places(bare)}.")
    return [_with_hint(row, config, format) if has else row for row, has in zip(rows, has_hint)]


def _with_hint(row: Row, config: DistillConfig, format: PromptFormat) -> Row:
    """The template wraps the last text of the last user turn."""
    prompt: Any = copy.deepcopy(content(row, config.prompt_column))
    turns = as_turns(prompt, "user")
    last: Any = next((turn for turn in reversed(turns) if turn["role"] == "user"), None)
    key = "content"
    if last and isinstance(last[key], list):  # images, with text between them
        last, key = next((part for part in reversed(last[key]) if "text" in part), None), "text"
    if not last or (isinstance(prompt, str) and format.is_finished(prompt)):
        raise UserError(
            f"{row.where}: the prompt has no user's text, or is in its template already, which leaves no "
            "place for the teacher's hint. Give the bare question, or messages."
        )
    last[key] = fill(config.teacher_prompt_template, row, prompt=last[key])
    hinted, name = copy.copy(row), prompt_source(Cells(row), config.prompt_column)
    spelled = next((column for column in row if column.lower() == name.lower()), name)
    hinted[spelled] = last[key] if isinstance(prompt, str) else turns
    return hinted
