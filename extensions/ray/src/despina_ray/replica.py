"""One replica of a unit: a `despina.Server` with no port, which Ray Serve starts, calls and stops."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator, Coroutine, Mapping, Sequence
from typing import Any, TypeVar

import ray
from ray import serve

from despina.plugins import hookimpl
from despina.plugins.engine import Engine
from despina.plugins.errors import Code, Error, Unsupported
from despina.plugins.gateway import ControlCall
from despina_ray.channel import Frame, Packed, ReplicaEnd, answer_once
from despina_ray.flags import FRONTEND_HOOKS
from despina_ray.hosting import start_server

T = TypeVar("T")

FAULT_MARK = "Despina could not start: "
"""Serve reports a failed start as a traceback. What follows this in it is the cause."""

_tunnels: dict[str, tuple[asyncio.AbstractEventLoop, ReplicaEnd]] = {}
"""This process's open tunnels by name, each with its engine's loop."""


def pass_frames(actor: object, tunnel: str, frames: list[Frame]) -> None:
    """The frontend runs this in a tunnel's actor. A Serve call could go to any replica, and to none that is leaving."""
    if (found := _tunnels.get(tunnel)) is not None:
        loop, end = found
        loop.call_soon_threadsafe(end.receive, frames)


class ReplicaPlugin:
    """Gives a `Replica` its server's engine, and the event loop on which to use it."""

    engine: Engine
    loop: asyncio.AbstractEventLoop

    @hookimpl
    def despina_configure(self, engine: Engine) -> None:
        self.engine, self.loop = engine, asyncio.get_running_loop()

    @hookimpl
    def despina_started(self) -> None:
        # The frontend has no engine, so it would go without such a hook, which may be an authenticator.
        for hook in FRONTEND_HOOKS:
            for plugin, holder in self.engine.plugins.implementers(hook):
                if holder is not plugin.implementation:
                    raise Unsupported(
                        f"{plugin} has the hook {hook} on the object that despina_configure returns, which the "
                        "frontend of a Ray cluster never gets; put that hook on the plugin itself"
                    )


class Replica:
    """Owns one actor's server. Serve calls it on the actor's loop, and it passes the work to the engine's."""

    def __init__(self, paths: Sequence[str], models: Sequence[str], options: Mapping[str, Any]) -> None:
        plugin = ReplicaPlugin()
        try:
            self._server = start_server(paths, models, {**options, "plugins": [plugin]})
        except Error as error:
            raise RuntimeError(FAULT_MARK + error.message) from None
        self._engine, self._loop = plugin.engine, plugin.loop
        self._name = serve.get_replica_context().replica_id.unique_id

    async def _on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    async def infer(self, packed: Packed) -> Packed:
        """Run a request that has one response and is part of no sequence."""
        return await self._on_loop(answer_once(self._engine, packed))

    async def open_tunnel(self, sequence_id: int | str, frames: list[Frame]) -> AsyncIterator[Any]:
        """Yields the actor and the name to which `pass_frames` takes further frames, and then the replies."""
        name, end = uuid.uuid4().hex, ReplicaEnd(self._engine)
        _tunnels[name] = self._loop, end
        try:
            self._loop.call_soon_threadsafe(end.receive, frames)
            yield ray.get_runtime_context().current_actor, name
            while reply := await self._on_loop(end.next_reply(sequence_id)):
                yield reply
        finally:
            del _tunnels[name]
            with contextlib.suppress(RuntimeError):  # The server has closed, and its loop with it.
                self._loop.call_soon_threadsafe(end.close)

    async def call(self, call: ControlCall[Any]) -> tuple[Any, tuple[Code, str] | None]:
        """A control call's result, or its error. Ray would log an exception that was raised."""
        try:
            return await self._on_loop(self._ask(call)), None
        except Error as error:
            return None, (error.code, error.message)

    async def report(self, call: ControlCall[Any]) -> tuple[str, Any]:
        """This replica's name, and its result of a control call that goes to all replicas."""
        return self._name, await self._on_loop(self._ask(call))

    async def _ask(self, call: ControlCall[T]) -> T:
        return await self._engine.call(call)

    async def check_health(self) -> None:
        """Serve replaces a replica whose engine is stuck, or has given up restarting a model's workers."""
        await self._on_loop(self._check_models())

    async def _check_models(self) -> None:
        for model in self._engine.registry:
            if model.broken:
                raise Error(f"model '{model.name}' is unavailable: {(await model.health()).reason}")

    def __del__(self) -> None:
        # Serve calls this once the replica's calls have ended.
        if hasattr(self, "_server"):
            self._server.close()
