"""From a model's name to what the repositories hold under it, for one control call or one poll."""

import asyncio
import concurrent.futures
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from despina.base.errors import Unavailable
from despina.engine.models.overrides import Override
from despina.engine.settings import RepositorySettings
from despina.repository.files import Stamp
from despina.repository.repositories import Listing, Repositories
from despina.repository.scanning import conflict, printable
from despina.repository.stored import StoredModel

T = TypeVar("T")


class LoadRequest(NamedTuple):
    """A model that is wanted."""

    key: str
    name: str
    stored: StoredModel | None
    """None if no repository has it, or if there is a `conflict`."""
    conflict: str = ""
    override: Override | None = None
    change: object = None
    """For a plugin's `despina_select_versions`. If a load with a change fails, the model is left exactly as it was."""
    expected_stamp: Stamp | None = None
    """Load it only if its files are still these."""


class FilesChangingError(Exception):
    """A model's files are not those that its `LoadRequest` expected, so it is left as it is."""


@dataclass
class Operation:
    """The loads that one control call, request or poll sets off. Within one, each model is loaded at most once."""

    members: Literal["all", "missing", "none"]
    """Which members an ensemble loads."""
    started: int
    demanded: bool = False
    """Whether a request for the model is the cause. Such a load's failure does not make the server unready."""
    listing: Listing | None = None
    """A scan of everything. Without one, each name is looked up."""
    lookups: dict[str, asyncio.Future[Listing]] = field(default_factory=dict)
    loads: dict[str, asyncio.Task[None]] = field(default_factory=dict)
    """By the model's key."""
    changed: set[str] = field(default_factory=set)
    """The names of the models whose versions it has changed."""


class RepositoryAccess:
    """Owns the repositories, and the threads in which their blocking calls run."""

    def __init__(self, settings: RepositorySettings) -> None:
        self.repositories = Repositories()
        """Empty until the engine starts."""
        self._namespacing = settings.model_namespacing
        # Apart from the loop's own pool, which a few slow downloads would fill.
        self._pool = concurrent.futures.ThreadPoolExecutor(2 * settings.model_load_thread_count + 4, "repository")
        self._stopped = False

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        if self._stopped:
            raise Unavailable("Server is stopping")
        return await asyncio.get_running_loop().run_in_executor(self._pool, function, *arguments)

    async def scan(self) -> Listing:
        return await self.run(self.repositories.scan)

    async def find(self, name: str, operation: Operation | None = None) -> Listing:
        """Within an operation, a name is looked up only once."""
        if operation is None:
            return await self.run(self.repositories.find, name)
        if operation.listing is not None:
            return operation.listing
        if name not in operation.lookups:
            operation.lookups[name] = asyncio.ensure_future(self.find(name))
        return await operation.lookups[name]

    def key_of(self, name: str, namespace: str) -> str:
        return f"{namespace}::{name}" if self._namespacing else name

    def requests_for(self, name: str, listing: Listing) -> list[LoadRequest]:
        """With namespacing, a name means the model of every repository that has one. Without, two are a conflict."""
        rivals, shown = listing.models.get(name, []), printable(name)
        groups = [[each] for each in rivals] if self._namespacing or not rivals else [rivals]
        requests = []
        for group in groups:
            reason = conflict(name, [each.place for each in group])
            key = self.key_of(shown, group[0].namespace)
            requests.append(LoadRequest(key, shown, None if reason else group[0], reason))
        return requests

    def stop(self) -> None:
        """Start no more work, and cut downloads short."""
        self._stopped = True
        self.repositories.stop()

    async def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        await asyncio.to_thread(self.repositories.close)
