"""The server from outside: its counters, its processes, and whether what they hold stays flat."""

import collections
import contextlib
import re
import statistics
from pathlib import Path

import aiohttp
import psutil

_COUNTERS = {
    "nv_inference_request_success": ("succeeded", "ended"),
    "nv_inference_request_failure": ("ended",),
    "nv_inference_pending_request_count": ("pending",),
    "despina_worker_restarts_total": ("restarts",),
    "despina_requests_refused_total": ("refused",),
}
_SAMPLE = re.compile(rf"^({'|'.join(_COUNTERS)})\{{(.*)\}} (\S+)$", re.MULTILINE)

TREE = "whole tree"

# Thread pools and allocators grow with the worst moment so far, which is why these are not zero.
ALLOWANCE = {"megabytes": 24, "threads": 4, "descriptors": 2, "processes": 0}


class Watch:
    def __init__(self, server):
        self._server = server
        self._engine = psutil.Process(server.process.pid)
        self.readings = []
        """For each round, what the whole tree and each of its processes held."""

    async def counters(self):
        async with aiohttp.request("GET", f"http://{self._server.metrics}/metrics") as reply:
            page = await reply.text()
        counts = collections.Counter()
        for family, labels, value in _SAMPLE.findall(page):
            model = re.search(r'model="(\w+)"', labels)
            for what in _COUNTERS[family]:
                counts[model[1] if model else "server", what] += int(float(value))
        return counts

    def _children(self):
        for process in sorted(self._engine.children(recursive=True), key=psutil.Process.create_time):
            with contextlib.suppress(psutil.NoSuchProcess):
                if words := process.cmdline():
                    yield "frontend" if "despina.builtin.frontend_processes.child" in words else words[-1], process

    def workers(self, model):
        return {name: process for name, process in self._children() if re.fullmatch(rf"{model}(_\d+)+", name)}

    def frontends(self):
        """The oldest first."""
        return [process for name, process in self._children() if name == "frontend"]

    def connected(self):
        return any(process.net_connections("tcp") for process in self.frontends())

    def read(self):
        reading = {TREE: collections.Counter()}
        for name, process in (("engine", self._engine), *self._children()):
            # The pages of mapped files come and go with the machine's other work.
            sizes = re.findall(r"Rss(?:Anon|Shmem):\s+(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
            held = {"megabytes": sum(map(int, sizes)) / 1024, "threads": process.num_threads()}
            reading[f"{name} {process.pid}"] = held = held | {"descriptors": process.num_fds(), "processes": 1}
            reading[TREE].update(held)
        self.readings.append(reading)
        return reading

    def trends(self):
        """The early and the late level of the tree, and of each process that lived throughout.

        The first third of the rounds is warm-up. The levels are the medians of the two halves of the rest.
        """
        warm = self.readings[len(self.readings) // 3 :]
        halves = warm[: len(warm) // 2], warm[len(warm) // 2 :]
        return {
            name: {
                what: [statistics.median(reading[name][what] for reading in half) for half in halves]
                for what in ALLOWANCE
            }
            for name in warm[0]
            if name in warm[-1]
        }

    def growth(self):
        for name, levels in self.trends().items():
            for what, (early, late) in levels.items():
                if late - early > ALLOWANCE[what] * (2 if name == TREE else 1):
                    yield what, f"{name} went from {early:.0f} to {late:.0f} {what}"
