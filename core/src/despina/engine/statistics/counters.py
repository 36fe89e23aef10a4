"""A model version's counters. They outlast a reload, and are formatted only when someone asks."""

import collections
import time
from typing import Any

from despina.engine.statistics.distribution import BACKLOG, Distribution, Window
from despina.hosting.runner import Times

FAILURE_REASONS = ("REJECTED", "CANCELED", "BACKEND", "OTHER")
PHASES = ("compute_input", "compute_infer", "compute_output")

BOUNDS = (*(step * 10**power for power in range(4, 10) for step in (10, 25, 50)), 10**11)
"""The buckets of the latency and queue-time histograms, from 100 µs to 100 s."""


class Statistics:
    """One version's counters, which `ModelVersion` adds to. Durations are nanoseconds, summed over requests."""

    def __init__(self) -> None:
        self.latency = Distribution(BOUNDS)
        """Of the requests that succeeded."""
        self.queue = Distribution(BOUNDS)
        self.first_response: Distribution | None = None
        self.summaries: dict[str, Distribution] = {}
        """Empty until `keep_summaries`."""
        self.failures = dict.fromkeys(FAILURE_REASONS, 0)
        self.failure_time = 0
        self.executed = self.rows = 0
        self.compute_times = [0, 0, 0]
        self.cache_hits = self.cache_hit_time = self.cache_misses = self.cache_miss_time = 0
        self.restarts = self.hangs = 0
        self.cuts: collections.Counter[str] = collections.Counter()
        self.crossings: collections.Counter[str] = collections.Counter()
        """Device tensors to and from its workers, by their route."""
        self.early_steps = 0
        """Its requests that an ensemble submitted while a GPU was still computing their inputs."""
        self.last = 0
        self._by_size: dict[int, list[int]] = {}

    def keep_summaries(self) -> None:
        if not self.summaries:
            others = {name: Distribution() for name in (*PHASES, "cache_hit", "cache_miss")}
            self.summaries = {"request": self.latency, "queue": self.queue, **others}
            for distribution in self.summaries.values():
                distribution.window = Window()

    def batch(self, waits: list[int], rows: int, size: int, times: Times) -> None:
        """Count one execution of `size` rows. The requests that did not fail had `rows` rows and queued for `waits`."""
        requests = len(waits)
        self.executed += requests
        self.rows += rows
        queued = self.queue.fresh
        queued.fromlist(waits)
        if len(queued) > BACKLOG:
            self.queue.fold()
        before, during, after = times
        totals = self._by_size.get(size) or self._by_size.setdefault(size, [0, 0, 0, 0])
        totals[0] += before
        totals[1] += during
        totals[2] += after
        totals[3] += 1
        totals = self.compute_times
        totals[0] += before * requests
        totals[1] += during * requests
        totals[2] += after * requests
        if self.summaries:
            for phase, duration in zip(PHASES, times, strict=True):
                self.summaries[phase].add(duration, requests)

    def looked_up(self, hit: bool, duration: int) -> None:
        """Count a look into the response cache."""
        if hit:
            self.cache_hits += 1
            self.cache_hit_time += duration
            self.queue.add(0)  # perf_analyzer expects a queue time of every request that succeeded.
        else:
            self.cache_misses += 1
            self.cache_miss_time += duration
        if self.summaries:
            self.summaries["cache_hit" if hit else "cache_miss"].add(duration)

    @property
    def successes(self) -> int:
        return self.latency.count

    @property
    def executions(self) -> int:
        return sum(totals[3] for totals in self._by_size.values())

    def batch_sizes(self) -> dict[int, int]:
        """How many executions had each number of rows."""
        return {size: totals[3] for size, totals in self._by_size.items()}

    def report(self) -> dict[str, Any]:
        def duration(count: int, total: int) -> dict[str, int]:
            return {"count": count, "ns": total}

        return {
            "last_inference": self.last and (time.time_ns() - time.monotonic_ns() + self.last) // 1_000_000,
            "inference_count": self.rows,
            "execution_count": self.executions,
            "inference_stats": {
                "success": duration(self.latency.count, self.latency.total),
                "fail": duration(sum(self.failures.values()), self.failure_time),
                "queue": duration(self.queue.count, self.queue.total),
                **{phase: duration(self.executed, self.compute_times[i]) for i, phase in enumerate(PHASES)},
                "cache_hit": duration(self.cache_hits, self.cache_hit_time),
                "cache_miss": duration(self.cache_misses, self.cache_miss_time),
            },
            "response_stats": {},
            "batch_stats": [
                {"batch_size": size, **{phase: duration(totals[3], totals[i]) for i, phase in enumerate(PHASES)}}
                for size, totals in sorted(self._by_size.items())
            ],
            "memory_usage": [],
        }
