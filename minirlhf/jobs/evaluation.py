"""An evaluation's rows: those that are held out, and that none of its models was trained on. No torch."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from minirlhf.config import EvalConfig
from minirlhf.data.digests import shown_in
from minirlhf.data.source import stage_settings
from minirlhf.errors import UserError, muted, notice, warn
from minirlhf.evaluation.candidates import named_adapters
from minirlhf.evaluation.runs import run_settings
from minirlhf.jobs.rewards import Function
from minirlhf.jobs.seen import as_prompted, seen_by, unseen
from minirlhf.jobs.tasks import LoadedTask, choose_task, load_task, rereadable
from minirlhf.jobs.upgrade import is_of_first_release


def load_evaluation(
    config: EvalConfig, rows: Iterable[Any] | None, functions: Sequence[Function] | None
) -> tuple[EvalConfig, LoadedTask]:
    """Returns the settled config, and the task with the rows to score and any known training rows."""
    splits = rows is None and not config.eval_dataset_path
    rows = rereadable(rows)
    config = choose_task(config, rows).settle_evaluation(config)
    with muted():  # finding the candidates says which adapter is evaluated
        adapters = list(filter(None, [config.sft_model_path, *named_adapters(config).values()]))
    if adapters and all(is_of_first_release(run_settings(adapter)) for adapter in adapters):
        config = replace(config, data_version=config.data_version or 1)  # today's split has few rows left
    reading = as_prompted(config, map(stage_settings, [*reversed(adapters), config.model_name]))
    loaded = load_task(reading, rows, functions)
    train = loaded.train if splits else loaded.task.trained_prompts(reading, loaded.held_out)

    seen: set[bytes] = set()
    for name in [] if config.include_trained else filter(None, [config.model_name, *adapters]):
        known = seen_by(name, config, rows)
        if known is None and name in adapters:
            known = shown_in(train, reading)  # the best guess, for another program's adapter
            if run_settings(name) or (splits and not train):
                warn(f"{name} does not record its training prompts, so some of them may be scored.")
        seen |= known or set()
    kept = unseen(loaded.held_out, train, seen, reading)
    if not kept:
        raise UserError(
            f"all {len(loaded.held_out)} prompts were in the training data, so none is held out. Name others "
            "as eval_dataset_path, or train with test_size. include_trained=true scores them all the same."
        )
    if splits:
        notice(f"Evaluating {len(kept)} rows, such as {kept[0].where}. eval_dataset_path names others.")
    scored = set(map(id, kept))
    left_out = [row for row in loaded.held_out if id(row) not in scored]
    return config, replace(loaded, train=train or left_out, held_out=kept, left_out=len(left_out))
