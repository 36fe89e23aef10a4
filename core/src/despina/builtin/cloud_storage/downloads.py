"""A repository's files on the local disk: each is downloaded once, in parallel parts, and appears whole or not at all.

repositories/v1/<hash of the URL>/
  files/<hash of key, size and tag>   shared by every server that uses this cache, and kept between starts
  work/<one server>/                  downloads in progress, and model folders made of links into files/
"""

import concurrent.futures
import contextlib
import hashlib
import os
import shutil
import tempfile
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path

from despina.builtin.cloud_storage.bucket import Blob, Bucket
from despina.plugins.errors import Unavailable
from despina.plugins.repository import cache_root, claim_folder

PART = 16 << 20
_CONNECTIONS = 8
_MOUNTS = {"s3": "TRITON_AWS_MOUNT_DIRECTORY", "gs": "TRITON_GCS_MOUNT_DIRECTORY", "as": "TRITON_AZURE_MOUNT_DIRECTORY"}


class Downloads:
    """Owns one repository's download cache and threads. `RemoteModel` has it `place` the files that a load needs."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        location = bucket.location
        base = Path(os.environ.get(_MOUNTS[location.scheme]) or cache_root()).absolute()
        root = base / "repositories" / "v1" / _hash(location.url)[:16]
        self._files = root / "files"
        try:
            root.mkdir(0o700, parents=True, exist_ok=True)
            self._files.mkdir(exist_ok=True)
            self._work, self._claim = claim_folder(root / "work")
        except OSError as error:
            raise Unavailable(
                f"cannot keep copies of {location.url} in {base}: {error.strerror}; "
                "set DESPINA_CACHE to a writable folder"
            ) from None
        self._pool = concurrent.futures.ThreadPoolExecutor(_CONNECTIONS, "download")
        self._closed = False

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._work))

    def place(self, targets: Mapping[Path, Blob]) -> None:
        """Put each object at its path, from the cache if it is there."""
        staging = self.new_folder()
        try:
            missing = {path: blob for path, blob in targets.items() if not self._link(blob, path)}
            self._download(missing.values(), staging)
            for path, blob in missing.items():
                _link(staging / _name(blob), path)
        except OSError as error:
            raise Unavailable(f"cannot store a download in {self._files.parent}: {error.strerror}") from None
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _link(self, blob: Blob, path: Path) -> bool:
        path.parent.mkdir(parents=True, exist_ok=True)
        cached = self._files / _name(blob)
        try:
            # A model that has written to its file has changed the cache's too, and that shows in the time.
            if (status := cached.stat()).st_size != blob.size or status.st_mtime != _time(blob):
                return False
            _link(cached, path)
        except FileNotFoundError:
            return False
        return True

    def _download(self, blobs: Iterable[Blob], staging: Path) -> None:
        failed = threading.Event()
        parts: dict[Blob, list[concurrent.futures.Future[None]]] = {}
        try:
            for blob in blobs:
                (path := staging / _name(blob)).touch()
                starts = range(0, blob.size, PART)
                parts[blob] = [self._pool.submit(self._part, blob, start, path, failed) for start in starts]
            for blob, futures in parts.items():
                for future in futures:
                    future.result()
                self._keep(blob, staging / _name(blob))
        finally:
            failed.set()
            concurrent.futures.wait([future for futures in parts.values() for future in futures])

    def _part(self, blob: Blob, start: int, path: Path, failed: threading.Event) -> None:
        end = min(start + PART, blob.size)
        chunks = self._bucket.read(blob, start, end)
        with path.open("r+b") as file:
            file.seek(start)
            while not (self._closed or failed.is_set()) and (chunk := next(chunks, None)) is not None:
                file.write(chunk)
            if file.tell() != end:
                raise Unavailable(f"the download of {self._bucket.location.url}/{blob.key} was cut short")

    def _keep(self, blob: Blob, path: Path) -> None:
        with path.open("rb") as file:
            os.fsync(file.fileno())
        os.utime(path, (_time(blob), _time(blob)))
        _link(path, second := path.with_suffix(".cached"))
        second.replace(self._files / path.name)

    def keep_only(self, blobs: Iterable[Blob]) -> None:
        """Forget the objects that have gone or changed. A loaded model keeps its own links to them."""
        with contextlib.suppress(OSError):
            for name in set(os.listdir(self._files)).difference(map(_name, blobs)):
                (self._files / name).unlink(missing_ok=True)

    def stop(self) -> None:
        """Cut downloads short."""
        self._closed = True

    def close(self) -> None:
        self.stop()
        self._pool.shutdown(wait=False)
        shutil.rmtree(self._work, ignore_errors=True)
        os.close(self._claim)


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except FileNotFoundError:
        raise
    except OSError:
        shutil.copy2(source, target)  # Some file systems have no hard links.


def _time(blob: Blob) -> int:
    # Even, since some file systems keep no finer time.
    return int(blob.modified) // 2 * 2 - 2


def _name(blob: Blob) -> str:
    return _hash(repr(tuple(blob)))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
