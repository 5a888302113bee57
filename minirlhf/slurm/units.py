"""Memory and time as Slurm spells them."""

import math
import re

from minirlhf.errors import UserError

GIB = 1024  # in MiB, the unit of every memory figure in this package


def parse_memory(text: str, key: str = "--mem") -> int:
    """MiB. As for sbatch, units are binary and a bare number is MiB."""
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) *(?:([KMGT])(?:I?B)?)?", text.strip().upper())
    if not match or not float(match[1]):
        raise UserError(f"{key} must be a size above 0, such as 32G or 32000M, but is {text!r}.")
    return math.ceil(float(match[1]) * 1024 ** ("KMGT".index(match[2] or "M") - 1))


def memory_text(mib: int) -> str:
    return f"{mib // GIB}G" if mib and mib % GIB == 0 else f"{mib}M"


def parse_time(text: str, key: str = "--time") -> int:
    """Whole minutes, rounded up as Slurm does, of M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    seconds = 0
    if match := re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,7}(?::\d{1,4}){0,2})", text.strip()):
        parts = [int(part) for part in match[2].split(":")]
        units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
        seconds = 86400 * int(match[1] or 0) + sum(part * unit for part, unit in zip(parts, units))
    if not seconds:
        raise UserError(f"{key} must be minutes, H:M:S or D-H:M:S, above 0, but is {text!r}.")
    return math.ceil(seconds / 60)


def time_text(minutes: int) -> str:
    days, rest = divmod(minutes, 1440)
    return f"{f'{days}-' if days else ''}{rest // 60:02}:{rest % 60:02}:00"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
