"""How many threads can really run at once. Most runtimes count the whole machine's cores, even in a container."""

import os
from pathlib import Path

from despina.base.cgroups import cpu_limits, read

SHARE = "_DESPINA_CORES"
"""The variable that `allot_cores` sets. Worker processes inherit it."""


def allot_cores(count: int) -> None:
    """Lower `usable_cores` here and in workers, under a scheduler such as Ray that does not enforce its shares."""
    os.environ[SHARE] = str(count)


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores that this process may run on, or its cgroup's CPU limit or its share if that is lower."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = {read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus}
    share = os.environ.get(SHARE, "")
    return min([len(cores), *cpu_limits(root), *([max(int(share), 1)] if share.isdecimal() else [])])
