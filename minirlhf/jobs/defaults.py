"""Fills in the keys that a config leaves unset, and says where a value that was given is far off."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from minirlhf.config import TrainConfig
from minirlhf.config.defaults import FAR_OFF
from minirlhf.config.run import Sizes
from minirlhf.data.source import Source

Config = TypeVar("Config", bound=TrainConfig)


def with_defaults(config: Config, source: Source, stored: Mapping[str, Any]) -> Config:
    """Returns the config with no key left to a rule. A run goes on with its `stored` settings."""
    filled: dict[str, Any] = {"learning_rate": source.usual_rate(config)}
    if stored and "continue_adapter" not in stored:  # every run from 0.2.0 on has that key
        filled |= {key: value for key, value in config.earlier_defaults.items() if stored.get(key) == value}
    return replace(config, **{key: value for key, value in filled.items() if getattr(config, key) is None})


def cautions(config: TrainConfig, source: Source, sizes: Sizes) -> list[str]:
    """Returns a sentence for each setting with which a run is unlikely to learn."""
    rate, usual = config.learning_rate or 0.0, source.usual_rate(config)
    if type(config).learning_rate is not None or usual / FAR_OFF < rate < usual * FAR_OFF:
        return config.cautions(sizes)
    outcome = "The policy will hardly change" if rate < usual else "Training may well diverge"
    far_off = (
        f"learning_rate is {rate:g}, where {usual:g} suits this model and adapter. {outcome}. Leave it unset."
    )
    return [far_off, *config.cautions(sizes)]
