"""Asks a model's own readiness check, which may be slow or may hang."""

import asyncio

from despina.base.errors import Error
from despina.hosting.host import Host

_TIMEOUT = 5.0  # Seconds.


class ReadinessCheck:
    """That of one instance. Callers share the check that is running, so one that hangs is not started again."""

    def __init__(self, instance_name: str) -> None:
        self._name = instance_name
        self._asking: asyncio.Task[str] | None = None

    async def complaint(self, host: Host) -> str:
        """Why the instance is not ready, or nothing."""
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._ask(host))
        done, _ = await asyncio.wait([self._asking], timeout=_TIMEOUT)
        if not done:
            return f"instance '{self._name}' did not answer its readiness check in {_TIMEOUT:g} s"
        return done.pop().result()

    async def _ask(self, host: Host) -> str:
        try:
            return "" if await host.ready() else f"instance '{self._name}' reports that it is not ready"
        except Error as error:
            return f"the readiness check of instance '{self._name}' failed: {error.message}"
