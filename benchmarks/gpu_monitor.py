"""Watches a GPU through NVML while it is measured."""

import contextlib
import statistics
import threading
import time
from collections.abc import Callable, Iterator

_PERIOD = 0.05


class Monitor:
    """Keeps each reading that the GPU can give. Without a GPU it has none."""

    def __init__(self, uuid: str | None) -> None:
        self._sources: dict[str, Callable[[], float]] = {}
        self.readings: dict[str, list[float]] = {"utilization": [], "sent": []}
        """The percentage of time in which a kernel ran, and the KB a second that the GPU sent over PCIe."""
        if uuid is not None:
            import pynvml

            device = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            self._unsupported: type[Exception] = pynvml.NVMLError
            self._sources = {
                "utilization": lambda: pynvml.nvmlDeviceGetUtilizationRates(device).gpu,
                "sent": lambda: pynvml.nvmlDeviceGetPcieThroughput(device, pynvml.NVML_PCIE_UTIL_TX_BYTES),
            }

    def mean(self, name: str) -> float | None:
        return statistics.fmean(self.readings[name]) if self.readings[name] else None

    @contextlib.contextmanager
    def watching(self, seconds: float) -> Iterator[None]:
        """For a measurement of this length. Its first half is left out, since NVML averages over the recent past."""
        ended, deadline = threading.Event(), time.monotonic() + seconds

        def watch() -> None:
            pause = seconds / 2
            while not ended.wait(pause) and time.monotonic() < deadline:
                pause = _PERIOD
                for name, read in self._sources.items():
                    with contextlib.suppress(self._unsupported):
                        self.readings[name].append(read())

        (thread := threading.Thread(target=watch)).start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
