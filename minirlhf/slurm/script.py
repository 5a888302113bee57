"""A job's batch script: its directives, its settings, and the job.sh that the templates in slurm/ share."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from minirlhf.slurm.advice import Request
from minirlhf.slurm.site import Site
from minirlhf.slurm.units import memory_text, time_text

TEMPLATES = Path(__file__).parent / "templates"


def flags(site: Site, request: Request, minutes: int, others: Mapping[str, str | None]) -> list[str]:
    """Returns the options of sbatch or srun. Among the `others`, "" is a switch and None is left out."""
    kind = f"{request.gpu_type}:" if request.gpu_type else ""
    options = {
        **others,
        "gres": f"gpu:{kind}{request.gpus}" if request.gpus else None,
        "cpus-per-task": str(request.cpus),
        "mem": memory_text(request.memory_mib),
        "time": time_text(minutes),
        "partition": site.partition_for(request.gpus),
        "account": site.account,
        "qos": site.qos,
    }
    options |= dict(option[2:].partition("=")[::2] for option in site.sbatch_options)
    return [f"--{key}{f'={value}' if value else ''}" for key, value in options.items() if value is not None]


def batch_script(flags: Sequence[str], settings: Sequence[str], stage: str) -> str:
    """Returns a script that needs no other file: Slurm keeps its own copy of the script alone."""
    shared = (TEMPLATES / "job.sh").read_text(encoding="utf-8").split("\n", 2)[2]  # less shellcheck's lines
    head = ["#!/bin/bash -l", *(f"#SBATCH {_directive(flag)}" for flag in flags), ""]
    return "\n".join(
        [
            *head,
            "# --- settings ---",
            *settings,
            "# --- end of settings ---\n",
            shared,
            f"run_stage {stage}\n",
        ]
    )


def one_line(text: str) -> str:
    """A directive ends at a newline, and squeue's output would too."""
    return "".join(character if character.isprintable() else " " for character in text)


def _directive(flag: str) -> str:
    """sbatch, not bash, reads it: it knows quotes and backslashes, and expands nothing."""
    key, equals, value = one_line(flag).partition("=")
    if re.fullmatch(r"[\w.,:@%/+=-]*", value):
        return key + equals + value
    return key + '="' + re.sub(r'(["\\])', r"\\\1", value) + '"'
