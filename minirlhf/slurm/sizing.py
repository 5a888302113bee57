"""How much to ask for: what the job needs, within each GPU's fair share of its node."""

import math
from dataclasses import dataclass

from minirlhf.errors import UserError, notice, suggest, warn
from minirlhf.slurm.advice import Request
from minirlhf.slurm.cluster import Survey
from minirlhf.slurm.nodes import Node
from minirlhf.slurm.site import Site
from minirlhf.slurm.units import GIB, count, memory_text, parse_memory, parse_time, time_text


@dataclass(frozen=True)
class Wishes:
    """What the command line fixes. GPUs, CPUs and memory are for each node."""

    gpus: int | None = None
    cpus: int | None = None
    memory: int | None = None
    minutes: int | None = None
    nodes: int = 1


def size_request(site: Site, survey: Survey | None, wishes: Wishes, need: Request) -> Request:
    """`need`, cut to the share. Without a survey, only the site file tells the share."""
    gpus = need.gpus
    nodes = _suitable(survey.nodes, need, wishes.nodes) if survey else []
    cpu_share, memory_share = (share and share * gpus for share in _fair_share(site, nodes))
    cpus = wishes.cpus or min(need.cpus, cpu_share or need.cpus)
    memory = wishes.memory or min(need.memory_mib, memory_share or need.memory_mib)
    if survey and survey.max_memory_per_cpu and memory > cpus * survey.max_memory_per_cpu:
        cpus = math.ceil(memory / survey.max_memory_per_cpu)  # Slurm would add them without a word
        notice(f"The partition gives {survey.max_memory_per_cpu}M a CPU, so the job takes {cpus} CPUs.")
    if cpu_share and cpus > cpu_share:
        warn(f"{cpus} CPUs are over the fair share of {cpu_share}, and may lock other GPUs.")
    if memory_share and memory > memory_share:
        warn(f"{memory_text(memory)} is over the fair share of {memory_share}M, and may lock other GPUs.")
    request = Request(gpus, cpus, memory, need.gpu_type)
    if nodes and not any((node.cpus or cpus) >= cpus and (node.memory or memory) >= memory for node in nodes):
        raise UserError(f"no node is large enough for {request.flags()}. See: minirlhf slurm advise")
    return request


def _suitable(nodes: list[Node], need: Request, wanted: int) -> list[Node]:
    kinds = sorted({kind for node in nodes for kind in node.gpus if kind})
    if need.gpus and need.gpu_type and need.gpu_type not in kinds:
        raise UserError(
            f"gpu_type: the partition has no {need.gpu_type}, only {', '.join(kinds) or 'untyped GPUs'}."
            + suggest(need.gpu_type, kinds)
        )
    suitable = [
        node
        for node in nodes
        if (node.gpus.get(need.gpu_type, 0) if need.gpu_type else sum(node.gpus.values())) >= need.gpus
    ]
    if len(suitable) < wanted:
        raise UserError(
            f"the partition has {count(len(suitable), 'node')} with {count(need.gpus, 'GPU')}, and the job "
            f"needs {wanted}. Change --gpus (for each node), --nodes or --partition."
        )
    return suitable


def _fair_share(site: Site, nodes: list[Node]) -> tuple[int | None, int | None]:
    """For one GPU, on the smallest node that the job may land on."""
    cpus = min(filter(None, (node.share(node.cpus) for node in nodes)), default=None)
    memory = min(filter(None, (node.share(node.memory) for node in nodes)), default=None)
    return site.cpus_per_gpu or cpus, parse_memory(site.memory_per_gpu) if site.memory_per_gpu else memory


def time_limit(site: Site, survey: Survey | None, wishes: Wishes, usual: int) -> int:
    minutes = wishes.minutes or (parse_time(site.time) if site.time else usual)
    most = survey.max_minutes if survey else None
    if most and minutes > most and wishes.minutes:
        raise UserError(
            f"--time {time_text(minutes)} is over the partition's limit of {time_text(most)}, so the job "
            "would never start. Ask for less: training requeues itself until it is done."
        )
    return min(minutes, most or minutes)


def whole_gib(size: float) -> int:
    """Bytes as MiB, with a quarter to spare, rounded up to whole GiB."""
    return GIB * math.ceil(1.25 * size / 2**30)
