"""`minirlhf slurm advise`: what is free, where a request starts now, and one that strands no GPU."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from minirlhf.slurm.nodes import Node, stranded
from minirlhf.slurm.units import GIB, count, memory_text


@dataclass(frozen=True)
class Request:
    """What a job asks of each of its nodes."""

    gpus: int
    cpus: int
    memory_mib: int
    gpu_type: str | None = None

    @classmethod
    def usual(cls, gpus: int, gpu_type: str | None) -> "Request":
        """Returns what a job is taken to need where nothing more is known of it."""
        return cls(gpus, 4 * max(gpus, 1), 16 * GIB * max(gpus, 1), gpu_type)

    def flags(self) -> str:
        kind = f" --gpu-type {self.gpu_type}" if self.gpu_type and self.gpus else ""
        return f"--gpus {self.gpus} --cpus {self.cpus} --mem {memory_text(self.memory_mib)}{kind}"


@dataclass(frozen=True)
class Placement:
    node: str
    jobs: int | None  # how many such jobs start now
    stranded_by_one: int = 0  # GPUs that the first of them locks
    stranded_by_all: int = 0
    short_of: str = ""  # what the next one waits for


def place(request: Request, node: Node) -> Placement:
    cpus = -(-request.cpus // node.threads) * node.threads  # Slurm hands out whole cores
    usable = node.free_by_type.get(request.gpu_type, 0) if request.gpu_type else node.free_gpus
    needs = {"GPUs": (usable, request.gpus), "CPUs": (node.free_cpus, cpus)}
    if node.memory or not node.open:  # else Slurm does not hand out memory here
        needs["memory"] = (node.free_memory, request.memory_mib)
    room = {name: None if free is None else free // need for name, (free, need) in needs.items() if need}
    if None in room.values() and 0 not in room.values():
        return Placement(node.name, None)
    jobs = min(fits for fits in room.values() if fits is not None)

    def left(free: int | None, taken: int) -> int | None:
        return None if free is None else free - taken

    def strands(started: int) -> int:
        locked = stranded(
            left(node.free_gpus, started * request.gpus),
            left(node.free_cpus, started * cpus),
            left(node.free_memory, started * request.memory_mib),
        )
        return (locked or 0) if started else 0

    short_of = " and ".join(name for name, fits in room.items() if fits == jobs)
    return Placement(node.name, jobs, strands(min(jobs, 1)), strands(jobs), short_of)


def propose(request: Request, nodes: Sequence[Node]) -> tuple[Request, Placement] | None:
    """The largest request up to this one that starts now and leaves each free GPU an equal part."""
    found = []
    for node in nodes:
        cpus = _portion(request.cpus, node.cpus, node.free_cpus, request, node)
        cpus -= cpus % node.threads if cpus < request.cpus else 0
        memory = _portion(request.memory_mib, node.memory, node.free_memory, request, node)
        memory -= memory % GIB if memory < request.memory_mib else 0
        if cpus and memory:
            smaller = Request(request.gpus, cpus, memory, request.gpu_type)
            if (placement := place(smaller, node)).jobs and not placement.stranded_by_all:
                found.append((smaller, placement))
    # Memory comes first: a job with fewer CPUs is slower, but one with too little memory dies.
    return max(found, key=lambda pair: (pair[0].memory_mib, pair[0].cpus, pair[1].jobs), default=None)


def _portion(wanted: int, total: int | None, free: int | None, request: Request, node: Node) -> int:
    if free is None:
        return wanted
    if not (request.gpus and node.free_gpus):
        return min(wanted, free)
    return min(wanted, request.gpus * (node.share(total) or wanted), free * request.gpus // node.free_gpus)


def as_json(nodes: Sequence[Node], request: Request | None) -> dict[str, Any]:
    result: dict[str, Any] = {"nodes": [*map(_figures, nodes)]}
    if request:
        result["request"] = asdict(request) | {"starts": [asdict(place(request, node)) for node in nodes]}
        proposal = propose(request, nodes)
        result["proposal"] = proposal and asdict(proposal[0]) | {"node": proposal[1].node}
    return result


def _figures(node: Node) -> dict[str, Any]:
    figures = {key: getattr(node, key) for key in ("name", "state", "gpus", "free_gpus", "free_cpus")}
    figures |= {"free_memory_mib": node.free_memory, "locked_gpus": node.locked_gpus}
    return figures | {"cpus_per_gpu": node.share(node.cpus), "memory_mib_per_gpu": node.share(node.memory)}


def table(nodes: Sequence[Node]) -> list[list[str]]:
    def of(free: int | None, total: int | None, unit: str = "") -> str:
        return "/".join("?" if figure is None else f"{figure}{unit}" for figure in (free, total))

    rows = [["node", "GPU type", "free GPUs", "free CPUs", "free memory", "locked", "fair share a GPU", ""]]
    for node in nodes:
        cpus, memory = node.share(node.cpus), node.share(node.memory)
        share = ", ".join(filter(None, [count(cpus, "CPU") if cpus else "", f"{memory}M" if memory else ""]))
        free = [of(node.free_gpus, sum(node.gpus.values())), of(node.free_cpus, node.cpus)]
        free.append(of(node.free_memory, node.memory, "M"))
        locked = "?" if node.locked_gpus is None else count(node.locked_gpus, "GPU")
        rows.append(
            [node.name, ",".join(filter(None, node.gpus)) or "-", *free, locked, share or "-", node.note]
        )
    return rows


def verdict(request: Request, nodes: Sequence[Node]) -> str:
    placements = [place(request, node) for node in nodes]
    total = sum(placement.jobs or 0 for placement in placements)
    lines = [f"{request.flags()}: {_start(total)} now, if nobody is ahead in the queue."]
    for node, placement in zip(nodes, placements):
        if placement.jobs is None:
            lines.append(f"  {node.name}: its record cannot tell")
        elif placement.jobs:
            then = f"the next waits for {placement.short_of}; {_stranding(placement)}"
            lines.append(f"  {node.name}: {_start(placement.jobs)}, and {then}")
        elif node.free_gpus:
            lines.append(f"  {node.name}: it would wait for {placement.short_of}")
    if proposal := propose(request, nodes):
        smaller, placement = proposal
        where = f"{_start(placement.jobs or 0)} now on {placement.node}"
        lines.append(f"Ask for {smaller.flags()}: {where}, and no GPU is stranded.")
    else:
        lines.append(
            f"No request for {count(request.gpus, 'GPU')} is known to start now and strand none. "
            "Keep within the fair share and wait" + (", or ask for fewer GPUs." if request.gpus > 1 else ".")
        )
    return "\n".join(lines)


def _start(jobs: int) -> str:
    return "1 job starts" if jobs == 1 else f"{jobs} jobs start"


def _stranding(placement: Placement) -> str:
    if placement.stranded_by_one:
        return f"one job strands {count(placement.stranded_by_one, 'GPU')}"
    if placement.stranded_by_all:
        return f"together they strand {count(placement.stranded_by_all, 'GPU')}"
    return "no GPU is stranded"
