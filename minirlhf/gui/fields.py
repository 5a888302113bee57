"""Typed fields of a record, which may be a dict, a table's row or an object with attributes."""

import math
import numbers
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import Enum
from typing import Any

from minirlhf.errors import UserError


def as_record(value: Any, name: str) -> Any:
    if isinstance(value, numbers.Number | str | bytes) or is_list(value):
        raise UserError(f"{name} is {value!r:.60}, but must be a JSON object.")
    return value


def is_list(value: object) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def first(record: Any, *names: str) -> Any:
    """The first of these fields that has a value. pandas writes an empty cell as NaN."""
    for name in names:
        value = record.get(name) if isinstance(record, Mapping) else getattr(record, name, None)
        if value is not None and not (isinstance(value, float) and math.isnan(value)):
            return value.value if isinstance(value, Enum) else value
    return None


def text(record: Any, *names: str) -> str | None:
    value = first(record, *names)
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return str(value)
    if value is not None and not isinstance(value, str):
        raise UserError(f"{names[0]} is {value!r:.60}, but must be text.")
    return value


def label(record: Any, *names: str) -> str | None:
    """Text in which the space around it means nothing, so a blank is no value."""
    return next(filter(None, ((text(record, name) or "").strip() for name in names)), None)


def as_number(value: Any, name: str) -> float:
    if not isinstance(value, bool):
        with suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(result := float(value)):
                return result
    raise UserError(f"{name} is {value!r:.60}, but must be a number.")


def number(record: Any, *names: str) -> float | None:
    value = first(record, *names)
    return None if value is None or (isinstance(value, str) and not value) else as_number(value, names[0])


def whole_number(record: Any, *names: str) -> int | None:
    value = number(record, *names)
    if value is not None and not value.is_integer():
        raise UserError(f"{names[0]} is {value}, but must be a whole number.")
    return None if value is None else int(value)


def vector(record: Any, name: str, parts: Sequence[str]) -> tuple[float, ...] | None:
    """A field of several numbers: a list in the order of `parts`, or a record with those names."""
    value = first(record, name)
    if value is None:
        return None
    items = list(value) if is_list(value) else [first(value, part) for part in parts]
    if len(items) != len(parts) or any(item is None for item in items):
        raise UserError(f"{name} is {value!r:.60}, but must give {', '.join(parts)}.")
    return tuple(as_number(item, f"{name}'s {part}") for item, part in zip(items, parts))
