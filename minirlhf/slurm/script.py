"""Fills in a template of slurm/: its directives, and the block of settings."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from minirlhf.slurm.advice import Request
from minirlhf.slurm.site import Site
from minirlhf.slurm.units import memory_text, time_text

TEMPLATES = Path(__file__).parent / "templates"
Directives = Mapping[str, str | None]  # "" is a switch, and None takes one out


def allocation(site: Site, request: Request, minutes: int) -> dict[str, str | None]:
    """The options that sbatch and srun share."""
    kind = f"{request.gpu_type}:" if request.gpu_type else ""
    options = {
        "gres": f"gpu:{kind}{request.gpus}" if request.gpus else None,
        "cpus-per-task": str(request.cpus),
        "mem": memory_text(request.memory_mib),
        "time": time_text(minutes),
        "partition": site.partition_for(request.gpus),
        "account": site.account,
        "qos": site.qos,
    }
    return options | dict(option[2:].partition("=")[::2] for option in site.sbatch_options)


def flags(directives: Directives) -> list[str]:
    return [
        f"--{key}{f'={value}' if value else ''}" for key, value in directives.items() if value is not None
    ]


def template_directives(name: str) -> dict[str, str | None]:
    return dict(re.findall(r"(?m)^#SBATCH --([\w-]+)=?(.*)$", _read(f"{name}.sbatch")))


def fill(name: str, directives: Directives, settings: str) -> str:
    """A script that needs no other file: Slurm keeps its own copy of the script alone."""
    head, _, rest = re.split(r"(?ms)(^#SBATCH.*^# --- end of settings ---\n)", _read(f"{name}.sbatch"))
    head = re.sub(r"(?m)^# By hand.*\n", "", head)
    lines = [f"#SBATCH {_directive(flag)}" for flag in flags(directives)]
    shared = _read("job.sh").split("\n", 2)[2]  # without its two lines for shellcheck
    rest = re.sub(r"(?m)^# shellcheck source=.*\nsource .*\n", lambda _: shared + "\n", rest)
    return head + "\n".join([*lines, "", "# --- settings ---", settings, "# --- end of settings ---", rest])


def assignments(**values: object) -> str:
    return "\n".join(f"{name}={shlex.quote(str(value))}" for name, value in values.items())


def one_line(text: str) -> str:
    """A directive ends at a newline, and squeue's output would too."""
    return "".join(character if character.isprintable() else " " for character in text)


def _directive(flag: str) -> str:
    """sbatch, not bash, reads it: it knows quotes and backslashes, and expands nothing."""
    key, equals, value = one_line(flag).partition("=")
    if re.fullmatch(r"[\w.,:@%/+=-]*", value):
        return key + equals + value
    return key + '="' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def _read(file: str) -> str:
    return (TEMPLATES / file).read_text(encoding="utf-8")
