"""Reads `scontrol show node`, in its long or one-line form. It parses text, as 22.05 has no --json.

Wherever the record cannot tell, a figure is None rather than a guess.
"""

import re
from collections import Counter
from dataclasses import dataclass

from minirlhf.errors import UserError
from minirlhf.slurm.units import GIB

_IN_SERVICE = {"IDLE", "MIXED", "ALLOCATED", "COMPLETING"}
_CLOSED = {
    *("DRAIN", "FAIL", "MAINT", "MAINTENANCE", "RESERVED", "NOT_RESPONDING", "INVALID_REG"),
    *("REBOOT_ISSUED", "POWERING_DOWN", "BLOCKED", "PLANNED"),
}
# Older versions write a flag as one character after the state.
_SUFFIXES = {
    "*": "NOT_RESPONDING",
    "~": "POWERED_DOWN",
    "%": "POWERING_DOWN",
    "$": "MAINTENANCE",
    "@": "REBOOT_REQUESTED",
    "^": "REBOOT_ISSUED",
    "-": "PLANNED",
}
_CAUTIONS = {"REBOOT_REQUESTED": "a reboot is pending", "POWERED_DOWN": "boots on demand"}


@dataclass(frozen=True)
class Node:
    name: str
    state: str
    partitions: list[str]
    open: bool  # takes new jobs; all that is free on a closed node is 0
    note: str
    gpus: dict[str, int]  # by type; "" has none
    cpus: int | None
    memory: int | None  # MiB
    threads: int  # of a core
    free_gpus: int | None
    free_by_type: dict[str, int | None]
    free_cpus: int | None
    free_memory: int | None

    @property
    def locked_gpus(self) -> int | None:
        return stranded(self.free_gpus, self.free_cpus, self.free_memory)

    def share(self, total: int | None) -> int | None:
        """The part of the node's CPUs or memory that goes with each GPU."""
        return total // sum(self.gpus.values()) if total and self.gpus else None


def stranded(gpus: int | None, cpus: int | None, memory: int | None) -> int | None:
    """Free GPUs that no job can get. Less than a GiB starts no program that uses one."""
    if gpus == 0 or cpus == 0 or (memory is not None and memory < GIB):
        return gpus
    return None if gpus is None or cpus is None else 0


def parse_nodes(text: str, where: str) -> list[Node]:
    records = re.split(r"(?m)^[ \t]*(?=NodeName=\S)", text.replace("\N{NO-BREAK SPACE}", " "))[1:]
    if not records:
        raise UserError(f"{where} holds no NodeName= record. Save the whole of: scontrol -d show node")
    return [_node(record) for record in records]


def fields_of(record: str) -> dict[str, str]:
    """Free text, which may hold anything, follows all the fields that are read."""
    head = re.split(r"\s(?:Reason|Comment|Extra)=", record)[0]
    return dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", head)))


def _node(record: str) -> Node:
    fields = fields_of(record)

    def number(key: str) -> int | None:
        return int(fields[key]) if re.fullmatch(r"[0-9]{1,15}", fields.get(key, "")) else None

    state = fields.get("State", "")
    base, *flags = re.findall(r"[A-Z_]+", state) or [""]
    flags += [flag for suffix, flag in _SUFFIXES.items() if suffix in state]
    closed = bool(state) and (base not in _IN_SERVICE or not _CLOSED.isdisjoint(flags))
    notes = [text for flag, text in _CAUTIONS.items() if flag in flags]
    if closed:
        reason = re.search(r"\sReason=(.*?)(?: \[| Comment=|$)", record, re.MULTILINE)
        notes = [f"takes no jobs: {state}" + (f" ({reason[1].strip()})" if reason else "")]

    cpus = number("CPUTot") if number("CPUEfctv") is None else number("CPUEfctv")
    real = number("RealMemory")
    memory = real - (number("MemSpecLimit") or 0) if real and real > 1 else None  # 1 means unset
    gpus = _gpus(fields.get("Gres", "")) or _tracked_gpus(fields.get("CfgTRES", ""))
    used = _used_gpus(fields, idle=number("CPUAlloc") == 0) if gpus else {}

    def free(total: int | None, taken: int | None) -> int | None:
        if closed:
            return 0
        return None if total is None or taken is None or not state else max(0, total - taken)

    def used_of(kind: str) -> int | None:
        if used is None or len(gpus) == 1:
            return None if used is None else sum(used.values())
        return None if used.get("") and "" not in gpus else used.get(kind, 0)

    total = sum(gpus.values()) if gpus or "Gres" in fields else None
    free_gpus = free(total, None if used is None else sum(used.values()))
    if free_gpus is None and gpus:
        notes.append("the record does not show GPU use: try scontrol -d")
    return Node(
        name=fields["NodeName"],
        state=state,
        partitions=fields.get("Partitions", "").split(","),
        open=not closed,
        note="; ".join(notes),
        gpus=gpus,
        cpus=cpus,
        memory=memory,
        threads=number("ThreadsPerCore") or 1,
        free_gpus=free_gpus,
        free_by_type={
            kind: 0 if free_gpus == 0 else free(have, used_of(kind)) for kind, have in gpus.items()
        },
        free_cpus=free(cpus, number("CPUAlloc")),
        free_memory=free(memory, number("AllocMem")),
    )


def _gpus(gres: str) -> dict[str, int]:
    """Counts by type, of such as `gpu:a100:2(IDX:0,2),gpu:(null):1,ssd:3576`."""
    found: Counter[str] = Counter()
    for item in re.sub(r"\(.*?\)", "", gres).split(","):
        name, *rest = (part for part in item.split(":") if part != "no_consume")
        if name == "gpu":
            number = int(rest.pop()) if rest and re.fullmatch(r"[0-9]{1,9}", rest[-1]) else 1
            found[rest[0] if rest else ""] += number
    return dict(+found)


def _tracked_gpus(tres: str) -> dict[str, int]:
    """Of such as `gres/gpu=3,gres/gpu:a100=2`, where the entry without a type includes the others."""
    found = {kind: int(number) for kind, number in re.findall(r"gres/gpu(?::([^=,]+))?=([0-9]{1,9})", tres)}
    untyped = found.pop("", 0) - sum(found.values())
    return found | ({"": untyped} if untyped > 0 else {})


def _used_gpus(fields: dict[str, str], idle: bool) -> dict[str, int] | None:
    if re.search(r"(^|,)gpu:", fields.get("GresUsed", "")):
        return _gpus(fields["GresUsed"])
    used = _tracked_gpus(fields.get("AllocTRES", ""))
    is_tracked = "AllocTRES" in fields and _tracked_gpus(fields.get("CfgTRES", ""))
    return used if used or is_tracked or idle else None
