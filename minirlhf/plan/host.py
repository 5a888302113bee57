"""The memory that this machine has free, and that this process holds."""

import os
from pathlib import Path

from minirlhf.plan.memory import MIB


def free_host_memory(root: Path = Path("/")) -> int:
    """What the system can still give this process, within every cgroup above it (Slurm, containers)."""
    if not (root / "proc/meminfo").exists():
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4
    free = 1024 * _figures(root / "proc/meminfo")["MemAvailable:"]
    cgroups = root / "proc/self/cgroup"
    for line in cgroups.read_text().splitlines() if cgroups.exists() else []:
        _, controllers, place = line.split(":", 2)
        if not controllers:
            mount, limit, used, cache = "sys/fs/cgroup", "memory.max", "memory.current", "file"
        elif "memory" in controllers.split(","):  # cgroup v1
            mount, limit = "sys/fs/cgroup/memory", "memory.limit_in_bytes"
            used, cache = "memory.usage_in_bytes", "total_cache"
        else:
            continue
        inner = Path(place.lstrip("/"))
        for folder in (root / mount / part for part in (inner, *inner.parents)):
            if (folder / limit).exists() and (text := (folder / limit).read_text().strip()) != "max":
                held = int((folder / used).read_text()) - _figures(folder / "memory.stat").get(cache, 0)
                free = min(free, int(text) - held)  # cached files give way
    return free


def resident_memory(figure: str = "VmRSS:") -> int:
    """Now, or with "VmHWM:" at its peak. A guess where there is no /proc."""
    status = Path("/proc/self/status")
    return 1024 * _figures(status).get(figure, 0) if status.exists() else 400 * MIB


def _figures(path: Path) -> dict[str, int]:
    lines = (line.split() for line in path.read_text().splitlines())
    return {words[0]: int(words[1]) for words in lines if words[1:] and words[1].isdigit()}
