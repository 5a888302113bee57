"""Lets a run that release 0.1.0 stopped go on, although defaults and the reading of rows have changed.

That release passed over `system`, `history`, turn weights and KTO's labels, and rendered some tool calls
and think blocks wrongly. Its checksum of the rows counts a row once for each example that it gave, so a
correction can change the checksum of rows that are the same.
"""

import itertools
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from minirlhf.config import TrainConfig
from minirlhf.data.marks import MARKS, WEIGHTS, unwanted_rows
from minirlhf.data.messages import END_THINK, THINK, messages_in
from minirlhf.data.prompts import PromptFormat
from minirlhf.data.row import Row, places
from minirlhf.errors import UserError, notice
from minirlhf.jobs.checksums import rows_checksum

if TYPE_CHECKING:
    from minirlhf.jobs.job import Job

_NEWLY_READ = ("system", "system_prompt", "history", "tools", "functions", "enable_thinking")
_CHAT_COLUMNS = ("messages", "prompt", "completion", "chosen", "rejected")


def is_of_first_release(stored: Mapping[str, Any]) -> bool:
    return "stage" in stored and "continue_adapter" not in stored  # every later run has that key


def with_earlier_defaults(config: TrainConfig, stored: Mapping[str, Any]) -> TrainConfig:
    """Returns the config with which a run of these `stored` settings goes on, if release 0.1.0 began it."""
    if not is_of_first_release(stored):
        return config
    kept = {key: value for key, value in config.earlier_defaults.items() if stored.get(key) == value}
    kept["data_version"] = 1
    return replace(config, **{key: value for key, value in kept.items() if getattr(config, key) is None})


def carried_over(job: "Job[Any]", before: dict[str, Any]) -> dict[str, Any]:
    """Returns a stored run's identity, with today's checksum of its rows if only a correction changed it."""
    if is_of_first_release(before):  # it ignored data_seed, and still does
        before = {"data_version": 1, "data_seed": job.config.data_seed} | before
    if "chat_template" in before or before.get("stage") != job.stage:  # every later release has that key
        return before
    everywhere = job.stage != "grpo" and _answers_end_otherwise(job.format)
    unwanted = unwanted_rows(job.rows_read, {"sft": MARKS, "dpo": WEIGHTS}.get(job.stage, ()))
    corrected = [row for row in job.rows_read if id(row) in unwanted or _is_corrected(row, job, everywhere)]
    if not corrected:
        return before
    earlier = _earlier_examples(job, corrected, unwanted)
    if not any(rows_checksum(rows) == before.get("dataset_path") for rows in earlier):
        return before
    notice(
        f"This run began under an earlier release, and {len(corrected)} of its rows may now give other "
        f"tokens, as their reading was corrected: {places(corrected)}. It goes on with the corrected ones, "
        "which `minirlhf check` shows."
    )
    return before | {"dataset_path": job.checksum}


def _earlier_examples(job: "Job[Any]", corrected: list[Row], unwanted: Container[int]) -> Iterator[list[Row]]:
    """Yields each likely list of the rows of that release's examples.

    A corrected row gave as many as now, or one, or one for each answer. If it is left out now, it may or
    may not have been too long then.
    """
    counts = Counter(id(item.row) for item in job.train)
    changed = set(map(id, corrected))
    for rule, returning in itertools.product(("now", "one", "each"), ("none", "unwanted", "all")):
        rows = []
        for row in job.rows_read:
            count = counts[id(row)]
            was_kept = count or returning == "all" or (returning == "unwanted" and id(row) in unwanted)
            if id(row) in changed and was_kept:
                answers = sum(turn.get("role") == "assistant" for turn in _turns(row, "messages")[1:])
                count = max({"now": count, "one": 1, "each": answers}[rule], 1)
            rows += [row] * count
        yield rows


def _is_corrected(row: Row, job: "Job[Any]", everywhere: bool) -> bool:
    """Whether the row has anything that a correction touches. `everywhere`: any row in a chat template."""
    prompt_column = job.config.prompt_column
    if any(row.get(name) for name in _NEWLY_READ):
        return True
    cells = [row.get(name) for name in (prompt_column, "input", "text", *_CHAT_COLUMNS)]
    if any(cell != cell or (isinstance(cell, str) and messages_in(cell)) for cell in cells):  # NaN, or JSON
        return True
    if job.stage != "sft" and prompt_column == "instruction" and (row.get("input") or row.get("context")):
        return True
    if job.stage == "dpo" and [turn.get("role") for turn in _turns(row, prompt_column)] == ["system"]:
        return True
    if job.stage == "dpo" and row.get(prompt_column) is None and row.get("messages"):
        return True
    turns = _turns(row, prompt_column, *_CHAT_COLUMNS)
    if everywhere and (turns or job.format.sends_chat):
        return True
    roles = [turn.get("role") for turn in turns]
    if roles[:2] == ["system", "assistant"] or set(roles) - {"system", "user", "assistant"}:
        return True
    if any(
        value is not None for turn in turns for key, value in turn.items() if key not in ("role", "content")
    ):
        return True
    texts = [turn.get("content") for turn in turns] + [row.get(name) for name in _CHAT_COLUMNS[2:]]
    has_parts = any(isinstance(turn.get("content"), list) for turn in turns)
    thinks = any(THINK in text for text in texts if isinstance(text, str))
    return has_parts or (thinks and END_THINK in (job.format.tokenizer.chat_template or ""))


def _turns(row: Row, *names: str) -> list[dict[str, Any]]:
    cells = [row.get(name) for name in dict.fromkeys(names)]
    return [turn for cell in cells if isinstance(cell, list) for turn in cell if isinstance(turn, dict)]


def _answers_end_otherwise(format: PromptFormat) -> bool:
    """Whether even a plain answer is no longer the template's whole text after the prompt."""
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]
    try:
        _, answer = format.encode_exchange(chat[:1], chat[1], "")
        prompt, whole = format.render(chat[:1], ""), format.render_finished(chat, "")
    except UserError:  # it has no chat template
        return False
    return not whole.startswith(prompt) or answer != format.encode_answer(prompt, whole[len(prompt) :], "")
