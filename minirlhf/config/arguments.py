"""Gathers raw settings from a config file and a command line, before a config class is chosen."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from minirlhf import config
from minirlhf.config.peers import comparable, same_value, translate
from minirlhf.config.synonyms import SYNONYMS
from minirlhf.config.syntax import read_entries
from minirlhf.config.types import BOOLEANS, FUNCTION_KEYS, INPUT_PATHS, alternatives, field_types
from minirlhf.errors import UserError, notice, warn

FLAGS = {
    "model": "model_name",
    "dataset": "dataset_path",
    "episodes": "episodes_path",
    "parquet": "episodes_path",
    "capture": "episodes_path",
    "output": "output_dir",
    "epochs": "num_epochs",
    "adapter": "sft_model_path",
}
COMMAND_LINE = "command line"
COMMANDS = (*config.METHODS.values(), config.EvalConfig, config.GenerateConfig, config.ExportConfig)
_GIVES_WAY_TO = {"num_epochs": "max_steps", "warmup_ratio": "warmup_steps"}
_OVERRIDE = re.compile(r"[A-Za-z_][\w-]*=")


class Argument(str):
    """A value typed on the command line, where commas part a list and `\\n` is a newline."""


class Settings(dict[str, Any]):
    """Our keys with their raw values (text, None, or lists and dicts of text), and where each was set."""

    def __init__(self) -> None:
        super().__init__()
        self.places: dict[str, str] = {}

    def place(self, key: str) -> str:
        """The start of a message about `key`."""
        return f"{self.places[key]}: " if key in self.places else ""


def gather(argv: Sequence[str], flags: Mapping[str, str], classes: Iterable[type]) -> Settings:
    """The file's settings with the command line's laid over them. `classes` tell which flags are switches."""
    types = {key: annotation for cls in classes for key, annotation in field_types(cls).items()}
    arguments = list(_arguments(argv, flags, types))
    paths = [value for key, value in arguments if key == "config"]
    if len(paths) > 1:
        raise UserError(f"'{paths[1]}' is neither key=value nor a flag, and the config file is '{paths[0]}'.")
    settings = Settings()
    if paths:
        entries = read_entries(paths[0])
        settings = with_our_names((key, value, f"{paths[0]} line {line}") for key, value, line in entries)
    overrides = with_our_names(
        (key, None if value == "null" else Argument(value), COMMAND_LINE)
        for key, value in arguments
        if key != "config"
    )
    if paths:
        _name_reward_files(settings, os.path.dirname(paths[0]))
        _look_beside(paths[0], settings, set(settings) - set(overrides))
    _name_reward_files(overrides, "")
    settings.update(overrides)
    settings.places.update(overrides.places)
    for key, stronger in _GIVES_WAY_TO.items():
        if (
            key in overrides
            and stronger not in overrides
            and comparable(settings.get(stronger)) not in (None, 0, -1)
        ):
            warn(f"{key} has no effect, as {settings.places[stronger]} sets {stronger}. Add {stronger}=null.")
    return settings


def split_files(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """A command line's bare words, and all the rest as --key=value."""
    types = {key: annotation for cls in COMMANDS for key, annotation in field_types(cls).items()}
    arguments = list(_arguments(argv, FLAGS, types))
    keys = [f"--{key}={value}" for key, value in arguments if key != "config"]
    return [value for key, value in arguments if key == "config"], keys


def _arguments(
    argv: Sequence[str], flags: Mapping[str, str], types: Mapping[str, Any]
) -> Iterator[tuple[str, str]]:
    """Each key and value on a command line; the file comes under the key `config`."""
    flags = {_plain(flag): key for flag, key in flags.items()}
    words = list(reversed(argv))
    while words:
        word = words.pop()
        if not word.startswith("-") and not _OVERRIDE.match(word):
            yield "config", word
            continue
        name, equals, value = word.partition("=")
        key = _plain(name)
        if not key:
            raise UserError(f"'{word}' names no key. Write key=value or --key value.")
        if word.startswith("-") or key not in types:
            key = flags.get(key, key)
        if not equals:
            annotation = str if key == "config" else types.get(SYNONYMS.get(key, key))
            follows = bool(words) and not re.match(r"--[A-Za-z]", words[-1])
            if bool in alternatives(annotation):
                follows = follows and words[-1].lower() in (*BOOLEANS, "null")
            elif annotation is None:  # a peer's flag, which may be a switch
                follows = follows and not _OVERRIDE.match(words[-1])
            elif not follows:
                raise UserError(f"{word} needs a value after it.")
            value = words.pop() if follows else "true"
        yield key, value


def _plain(name: str) -> str:
    return name.strip().lstrip("-").replace("-", "_").lower()


def with_our_names(entries: Iterable[tuple[str, Any, str]]) -> Settings:
    """Settings from one source's keys, values and places, with peers' spellings turned into ours."""
    settings = Settings()
    for written, value, place in entries:
        key, value = translate(_plain(written), value)
        if key != written and place:
            place += f" ({written})"
        if key in settings and not same_value(settings[key], value):
            first = settings.places.get(key, "its other spelling")
            raise UserError(
                f"{place or written}: {key} is set twice, to different values; see also {first}. Keep one."
            )
        settings[key] = value
        if place:
            settings.places[key] = place
    return settings


def _name_reward_files(settings: Settings, config_folder: str) -> None:
    """Writes TRL's `scores.brief` as `scores.py:brief` where that file is at hand, so launchers carry it."""

    def with_file(match: re.Match[str]) -> str:
        file = f"{match[1]}.py"
        is_here = os.path.isfile(file) or os.path.isfile(os.path.join(config_folder, file))
        return f"{file}:{match[2]}" if is_here and match[2] != "py" else match[0]

    def rewritten(value: Any) -> Any:
        if isinstance(value, list):
            return [rewritten(item) for item in value]
        if isinstance(value, str):  # perhaps several, with commas
            return type(value)(re.sub(r"(?<![^\s,[])(\w+)\.(\w+)(?![^\s,\]])", with_file, value))
        return value

    if "reward_funcs" in settings:
        settings["reward_funcs"] = rewritten(settings["reward_funcs"])


def _look_beside(path: str, settings: Settings, keys: set[str]) -> None:
    """Take an input that is not in the working directory from the config file's folder, if it is there."""

    def find(key: str, name: Any) -> Any:
        if isinstance(name, list):
            return [find(key, item) for item in name]
        if isinstance(name, dict):
            return {label: find(key, item) for label, item in name.items()}
        if not isinstance(name, str) or not name.isprintable():
            return name
        file, colon, function = name.rpartition(":") if key in FUNCTION_KEYS else (name, "", "")
        beside = os.path.join(os.path.dirname(os.path.expanduser(path)), file.removeprefix("./"))
        if not file or os.path.exists(os.path.expanduser(file)) or not os.path.exists(beside):
            return name
        notice(f"{key}: {file} is not in the working directory; using {beside}, beside the config file.")
        return beside + colon + function

    for key in INPUT_PATHS:
        if key in keys:
            settings[key] = find(key, settings[key])
