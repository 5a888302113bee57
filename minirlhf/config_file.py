"""Makes a config from a file and a command line, and writes one back as YAML."""

import dataclasses
import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from types import NoneType
from typing import Any, TypeVar, get_origin

import yaml

from minirlhf.config_settings import (
    COMMANDS,
    FLAGS,
    INPUT_PATHS,
    Argument,
    Settings,
    gather,
    same_value,
    with_our_names,
)
from minirlhf.config_synonyms import NEUTRAL, NO_MEANING, SYNONYMS
from minirlhf.config_syntax import parse_collection
from minirlhf.config_types import alternatives, describe, field_types
from minirlhf.errors import UserError, notice, suggest, warn
from minirlhf.files import check_value

Config = TypeVar("Config")

USAGE = "usage: minirlhf COMMAND [config.yaml] [key=value | --key value ...]"
_PATHS = (*INPUT_PATHS, "model_name", "output_dir", "output_path", "reward_funcs", "adapters")
_MULTILINE = ("prompt_template", "response_template", "stop_strings")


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
    keys = _types(cls)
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
    if not isinstance(settings, Settings):
        settings = with_our_names((key, value, "") for key, value in settings.items())
    types = _types(cls)
    _review_other_keys(settings, types, also)
    values = {}
    try:
        for key, raw in settings.items():
            if key in types:
                value = _shape(key, raw, alternatives(types[key]))
                if value is not None or NoneType in alternatives(types[key]):  # else the default
                    values[key] = value
        return cls(**values)
    except UserError as error:  # a config's messages start with the key
        raise UserError(settings.place(re.split(r"\W", str(error))[0]) + str(error)) from None


def _types(cls: type) -> dict[str, Any]:
    return field_types(cls)


def _review_other_keys(settings: Settings, types: Mapping[str, Any], also: Sequence[type]) -> None:
    """Announce or refuse each key that the class lacks."""
    unused, meaningless = [], []
    for key, value in settings.items():
        if key in types:
            continue
        if any(key in field_types(other) for other in also):
            unused.append(key)
        elif key in NEUTRAL:
            if value is not None and not any(same_value(value, neutral) for neutral in NEUTRAL[key]):
                remedy = f", or set it to {json.dumps(NEUTRAL[key][0])}" if NEUTRAL[key] else ""
                raise UserError(
                    f"{settings.place(key)}{key} would change the result, and minirlhf does not "
                    f"support this value. Remove the key{remedy}."
                )
        elif any(fnmatchcase(key, pattern) for pattern in NO_MEANING):
            meaningless.append(key)
        else:
            raise UserError(f"{settings.place(key)}unknown key {key!r}.{_unknown_hint(key, value, types)}")
    if meaningless:
        notice(f"Ignored, with no meaning in minirlhf: {', '.join(meaningless)}.")
    if unused:
        notice(f"Not used by this command: {', '.join(unused)}.")


def _unknown_hint(key: str, value: Any, types: Mapping[str, Any]) -> str:
    if owners := [cls.__name__.removesuffix("Config").lower() for cls in COMMANDS if key in _types(cls)]:
        return f" It is a setting of {', '.join(owners)}, not of this command.{suggest(key, types)}"
    if isinstance(value, dict):
        return " A config is flat: move the keys under it to the top level."
    synonyms = [name for name, ours in SYNONYMS.items() if ours in types]
    return suggest(key, [*types, *synonyms]) or " --help lists the keys."


def _shape(key: str, value: Any, options: tuple[Any, ...]) -> Any:
    """Turn what was typed into the list or text that it stands for; the config converts the scalars."""
    typed = isinstance(value, Argument)
    if isinstance(value, str):
        value = str(value)
        if value == "None" and (key in _PATHS or (NoneType in options and str not in options)):
            return None
        if any(get_origin(option) in (list, dict) for option in options):
            value = _collection(key, value, options) if typed or key != "stop_strings" else [value]
    check_value(value, key)
    if key in _PATHS:
        return _each_text(value, lambda path: path if "\0" in path else os.path.expanduser(path))
    if key in _MULTILINE and typed:
        return _each_text(value, lambda text: text.replace("\\n", "\n"))
    if key.endswith("_template") and isinstance(value, str) and "\\n" in value and "\n" not in value:
        warn(f'{key} holds a backslash and an n. For a newline, put the text in "double quotes".')
    return value


def _collection(key: str, text: str, options: tuple[Any, ...]) -> Any:
    """`[a,b]`, `a,b` or `a`; where the field takes names, also `{x: a, y: b}` and `x=a,y=b`."""
    takes_names = any(get_origin(option) is dict for option in options)
    if text.startswith("[") and text.endswith("]"):
        return parse_collection(text, key)
    if takes_names and text.startswith("{") and text.endswith("}"):
        return parse_collection(text, key)
    items = text.split(",") if text else []
    if key != "stop_strings":
        items = [item.strip() for item in items]
    if takes_names and items and all(re.match(r"[^=/]+=", item) for item in items):
        named = dict(item.split("=", 1) for item in items)
        if len(named) < len(items):
            raise UserError(f"{key} uses a name twice. Keep one.")
        return named
    return items


def _each_text(value: Any, change: Any) -> Any:
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
    if isinstance(value, dict):
        return {name: _each_text(item, change) for name, item in value.items()}
    return change(value) if isinstance(value, str) else value


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Double quotes keep a template on one line, with its newlines in sight."""
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if text.isprintable() else '"')

    yaml_representers = {**yaml.SafeDumper.yaml_representers, str: represent_text}  # noqa: RUF012


def dump_config(config: Any) -> str:
    """YAML that loads back to an equal config."""
    values = dataclasses.asdict(config)
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=sys.maxsize)


def _help(cls: type, usage: str, flags: Mapping[str, str]) -> str:
    lines = [usage.rstrip(), ""]
    lines += [f"  --{flag:<28}sets {key}" for flag, key in flags.items()]
    lines += ["", "Keys and their defaults. Set them in the file, as key=value or as --key value:"]
    for field in dataclasses.fields(cls):
        default = field.default_factory() if callable(field.default_factory) else field.default
        shown = "required" if default is dataclasses.MISSING else json.dumps(default)
        options = alternatives(field_types(cls)[field.name])
        kinds = " or ".join(describe(option) for option in options if option is not NoneType)
        lines.append(f"  {field.name:<30}{shown:<14} ({kinds})")
    return "\n".join(lines)
