"""Keeps a server's processes off the core while another is measured, and ends them."""

import contextlib
import ipaddress
import os
from collections.abc import Collection, Iterator

import psutil

from benchmarks.method import BenchmarkError


class Family:
    """A process with its descendants. It remembers those that it has seen, which may outlive their parent."""

    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)
        self._seen = {self._root}

    def members(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._seen.update(self._root.children(recursive=True))
        return [process for process in self._seen if process.is_running()]

    def run_all_but(self, pids: Collection[int] = ()) -> None:
        for process in self.members():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend() if process.pid in pids else process.resume()

    def suspend(self) -> None:
        self.run_all_but([process.pid for process in self.members()])

    @contextlib.contextmanager
    def awake(self, but: Collection[int] = ()) -> Iterator[None]:
        self.run_all_but(but)
        try:
            yield
        finally:
            self.suspend()

    def check(self, *cores: int) -> None:
        """Every thread is on the server's cores, and every TCP socket on loopback."""
        for process in self.members():
            with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
                if any(os.sched_getaffinity(thread.id) - set(cores) for thread in process.threads()):
                    raise BenchmarkError(f"{process.name()} left core {' and '.join(map(str, cores))}")
                for connection in process.net_connections("tcp"):
                    if not ipaddress.ip_address(connection.laddr[0].removeprefix("::ffff:")).is_loopback:
                        raise BenchmarkError(f"{process.name()} has a socket on {connection.laddr[0]}")

    def end(self) -> None:
        members = self.members()
        try:
            for process in members:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.terminate()
                    process.resume()
            psutil.wait_procs(members, 2)
        finally:
            for process in members:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
