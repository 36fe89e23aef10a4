"""Keeps N frontend processes running, and deals connections to them in turn.

The engine's process accepts, so a few long connections still spread evenly, and none waits behind a dead frontend.
"""

import asyncio
import collections
import contextlib
import dataclasses
import logging
import socket
import time
from collections.abc import Callable

from despina.base.errors import Error
from despina.base.gateway import Gateway
from despina.frontends.ports import PortsState
from despina.frontends.remote.member import FrontendProcess

log = logging.getLogger("despina")

# In seconds.
_FIRST_PAUSE, _LONGEST_PAUSE, _STABLE, _RETRY = 0.05, 5.0, 30.0, 0.01


class FrontendPool:
    def __init__(self, gateway: Gateway, spec: Callable[[], PortsState], wires: list[str], size: int) -> None:
        """`spec` is asked again for each frontend."""
        limits = spec().limits
        shared = ("max_pending_requests", "max_pending_bytes", "max_connections")
        self._share = dataclasses.replace(limits, **{name: -(-getattr(limits, name) // size) for name in shared})
        self._gateway = gateway
        self._spec = spec
        self._wires = wires
        self._size = size
        self._most_waiting = limits.max_connections
        self._serving: collections.deque[FrontendProcess] = collections.deque()
        self._waiting: collections.deque[tuple[str, socket.socket]] = collections.deque()
        self._keepers: list[asyncio.Task[None]] = []
        self._discouraged = self._draining = False

    async def start(self) -> None:
        firsts = [asyncio.get_running_loop().create_future() for _ in range(self._size)]
        self._keepers = [asyncio.create_task(self._keep(first)) for first in firsts]
        for fault in await asyncio.gather(*firsts):
            if fault is not None:
                raise fault

    async def _keep(self, first: asyncio.Future[Error | None]) -> None:
        pause = _FIRST_PAUSE
        while not self._draining:
            began = time.monotonic()
            try:
                ending = await self._run(first)
            except (Error, OSError) as error:
                if not first.done():
                    first.set_result(Error(str(error)))
                    return
                ending = str(error)
            pause = _FIRST_PAUSE if time.monotonic() - began > _STABLE else min(pause * 2, _LONGEST_PAUSE)
            log.error("%s; starting another", ending)
            await asyncio.sleep(pause)

    async def _run(self, first: asyncio.Future[Error | None]) -> str:
        member = FrontendProcess(self._gateway)
        try:
            await member.start(dataclasses.replace(self._spec(), limits=self._share), self._wires)
            if self._discouraged:
                member.send("disable_keepalive")
            self._serving.append(member)
            if first.done():
                log.info("frontend process %d has taken over", member.process.pid)
            else:
                first.set_result(None)
            await member.gone.wait()
        finally:
            with contextlib.suppress(ValueError):
                self._serving.remove(member)
            status = await member.stop()
            member.codec.close()
        return f"frontend process {member.process.pid} ended with status {status}, and its connections with it"

    def adopt(self, wire: str, accepted: socket.socket) -> None:
        if len(self._waiting) >= self._most_waiting:
            accepted.close()
            return
        self._waiting.append((wire, accepted))
        if len(self._waiting) == 1:
            self._deal()

    def _deal(self) -> None:
        serving = self._serving
        while self._waiting:
            for _ in range(len(serving)):
                serving.rotate()
                if serving[0].hand_over(*self._waiting[0]):
                    self._waiting.popleft()
                    break
            else:
                asyncio.get_running_loop().call_later(_RETRY, self._deal)
                return

    def disable_keepalive(self) -> None:
        self._discouraged = True
        for member in self._serving:
            member.send("disable_keepalive")

    async def drain(self, timeout: float) -> None:
        self._draining = True
        members = list(self._serving)
        for member in members:
            member.send("drain", timeout)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout + 1):
                for member in members:
                    await member.drained.wait()

    async def close(self) -> None:
        while self._waiting:
            self._waiting.pop()[1].close()
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)
