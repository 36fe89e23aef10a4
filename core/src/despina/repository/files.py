"""Label files, and telling whether a model's files have changed."""

import stat
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path

from despina.base.errors import Error, InvalidArgument
from despina.base.text import LFS_POINTER, read_text
from despina.repository.source import SETTINGS, ModelSource, entries, is_version

Fingerprint = tuple[tuple[str, int, Hashable], ...]
"""Each file's path and size, and a value that changes with its content."""

Stamp = dict[str, Hashable]
"""All of a model's files and version folders, each with a value that changes when it does."""


def read_labels(path: Path) -> list[bytes]:
    """One UTF-8 label a line, without trailing spaces. A blank line keeps its class number."""
    text = read_text(path).rstrip()
    if text.startswith(LFS_POINTER):
        raise InvalidArgument(f"{path} is a Git LFS pointer, not the labels; run `git lfs pull`")
    return [line.rstrip(b" \t") for line in text.encode().split(b"\n")] if text else []


def fingerprint(source: ModelSource, version: int) -> Fingerprint:
    """A value that changes when a file of this version does, or one that all versions share. Configs do not count."""
    if source.bare_file is not None:
        # Weights may sit beside the file under its name, as model.bin or model.onnx.data do.
        prefix = f"{source.bare_file.stem}."
        tops = [path for path in _entries(source.folder) if path.name.startswith(prefix) or path == source.bare_file]
    else:
        tops = [
            path
            for path in _entries(source.folder)
            if path.name not in SETTINGS and (path.name == str(version) or not is_version(path.name))
        ]
    files = list(_walk(tops, "", set()))
    for name in source.modules:
        files += _walk([source.folder / name], name.removesuffix(Path(name).name), set())
    return tuple(files)


def contents(folder: Path) -> Fingerprint:
    return tuple(_walk(_entries(folder), "", set()))


def stamp(source: ModelSource) -> Stamp:
    tops = [] if source.bare_file else _entries(source.folder)
    files = fingerprint(source, 1) if source.bare_file else _walk(tops, "", set())
    return {path.name: None for path in tops if is_version(path.name)} | {name: (size, at) for name, size, at in files}


def _entries(folder: Path) -> list[Path]:
    try:
        return entries(folder)
    except Error:
        return []


def _walk(paths: Iterable[Path], prefix: str, visited: set[tuple[int, int]]) -> Iterator[tuple[str, int, Hashable]]:
    for path in paths:
        try:
            status = path.stat()
        except OSError:
            # A broken link, or a file that has just gone.
            yield prefix + path.name, -1, -1
            continue
        if not stat.S_ISDIR(status.st_mode):
            # `cp -p`, tar and image builders set the first time, but cannot set the second.
            yield prefix + path.name, status.st_size, (status.st_mtime_ns, status.st_ctime_ns)
        elif (status.st_dev, status.st_ino) not in visited:
            # Links can form a loop. A folder's own time is left out, since writing __pycache__ changes it.
            visited.add((status.st_dev, status.st_ino))
            yield from _walk(_entries(path), f"{prefix}{path.name}/", visited)
