"""One replica of a unit: a `despina.Server` with no port, which Ray Serve starts, calls and stops."""

import asyncio
import functools
import uuid
from collections.abc import AsyncIterator, Coroutine, Mapping, Sequence
from typing import Any, TypeVar

import ray
from ray import serve

from despina.base.errors import Error, explained
from despina.base.records import Response
from despina.builtin.metrics.models import prepare
from despina.builtin.metrics.settings import read_config
from despina.ipc.frames import pack_error
from despina_ray.hosting import start_server
from despina_ray.line import Line, Order
from despina_ray.parcels import Parcel, pack_response, unpack_request

T = TypeVar("T")

FAULT_MARK = "Despina could not start: "
"""Serve reports a failed start as a traceback. What follows this in it is the cause."""

_lines: dict[str, tuple[asyncio.AbstractEventLoop, Line]] = {}


def pass_orders(actor: object, name: str, orders: list[Order]) -> None:
    """Run in a line's actor by the frontend. A Serve call could go to any replica, and to none that is leaving."""
    if (found := _lines.get(name)) is not None:
        found[0].call_soon_threadsafe(found[1].take, orders)


class Replica:
    def __init__(self, paths: Sequence[str], models: Sequence[str], options: Mapping[str, Any]) -> None:
        try:
            self._server = server = start_server(paths, models, options)
        except Error as error:
            raise RuntimeError(FAULT_MARK + error.message) from None
        assert server._assembly is not None
        self._assembly = server._assembly
        self._transport = server._transport
        self._loop = self._transport._loop
        self._name = serve.get_replica_context().replica_id.unique_id
        # The engine keeps optional series only for a metrics port of its own.
        for model in self._assembly.engine.catalog:
            prepare(model, read_config(options.get("metrics_config", ())))

    async def _on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    async def infer(self, parcel: Parcel) -> Parcel:
        """For a request that has one response and is part of no sequence."""
        return await self._on_loop(self._infer(parcel))

    async def _infer(self, parcel: Parcel) -> Parcel:
        gateway, request = self._assembly.gateway, unpack_request(parcel)
        answer: asyncio.Future[Parcel] = self._loop.create_future()

        def settle(response: Response) -> None:
            if not answer.done():
                answer.set_result(pack_response(response))

        try:
            gateway.submit(request, settle)
            return await answer
        except Exception as error:
            return pack_response(Response(error=explained(error)))
        finally:
            gateway.cancel(request)

    async def open_line(self, sequence_id: int | str, orders: list[Order]) -> AsyncIterator[Any]:
        """Yields where to send further orders, then lists of answers."""
        name, line = uuid.uuid4().hex, Line(self._assembly.gateway, functools.partial(self._holds, sequence_id))
        _lines[name] = self._loop, line
        try:
            self._loop.call_soon_threadsafe(line.take, orders)
            yield ray.get_runtime_context().current_actor, name
            while answers := await self._on_loop(line.answers()):
                yield answers
        finally:
            del _lines[name]
            self._transport.post(line.close)

    def _holds(self, sequence_id: int | str) -> bool:
        return bool(sequence_id) and any(model.holds_sequence(sequence_id) for model in self._assembly.engine.catalog)

    async def call(self, method: str, *arguments: Any) -> tuple[Any, list[Any] | None]:
        """An administrative method's result, and its error."""
        try:
            return await self._on_loop(self._assembly.gateway.call(method, *arguments)), None
        except Error as error:
            return None, pack_error(error)

    async def report(self, method: str) -> tuple[str, Any]:
        """This replica's name, and its `metrics`, `statistics` or `index`."""
        assembly = self._assembly
        work = assembly.exporter.render() if method == "metrics" else assembly.gateway.call(method)
        return self._name, await self._on_loop(work)

    async def check_health(self) -> None:
        """Serve replaces a replica whose engine is stuck, or has given up restarting a model's workers."""
        await self._on_loop(self._check())

    async def _check(self) -> None:
        for model in self._assembly.engine.catalog:
            if model.broken:
                raise Error(f"model '{model.name}' is unavailable: {(await model.health())[1]}")

    def __del__(self) -> None:
        # Serve calls this once the replica's calls have ended.
        if hasattr(self, "_server"):
            self._server.close()
