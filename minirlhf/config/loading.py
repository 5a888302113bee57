"""Makes a config from a file and a command line, and writes one back as YAML."""

import dataclasses
import inspect
import json
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeVar, get_origin

import yaml

from minirlhf.config.arguments import COMMANDS, FLAGS, gather
from minirlhf.config.peers import Settings, make_config
from minirlhf.config.types import alternatives, as_settings, describe, field_types

__all__ = ["dump_config", "load_config", "make_config", "read_settings"]

Config = TypeVar("Config")

USAGE = "usage: minirlhf COMMAND [config.yaml] [key=value | --key value ...]"


def load_config(cls: type[Config], argv: Sequence[str], usage: str = "", also: Sequence[type] = ()) -> Config:
    """The config that `[config.yaml] [key=value ...]` describes.

    Keys of the classes in `also` are accepted but unused.
    """
    keys = field_types(cls)
    short = FLAGS | ({"output": "output_path"} if "output_path" in keys else {})
    short = {flag: key for flag, key in short.items() if key in keys}
    if "-h" in argv or "--help" in argv:
        print(_help(cls, usage or USAGE, short))
        sys.exit(0)
    return make_config(cls, gather(argv, short, (*COMMANDS, *also, cls)), also)


def read_settings(argv: Sequence[str], flags: Mapping[str, str] | None = None) -> Settings:
    """The merged keys, under our names. Values are still text: `make_config` gives them their types."""
    return gather(argv, {**FLAGS, **(flags or {})}, COMMANDS)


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
