"""Readings of the machine's CPUs and memory. They can block, so they are taken off the event loop."""

import time

from despina.plugins.metrics import Family

Reading = tuple[Family, str, float]

_UTILIZATION = Family("nv_cpu_utilization", "gauge", "Share of the machine's CPU time that was used, from 0 to 1")
_TOTAL = Family("nv_cpu_memory_total_bytes", "gauge", "The machine's memory in all, in bytes")
_USED = Family("nv_cpu_memory_used_bytes", "gauge", "The machine's memory in use, in bytes")
_PINNED = [
    Family(f"nv_pinned_memory_pool_{part}_bytes", "gauge", "Always 0, as the server keeps no pool of pinned memory")
    for part in ("total", "used")
]

_FIRST_SAMPLE = 0.05  # Seconds.


class Machine:
    """Owns the last CPU times, since utilization is the difference between two readings. The `Exporter` calls it."""

    def __init__(self, cpu: bool) -> None:
        self._cpu = cpu
        self._before: tuple[float, float] | None = None
        self._utilization = 0.0

    def read(self) -> list[Reading]:
        readings: list[Reading] = [(family, "", 0) for family in _PINNED]
        return readings + self._read_cpu() if self._cpu else readings

    def _read_cpu(self) -> list[Reading]:
        import psutil

        if self._before is None:
            self._before = _cpu_seconds()
            time.sleep(_FIRST_SAMPLE)
        busy, idle = now = _cpu_seconds()
        busy, idle = max(busy - self._before[0], 0), max(idle - self._before[1], 0)
        if busy + idle:
            self._before, self._utilization = now, busy / (busy + idle)
        memory = psutil.virtual_memory()
        used = memory.total - memory.available
        return [(_UTILIZATION, "", self._utilization), (_TOTAL, "", memory.total), (_USED, "", used)]


def _cpu_seconds() -> tuple[float, float]:
    """Busy and idle. psutil's own percentage keeps its state by thread, and readings come from a pool of them."""
    import psutil

    times = psutil.cpu_times()._asdict()
    idle = times["idle"] + times.get("iowait", 0)
    # Linux counts a guest's time as user time too.
    return sum(times.values()) - times.get("guest", 0) - times.get("guest_nice", 0) - idle, idle
