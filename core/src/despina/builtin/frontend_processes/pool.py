"""Keeps N frontend processes running, and deals connections to them in turn.

The engine's process accepts, so a few long connections still spread evenly, and none waits behind a dead frontend.
"""

import asyncio
import collections
import contextlib
import dataclasses
import logging
import socket
from collections.abc import Callable

from despina.builtin.frontend_processes.process import FrontendProcess
from despina.plugins.errors import Error
from despina.plugins.frontends import FrontendPool, PortsState
from despina.plugins.gateway import Gateway
from despina.plugins.ipc import Supervisor
from despina.plugins.tasks import Tasks

log = logging.getLogger("despina")


class ProcessPool(FrontendPool):
    """Owns the frontend processes, and the connections that none has taken yet. The `FrontendManager` calls it."""

    def __init__(self, gateway: Gateway, snapshot: Callable[[], PortsState], port_names: list[str], size: int) -> None:
        """`snapshot` is asked again for each frontend."""
        limits = snapshot().limits
        shared = ("max_pending_requests", "max_pending_bytes", "max_connections")
        self._share = dataclasses.replace(limits, **{name: -(-getattr(limits, name) // size) for name in shared})
        self._gateway = gateway
        self._snapshot = snapshot
        self._port_names = port_names
        self._size = size
        self._most_waiting = limits.max_connections
        self._serving: collections.deque[FrontendProcess] = collections.deque()
        self._waiting: collections.deque[tuple[str, socket.socket]] = collections.deque()
        self._supervisors = [self._new_supervisor() for _ in range(size)]
        self._watching = Tasks()
        self._keepalive = True
        self._stopping = False

    def _new_supervisor(self) -> Supervisor:
        async def restart() -> None:
            frontend = await self._start_frontend(supervisor)
            log.info("frontend process %d has taken over", frontend.process.pid)

        supervisor = Supervisor(restart, lambda reason: log.error("%s; starting another", reason))
        return supervisor

    async def start(self) -> None:
        for outcome in await asyncio.gather(*map(self._start_frontend, self._supervisors), return_exceptions=True):
            if isinstance(outcome, OSError):
                raise Error(f"a frontend process failed to start: {outcome}")
            if isinstance(outcome, BaseException):
                raise outcome

    async def _start_frontend(self, supervisor: Supervisor) -> FrontendProcess:
        frontend = FrontendProcess(self._gateway, self._deal)
        try:
            state = dataclasses.replace(self._snapshot(), limits=self._share)
            self.pages = await frontend.start(state, self._port_names)
        except BaseException:
            self._watching.spawn(frontend.stop())
            raise
        if not self._keepalive:
            frontend.channel.send("disable_keepalive")
        supervisor.started()
        self._serving.append(frontend)
        self._watching.spawn(self._watch(frontend, supervisor))
        self._deal()
        return frontend

    async def _watch(self, frontend: FrontendProcess, supervisor: Supervisor) -> None:
        await frontend.gone.wait()
        self._serving.remove(frontend)
        status = await frontend.stop()
        if not self._stopping:
            pid = frontend.process.pid
            supervisor.died(f"frontend process {pid} ended with status {status}, and its connections with it")

    def adopt(self, port: str, accepted: socket.socket) -> None:
        if len(self._waiting) >= self._most_waiting:
            accepted.close()
        else:
            self._waiting.append((port, accepted))
        self._deal()

    def _deal(self) -> None:
        """What is left waits until a process has room again, or a new one has started."""
        while self._waiting and self._hand_over(*self._waiting[0]):
            self._waiting.popleft()

    def _hand_over(self, port: str, accepted: socket.socket) -> bool:
        for _ in range(len(self._serving)):
            self._serving.rotate()
            if self._serving[0].hand_over(port, accepted):
                return True
        return False

    def disable_keepalive(self) -> None:
        self._keepalive = False
        for frontend in self._serving:
            frontend.channel.send("disable_keepalive")

    async def drain(self, timeout: float) -> None:
        self._stop_restarting()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout + 1):
                await asyncio.gather(*(frontend.drain(timeout) for frontend in self._serving))

    async def close(self) -> None:
        self._stop_restarting()
        while self._waiting:
            self._waiting.pop()[1].close()
        await asyncio.gather(*(frontend.stop() for frontend in self._serving))
        await asyncio.gather(*(supervisor.wait_stopped() for supervisor in self._supervisors))
        await self._watching.wait()

    def _stop_restarting(self) -> None:
        self._stopping = True
        for supervisor in self._supervisors:
            supervisor.stop()
