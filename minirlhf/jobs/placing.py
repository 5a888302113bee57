"""Gives a job its folder, and the adapter that it started from if that is no longer where it was."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from minirlhf.config import TrainConfig
from minirlhf.errors import UserError, muted
from minirlhf.records.folder import stand_in_start, stored_settings
from minirlhf.records.identity import STAMP, identity
from minirlhf.records.unnamed import holds_job, is_unnamed, own_folder, unnamed_runs

if TYPE_CHECKING:
    from minirlhf.jobs.job import Job


Read = Callable[[TrainConfig], "Job[Any]"]


def placed_job(config: TrainConfig, read: Read) -> "Job[Any]":
    """Returns the job that `read` makes of the config, with the output_dir that it will really have."""
    if not is_unnamed(config.output_dir):
        return read(_with_kept_start(config))
    for key in ("teacher_model_name_or_path", "judge_model"):
        if is_unnamed(model := getattr(config, key, None) or "."):
            raise UserError(
                f"{key}: {model} would lead to this run, which could then not be resumed. "
                f"Write {os.path.relpath(os.path.realpath(model))}, or set output_dir."
            )
    runs = [(replace(config, output_dir=str(run)), stored_settings(run)) for run in unnamed_runs()]
    runs = [(named, stored) for named, stored in runs if stored.get("stage") == config.stage]
    # A job is read otherwise in a folder that keeps its start, or that an earlier release began.
    for named, stored in runs:
        there = _with_kept_start(named)
        if (there is not named or STAMP not in stored) and _is_there(there, read):
            return read(there)
    job = read(replace(config, output_dir=os.devnull))  # which holds no run
    for named, stored in runs:  # or whose machine had room for other rows
        is_refitted = stored.get("fitted_length") != job.fitted_length
        if is_refitted and stored["dataset_path"] == job.checksum and _is_there(named, read):
            return read(named)
    return replace(job, config=replace(job.config, output_dir=str(own_folder(job))))


def _is_there(config: TrainConfig, read: Read) -> bool:
    with suppress(UserError), muted():
        trial = read(config)
        return holds_job(Path(config.output_dir), trial, identity(trial))
    return False


def _with_kept_start(config: TrainConfig) -> TrainConfig:
    key = "sft_model_path" if config.sft_model_path else "model_name"
    kept = stand_in_start(Path(config.output_dir), getattr(config, key))
    changes: dict[str, Any] = {key: str(kept)}
    return replace(config, **changes) if kept else config
