"""What the pipeline needs to know of the server's models: whether one may yet be loaded, and which others it calls."""

import math
import time

from despina.plugins.engine import Engine
from despina.plugins.errors import Error
from despina.plugins.gateway import RepositoryIndex
from despina.plugins.tasks import Tasks

_MAX_AGE = 5.0  # Seconds, while a message waits. Its model may be removed meanwhile.


class Catalog:
    """Keeps the last repository index. Reading it may list a bucket, so many messages share one reading."""

    def __init__(self, engine: Engine, tasks: Tasks, default_model: str) -> None:
        self._engine = engine
        self._tasks = tasks
        self._default_model = default_model
        self._states: dict[str, dict[str, str]] = {}
        """By model and version."""
        self._read_at = -math.inf
        self._reading = False

    def may_come(self, model: str, version: str, since: float) -> bool:
        """The engine answers "not found" both for a model that is not loaded yet and for one that does not exist.

        This is false only if an index that is newer than `since` shows that waiting is in vain.
        """
        if model == self._default_model and not version:
            return True  # Otherwise one missing folder would turn a whole topic into dead letters.
        if (record := self._engine.registry.record(model)) is not None and record.changing:
            return True  # The index does not list a version that loads beside another.
        if self._read_at < since:
            self._refresh()
            return True
        states = self._states.get(model)
        if states is None:
            return False
        if version and "READY" in states.values() and states.get(version) not in ("READY", "LOADING"):
            return False
        if time.monotonic() - self._read_at > _MAX_AGE:
            self._refresh()
        return True

    def models_behind(self, model: str) -> set[str]:
        """That model, and all that it is known to call, at any depth."""
        found = [model]
        for name in found:
            for record in self._engine.registry.named(name):
                found += {callee for each in record.serving.values() for callee, _ in each.callees} - set(found)
        return set(found)

    def _refresh(self) -> None:
        if not self._reading:
            self._reading = True
            self._tasks.spawn(self._read())

    async def _read(self) -> None:
        began = time.monotonic()
        try:
            rows = await self._engine.call(RepositoryIndex())
        except Error:
            return  # The message waits, and asks again.
        finally:
            self._reading = False
        self._states, self._read_at = {}, began
        for row in rows:
            self._states.setdefault(row["name"], {})[row.get("version", "")] = row.get("state", "")
