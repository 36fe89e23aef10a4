"""The models of a multi-model endpoint, which SageMaker loads and unloads under names of its own."""

import asyncio
import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from despina.builtin.sagemaker.archives import find_model
from despina.plugins.engine import Engine
from despina.plugins.errors import Code, Error, InvalidArgument, NotFound, Unavailable, quote
from despina.plugins.gateway import (
    ControlCall,
    Gateway,
    LoadModel,
    ModelReady,
    RegisterRepository,
    RepositoryIndex,
    UnregisterRepository,
)
from despina.plugins.repository import is_model_name

_UNLOAD_SECS = 350.0  # As on Triton.


@dataclass(frozen=True)
class UnloadArchive(ControlCall[None]):
    """Unloads a model and all others of its repository, and waits until they have given back their memory."""

    model: str
    repository: str


async def unload_archive(engine: Engine, call: UnloadArchive) -> None:
    # An ensemble that has failed to load leaves its steps loaded, and does not count them as its dependents.
    records = [
        each for key, each in engine.registry.records.items() if key == call.model or each.namespace == call.repository
    ]
    for record in records:
        await engine.models.unload(record, dependents=True)
    await engine.registry.changes.wait_until(lambda: not any(record.retiring() for record in records))


class HostedModel(NamedTuple):
    name: str
    """What the engine, its log and its metrics call it."""
    folder: Path
    url: str


class HostedModels:
    """Owns the table of loaded models. SageMaker's `model_name` is the key, and alone decides what is invoked."""

    def __init__(self, gateway: Gateway, root: str, on_removal: Callable[[], None]) -> None:
        self._call = gateway.call
        self._root = root
        self._on_removal = on_removal
        self.loaded: dict[str, HostedModel] = {}
        self._names: set[str] = set()
        """Those of the models that are loaded, loading or unloading."""
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    def find(self, key: str) -> HostedModel:
        if key not in self.loaded:
            raise NotFound(f"model {quote(key)} is not loaded; POST /models loads it")
        return self.loaded[key]

    async def load(self, key: str, url: str, target: str) -> None:
        """`target` is what the endpoint's client calls the model. A failure leaves nothing behind."""
        if not is_model_name(key):
            raise InvalidArgument(f"the model_name is {quote(key)} but must be fit to name a folder")
        async with self._locks.setdefault(key, asyncio.Lock()):
            if (model := self.loaded.get(key)) is not None:
                if url != model.url or await self._call(ModelReady(model.name)):
                    raise Error(f"model {quote(key)} is already loaded", Code.ALREADY_EXISTS)
                # It was evicted, or its workers have died for good.
                await self._call(LoadModel(model.name))
                return
            folder = await asyncio.to_thread(find_model, url, self._root)
            model = HostedModel(await self._free_name(target, key), folder, url)
            try:
                await self._add(model)
            except BaseException:
                self._names.remove(model.name)
                raise
            self.loaded[key] = model

    async def _free_name(self, target: str, key: str) -> str:
        """Reserve the target's name, which means more in a log than the key does, if no other model has it."""
        serving = {row["name"] for row in await self._call(RepositoryIndex(only_ready=True))}
        for name in (target, key):
            if is_model_name(name) and name not in serving and name not in self._names:
                self._names.add(name)
                return name
        raise InvalidArgument(f"the model_name is {quote(key)}, which is the name of another model")

    async def _add(self, model: HostedModel) -> None:
        try:
            await self._call(RegisterRepository(str(model.folder.parent), {model.folder.name: model.name}))
        except Error as error:
            # SageMaker would take a conflict to mean that this model can be invoked.
            raise InvalidArgument(error.message) from None
        try:
            await self._call(LoadModel(model.name))
        except Error:
            with contextlib.suppress(Error):
                await self._remove(model)
            raise

    async def unload(self, key: str) -> None:
        """Returns once the model has answered its last request and closed, since SageMaker then deletes its files."""
        async with self._locks.setdefault(key, asyncio.Lock()):
            model = self.find(key)
            del self.loaded[key]
            self._on_removal()
            try:
                await self._remove(model)
            finally:
                self._names.remove(model.name)

    async def _remove(self, model: HostedModel) -> None:
        repository = str(model.folder.parent)
        try:
            async with asyncio.timeout(_UNLOAD_SECS):
                await self._call(UnloadArchive(model.name, repository))
        except TimeoutError:
            raise Unavailable(f"model '{model.name}' is still closing after {_UNLOAD_SECS:g} s") from None
        finally:
            await self._call(UnregisterRepository(repository))
