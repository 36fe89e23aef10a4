"""Writes a line of JSON for each request to a model, with --audit-log."""

import asyncio
import json
import logging
import logging.handlers
import queue
import time
from collections.abc import Callable
from dataclasses import dataclass

from despina.plugins import hookimpl
from despina.plugins.engine import ModelVersion
from despina.plugins.errors import Error, InvalidArgument
from despina.plugins.gateway import Request, Response
from despina.plugins.settings import Options, setting


@dataclass(frozen=True)
class AuditSettings:
    """Audit log"""

    audit_log: str = setting("", "append a line for each request that reaches a model", value="FILE")


@hookimpl
def despina_settings() -> list[type]:
    return [AuditSettings]


@hookimpl
def despina_configure(options: Options) -> object:
    path = options[AuditSettings].audit_log
    return AuditLog(path) if path else None


class AuditLog:
    """One server's log. A thread writes the lines, since a slow disk must not hold up the event loop."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._lines: queue.Queue[logging.LogRecord] = queue.Queue()
        self._writer: logging.handlers.QueueListener | None = None

    @hookimpl
    def despina_started(self) -> None:
        try:
            # This handler opens the file again after logrotate has moved it.
            file = logging.handlers.WatchedFileHandler(self._path)
        except OSError as error:
            raise InvalidArgument(f"cannot write --audit-log={self._path}: {error.strerror}") from None
        self._writer = logging.handlers.QueueListener(self._lines, file)
        self._writer.start()

    @hookimpl
    def despina_intercept(self, model: ModelVersion, next: Callable[[Request], None]) -> Callable[[Request], None]:
        def audited(request: Request) -> None:
            deliver = request.callback
            failure: Error | None = None

            def responded(response: Response) -> None:
                nonlocal failure
                failure = failure or response.error  # A stream may fail before its final response.
                if response.final:
                    self._write(model, request, failure)
                deliver(response)

            request.callback = responded
            try:
                next(request)
            except Error as refusal:
                self._write(model, request, refusal)
                raise

        return audited

    def _write(self, model: ModelVersion, request: Request, error: Error | None) -> None:
        line = {
            "time": round(time.time(), 3),
            "model": model.name,
            "version": model.version,
            "id": request.id,
            "rows": request.rows,
            "milliseconds": round((time.monotonic_ns() - request.arrived) / 1e6, 3),
            "outcome": "OK" if error is None else error.code.name,
        }
        self._lines.put(logging.makeLogRecord({"msg": json.dumps(line)}))

    @hookimpl
    async def despina_close(self) -> None:
        if self._writer is not None:
            await asyncio.to_thread(self._writer.stop)
            self._writer.handlers[0].close()
