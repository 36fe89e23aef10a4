"""The limits of Linux's control groups, version 1 or 2. Elsewhere there are none. `root` is `/` outside tests."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_MOUNT = "sys/fs/cgroup"


def cpu_limits(root: Path) -> Iterator[int]:
    """In cores, rounded up."""
    for group in _groups(root, "cpu"):
        # No limit reads "max" in version 2 and -1 in version 1.
        limit = read(root / _MOUNT / group / "cpu.max").split() or [
            read(root / _MOUNT / "cpu" / group / f"cpu.cfs_{part}_us") for part in ("quota", "period")
        ]
        if len(limit) == 2 and all(number.isdecimal() and int(number) for number in limit):
            yield math.ceil(int(limit[0]) / int(limit[1]))


def memory_limits(root: Path) -> Iterator[int]:
    """In bytes."""
    mount = root / _MOUNT
    for group in _groups(root, "memory"):
        limit = read(mount / group / "memory.max") or read(mount / "memory" / group / "memory.limit_in_bytes")
        if limit.isdecimal():
            yield int(limit)


def usable_memory(root: Path = Path("/")) -> int:
    """The machine's memory in bytes, or the lowest limit of this process's control groups if that is less."""
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *memory_limits(root)])


def _groups(root: Path, controller: str) -> set[PurePosixPath]:
    """This process's group and those above it. In a container, only the top one may be mounted."""
    groups = {PurePosixPath()}
    for line in read(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(path.lstrip("/"))
            groups.update((group, *group.parents))
    return groups


def read(path: Path) -> str:
    """One of the kernel's files, or nothing if it is not there."""
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""
