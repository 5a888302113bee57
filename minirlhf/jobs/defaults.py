"""Fills in the keys that a config leaves unset, and says where a value that was given is far off."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from minirlhf.config import TrainConfig
from minirlhf.config.defaults import FAR_OFF
from minirlhf.config.run import Sizes
from minirlhf.data.source import Source

Config = TypeVar("Config", bound=TrainConfig)
STEP_KEYS = ("batch_size", "gradient_accumulation_steps")  # which change with the number of GPUs


def with_earlier_defaults(config: Config, stored: Mapping[str, Any]) -> Config:
    """Returns the config with which a run of these `stored` settings goes on, if release 0.1.0 began it."""
    if not is_of_first_release(stored):
        return config
    kept = {key: value for key, value in config.earlier_defaults.items() if stored.get(key) == value}
    return _filled(config, kept | {"data_version": 1})


def is_of_first_release(stored: Mapping[str, Any]) -> bool:
    return "stage" in stored and "continue_adapter" not in stored  # every later run has that key


def with_defaults(config: Config, source: Source, stored: Mapping[str, Any]) -> Config:
    """Returns the config with its learning rate. A `stored` run keeps that of the step that it began with."""
    step: dict[str, Any] = {key: stored[key] for key in STEP_KEYS if key in stored}
    usual = type(config).learning_rate or source.usual_rate(replace(config, **step))
    return _filled(config, {"learning_rate": usual})


def _filled(config: Config, values: dict[str, Any]) -> Config:
    return replace(config, **{key: value for key, value in values.items() if getattr(config, key) is None})


def cautions(config: TrainConfig, source: Source, sizes: Sizes) -> list[str]:
    """Returns a sentence for each setting with which a run is unlikely to learn."""
    rate, usual = config.learning_rate or 0.0, source.usual_rate(config)
    if type(config).learning_rate is not None or usual / FAR_OFF < rate < usual * FAR_OFF:
        return config.cautions(sizes)
    outcome = "The policy will hardly change" if rate < usual else "Training may well diverge"
    far_off = f"learning_rate is {rate:g}, where {usual:g} suits this model and adapter."
    return [f"{far_off} {outcome}. Leave it unset.", *config.cautions(sizes)]
