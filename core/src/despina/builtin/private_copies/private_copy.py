"""One private copy, and the return to the repository of what the model writes in it."""

import contextlib
import filecmp
import json
import logging
import os
import secrets
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from despina.plugins.repository import SETTINGS, first_free_folder

log = logging.getLogger("despina")

_RECORD = ".despina-copy.json"

Signature = list[int]
"""A file's size and time, or nothing if it does not exist."""


def signature(path: Path) -> Signature:
    try:
        return signature_of(path.lstat())
    except OSError:
        return []


def signature_of(status: os.stat_result) -> Signature:
    return [status.st_size, status.st_mtime_ns]


@dataclass
class FileState:
    """How a file looked, in the repository and in the copy, when the two were last compared."""

    original: Signature = field(default_factory=list)
    copy: Signature = field(default_factory=list)
    ctime: int = 0
    """The original's change time, which `cp -p` cannot set."""
    written: bool = False
    """Whether the model wrote the original."""
    behind: bool = False
    """Whether another copy of the model has written the original since this copy was made."""


class PrivateCopy:
    """One load's copy of a model's files, under `root`. `CopyStore` makes it and calls it.

    It remembers how each file looked, so that it can tell the model's writes from the user's changes.
    """

    def __init__(self, root: Path, model_folder: Path) -> None:
        self.root = root
        self.model_folder = model_folder
        """In the repository."""
        self.files: dict[str, FileState] = {}
        """By the original's path."""
        self.links: set[str] = set()
        self.made = time.monotonic()
        self._aside = model_folder / f".written-{secrets.token_hex(4)}"
        """Where a write goes if it would replace someone else's change."""
        self._refused: dict[Path, Signature] = {}
        """What the repository would not take, which is offered again once it has changed."""
        self._warnings: set[str] = set()

    def path_of(self, original: Path) -> Path:
        return self.root / original.relative_to("/")

    def save(self) -> None:
        """If this server is killed, the next one returns what the model wrote."""
        files = {path: asdict(file) for path, file in self.files.items()}
        record = {"model_folder": str(self.model_folder), "files": files, "links": list(self.links)}
        draft = self.root / f"{_RECORD}.new"
        draft.write_text(json.dumps(record))
        draft.replace(self.root / _RECORD)

    @classmethod
    def recover(cls, root: Path) -> "PrivateCopy | None":
        try:
            record = json.loads((root / _RECORD).read_text())
            files = {path: FileState(**file) for path, file in record["files"].items()}
        except (OSError, ValueError, TypeError):
            return None  # It was never finished, so no model ran in it.
        copy = cls(root, Path(record["model_folder"]))
        copy.files, copy.links = files, set(record["links"])
        return copy

    def inherit(self, path: Path, older: "PrivateCopy") -> bool:
        """Share a file that nobody has replaced. During a reload, both copies then write to one log or database."""
        file, status = older.files.get(str(path)), path.stat()
        if file is None or file.behind or (signature(path), status.st_ctime_ns) != (file.original, file.ctime):
            return False
        try:
            os.link(older.path_of(path), self.path_of(path))
        except OSError:
            return False
        self.files[str(path)] = FileState(**asdict(file))
        return True

    def return_writes(self, copies: Sequence["PrivateCopy"], *, retry: bool = False) -> list[Path]:
        """Repeat in the repository what the model has written and removed. Returns the paths that this changed.

        The model's other copies among `copies` are told, so that they do not take this for a change by the user.
        """
        present = dict(self._walk())
        written = [path for path, now in present.items() if now != self._file(path).copy]
        gone = [Path(path) for path, file in self.files.items() if file.copy and Path(path) not in present]
        written = [path for path in written if retry or self._refused.get(path) != present[path]]
        if not (written or gone) or not os.path.isdir(self.model_folder):
            return []
        # What was made from the old files, such as a compiled engine, must not be taken for part of the new ones.
        replaced = any(
            signature(Path(path)) != file.original
            for path, file in self.files.items()
            if not file.written and os.path.basename(path) not in SETTINGS
        )
        others = [copy for copy in copies if copy is not self and copy.model_folder == self.model_folder]
        returned = []
        for path in written:
            try:
                if self._return(path, replaced, others):
                    returned.append(path)
            except OSError as error:
                self._refused[path] = present[path]
                self._warn(f"what the model wrote in {self.model_folder} cannot be put there: {error.strerror}")
        for path in self._removed_by_the_model(gone, present):
            try:
                if self._remove(path, others):
                    returned.append(path)
            except OSError as error:
                self._warn(f"what the model removed in {self.model_folder} cannot be removed there: {error.strerror}")
        if written or returned:
            for copy in (self, *others):
                with contextlib.suppress(OSError):
                    copy.save()
        return returned

    def keep_the_rest(self, parent: Path) -> None:
        """Before the copy is removed, move what could not be returned to a new folder in `parent`."""
        earlier, folder = list(parent.glob("*")), None
        for path, now in list(self._walk()):
            if now == self._file(path).copy:
                continue
            source, name = self.path_of(path), self._short_name(path)
            # A model in a read-only repository may unpack the same files at every load.
            place = next((each for each in earlier if _same_content(source, each / name)), None)
            if place is None:
                parent.mkdir(parents=True, exist_ok=True)
                place = folder = folder or first_free_folder(parent)
                (place / name).parent.mkdir(parents=True, exist_ok=True)
                source.rename(place / name)
            self._warn(f"what the model wrote could not be put in {self.model_folder}, so it is kept in {place}")

    def _file(self, path: Path) -> FileState:
        return self.files.get(str(path)) or FileState()

    def _return(self, path: Path, replaced: bool, others: Sequence["PrivateCopy"]) -> bool:
        file, source, original = self._file(path), self.path_of(path), signature(path)
        copy, aside = signature(source), self._aside / self._short_name(path)
        # Left alone if it is the same, or two servers that poll one repository would reload each other's model.
        if not _same_content(source, path):
            if (original != file.original and str(path) not in self.links) or (replaced and not original):
                if self._write(source, aside):
                    self.files[str(path)] = FileState(file.original, copy, written=file.written)
                    self._warn(f"{self.model_folder} has changed since the load, so the model writes to {self._aside}")
                return False
            if file.behind and self._write(path, aside):
                self._warn(f"two loaded copies of the model wrote {path}; the earlier one's is in {self._aside}")
            if not self._write(source, path):
                return False
        self._refused.pop(path, None)
        now, ctime = signature(path), path.lstat().st_ctime_ns
        self.files[str(path)] = FileState(now, copy, ctime, written=True)
        for other in others:
            if _same_file(source, other.path_of(path)):
                other.files[str(path)] = FileState(now, copy, ctime, written=True)
            elif other._file(path).original == original:
                other.files[str(path)] = FileState(now, other._file(path).copy, ctime, written=True, behind=True)
        return True

    def _removed_by_the_model(self, gone: list[Path], present: dict[Path, Signature]) -> list[Path]:
        """A program that cleans the cache also removes files, and must not reach the repository through that."""
        own = {path for path, file in self.files.items() if file.written}
        code_has_gone = any(path.suffix == ".py" and str(path) not in own for path in gone)
        if code_has_gone or all(str(path) in own for path in present) or not (self.root / _RECORD).exists():
            return []
        # A journal such as `state.db-wal` may be from a server that was killed. It must not outlive its replay.
        journals = tuple(f"{path}{mark}" for path in own for mark in "-.")
        removable = [path for path in gone if str(path) in own or str(path).startswith(journals)]
        # A folder that could not be listed also looks empty.
        return [path for path in removable if not os.path.lexists(self.path_of(path))]

    def _remove(self, path: Path, others: Sequence["PrivateCopy"]) -> bool:
        original = self.files[str(path)].original
        unchanged = bool(original) and signature(path) == original
        if unchanged:
            path.unlink()
            for other in others:
                if other._file(path).original == original:
                    other.files[str(path)] = FileState([], other._file(path).copy, written=True)
            with contextlib.suppress(OSError):
                for folder in path.parents:
                    if self.path_of(folder).exists():
                        break
                    folder.rmdir()
        del self.files[str(path)]
        return unchanged

    def _walk(self) -> Iterator[tuple[Path, Signature]]:
        """The copy's files, and the links that the model made, each under its original's path."""
        root = str(self.root)
        folders = [root]
        for folder in folders:
            try:
                entries = list(os.scandir(folder))
            except OSError:
                continue
            for entry in entries:
                original = entry.path.removeprefix(root)
                if entry.name.startswith((_RECORD, "__pycache__")) or (entry.is_symlink() and original in self.links):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                elif (entry.is_symlink() or entry.is_file()) and (now := signature(Path(entry.path))):
                    yield Path(original), now

    def _short_name(self, path: Path) -> Path:
        real = self.model_folder.resolve()
        return path.relative_to(real if path.is_relative_to(real) else "/")

    def _write(self, source: Path, target: Path) -> bool:
        """False if the model was changing the file, which is then left for the next time."""
        target.parent.mkdir(parents=True, exist_ok=True)
        draft, before = target.with_name(f".{secrets.token_hex(8)}"), signature(source)
        try:
            if source.is_symlink():
                draft.symlink_to(os.readlink(source).removeprefix(str(self.root)))
            else:
                shutil.copy2(source, draft)
            after = signature(source)
            # A log that has only grown is whole as far as it was copied.
            if not before or not after or (after != before and after[0] <= before[0]):
                return False
            draft.replace(target)
            return True
        except FileNotFoundError:
            return False
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s", message)


def _same_content(one: Path, other: Path) -> bool:
    with contextlib.suppress(OSError):
        return not one.is_symlink() and filecmp.cmp(one, other, shallow=False)
    return False


def _same_file(one: Path, other: Path) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(one.lstat(), other.lstat())
    return False
