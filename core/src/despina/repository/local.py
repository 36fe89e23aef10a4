"""A repository on a file system."""

import dataclasses
import os
import secrets
from collections.abc import Mapping
from pathlib import Path

from despina.base.errors import InvalidArgument, Unavailable, Unsupported
from despina.discovery.backends import Backends
from despina.repository.files import Fingerprint, Stamp, fingerprint, stamp
from despina.repository.scanning import models_at
from despina.repository.source import ModelSource, entries
from despina.repository.stored import Repository, StoredModel


class LocalModel(StoredModel):
    def __init__(self, source: ModelSource, namespace: str) -> None:
        super().__init__(source.name, namespace, str(source.bare_file or source.folder))
        self._source = source

    def stamp(self) -> Stamp:
        return stamp(self._source)

    def fingerprint(self, version: int) -> Fingerprint:
        return fingerprint(self._source, version)

    def open(self) -> ModelSource:
        return self._source

    def write(self, name: str, content: bytes | None) -> None:
        if self._source.bare_file is not None:
            raise Unsupported(f"{self.place} is a bare model file, with no folder to keep {name} in")
        path = self._source.folder / name
        # Hidden, so that a server that polls never sees it.
        draft = path.with_name(f".{name}.{secrets.token_hex(4)}")
        try:
            if content is None:
                path.unlink(missing_ok=True)
                return
            try:
                with draft.open("xb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
        except OSError as error:
            raise Unavailable(f"cannot write {path}: {error.strerror}") from None


class LocalRepository(Repository):
    def __init__(self, path: str, *, shorthand: bool, backends: Backends | None = None) -> None:
        """With `shorthand`, the path may also be one model's folder, or a file. `backends` may find several there."""
        self.name = path.rstrip("/") or path
        self._path = Path(path)
        self._backends = backends or Backends()
        self._recognised = False
        """Whether a backend has ever found models in the file."""
        # Decided once: a repository that is being filled or emptied can look like something else.
        self._single = any(self._path in (s.folder, s.bare_file, s.config_path()) for s in self._sources(shorthand))

    def _sources(self, shorthand: bool) -> list[ModelSource]:
        return models_at(self._path, shorthand=shorthand)

    def models(self) -> list[StoredModel]:
        return [LocalModel(each, self.name) for source in self._sources(self._single) for each in self._split(source)]

    def _split(self, source: ModelSource) -> list[ModelSource]:
        """A source for each model in a bare file."""
        if source.bare_file is None:
            return [source]
        if found := self._backends.recognise(source.bare_file):
            self._recognised, contents = True, found[1]
            return [dataclasses.replace(source, name=name, modules=contents.modules) for name in contents.models]
        if self._recognised:
            raise InvalidArgument(f"{source.bare_file} no longer defines any model")
        return [source]

    def is_empty(self) -> bool:
        return os.path.isdir(self._path) and not entries(self._path)

    def find(self, name: str) -> list[StoredModel]:
        if not self._single and os.path.isdir(self._path):
            folder = self._path / name
            return [LocalModel(ModelSource(name, folder, self._path), self.name)] if os.path.isdir(folder) else []
        return [model for model in self.models() if model.name == name]


class RenamingRepository(LocalRepository):
    """A folder of models, some of which go by other names than their folders'."""

    def __init__(self, path: str, names: Mapping[str, str]) -> None:
        self._names = dict(names)
        self.folders = {name: folder for folder, name in names.items()}
        """By each new name."""
        super().__init__(path, shorthand=False)

    def _sources(self, shorthand: bool) -> list[ModelSource]:
        return [self._renamed(source) for source in super()._sources(shorthand)]

    def _renamed(self, source: ModelSource) -> ModelSource:
        if source.name not in self._names:
            return source
        return dataclasses.replace(source, name=self._names[source.name], renamed=True)

    def find(self, name: str) -> list[StoredModel]:
        # A folder that has been given another name no longer answers to its own.
        folders = [each for each in {name, self.folders.get(name, name)} if self._names.get(each, each) == name]
        sources = [ModelSource(each, self._path / each, self._path) for each in folders]
        return [LocalModel(self._renamed(each), self.name) for each in sources if os.path.isdir(each.folder)]
