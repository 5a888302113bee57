"""Held out means never trained on: finds the prompts that an adapter has seen, and leaves them out."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from minirlhf.config import METHODS, ModelConfig, TaskConfig
from minirlhf.config.loading import make_config
from minirlhf.config.types import field_types
from minirlhf.data.digests import SEEN_KEY, prompt_digests, recorded_in, shown_in
from minirlhf.data.row import Row, places
from minirlhf.data.source import stage_settings
from minirlhf.errors import UserError, muted, warn
from minirlhf.jobs.checksums import rows_checksum
from minirlhf.jobs.tasks import choose_task
from minirlhf.records.folder import read_status, run_of, saved_config

Config = TypeVar("Config", bound=ModelConfig)
_PATHS = ("dataset_path", "episodes_path", "fgsea_dir")
_DATA_KEYS = (*_PATHS, "dataset_config", "dataset_train_split")


def as_prompted(config: Config, stages: Iterable[Mapping[str, Any]]) -> Config:
    """Returns the config under which rows are read: with the first prompt_template that a stage hands on.

    A prompt in that template then has the digest of the bare one, as it had in that stage.
    """
    with suppress(UserError):  # finding the model says what is wrong with it
        for stage in stages if config.prompt_template is None else ():
            if template := stage.get("prompt_template"):
                return replace(config, prompt_template=template)
    return config


def unseen(rows: list[Row], beside: Sequence[Row], seen: set[bytes], config: Any) -> list[Row]:
    """Returns the rows whose prompts are not in `seen`, and counts the others. `beside` is the other side."""
    if not (rows and seen):
        return rows
    if getattr(config, "environment_factory", None) and all(row == rows[0] for row in (*rows, *beside)):
        return rows  # the environment sets each problem itself
    digests = prompt_digests([*rows, *beside], config)
    if trained := [row for row, digest in zip(rows, digests) if digest in seen]:
        warn(
            f"{len(trained)} of {len(rows)} rows are left out of the evaluation, as their prompts are in "
            f"the training data of this stage or an earlier one: {places(trained)}."
        )
    return [row for row, digest in zip(rows, digests) if digest not in seen]


def seen_by(name: str, config: Any, rows: Iterable[Any] | None = None) -> set[bytes] | None:
    """Returns the digests of the prompts that a model or adapter was trained on, or None if it is unknown."""
    stage, run = stage_settings(name), run_of(name)
    if SEEN_KEY in stage:
        return recorded_in(stage)
    with muted(), suppress(UserError, KeyError):
        return _seen_in_first_release(run, config, rows) if run else None
    return None


def _seen_in_first_release(run: Path, config: Any, rows: Iterable[Any] | None) -> set[bytes] | None:
    """Release 0.1.0 recorded no digests, so the run's split is made again.

    Its data is what its config names. If that is gone, the data at hand serves if it has the same checksum.
    """
    identity = read_status(run)["identity"]
    saved = saved_config(run)
    is_here = any(os.path.exists(saved.get(key) or "") for key in _PATHS)
    keys = {key: saved.get(key) if is_here else getattr(config, key, None) for key in _DATA_KEYS}
    if saved.get("eval_dataset_path") or saved.get("dataset_test_split"):
        keys["test_size"] = 0
    method, given = METHODS[identity["stage"]], None if is_here else rows
    keys = identity | keys | {"data_version": 1}
    earlier = make_config(method, {key: keys[key] for key in keys.keys() & field_types(method).keys()})
    task = choose_task(earlier, given)
    read: Any = task.prompts if isinstance(earlier, TaskConfig) else task.examples
    train, _ = read(earlier, given)
    if not is_here and rows_checksum(train) != identity["dataset_path"]:
        return None
    start = saved.get("sft_model_path") or ""
    before = seen_by(start, config, rows) if os.path.isdir(start) and run_of(start) != run else None
    return shown_in(train, earlier) | (before or set())
