"""`Server`: the whole server inside another program."""

import asyncio
import concurrent.futures
import os
import threading
from typing import Any, Self

import uvloop

from despina.base.client import Client
from despina.base.errors import Unavailable
from despina.engine.execution.inner_calls import Calls
from despina.hosting.thread import LoopTransport
from despina.server.logs import Logs
from despina.server.options import Options
from despina.server.runtime import ServerRuntime

__all__ = ["Server"]


class Server(Client):
    """Serves models in this process, on a thread of its own. Use it with `with` or `async with`.

    Each path is a repository, a model's folder or a model file. The options are the flags of `despina serve`, with
    underscores. A port is opened only if its number or its `allow_*` option is given.
    """

    def __init__(self, *paths: str | os.PathLike[str], **options: Any) -> None:
        ports = {f"allow_{wire}": f"{wire}_port" in options for wire in ("http", "grpc", "metrics")}
        self._paths = [os.fspath(path) for path in paths]
        self._options = Options.of(ports | options)
        self._own_log = any(name.startswith("log_") for name in options)
        self._thread: threading.Thread | None = None
        self._running: LoopTransport | None = None
        self._assembly: ServerRuntime | None = None  # For extensions, on the server's loop.
        self.addresses: dict[str, str] = {}
        """`host:port` of each of `http`, `grpc` and `metrics` that is open."""

    @property
    def _transport(self) -> LoopTransport:  # type: ignore[override]
        if self._running is None:
            raise Unavailable("the server is not running; use it in a `with` block, or call start()")
        return self._running

    def start(self) -> Self:
        """Load the models and open the ports, or raise `despina.Error`."""
        if self._thread is not None:
            raise Unavailable("the server is running already")
        started: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._stop: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._thread = threading.Thread(target=lambda: uvloop.run(self._serve(started)), name="despina", daemon=True)
        self._thread.start()
        try:
            started.result()
        except BaseException:
            self.close()
            raise
        return self

    def close(self) -> None:
        """Finish the accepted requests, and unload the models."""
        thread, self._thread = self._thread, None
        if thread is not None:
            self._stop.set_result(None)
            thread.join()

    async def _serve(self, started: concurrent.futures.Future[None]) -> None:
        logs, assembly, stop = Logs(self._options.logs), None, asyncio.wrap_future(self._stop)
        try:
            if self._own_log:
                logs.install()
            assembly = ServerRuntime(self._paths, self._options, logs)
            if await assembly.start_unless(stop):
                self._assembly, self.addresses = assembly, assembly.addresses
                self._running = LoopTransport(asyncio.get_running_loop(), Calls(assembly.engine))
                started.set_result(None)
                await stop
                await assembly.drain()
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)
        finally:
            self._running, self._assembly, self.addresses = None, None, {}
            if assembly is not None:
                await assembly.close()
            logs.close()
            started.cancel()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        try:
            return await asyncio.to_thread(self.start)
        except asyncio.CancelledError:
            await asyncio.to_thread(self.close)
            raise

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)
