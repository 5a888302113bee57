"""Makes a config from a file and a command line, and writes one back as YAML."""

import dataclasses
import inspect
import json
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar, get_origin

import yaml

from minirlhf.config.arguments import FLAGS, read_settings
from minirlhf.config.peers import make_config
from minirlhf.config.types import alternatives, as_settings, describe, field_types

__all__ = ["dump_config", "load_config", "make_config", "read_settings"]

Config = TypeVar("Config")


def load_config(cls: type[Config], argv: Sequence[str], usage: str = "", also: Sequence[type] = ()) -> Config:
    """The config that `[config.yaml] [key=value ...]` describes.

    Keys of the classes in `also` are accepted but unused.
    """
    flags = FLAGS | ({"output": "output_path"} if "output_path" in field_types(cls) else {})
    if "-h" in argv or "--help" in argv:
        print(_help(cls, usage, flags))
        sys.exit(0)
    return make_config(cls, read_settings(argv, flags), also)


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
    lines += [f"  --{flag:<28}sets {key}" for flag, key in flags.items() if key in field_types(cls)]
    lines += ["", "Keys and their defaults. Set them in the file, as key=value or as --key value:"]
    comments = _field_comments(cls)
    for field in dataclasses.fields(cls):
        default = field.default_factory() if callable(field.default_factory) else field.default
        notes = [describe(option) for option in alternatives(field.type) if get_origin(option) is Literal]
        notes += [comments[field.name]] if field.name in comments else []
        lines.append(f"  {field.name:<30}{json.dumps(default):<14} {'; '.join(notes)}".rstrip())
    return "\n".join(lines)


def _field_comments(cls: type) -> dict[str, str]:
    """The comment beside each field is its one description, so the help cannot drift from the code."""
    source = "".join(inspect.getsource(base) for base in reversed(cls.__mro__[:-1]))  # all but `object`
    return dict(re.findall(r"^    (\w+): .*?  # (.+)", source, re.MULTILINE))
