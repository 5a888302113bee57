"""An evaluation's rows: which are scored, and which the models were trained on. No torch."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from minirlhf.config import METHODS, EvalConfig
from minirlhf.config.types import field_types
from minirlhf.data.examples import places
from minirlhf.data.images import pictures
from minirlhf.data.rows import Row
from minirlhf.errors import UserError, muted, notice, warn
from minirlhf.evaluation.candidates import named_adapters
from minirlhf.evaluation.runs import run_settings
from minirlhf.jobs.checksums import fingerprint
from minirlhf.jobs.job import load_job
from minirlhf.jobs.rewards import Function
from minirlhf.jobs.tasks import LoadedTask, choose_task, load_task, rereadable
from minirlhf.task import in_both

# The settings that decide which rows a run trains on.
_SPLIT_KEYS = """
    test_size seed hold_out_tissues prompt_column use_som system_prompt max_length max_prompt_length
    response_template completion_only_loss
""".split()  # noqa: SIM905


def load_evaluation(
    config: EvalConfig, rows: Iterable[Any] | None, functions: Sequence[Function] | None, with_run: bool
) -> tuple[EvalConfig, LoadedTask]:
    """Returns the settled config, and the task with the rows to score and any known training rows."""
    splits = rows is None and not config.eval_dataset_path
    rows = rereadable(rows)
    config = choose_task(config, rows).settle_evaluation(config, with_run, splits)
    with muted():  # finding the candidates says which adapter is evaluated
        adapters = list(filter(None, [config.sft_model_path, *named_adapters(config, with_run).values()]))
    found = {} if rows is None else {adapter: _held_out_of_run(adapter, rows) for adapter in adapters}
    runs = {adapter: held_out for adapter, held_out in found.items() if held_out is not None}
    if runs:  # their own splits take the place of these keys
        loaded = load_task(replace(config, test_size=0.0, hold_out_tissues=None), rows, functions)
        return config, _held_out_by(runs, loaded)

    loaded = load_task(config, rows, functions)
    if splits:
        notice(
            f"Evaluating {len(loaded.held_out)} rows, such as {loaded.held_out[0].where}. "
            "eval_dataset_path=FILE evaluates all of a file."
        )
        return config, loaded
    trained = loaded.task.trained_prompts(config, loaded.held_out)
    if adapters and (leaked := in_both(trained, loaded.held_out, config)):
        warn(f"{len(leaked)} of the evaluated prompts are in the training data too: {places(leaked)}.")
    return config, replace(loaded, train=trained)


def _held_out_by(runs: Mapping[str, list[Row]], loaded: LoadedTask) -> LoadedTask:
    """Returns the task with only the rows that the runs held out. A run that held out none is warned of."""
    given = kept = loaded.held_out
    for adapter, rows in runs.items():
        held_out = set(map(_place, rows))
        if unseen := [row for row in kept if _place(row) in held_out]:
            kept = unseen
        else:
            warn(f"{adapter} was trained on the rows that are evaluated, so its scores are too high.")
    if len(kept) == len(given):
        return loaded
    notice(f"These are the rows that were trained from, so only the {len(kept)} held out are evaluated.")
    scored = set(map(id, kept))
    return replace(loaded, train=[row for row in given if id(row) not in scored], held_out=kept)


def _held_out_of_run(adapter: str, rows: Iterable[Any]) -> list[Row] | None:
    """Returns the rows that the adapter's run held out, or None if it was trained from other rows.

    The run's split is made again, and must give the checksum that the run recorded of its training rows.
    """
    recorded = run_settings(adapter)
    config_class = METHODS.get(recorded.get("stage", ""))
    if config_class is None or "dataset_path" not in recorded:
        return None
    settings = {
        key: recorded[key] for key in _SPLIT_KEYS if key in recorded and key in field_types(config_class)
    }
    for test_size in dict.fromkeys([settings.pop("test_size", 0.0), 0.0]):  # a held-out file overrides it
        try:
            with muted():
                config = config_class(sft_model_path=adapter, test_size=test_size, **settings)
                job = load_job(config, rows, [_no_reward])
        except UserError:  # the run could not have been trained from these
            continue
        if fingerprint(job.train)[:12] in recorded["dataset_path"]:
            return [item.row for item in job.held_out]
    return None


def _place(row: Row) -> Hashable:
    return row.where, tuple(picture.digest for picture in pictures(row))  # episodes may share a name


def _no_reward(completions: list[Any]) -> list[None]:
    return [None] * len(completions)
