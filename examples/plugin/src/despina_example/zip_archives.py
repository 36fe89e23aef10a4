"""Model repositories in zip files: `zip://PATH`."""

import collections
import contextlib
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from despina.plugins import hookimpl
from despina.plugins.errors import Unavailable, Unsupported
from despina.plugins.repository import (
    SETTINGS,
    Fingerprint,
    ModelSource,
    Repository,
    Stamp,
    StoredModel,
    is_version,
    is_visible,
)

SCHEME = "zip://"


@hookimpl
def despina_repository(url: str) -> Repository | None:
    return Archive(url) if url.startswith(SCHEME) else None


class Archive(Repository):
    """Each folder at the top of the file is a model. The file is opened anew each time, so it may be replaced."""

    def __init__(self, url: str) -> None:
        self.name = url

    @contextlib.contextmanager
    def read(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.name.removeprefix(SCHEME)) as file:
                yield file
        except Exception as error:  # A damaged file raises many kinds, from zipfile and from each decompressor.
            raise Unavailable(f"cannot read {self.name}: {error}") from None

    def models(self) -> list[StoredModel]:
        members: dict[str, dict[str, zipfile.ZipInfo]] = collections.defaultdict(dict)
        with self.read() as file:
            for member in file.infolist():
                name, _, path = member.filename.partition("/")
                if name and path and is_visible(name):
                    members[name][path] = member
        return [ArchivedModel(self, name, files) for name, files in members.items()]

    def find(self, name: str) -> list[StoredModel]:
        return [model for model in self.models() if model.name == name]


class ArchivedModel(StoredModel):
    def __init__(self, archive: Archive, name: str, members: dict[str, zipfile.ZipInfo]) -> None:
        super().__init__(name, archive.name, f"{archive.name}/{name}")
        self._archive = archive
        self._members = members

    def stamp(self) -> Stamp:
        return {path: (member.file_size, member.CRC) for path, member in self._members.items()}

    def fingerprint(self, version: int) -> Fingerprint:
        files = []
        for path, member in sorted(self._members.items()):
            top = path.partition("/")[0]
            if top == str(version) or not (is_version(top) or top in SETTINGS):
                files.append((path, member.file_size, member.CRC))
        return tuple(files)

    def open(self) -> ModelSource:
        scratch = Path(tempfile.mkdtemp(prefix="despina-zip-"))
        try:
            with self._archive.read() as file:
                # zipfile drops `..` from a member's path, so nothing lands outside the folder.
                file.extractall(scratch, [member.filename for member in self._members.values()])
        except BaseException:
            shutil.rmtree(scratch, ignore_errors=True)
            raise
        return ModelSource(self.name, scratch / self.name, scratch, scratch=scratch)

    def write(self, name: str, content: bytes | None) -> None:
        raise Unsupported(f"cannot write {name}: {self._archive.name} is read-only")
