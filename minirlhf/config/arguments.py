"""Gathers raw settings from a config file and a command line, before a config class is chosen."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, get_origin

from minirlhf import config
from minirlhf.config.data import LOADERS
from minirlhf.config.peers import Settings, plain_key, with_our_names
from minirlhf.config.synonyms import SYNONYMS
from minirlhf.config.syntax import parse, read_entries
from minirlhf.config.types import BOOLEANS, FUNCTION_KEYS, INPUT_PATHS, alternatives, field_types, mapped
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
_GIVES_WAY_TO = {"num_epochs": "max_steps", "warmup_ratio": "warmup_steps", "dataset_path": "datasets"}
_TEMPLATES = ("prompt_template", "response_template")
_OVERRIDE = re.compile(r"[A-Za-z_][\w-]*=")


def read_settings(argv: Sequence[str], flags: Mapping[str, str] | None = None) -> Settings:
    """Returns the file's settings, with the command line's laid over them, under our names.

    Values are still text: `make_config` gives them their types. `flags` are laid over FLAGS.
    """
    arguments = list(_arguments(argv, {**FLAGS, **(flags or {})}))
    paths = [value for key, value in arguments if key == "config"]
    if len(paths) > 1:
        raise UserError(f"'{paths[1]}' is neither key=value nor a flag, and the config file is '{paths[0]}'.")
    given = [(key, _typed(key, text), COMMAND_LINE) for key, text in arguments if key != "config"]
    typed = with_our_names(given)
    settings, folder = Settings(), ""
    if paths:
        entries = read_entries(paths[0])
        settings = with_our_names((key, value, f"{paths[0]} line {line}") for key, value, line in entries)
        settings.file, folder = paths[0], os.path.dirname(os.path.expanduser(paths[0]))
    for key, stronger in _GIVES_WAY_TO.items():
        if key in typed:  # or the file would overrule the command line
            settings.pop(stronger, None)
    for key in _TEMPLATES:
        text = settings.get(key)
        if isinstance(text, str) and "\\n" in text and "\n" not in text:
            warn(f'{key} holds a backslash and an n. For a newline, put the text in "double quotes".')
    for source, start in ((settings, folder), (typed, "")):
        if "reward_funcs" in source:
            source["reward_funcs"] = mapped(partial(_with_reward_files, start), source["reward_funcs"])
    for key in INPUT_PATHS:
        if key in settings and key not in typed:
            settings[key] = mapped(partial(_found_beside, folder, key), settings[key])
    for part in settings.get("datasets") or ():
        if isinstance(part, dict):
            local_key = "data_dir" if "data_dir" in part else "data_files"
            key = local_key if part.get("path") in LOADERS else "path"
            part[key] = mapped(partial(_found_beside, folder, "datasets"), part.get(key))
    settings.update(typed)
    settings.places.update(typed.places)
    return settings


def split_files(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns a command line's bare words, and all the rest as --key=value."""
    arguments = list(_arguments(argv, FLAGS))
    keys = [f"--{key}={value}" for key, value in arguments if key != "config"]
    return [value for key, value in arguments if key == "config"], keys


def _arguments(argv: Sequence[str], flags: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yields each key and value, and the file under the key `config`."""
    types = {key: annotation for cls in COMMANDS for key, annotation in field_types(cls).items()}
    words = list(reversed(argv))
    while words:
        word = words.pop()
        if not word.startswith("-") and not _OVERRIDE.match(word):
            yield "config", word
            continue
        name, equals, value = word.partition("=")
        key = plain_key(name)
        if not key:
            raise UserError(f"'{word}' names no key. Write key=value or --key value.")
        key = flags.get(key, key)
        if not equals:
            options = alternatives(str if key == "config" else types.get(SYNONYMS.get(key, key)))
            follows = bool(words) and not re.match(r"--[A-Za-z]", words[-1])
            if bool in options:
                follows = follows and words[-1].lower() in (*BOOLEANS, "null")
            elif options == (None,):  # a peer's flag, which may be a switch
                follows = follows and not _OVERRIDE.match(words[-1])
            elif not follows:
                raise UserError(f"{word} needs a value after it.")
            items = [words.pop() if follows else "true"]
            takes_list = key == "report_to" or any(get_origin(option) is list for option in options)
            while takes_list and words and _is_item(words[-1], key):
                items.append(words.pop())
            value = json.dumps(items, ensure_ascii=False) if items[1:] else items[0]
        yield key, value


def _is_item(word: str, key: str) -> bool:
    """Whether a word goes on with a list, as in TRL's `--lora_target_modules q_proj v_proj`."""
    is_model = key != "adapters" and (os.path.exists(word) or re.fullmatch(r"[\w.-]+/[\w.-]+", word))
    is_other = re.match(r"--[A-Za-z]", word) or _OVERRIDE.match(word)
    return not (is_model or is_other or word.lower().endswith((".yaml", ".yml", ".json")))


def _typed(key: str, text: str) -> Any:
    """Returns a value from the command line, where `\\n` stands for the newline that is hard to type."""
    value: Any = None if text == "null" else text
    if key == "stop_strings" and value is not None:  # unlike other lists' items, these keep their spaces
        is_list = text[:1] + text[-1:] == "[]" and not re.fullmatch(r"\[[/A-Z_]+\]", text)  # not [/INST]
        value = parse(text, key)[1] if is_list else list(filter(None, text.split(",")))
    if key in (*_TEMPLATES, "stop_strings"):
        return mapped(lambda item: item and item.replace("\\n", "\n"), value)
    return value


def _with_reward_files(folder: str, names: Any) -> Any:
    """Writes TRL's `scores.brief` as `scores.py:brief` where that file is at hand, so launchers carry it."""

    def with_file(match: re.Match[str]) -> str:
        file = f"{match[1]}.py"
        is_here = os.path.isfile(file) or os.path.isfile(os.path.join(folder, file))
        return f"{file}:{match[2]}" if is_here and match[2] != "py" else match[0]

    return names and re.sub(r'(?<![^\s,["])(\w+)\.(\w+)(?![^\s,\]"])', with_file, names)


def _found_beside(folder: str, key: str, name: Any) -> Any:
    """Takes an input that is not in the working directory from the config file's folder, if it is there."""
    if not name or not name.isprintable():
        return name
    file, colon, function = name.rpartition(":") if key in FUNCTION_KEYS else (name, "", "")
    beside = os.path.join(folder, file.removeprefix("./"))
    if not file or os.path.exists(os.path.expanduser(file)) or not os.path.exists(beside):
        return name
    notice(f"{key}: {file} is not in the working directory; using {beside}, beside the config file.")
    return beside + colon + function
