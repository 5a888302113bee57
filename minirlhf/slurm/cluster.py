"""Slurm's commands. All run in a login shell: a plain ssh session may find an old Slurm, or none."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from minirlhf.errors import UserError, suggest
from minirlhf.launch.remote.ssh import quote_path
from minirlhf.launch.remote.staging import LAUNCH
from minirlhf.slurm.environment import FORGET_SECRETS
from minirlhf.slurm.nodes import Node, fields_of, parse_nodes
from minirlhf.slurm.site import Site
from minirlhf.slurm.units import parse_time

# A user's SQUEUE_STATES, say, would hide jobs.
PLAIN_OUTPUT = 'unset "${!SQUEUE_@}" "${!SACCT_@}" "${!SCANCEL_@}" SLURM_TIME_FORMAT'
_NEEDS_SLURM = (
    "command -v sbatch >/dev/null || { echo 'A login shell there has no sbatch. "
    "Set host in the site file to the login node, or load Slurm in your profile.' >&2; exit 127; }"
)
_BREAK = "--- next answer ---"
_QUEUED = "squeue -h --me -o '%i %k'"


@dataclass(frozen=True)
class Survey:
    nodes: list[Node]  # of the partition
    max_minutes: int | None = None
    max_memory_per_cpu: int | None = None


def ask(site: Site, *scripts: str, purpose: str = "asking Slurm") -> list[str]:
    """The output of each script, over one connection."""
    script = "\n".join([PLAIN_OUTPUT, _NEEDS_SLURM, f"\nprintf '\\n%s\\n' '{_BREAK}'\n".join(scripts)])
    return site.login().run(script, login=True, purpose=purpose).stdout.split(f"\n{_BREAK}\n")


def survey(site: Site, partition: str | None, everywhere: bool = False) -> Survey:
    """The nodes and limits of a partition, or of the default one, or with `everywhere` of them all."""
    listed, described = ask(site, "scontrol -d -o show node || exit", "scontrol -a -o show partition")
    nodes = parse_nodes(listed, f"the answer of scontrol on {site.login()}")
    records = [fields_of(line) for line in described.splitlines() if line.startswith("PartitionName=")]
    known = {record["PartitionName"]: record for record in records}
    default = [name for name, record in known.items() if record.get("Default") == "YES" and not everywhere]
    names = partition.split(",") if partition else default
    for name in names:
        if name not in known:
            raise UserError(f"there is no partition {name!r}, only {', '.join(known)}.{suggest(name, known)}")
    times = [known[name].get("MaxTime", "") for name in names]
    memories = [known[name].get("MaxMemPerCPU", "") for name in names]
    return Survey(
        in_partitions(nodes, names),
        min((parse_time(time, "MaxTime") for time in times if re.match(r"[\d:-]*[1-9]", time)), default=None),
        min((int(size) for size in memories if size.isdecimal() and int(size)), default=None),
    )


def in_partitions(nodes: Sequence[Node], names: Sequence[str]) -> list[Node]:
    return [node for node in nodes if not names or set(names) & set(node.partitions)]


def queued(site: Site) -> dict[str, str]:
    """The ids of the user's waiting and running jobs, by their comment."""
    lines = (line.partition(" ") for line in ask(site, _QUEUED)[0].splitlines())
    return {comment: job_id for job_id, _, comment in lines}


def sbatch(site: Site, folder: str, script: str, flags: Sequence[str], tag: str) -> tuple[str, str]:
    """Saves and submits a script. Returns the job's id, and its cluster where Slurm names one.

    The flags repeat the script's directives, over which a profile's SBATCH_* variables would win.
    """
    steps = [
        f"cd {quote_path(folder)} && mkdir -p {LAUNCH} || exit",  # for the log too, before 23.02
        f"printf %s {shlex.quote(script)} > {LAUNCH}/job.sbatch || exit",
        FORGET_SECRETS,
        f"sbatch --parsable {shlex.join(flags)} {LAUNCH}/job.sbatch",
    ]
    try:
        answer = ask(site, "\n".join(steps), purpose="sbatch")[0]
    except UserError as error:
        # A busy controller may take the job and then fail to say so. Never submit it twice.
        if "timed out" not in str(error) or not (answer := queued(site).get(tag, "")):
            raise
    if not (found := re.findall(r"(?m)^(\d+)(?:;(\S+))?$", answer)):
        raise UserError(f"sbatch printed no job id. Look at squeue before you submit again.\n{answer}")
    return found[-1]
