"""Makes a config from a file and a command line, and writes one back as YAML."""

import dataclasses
import inspect
import json
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import NoneType
from typing import Any, Literal, TypeVar, get_origin

import yaml

from minirlhf.config.arguments import COMMANDS, FLAGS, Argument, Settings, gather, with_our_names
from minirlhf.config.peers import one_error, review
from minirlhf.config.synonyms import LACKING_REWARDS, SYNONYMS
from minirlhf.config.syntax import parse_collection
from minirlhf.config.types import PATHS, alternatives, as_settings, describe, field_types
from minirlhf.errors import UserError, notice, suggest, warn

Config = TypeVar("Config")

USAGE = "usage: minirlhf COMMAND [config.yaml] [key=value | --key value ...]"


def load_config(
    cls: type[Config],
    argv: Sequence[str],
    *,
    flags: Mapping[str, str] | None = None,
    usage: str = "",
    also: Sequence[type] = (),
) -> Config:
    """The config that `[config.yaml] [key=value ...]` describes.

    `flags` maps more short flags to keys. Keys of the classes in `also` are accepted but unused.
    """
    keys = field_types(cls)
    short = FLAGS | ({"output": "output_path"} if "output_path" in keys else {})
    short = {flag: key for flag, key in short.items() if key in keys}
    short |= {flag.lstrip("-"): key for flag, key in (flags or {}).items()}
    if "-h" in argv or "--help" in argv:
        print(_help(cls, usage or USAGE, short))
        sys.exit(0)
    return make_config(cls, gather(argv, short, (*COMMANDS, *also, cls)), also)


def read_settings(argv: Sequence[str], flags: Mapping[str, str] | None = None) -> Settings:
    """The merged keys, under our names. Values are still text: `make_config` gives them their types."""
    return gather(argv, {**FLAGS, **(flags or {})}, COMMANDS)


def make_config(cls: type[Config], settings: Mapping[str, Any], also: Sequence[type] = ()) -> Config:
    """Returns the config, or raises one error that lists all its problems."""
    if not isinstance(settings, Settings):
        settings = with_our_names((key, value, "") for key, value in settings.items())
    types = field_types(cls)
    others = [key for key in settings if key not in types]
    unused = [key for key in others if any(key in field_types(other) for other in also)]
    found = review(settings, [key for key in others if key not in unused], types)
    notices = found.notices()
    if unused:
        notices.append(f"Not used by this command: {', '.join(unused)}.")
    if "dataset_prompt_column" in settings.place("prompt_column"):
        notices.append("dataset_prompt_column is read as prompt_column.")

    problems = dict(found.refused)
    for key in found.unknown:
        problems[key] = f"unknown key {key!r}.{_unknown_hint(key, settings[key], types)}"
    values = _values(settings, types, problems)
    rewards = values.get("reward_funcs")
    if isinstance(rewards, list) and (lacking := [name for name in rewards if name in LACKING_REWARDS]):
        problems["reward_funcs"] = (
            f"reward_funcs: minirlhf lacks open-r1's {', '.join(lacking)}. Remove each with its weight, "
            "or give a function of your own as path/to/file.py:function."
        )
    config = _build(cls, values | found.implied, problems)
    if config is None or problems:
        in_order = [key for key in settings if key in problems] + [
            key for key in problems if key not in settings
        ]
        raise one_error([settings.place(key) + problems[key] for key in in_order], notices)
    for line in notices:
        notice(line)
    return config


def _values(settings: Settings, types: Mapping[str, Any], problems: dict[str, str]) -> dict[str, Any]:
    """Returns the class's own keys, with their lists and texts as they were meant."""
    values = {}
    for key in settings.keys() & types.keys():
        options = alternatives(types[key])
        try:
            value = _shape(key, settings[key], options)
        except UserError as error:
            problems[key] = str(error)
            continue
        if value is not None or NoneType in options:  # else the default
            values[key] = value
    return values


def _build(cls: type[Config], values: dict[str, Any], problems: dict[str, str]) -> Config | None:
    """A config stops at its first bad key, so it is made again without that key, until none is left."""
    while True:
        try:
            return cls(**values)
        except UserError as error:
            key = re.split(r"\W", str(error))[0]  # a config's messages start with the key
            problems.setdefault(key, str(error))
            if key not in values:
                return None
            del values[key]


def _unknown_hint(key: str, value: Any, types: Mapping[str, Any]) -> str:
    if owners := [cls.__name__.removesuffix("Config").lower() for cls in COMMANDS if key in field_types(cls)]:
        return f" It is a setting of {', '.join(owners)}, not of this command.{suggest(key, types)}"
    if isinstance(value, dict):
        return " A config is flat: move the keys under it to the top level."
    synonyms = [name for name, ours in SYNONYMS.items() if ours in types]
    return suggest(key, [*types, *synonyms]) or " --help lists the keys."


def _shape(key: str, value: Any, options: tuple[Any, ...]) -> Any:
    """Turn what was typed into the list or text that it stands for; the config converts the scalars."""
    if not isinstance(value, str):
        return value
    typed, text = isinstance(value, Argument), str(value)
    if text == "None" and (key in PATHS or (NoneType in options and str not in options)):
        return None
    if any(get_origin(option) in (list, dict) for option in options):
        if key != "stop_strings":
            return _collection(key, text, options)
        return _stop_strings(text) if typed else [text]
    if key in ("prompt_template", "response_template"):
        if typed:
            return _with_newlines(text)
        if "\\n" in text and "\n" not in text:
            warn(f'{key} holds a backslash and an n. For a newline, put the text in "double quotes".')
    return text


def _with_newlines(value: Any) -> Any:
    return value.replace("\\n", "\n") if isinstance(value, str) else value


def _stop_strings(text: str) -> Any:
    """Unlike other lists' items, these keep their spaces, and may well look like a list themselves."""
    if re.fullmatch(r"\[[/A-Z_]+\]", text):  # it may be a control token, such as [/INST]
        warn(f"stop_strings={text} is a list of {text[1:-1]}. To keep the brackets, write '[\"{text}\"]'.")
    items = (
        parse_collection(text, "stop_strings") if _is_wrapped(text, "[]") else text.split(",") if text else []
    )
    return [_with_newlines(item) for item in items]


def _is_wrapped(text: str, brackets: str) -> bool:
    return text[:1] + text[-1:] == brackets


def _collection(key: str, text: str, options: tuple[Any, ...]) -> Any:
    """`[a,b]`, `a,b` or `a`; where the field takes names, also `{x: a, y: b}` and `x=a,y=b`."""
    takes_names = any(get_origin(option) is dict for option in options)
    if _is_wrapped(text, "[]") or (takes_names and _is_wrapped(text, "{}")):
        return parse_collection(text, key)
    items = [item.strip() for item in text.split(",")] if text else []
    if takes_names and items and all(re.match(r"[^=/]+=", item) for item in items):
        named = dict(item.split("=", 1) for item in items)
        if len(named) < len(items):
            raise UserError(f"{key} uses a name twice. Keep one.")
        return named
    return items


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        """Double quotes keep a template on one line, with its newlines in sight."""
        return super().represent_scalar(tag, value, style if value.isprintable() else '"')


def dump_config(config: Any) -> str:
    """YAML that loads back to an equal config."""
    values = config if isinstance(config, dict) else as_settings(config)
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=sys.maxsize)


def _help(cls: type, usage: str, flags: Mapping[str, str]) -> str:
    lines = [usage.rstrip(), ""]
    lines += [f"  --{flag:<28}sets {key}" for flag, key in flags.items()]
    lines += ["", "Keys and their defaults. Set them in the file, as key=value or as --key value:"]
    comments = _field_comments(cls)
    for field in dataclasses.fields(cls):
        default = field.default_factory() if callable(field.default_factory) else field.default
        shown = "required" if default is dataclasses.MISSING else json.dumps(default)
        options = alternatives(field_types(cls)[field.name])
        notes = [describe(option) for option in options if get_origin(option) is Literal]
        notes += [comments[field.name]] if field.name in comments else []
        lines.append(f"  {field.name:<30}{shown:<14} {'; '.join(notes)}".rstrip())
    return "\n".join(lines)


def _field_comments(cls: type) -> dict[str, str]:
    """The comment beside each field is its one description, so the help cannot drift from the code."""
    comments: dict[str, str] = {}
    for base in reversed(cls.__mro__):
        with suppress(OSError, TypeError):  # a class with no source file
            comments.update(re.findall(r"^    (\w+): .*?  # (.+)", inspect.getsource(base), re.MULTILINE))
    return comments
