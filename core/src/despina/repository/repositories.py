"""All the repositories that a server was given. One that cannot be read does not hide the others."""

import os
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from despina.base.errors import Code, Error, InvalidArgument, Unsupported, quote
from despina.discovery.backends import find_backends
from despina.discovery.manager import PluginManager
from despina.repository.local import LocalModel, LocalRepository, RenamingRepository
from despina.repository.source import is_model_name
from despina.repository.stored import Repository, StoredModel


@dataclass
class Listing:
    """What a scan of the repositories, or a search for one name, has found."""

    models: dict[str, list[StoredModel]] = field(default_factory=dict)
    """Under each name, the model of every repository that has one."""
    outages: dict[str, Error] = field(default_factory=dict)
    """The repositories that could not be read."""
    empty: set[str] = field(default_factory=set)
    """The repositories in which a scan found nothing at all."""

    def covers(self, namespace: str) -> bool:
        """Whether it can be trusted about a model from there: no repository that might hold one was unreadable."""
        return namespace not in self.outages if namespace else not self.outages


class Repositories:
    """Asks each of a server's repositories in turn. `RepositoryAccess` calls it, in threads."""

    def __init__(self) -> None:
        self._all: list[Repository] = []
        """Replaced, not changed, once the server runs, since other threads may be going through it."""
        self._removed: list[Repository] = []
        """These close with the rest, because loaded models may use their local copies."""
        self._changing = threading.Lock()

    @classmethod
    def open(cls, paths: Sequence[str], shorthand: Sequence[str], plugins: PluginManager) -> "Repositories":
        """Each of `paths` is a repository. Each `shorthand` is a repository, one model's folder or a model file."""
        opened, backends = cls(), find_backends(plugins)
        try:
            for path in dict.fromkeys([*paths, *shorthand]):
                if path not in paths and (local := plugins.first("despina_model_path", path=path)):
                    opened._all.append(LocalRepository(str(local), shorthand=True, backends=backends))
                elif is_url(path):
                    opened._all.append(_open_url(path, plugins))
                else:
                    opened._all.append(LocalRepository(path, shorthand=path not in paths, backends=backends))
        except BaseException:
            opened.close()
            raise
        return opened

    def add(self, path: str, names: Mapping[str, str], plugins: PluginManager) -> None:
        """Add a repository while the server runs. `names` gives some of its folders' models other names."""
        refusal = f"failed to register '{path.partition('?')[0]}'"
        if is_url(path) and names:
            raise Unsupported(f"{refusal}: only the models of a local repository can be renamed")
        if not is_url(path) and not os.path.isdir(path):
            raise InvalidArgument(f"{refusal}, repository not found")
        for name in (*names, *names.values()):
            if not is_model_name(name):
                raise InvalidArgument(f"{refusal}: {quote(name)} is not the name of a folder")
        with self._changing:
            if self._named(path) is not None:
                raise Error(f"model repository '{path}' has already been registered", Code.ALREADY_EXISTS)
            taken = [name for each in self._all if isinstance(each, RenamingRepository) for name in each.folders]
            for name in names.values():
                if name in taken:
                    raise Error(f"{refusal}, there is a conflicting mapping for '{name}'", Code.ALREADY_EXISTS)
                taken.append(name)
            added = _open_url(path, plugins) if is_url(path) else RenamingRepository(path, names)
            self._all = [*self._all, added]

    def remove(self, path: str) -> None:
        with self._changing:
            if (repository := self._named(path)) is None:
                raise InvalidArgument(f"failed to unregister '{path}', repository not found")
            self._all = [each for each in self._all if each is not repository]
            if not isinstance(repository, LocalRepository):
                self._removed.append(repository)

    def _named(self, path: str) -> Repository | None:
        return next((each for each in self._all if each.name.rstrip("/") == path.rstrip("/")), None)

    def scan(self) -> Listing:
        return self._ask(lambda repository: repository.models(), note_empty=True)

    def find(self, name: str) -> Listing:
        """`name` may be anything that a client sent."""
        return self._ask(lambda repository: repository.find(name)) if is_model_name(name) else Listing()

    def _ask(self, question: Callable[[Repository], list[StoredModel]], *, note_empty: bool = False) -> Listing:
        listing = Listing()
        for repository in self._all:
            try:
                models = question(repository)
                if note_empty and not models and repository.is_empty():
                    listing.empty.add(repository.name)
            except Error as error:
                listing.outages[repository.name] = error
                continue
            for model in models:
                rivals = listing.models.setdefault(model.name, [])
                # A path that is given twice is no conflict.
                if not any(_real(rival) == _real(model) for rival in rivals):
                    rivals.append(model)
        return listing

    def stop(self) -> None:
        for repository in (*self._all, *self._removed):
            repository.stop()

    def close(self) -> None:
        for repositories in (self._all, self._removed):
            while repositories:
                repositories.pop().close()


def is_url(path: str) -> bool:
    return re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+://", path) is not None


def _open_url(url: str, plugins: PluginManager) -> Repository:
    repository: Repository | None = plugins.first("despina_repository", url=url)
    if repository is None:
        # The rest of the URL may hold a secret.
        raise Unsupported(
            f"{url.partition(':')[0]}:// repositories are not supported; use a local path, or a scheme that a plugin "
            f"reads, such as s3://, gs:// or as://{plugins.absent()}"
        )
    return repository


def _real(model: StoredModel) -> str:
    return os.path.realpath(model.place) if isinstance(model, LocalModel) else model.place
