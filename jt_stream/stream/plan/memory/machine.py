"""The memory that this process can still take, within the limits of its container or batch job."""

from __future__ import annotations

import contextlib
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

MEMBERSHIPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
#: For cgroups v2 and v1, by controller: the files that hold a limit, and the lines of `memory.stat`
#: that count memory which the system cannot reclaim.
VERSIONS = {
    "": (("memory.max", "memory.high"), ("anon", "shmem")),
    "memory": (("memory.limit_in_bytes",), ("total_rss", "total_shmem")),
}


def available_bytes() -> int:
    return min([psutil.virtual_memory().available, *_left_in_groups(), *_addresses_left()])


def _left_in_groups() -> Iterator[int]:
    """Yield the bytes left in our cgroup and in each ancestor, since Slurm limits one of those."""
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        own = Path(name.lstrip("/"))
        for controller in VERSIONS.keys() & controllers.split(","):
            for folder in (own, *own.parents):
                yield from _left_in(GROUPS / controller / folder, *VERSIONS[controller])


def _left_in(group: Path, limits: tuple[str, ...], held: tuple[str, ...]) -> Iterator[int]:
    for name in limits:
        with contextlib.suppress(OSError, ValueError):  # no such group, or no limit
            limit = int((group / name).read_text())
            counts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
            yield limit - sum(int(counts.get(key, 0)) for key in held)


def _addresses_left() -> Iterator[int]:
    """Yield the address space that is left, if Grid Engine or `ulimit -v` limits it."""
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        yield limit - psutil.Process().memory_info().vms
