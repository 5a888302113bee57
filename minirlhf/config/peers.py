"""Makes a config from settings, in our words or in TRL's, alike for a file, a command line and Python.

synonyms.py has the tables.
"""

import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from types import NoneType
from typing import Any, TypeVar, get_origin

from minirlhf.config import synonyms
from minirlhf.config.synonyms import ADVICE, MIXTURES, NEUTRAL, SYNONYMS, TAKEN
from minirlhf.config.syntax import parse
from minirlhf.config.types import BOOLEANS, PATHS, alternatives, field_types, mapped
from minirlhf.errors import UserError, notice, suggest

Config = TypeVar("Config")
Class = TypeVar("Class", bound=type)
_COMMANDS: dict[str, type] = {}  # the classes that take peers' keys, by their command


class Settings(dict[str, Any]):
    """Our keys with their raw values (text, None, or lists and dicts of text), and where each was set."""

    def __init__(self) -> None:
        super().__init__()
        self.places: dict[str, str] = {}
        self.file = ""  # the config file, if there is one

    def place(self, key: str) -> str:
        """The start of a message about `key`."""
        return f"{self.places[key]}: " if key in self.places else ""


def with_our_names(entries: Iterable[tuple[str, Any, str]]) -> Settings:
    """Returns one source's keys, values and places, with peers' spellings turned into ours."""
    settings = Settings()
    for written, given, place in entries:
        for key, value in _translated(plain_key(written), given):
            where = f"{place} ({written})" if place and key != written else place
            if key in settings and comparable(settings[key]) != comparable(value):
                first = settings.places.get(key, "its other spelling")
                raise UserError(
                    f"{where or written}: {key} is set twice, to different values. See {first}, and keep one."
                )
            settings[key] = value
            if place:
                settings.places[key] = where
    return settings


def plain_key(name: str) -> str:
    return name.strip().lstrip("-").replace("-", "_").lower()


def _translated(written: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields a setting under our name, and with our value where a peer writes that in another way too."""
    key, plain = SYNONYMS.get(written, written), comparable(value)
    if key in synonyms.NESTED and isinstance(value, Mapping):
        for name, item in value.items():
            yield from _translated(str(name), item)
    elif key == "report_to":
        places = _as_list(value, key) if isinstance(value, str) else list(value or ())
        yield from [("use_wandb", True)] if "wandb" in places else []
        yield key, [place for place in places if place not in synonyms.LOGGERS]
    elif key == "warmup_steps" and isinstance(plain, float) and 0 < plain < 1:
        yield "warmup_ratio", value
    elif key == "loss_type" and isinstance(value, list) and len(value) == 1:
        yield key, value[0]
    else:
        yield key, next((ours for theirs, ours in synonyms.VALUES.get(key, ()) if plain == theirs), value)


def comparable(value: Any) -> Any:
    """Returns one form for all spellings of a value: 1e-3 and 0.001, yes and true."""

    def scalar(item: Any) -> Any:
        try:
            return BOOLEANS.get(item.lower()) if item.lower() in BOOLEANS else float(item)
        except (ValueError, AttributeError):
            return item

    return mapped(scalar, value)


def make_config(cls: type[Config], settings: Mapping[str, Any], also: Sequence[type] = ()) -> Config:
    """Returns the config, or raises one error that lists all its problems.

    Keys of the classes in `also` are accepted but unused.
    """
    if not isinstance(settings, Settings):
        settings = with_our_names((key, value, "") for key, value in settings.items())
    types = field_types(cls)
    others = [key for key in settings if key not in types]
    unused = [key for key in others if any(key in field_types(other) for other in also)]
    problems, notices = _review(settings, [key for key in others if key not in unused], types)
    if unused:
        notices.append(f"Not used by this command: {', '.join(unused)}.")
    values = {}
    for key in settings.keys() & types.keys():
        options = alternatives(types[key])
        value = _shaped(key, settings[key], options)
        if value is not None or NoneType in options:  # else the default
            values[key] = value
    for key in ("fp16", "torch_dtype", "dtype"):
        is_followed = key in others and key not in problems and not _asks_for_nothing(key, settings[key])
        if is_followed and "bf16" in types and settings.get("bf16") is None:
            values["bf16"] = "float32" not in str(settings[key])
    config = _build(cls, values, problems)
    if problems:
        lines = [settings.place(key) + problems[key] for key in {**settings, **problems} if key in problems]
        if lines[1:]:
            lines = [f"the config has {len(lines)} problems.", *(f"  {line}" for line in lines)]
        raise UserError("\n".join([*lines, *notices]))
    for line in notices:
        notice(line)
    return config


def _build(cls: type[Config], values: dict[str, Any], problems: dict[str, str]) -> Config:
    """A config stops at its first bad key, so it is made again without that key, until none is left."""
    config = cls.__new__(cls)
    while True:
        try:
            getattr(cls.__init__, "__wrapped__", cls.__init__)(config, **values)
            return config
        except UserError as error:
            key = re.split(r"\W", str(error))[0]  # a config's messages start with the key
            problems.setdefault(key, str(error))
            if key not in values:
                return config
            del values[key]


def _review(
    settings: Settings, keys: Sequence[str], ours: Mapping[str, Any]
) -> tuple[dict[str, str], list[str]]:
    """Returns a message for each of these keys that is refused, and the notices about the others."""
    refused, taken, meaningless = {}, "", []
    for key in keys:
        value = settings[key]
        if key in (*NEUTRAL, *TAKEN, *MIXTURES) and _asks_for_nothing(key, value):
            continue
        word = comparable(str(value).lower().removeprefix("torch."))  # in Python, a dtype may be torch's own
        if key in TAKEN and word in (TAKEN[key].values or [word]):
            taken += f"\n  {key}: {TAKEN[key].note}"
        elif key in MIXTURES and (settings.get("dataset_path") or settings.get("datasets")):
            taken += f"\n  {key}: the data that you named takes its place."
        elif key in MIXTURES:
            refused[key] = (
                f"{key} is not read. Name one data set as dataset_path, or list several in datasets."
            )
        elif key in NEUTRAL:  # the value is not repeated: it may be a token
            remedy = f", or set it to {json.dumps(NEUTRAL[key][0])}" if NEUTRAL[key] else ""
            message = f"{key} asks for something that minirlhf does not do. Remove the key{remedy}."
            refused[key] = f"{message} {ADVICE.get(key, '')}".rstrip()
        elif any(fnmatchcase(key, pattern) for pattern in synonyms.NO_MEANING):
            meaningless.append(key)
        else:
            refused[key] = f"unknown key {key!r}.{_unknown_hint(key, value, ours)}"
    notices = [f"Ignored, with no meaning in minirlhf: {', '.join(meaningless)}."] if meaningless else []
    return refused, notices + ([f"These keys are not followed to the letter:{taken}"] if taken else [])


def _asks_for_nothing(key: str, value: Any) -> bool:
    return comparable(value) in (None, "None", *comparable(NEUTRAL.get(key, ())))


def _unknown_hint(key: str, value: Any, ours: Mapping[str, Any]) -> str:
    if owners := [name for name, cls in _COMMANDS.items() if key in field_types(cls) and name != "policy"]:
        return f" It is a setting of {', '.join(owners)}, not of this command.{suggest(key, ours)}"
    if isinstance(value, dict):
        return " A config is flat: move the keys under it to the top level."
    spellings = [name for name, our_name in SYNONYMS.items() if our_name in ours]
    return suggest(key, [*ours, *spellings]) or " --help lists the keys."


def _shaped(key: str, value: Any, options: tuple[Any, ...]) -> Any:
    """Returns the list or the names that a text stands for. The config converts the scalars."""
    kinds = {get_origin(option) for option in options}
    if not isinstance(value, str):
        return value
    if value == "None" and (key in PATHS or (NoneType in options and str not in options)):
        return None
    if not kinds & {list, dict} or str in options:
        return value
    if key == "stop_strings":  # they keep their commas and spaces
        return [value]
    if dict in kinds and value[:1] + value[-1:] == "{}":
        return parse(value, key)[1]
    items = _as_list(value, key)
    if dict in kinds and items and all(re.match(r"[^=/]+=", str(item)) for item in items):
        named = dict(str(item).split("=", 1) for item in items)
        if len(named) < len(items):
            raise UserError(f"{key} uses a name twice. Keep one.")
        return named
    return items


def _as_list(text: str, key: str) -> list[Any]:
    """Reads `[a,b]`, `a,b` or `a`."""
    if text[:1] + text[-1:] == "[]":
        return list(parse(text, key)[1])
    return [item.strip() for item in text.split(",")] if text else []


def takes_peer_keys(cls: Class) -> Class:
    """Lets a config class take as keyword arguments what a file may hold."""

    @functools.wraps(cls.__init__)  # type: ignore[misc]
    def init(self: object, **given: Any) -> None:
        if given.keys() >= field_types(cls).keys():
            # dataclasses.replace passes every field with its old value, so another spelling is the change.
            pairs = [(name, *pair) for name in given for pair in _translated(name, given[name])]
            changes = {key: value for name, key, value in pairs if key != name}
            given = {key: value for name, key, value in pairs if key == name} | changes
        vars(self).update(vars(make_config(cls, given)))

    cls.__init__ = init  # type: ignore[misc]
    _COMMANDS[cls.__name__.removesuffix("Config").lower()] = cls
    return cls
