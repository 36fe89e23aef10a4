"""One private copy, and the return to the repository of what the model writes in it."""

import json
import logging
import os
import secrets
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

from despina.repository.source import SETTINGS

log = logging.getLogger("despina")

_RECORD = ".despina-copy.json"

Signature = list[int]
"""A file's size and time, or nothing if it does not exist."""


def signature(path: Path) -> Signature:
    try:
        status = path.lstat()
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns]


class PrivateCopy:
    def __init__(self, root: Path, model_folder: Path) -> None:
        self.root = root
        self.model_folder = model_folder
        """In the repository."""
        self.files: dict[str, tuple[Signature, Signature]] = {}
        """By the original's path, how it and its copy looked when they were last the same."""
        self.links: set[str] = set()
        self._returning = threading.Lock()

    def path_of(self, original: Path) -> Path:
        return self.root / original.relative_to("/")

    def save(self) -> None:
        """If this server is killed, the next one returns what the model wrote."""
        record = {"model_folder": str(self.model_folder), "files": self.files, "links": list(self.links)}
        (self.root / _RECORD).write_text(json.dumps(record))

    @classmethod
    def recover(cls, root: Path) -> "PrivateCopy | None":
        try:
            record = json.loads((root / _RECORD).read_text())
        except (OSError, ValueError):
            return None  # It was never finished, so no model ran in it.
        copy = cls(root, Path(record["model_folder"]))
        copy.files, copy.links = record["files"], set(record["links"])
        return copy

    def return_writes(self) -> list[Path]:
        """Copy what the model has written to where it meant to write it. Returns those paths."""
        with self._returning:
            written = list(self._written())
            if not written or not os.path.isdir(self.model_folder):
                return []
            # What was made from the old files, such as a compiled engine, must not be taken for part of the new ones.
            replaced = any(
                signature(Path(path)) != original
                for path, (original, _) in self.files.items()
                if os.path.basename(path) not in SETTINGS
            )
            aside, returned = self.model_folder / f".written-{secrets.token_hex(4)}", []
            try:
                for path in written:
                    original = self.files[str(path)][0] if str(path) in self.files else []
                    copy = signature(self.path_of(path))
                    if replaced or (signature(path) != original and str(path) not in self.links):
                        self._write(path, aside / self._short_name(path))
                    else:
                        self._write(path, path)
                        original = signature(path)
                        returned.append(path)
                    self.files[str(path)] = original, copy
                self.save()
            except OSError as error:
                log.warning("what the model wrote in %s cannot be kept there: %s", self.model_folder, error)
            if os.path.isdir(aside):
                log.warning("%s changed after it was loaded, so what the model wrote is in %s", aside.parent, aside)
            return returned

    def _written(self) -> Iterator[Path]:
        folders = [str(self.root)]
        for folder in folders:
            try:
                entries = list(os.scandir(folder))
            except OSError:
                continue
            for entry in entries:
                original = entry.path.removeprefix(str(self.root))
                if entry.name in (_RECORD, "__pycache__") or (entry.is_symlink() and original in self.links):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                    continue
                unchanged = original in self.files and signature(Path(entry.path)) == self.files[original][1]
                if not unchanged and (entry.is_symlink() or entry.is_file()):
                    yield Path(original)

    def _short_name(self, path: Path) -> Path:
        real = self.model_folder.resolve()
        return path.relative_to(real if path.is_relative_to(real) else "/")

    def _write(self, path: Path, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        source, draft = self.path_of(path), target.with_name(f".{secrets.token_hex(8)}")
        try:
            if source.is_symlink():
                draft.symlink_to(os.readlink(source).removeprefix(str(self.root)))
            else:
                shutil.copy2(source, draft)
            draft.replace(target)
        except FileNotFoundError:
            pass  # A temporary file, which the model has removed again.
        finally:
            draft.unlink(missing_ok=True)
