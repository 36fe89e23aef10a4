"""Makes and removes one server's private copies. Every method but `due`, `stop` and `explain` blocks."""

import contextlib
import errno
import fcntl
import itertools
import logging
import os
import re
import shutil
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from despina.builtin.private_copies.layout import CopyLayout
from despina.builtin.private_copies.private_copy import FileState, PrivateCopy, signature, signature_of
from despina.plugins.errors import Unavailable
from despina.plugins.repository import ModelSource, Stamp, cache_root, claim_folder, first_free_folder, stamp

log = logging.getLogger("despina")

_FICLONE = 0x40049409  # Linux's call that makes two files share their blocks until one is written.
_CHUNK = 4 << 20
_LARGE = 1 << 20
_ATTEMPTS = 3
_REST = 100  # How many times longer a copy is left alone than it took to return its writes.

Identity = tuple[int, ...]


class CopyStore:
    """Owns one server's folder in the cache and every `PrivateCopy` in it. The plugin calls it from threads."""

    def __init__(self, *, keep_writes: bool = True) -> None:
        self._keep_writes = keep_writes
        self._work: Path | None = None
        self._claim: int | None = None
        self._lock = threading.Lock()
        self._libraries = itertools.count(1)
        self._copies: dict[Path, tuple[PrivateCopy, ModelSource]] = {}
        """By its root, each copy and the model that it was made from."""
        self._shared: dict[Identity, dict[Path, Path]] = {}
        """Each large file's copies, by root. They are hard links to each other, so the disk holds only one."""
        self._next_look: dict[Path, float] = {}
        """By root, when to look for writes again."""
        self._stopped = False

    def make(
        self, source: ModelSource, versions: Collection[int], config: Mapping[str, Any], older: Collection[Path]
    ) -> ModelSource:
        """Copy these versions, and the files that all versions share. The caller removes the result's `scratch`.

        `older` has the roots of the model's other copies.
        """
        root = None
        try:
            work = self._work_folder()
            root = first_free_folder(work, f"{zlib.crc32(os.fsencode(source.name)):08x}-")
            layout = CopyLayout(source, versions, config, work.parent)
            copy = PrivateCopy(root, layout.model_folder)
            self._fill(copy, layout, self._oldest_first(older))
        except BaseException as error:
            if root is not None:
                self.remove(root)
            if not isinstance(error, OSError):
                raise
            raise Unavailable(
                f"cannot make a private copy of {source.bare_file or source.folder} in {self._work or cache_root()}: "
                f"{error.strerror}; set DESPINA_CACHE to a folder with room, or, if its files never change while it is "
                f"loaded, start the server with --load-in-place={source.name}"
            ) from None
        self._copies[root] = copy, source
        folder = copy.path_of(layout.model_folder)
        bare_file = source.bare_file and folder / source.bare_file.name
        return replace(source, folder=folder, bare_file=bare_file, scratch=root, original=source.folder)

    def _work_folder(self) -> Path:
        with self._lock:
            if self._stopped:
                raise Unavailable("Server is stopping")
            if self._work is None:
                try:
                    work, self._claim = _claim(cache_root().absolute())
                except OSError:
                    work, self._claim = _claim(_temporary_cache())  # The user has no home to write in.
                self._work = work.resolve()
            return self._work

    def _oldest_first(self, roots: Collection[Path]) -> list[PrivateCopy]:
        copies = [self._copies[root][0] for root in roots if root in self._copies]
        return sorted(copies, key=lambda copy: copy.made)

    def _fill(self, copy: PrivateCopy, layout: CopyLayout, older: list[PrivateCopy]) -> None:
        for folder in sorted(layout.folders):
            copy.path_of(folder).mkdir(exist_ok=True)
        for file in layout.files:
            target = copy.path_of(file)
            with contextlib.suppress(FileNotFoundError):
                if any(copy.inherit(file, each) for each in reversed(older)):
                    if not copy.files[str(file)].written:
                        self._remember(file.stat(), copy.root, target)
                    continue
                status = self._copy_file(file, target)
                self._remember(status, copy.root, target)
                copy.files[str(file)] = FileState(signature_of(status), signature(target), status.st_ctime_ns)
        # Links come last, so that nothing is ever written through one.
        targets = {link: link for link in layout.links if link not in layout.folders}
        targets |= {alias: copy.path_of(target) for alias, target in layout.aliases.items()}
        for link, target in targets.items():
            copy.path_of(link).symlink_to(target)
            copy.links.add(str(link))
        if self._keep_writes:
            copy.save()

    def _copy_file(self, file: Path, target: Path) -> os.stat_result:
        """Returns the status of the file as it was copied."""
        for _ in range(_ATTEMPTS):
            status = file.stat()
            if not self._share(status, target):
                self._write(file, target, status)
            if _identity(file.stat()) == _identity(status):
                return status
            target.unlink()
        raise Unavailable(f"{file} is being written; load the model again once it is complete")

    def _share(self, status: os.stat_result, target: Path) -> bool:
        for other in tuple(self._shared.get(_identity(status), {}).values()):
            # A model may have written to its copy.
            if signature(other) == signature_of(status):
                with contextlib.suppress(OSError):
                    os.link(other, target)
                    return True
        return False

    def _remember(self, status: os.stat_result, root: Path, target: Path) -> None:
        with self._lock:
            if ".so" in target.suffixes and _identity(status) not in self._shared:
                # A process cannot unload a library, and may abort if it loads another file with the same content.
                assert self._work is not None
                with contextlib.suppress(OSError):
                    os.link(target, kept := self._work / f"library{next(self._libraries)}")
                    self._shared[_identity(status)] = {self._work: kept}
            elif status.st_size >= _LARGE:
                self._shared.setdefault(_identity(status), {})[root] = target

    def _write(self, file: Path, target: Path, status: os.stat_result) -> None:
        with file.open("rb") as reader, target.open("xb") as writer:
            if not _clone(reader.fileno(), writer.fileno()):
                # Asked first, since a disk that is filled to the brim harms every other program too.
                if status.st_size >= _LARGE and status.st_size > (free := shutil.disk_usage(target.parent).free):
                    raise OSError(errno.ENOSPC, f"{file.name} has {status.st_size:,} bytes, and {free:,} are free")
                while chunk := reader.read(_CHUNK):
                    if self._stopped:
                        raise Unavailable("Server is stopping")
                    writer.write(chunk)
        target.chmod(status.st_mode & 0o777 | 0o400)
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))

    def due(self, root: Path) -> bool:
        """Whether it is time to look for what a model that is serving has written."""
        return root in self._copies and time.monotonic() >= self._next_look.get(root, 0)

    def return_writes(self, roots: Collection[Path], known: Stamp | None, *, retry: bool) -> Stamp | None:
        """Put what a model has written in its copies into the repository. Returns `known` with those changes."""
        copies = self._oldest_first(roots) if self._keep_writes else []
        for copy in copies:
            started = time.thread_time()
            returned = set(copy.return_writes(copies, retry=retry))
            # Models that have never written share one allowance, so that a thousand cost no more than one.
            sharers = 1 if any(file.written for file in copy.files.values()) else len(self._copies)
            self._next_look[copy.root] = time.monotonic() + (time.thread_time() - started) * _REST * sharers
            if returned and known is not None:
                source = self._copies[copy.root][1]
                real, now = source.folder.resolve(), stamp(source)
                own = {name for name in known | now if {real / name, Path(os.path.realpath(real / name))} & returned}
                known = {name: value for name, value in known.items() if name not in own}
                known |= {name: now[name] for name in own if name in now}
        return known

    def remove(self, scratch: Path) -> None:
        """Remove a copy, or any other temporary folder of a model."""
        if (found := self._copies.get(scratch)) is not None and self._keep_writes:
            try:
                _keep_the_rest(found[0])
            except OSError as error:
                log.warning("what model '%s' wrote is left in %s: %s", found[1].name, scratch, error.strerror)
                return
        self._copies.pop(scratch, None)
        self._next_look.pop(scratch, None)
        with self._lock:
            for identity, paths in list(self._shared.items()):
                paths.pop(scratch, None)
                if not paths:
                    del self._shared[identity]
        shutil.rmtree(scratch, ignore_errors=True)

    def explain(self, message: str) -> str:
        """The message, with the repository's paths in place of the copies'."""
        if self._work is None:
            return message
        for root in re.findall(f"{re.escape(str(self._work))}/[0-9a-f]+-[0-9]+", message):
            if (found := self._copies.get(Path(root))) is not None:
                copy, source = found
                message = message.replace(str(copy.path_of(copy.model_folder)), str(source.folder))
            message = message.replace(f"{root}/", "/")
        return message

    def stop(self) -> None:
        """Cut short what other threads are copying."""
        self._stopped = True

    def close(self) -> None:
        self.stop()
        with self._lock:
            if self._work is not None:
                with contextlib.suppress(OSError):
                    _salvage(self._work)
                    shutil.rmtree(self._work, ignore_errors=True)
            if self._claim is not None:
                os.close(self._claim)
                self._claim = None


def _identity(status: os.stat_result) -> Identity:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _clone(source: int, target: int) -> bool:
    """Btrfs, XFS and ZFS can, within one file system."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            fcntl.ioctl(target, _FICLONE, source)
            return True
    return False


def _claim(cache: Path) -> tuple[Path, int]:
    base = cache / "loaded" / "v1"
    base.mkdir(0o700, parents=True, exist_ok=True)
    return claim_folder(base / "work", _salvage)


def _temporary_cache() -> Path:
    """The same folder at each start, so that a killed server's copies are found."""
    folder = Path(tempfile.gettempdir(), f"despina-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise OSError(errno.EACCES, f"it cannot be written, and {folder} is not this user's alone")
    return folder


def _salvage(work: Path) -> None:
    copies = [copy for root in sorted(work.iterdir()) if (copy := PrivateCopy.recover(root)) is not None]
    for copy in copies:
        copy.return_writes(copies)
    for copy in copies:
        _keep_the_rest(copy)


def _keep_the_rest(copy: PrivateCopy) -> None:
    copy.keep_the_rest(copy.root.parents[2] / "kept" / copy.model_folder.name)
