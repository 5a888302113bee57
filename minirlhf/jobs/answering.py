"""From what a user names, a run, a model or any stage's config, to the config that answers with it."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from minirlhf.config import DataConfig, EvalConfig, GenerateConfig, ModelConfig, TrainConfig
from minirlhf.config.arguments import COMMAND_LINE, COMMANDS
from minirlhf.config.loading import load_config, read_settings
from minirlhf.config.types import as_settings, field_types
from minirlhf.data.source import find_source
from minirlhf.errors import UserError, notice, warn
from minirlhf.records.folder import holds_a_run, kept_start, newest_adapter, trained_adapter
from minirlhf.records.unnamed import folder_of
from minirlhf.spec import Model, keys_of_name, shared_keys, typed_keys

_STAGES = [cls for cls in COMMANDS if issubclass(cls, DataConfig)]


def from_command_line(argv: Sequence[str], usage: str = "") -> GenerateConfig:
    """Returns the config for these arguments, in which a training config stands for the run's result."""
    config = load_config(GenerateConfig, argv, usage=usage, also=_STAGES)
    settings = read_settings(argv, {"output": "output_path"})
    chosen = any(settings.place(key).startswith(COMMAND_LINE) for key in ("model_name", "sft_model_path"))
    trains = any(key in settings for key in field_types(TrainConfig).keys() - field_types(EvalConfig).keys())
    if chosen or not (trains or "output_dir" in settings):
        return config
    return _with_trained_adapter(config, folder_of(settings))


def from_any_stage(config: ModelConfig) -> GenerateConfig:
    """Returns the same for a config in Python."""
    if isinstance(config, GenerateConfig):
        return config
    if not isinstance(config, ModelConfig):
        raise UserError(f"expected a GenerateConfig or a stage's config, but got {type(config).__name__}.")
    answering = shared_keys(GenerateConfig, config)
    if not isinstance(config, DataConfig):
        return answering
    if isinstance(config, EvalConfig) and config.output_dir == EvalConfig.output_dir:  # it names no run
        return answering
    return _with_trained_adapter(answering, folder_of(as_settings(config)))


def for_loading(model: Model, settings: Mapping[str, Any]) -> GenerateConfig:
    """Returns the config of a model that stays loaded, with `settings` laid over what `model` says."""
    chosen = typed_settings(settings)
    if isinstance(model, ModelConfig):
        config = from_any_stage(model)
    elif Path(model).suffix.lower() in (".yaml", ".yml", ".json") and not Path(model).is_dir():
        config = from_command_line([f"--config={os.fspath(model)}"])
    else:
        config = GenerateConfig(**keys_of_name(os.fspath(model), chosen))
    # A group's size and a limit that leaves prompts out belong to a data set, not to the model.
    count = config.num_generations if isinstance(model, GenerateConfig) else 1
    return dataclasses.replace(config, **{"num_generations": count, **chosen, "max_prompt_length": None})


def typed_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keyword arguments of a model that stays loaded, checked and under our own names."""
    chosen = typed_keys(GenerateConfig, settings)
    for key in chosen.keys() & {"prompt", "dataset_path", "output_path", "max_prompt_length"}:
        raise UserError(f"{key} is for `minirlhf generate`, not for a model that stays loaded. Remove it.")
    return chosen


def _with_trained_adapter(config: GenerateConfig, output_dir: str) -> GenerateConfig:
    folder = Path(output_dir).expanduser()
    if not (trained_adapter(folder) or holds_a_run(folder)):
        warn(f"{folder} holds no trained adapter, so the model from before training answers. See --adapter.")
        return config
    adapter = newest_adapter(folder)
    notice(f"Using the trained adapter in {adapter}. --adapter or --model picks another.")
    start = config.sft_model_path and str(kept_start(folder, config.sft_model_path) or config.sft_model_path)
    base = find_source(config.model_name, start).base
    return dataclasses.replace(config, model_name=base, sft_model_path=str(adapter))
