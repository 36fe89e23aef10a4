"""Files that only stand for a model's real ones: Git LFS pointers, broken links, and configs that are not read."""

import os
from pathlib import Path

from despina.base.errors import Error, error_for
from despina.config import is_lfs_pointer
from despina.repository.files import Fingerprint
from despina.repository.source import CONFIG, CONFIGS, ModelSource, entries

# A pointer has about 130 bytes, and an unpacked environment has thousands of files that need not be opened.
_POINTER_SIZE = 256


def stand_ins(folder: Path, files: Fingerprint) -> str:
    """A clause that names those among `files`, or nothing."""
    pointers = [name for name, size, _ in files if 0 < size < _POINTER_SIZE and is_lfs_pointer(folder / name)]
    links = [name for name, size, _ in files if size < 0 and os.path.islink(folder / name)]
    clauses = [f"{_named(pointers, 'Git LFS pointer')}; run `git lfs pull`"] if pointers else []
    if links:
        clauses.append(_named(links, "broken link"))
    return "; ".join(clauses)


def unread_config(source: ModelSource, version_folder: Path) -> str:
    """A clause if the model has no config, but does have a file that seems meant as one. Else nothing."""
    config = source.folder / CONFIG
    if source.bare_file is not None or os.path.lexists(config) or os.path.lexists(source.folder / CONFIGS):
        return ""
    if os.path.isfile(version_folder / CONFIG):
        return f"{version_folder / CONFIG} is not read inside a version folder; move it up to {config}"
    for path in entries(source.folder):
        if path.name.lower().startswith("config") and ".pbtx" in path.name.lower():
            return f"{path} is not read under that name; save it, with any placeholders filled in, as {CONFIG}"
    return ""


def with_stand_ins(error: Error, clause: str) -> Error:
    """Only a backend knows which files it reads, so a failed load names every stand-in as a likely cause."""
    if not clause or clause in error.message or "Git LFS pointer" in error.message or "broken link" in error.message:
        return error
    first, newline, rest = error.message.partition("\n")
    return error_for(error.code, f"{first.rstrip('. ')}; note that {clause}{newline}{rest}")


def _named(names: list[str], kind: str) -> str:
    if len(names) == 1:
        return f"{names[0]} is a {kind}"
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"{', '.join(names[:3])}{more} are {kind}s"
