"""The host's memory, as far as this job may use it: a container or SLURM allows less than the machine has."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class HostMemory(NamedTuple):
    total: int
    available: int


def host_memory(groups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> HostMemory:
    machine = psutil.virtual_memory()
    total, available = machine.total, machine.available
    own = Path(membership.read_text().rpartition("0::/")[2].strip() if membership.exists() else "")
    for group in (groups / each for each in (own, *own.parents)):
        with suppress(OSError, ValueError):  # no such group, or no limit on it
            limit = int((group / "memory.max").read_text())
            used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())["anon"]
            total, available = min(total, limit), min(available, limit - int(used))
    return HostMemory(total, available)
