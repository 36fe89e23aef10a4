"""A bucket as a repository."""

import collections
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

from despina.builtin.cloud_storage.bucket import Blob, Bucket
from despina.builtin.cloud_storage.downloads import Downloads
from despina.builtin.cloud_storage.location import Location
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


class RemoteRepository(Repository):
    """Lists the models in a `Bucket`, and owns the `Downloads` that hold their local copies."""

    def __init__(self, url: str) -> None:
        location = Location.parse(url)
        self.name = location.url
        self.bucket = Bucket(location)
        self.downloads = Downloads(self.bucket)

    def models(self) -> list[StoredModel]:
        blobs = self.bucket.list()
        self.downloads.keep_only(blobs)
        return self._group(blobs)

    def find(self, name: str) -> list[StoredModel]:
        return [model for model in self._group(self.bucket.list(name)) if model.name == name]

    def _group(self, blobs: Iterable[Blob]) -> list[StoredModel]:
        models: dict[str, dict[str, Blob]] = collections.defaultdict(dict)
        for blob in blobs:
            name, _, path = blob.key.partition("/")
            # A key is any text, and must not lead out of the model's folder.
            if is_visible(name) and not {"", ".", ".."} & set(path.split("/")):
                models[name][path] = blob
        return [RemoteModel(self, name, files) for name, files in models.items()]

    def stop(self) -> None:
        self.downloads.stop()

    def close(self) -> None:
        self.downloads.close()


class RemoteModel(StoredModel):
    """One listing of a model. Its files are those that were listed, or it cannot be fetched."""

    def __init__(self, repository: RemoteRepository, name: str, blobs: dict[str, Blob]) -> None:
        super().__init__(name, repository.name, f"{repository.name}/{name}")
        self._repository = repository
        # Consoles mark a folder with an empty object, which is listed without its final slash.
        self._folders = {str(parent) for path in blobs for parent in Path(path).parents}
        self._folders.update(path for path, blob in blobs.items() if is_version(path) and not blob.size)
        self._blobs = {path: blob for path, blob in sorted(blobs.items()) if path not in self._folders}

    def stamp(self) -> Stamp:
        return {**dict.fromkeys(self._folders), **self._blobs}

    def fingerprint(self, version: int) -> Fingerprint:
        return tuple((path, blob.size, blob.tag or blob.modified) for path, blob in self._of([version]).items())

    def _of(self, versions: Collection[int]) -> dict[str, Blob]:
        """The files of these versions, and those that all versions share."""
        return {
            path: blob
            for path, blob in self._blobs.items()
            if (top := path.partition("/")[0]) not in SETTINGS and (not is_version(top) or int(top) in versions)
        }

    def open(self) -> ModelSource:
        scratch = self._repository.downloads.new_folder()
        source = ModelSource(self.name, scratch / self.name, scratch, scratch=scratch)
        try:
            for folder in self._folders:
                (source.folder / folder).mkdir(parents=True, exist_ok=True)
            self._place(source, {path: b for path, b in self._blobs.items() if path.partition("/")[0] in SETTINGS})
        except BaseException:
            shutil.rmtree(scratch, ignore_errors=True)
            raise
        return source

    def fetch(self, source: ModelSource, versions: Collection[int]) -> None:
        self._place(source, self._of(versions))

    def _place(self, source: ModelSource, blobs: dict[str, Blob]) -> None:
        targets = {source.folder / path: blob for path, blob in blobs.items()}
        self._repository.downloads.place({path: blob for path, blob in targets.items() if not path.exists()})

    def write(self, name: str, content: bytes | None) -> None:
        self._repository.bucket.write(f"{self.name}/{name}", content)
