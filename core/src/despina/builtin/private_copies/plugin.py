"""The flag and hooks of private copies: when a copy is made, when its writes are returned, and when it goes."""

import asyncio
import contextlib
import functools
import logging
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from despina.builtin.private_copies.drift import InPlaceLoad
from despina.builtin.private_copies.store import CopyStore
from despina.plugins import hookimpl
from despina.plugins.engine import Engine, Load, LoadObserver, ModelRecord, ModelVersion
from despina.plugins.errors import quote
from despina.plugins.repository import ModelSource
from despina.plugins.settings import Options, setting
from despina.plugins.tasks import Tasks

log = logging.getLogger("despina")

_LOOK_FOR_WRITES = 1.0  # Seconds.


@dataclass(frozen=True)
class CopySettings:
    """Private copies"""

    load_in_place: tuple[str, ...] = setting(
        (), "a model, or *, to load without a private copy; its files must not change while it is loaded", value="NAME"
    )
    keep_model_writes: bool = setting(True, "copy what a model writes in its private copy back to the repository")


@hookimpl
def despina_settings() -> list[type]:
    return [CopySettings]


@hookimpl
def despina_configure(engine: Engine, options: Options) -> object:
    return _PrivateCopies(engine, options[CopySettings])


class _PrivateCopies:
    """Owns one server's copies. Each is one of its model's `scratch` folders, so the engine says when it may go."""

    def __init__(self, engine: Engine, settings: CopySettings) -> None:
        self._registry = engine.registry
        self._access = engine.models.access
        self._in_place = frozenset(settings.load_in_place)
        self.copies = CopyStore(keep_writes=settings.keep_model_writes)
        self._returning: weakref.WeakKeyDictionary[ModelRecord, asyncio.Lock] = weakref.WeakKeyDictionary()
        """Held while a model's writes go to the repository. The record's own lock would mark it as changing."""
        self._closing = asyncio.Event()
        self._following = Tasks()

    # First, so that repository agents see the copy.
    @hookimpl(tryfirst=True)
    def despina_load(self, load: Load) -> LoadObserver | None:
        # A download or an upload is private already, and an ensemble reads nothing once it has loaded.
        if load.snapshot.source.scratch is not None or load.snapshot.steps:
            return None
        if "*" in self._in_place or load.record.name in self._in_place:
            return InPlaceLoad()
        return _CopyingLoad(self, load)

    @hookimpl
    def despina_started(self, names: Collection[str]) -> None:
        for name in sorted(self._in_place - {"*", *names}):
            log.warning("--load-in-place names model %s, which no repository has", quote(name))

    @hookimpl
    async def despina_close(self) -> None:
        self._closing.set()
        await self._following.wait()
        await asyncio.to_thread(self.copies.close)

    async def make(self, load: Load, source: ModelSource, versions: Sequence[int]) -> ModelSource:
        record, config = load.record, load.snapshot.file.config
        await self.return_writes(record)
        try:
            copy = await self._access.run(self.copies.make, source, versions, config, list(record.scratch))
        except asyncio.CancelledError:
            self.copies.stop()  # Only shutdown cancels a load.
            raise
        assert copy.scratch is not None
        record.scratch[copy.scratch] = functools.partial(self._remove, record, copy.scratch)
        if not self._following:
            self._following.spawn(self._follow_writes())
        return copy

    async def _remove(self, record: ModelRecord, root: Path) -> None:
        await self.return_writes(record)
        await asyncio.to_thread(self.copies.remove, root)

    async def return_writes(self, record: ModelRecord, *, retry: bool = True) -> None:
        """Put what the model has written in its copies into the repository."""
        if not record.scratch:
            return
        async with self._returning.setdefault(record, asyncio.Lock()):
            known = record.stamp
            stamp = await asyncio.to_thread(self.copies.return_writes, list(record.scratch), known, retry=retry)
            if record.stamp is known:
                record.stamp = stamp  # To poll mode, a model's own writes are no change.

    async def _follow_writes(self) -> None:
        """Return writes while models serve too, since a container that is killed takes its copies with it."""
        while not self._closing.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), _LOOK_FOR_WRITES)
            for record in list(self._registry.records.values()):
                if not record.changing and any(map(self.copies.due, record.scratch)):
                    await self.return_writes(record, retry=False)


class _CopyingLoad(LoadObserver):
    def __init__(self, owner: _PrivateCopies, load: Load) -> None:
        self._owner = owner
        self._load = load

    async def prepare_files(self, source: ModelSource, versions: Sequence[int]) -> ModelSource:
        return await self._owner.make(self._load, source, versions)

    async def after_build(self, built: Mapping[int, ModelVersion]) -> None:
        await self._owner.return_writes(self._load.record)

    def explain(self, message: str) -> str:
        return self._owner.copies.explain(message)
