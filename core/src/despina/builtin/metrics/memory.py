"""Each version's memory. The system knows only that of a process, so versions that share one get estimates."""

import asyncio
import collections
import contextlib
import math
import weakref
from collections.abc import Collection, Mapping
from pathlib import Path
from time import monotonic

from despina.plugins.engine import Load, LoadObserver, ModelVersion
from despina.plugins.metrics import Family, Page, label_text

_MEMORY = Family("despina_model_memory_bytes", "gauge", "Host memory of a version, by how it was found")


class ModelMemory:
    """Notes the size of each version's files as it loads, and reads its workers' memory at a scrape."""

    def __init__(self) -> None:
        self._files: weakref.WeakKeyDictionary[ModelVersion, int] = weakref.WeakKeyDictionary()
        self._found: weakref.WeakKeyDictionary[ModelVersion, tuple[str, int]] = weakref.WeakKeyDictionary()
        """Each version's basis and bytes."""
        self._resident: dict[int, int] = {}
        """By a worker's process id."""
        self._read_at = -math.inf

    def observe(self, load: Load) -> LoadObserver | None:
        return None if load.snapshot.steps else _FileSizes(load, self._files)

    async def measure(self, models: Collection[ModelVersion], max_age: float) -> None:
        files = {model: self._files[model] for model in models if model in self._files}
        own = {model: model.worker_pids() for model in files}
        shared = {model: model.worker_pids(shared=True) for model in files}
        pids = {pid for each in (*own.values(), *shared.values()) for pid in each}
        if pids and (pids - self._resident.keys() or monotonic() - self._read_at >= max_age):
            self._resident = await asyncio.to_thread(lambda: {pid: _resident(pid) for pid in pids})
            self._read_at = monotonic()
        files_in_worker: collections.Counter[int] = collections.Counter()
        for model, size in files.items():
            for pid in shared[model]:
                files_in_worker[pid] += size
        for model, size in files.items():
            if own[model]:
                self._found[model] = "workers", sum(self._resident[pid] for pid in own[model])
            elif shared[model]:
                parts = (self._resident[pid] * size // files_in_worker[pid] for pid in shared[model])
                self._found[model] = "shared_worker", sum(parts)
            else:
                self._found[model] = "files", size

    def write(self, page: Page, model: ModelVersion) -> None:
        if (found := self._found.get(model)) is not None:
            page.sample(_MEMORY, label_text({**model.metric_labels, "basis": found[0]}), found[1])


class _FileSizes(LoadObserver):
    def __init__(self, load: Load, sizes: weakref.WeakKeyDictionary[ModelVersion, int]) -> None:
        self._files = load.snapshot.files
        self._sizes = sizes

    async def after_build(self, built: Mapping[int, ModelVersion]) -> None:
        for number, model in built.items():
            self._sizes[model] = max(sum(max(size, 0) for _, size, _ in self._files[number]), 1)


def _resident(pid: int) -> int:
    """Of a process and, on Linux, its descendants. Unlike counting its private pages, this takes no time."""
    import psutil

    total = 0
    with contextlib.suppress(psutil.Error):
        total = psutil.Process(pid).memory_info().rss
    # psutil would look at every process of the machine to find them.
    with contextlib.suppress(OSError):
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            with contextlib.suppress(OSError):  # That thread has ended.
                total += sum(_resident(int(child)) for child in listing.read_text().split())
    return total
