"""Label files, and telling whether a model's files have changed."""

import contextlib
import functools
import os
import re
import stat
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path

from despina.base.errors import Error, InvalidArgument
from despina.base.text import LFS_POINTER, read_text
from despina.repository.source import SETTINGS, ModelSource, entries, is_version

Fingerprint = tuple[tuple[str, int, Hashable], ...]
"""Each file's path and size, and a value that changes with its content.

A second path to a folder ends in a slash, and its value is the first.
"""

Stamp = dict[str, Hashable]
"""All of a model's files and version folders, each with a value that changes when it does."""

# How an ONNX file names a file of external weights: the key "location", then the length of the path.
_ONNX_LOCATION = re.compile(rb"\n\x08location\x12([\x01-\x7f])")
_LONGEST_GRAPH = 64 << 20  # A larger ONNX file holds its own weights.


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
    files = list(_walk(tops, "", {}))
    weights = [] if source.bare_file is None else _external_weights(source.bare_file)
    for name in (*source.modules, *(name for name in weights if source.folder / name not in tops)):
        files += _walk([source.folder / name], name.removesuffix(Path(name).name), {})
    return tuple(files)


def _external_weights(file: Path) -> list[str]:
    """The paths that an ONNX file names, from its folder."""
    with contextlib.suppress(OSError):
        if file.suffix == ".onnx" and (status := file.stat()).st_size <= _LONGEST_GRAPH:
            return _read_locations(file, status.st_ino, status.st_ctime_ns)
    return []


@functools.lru_cache(1024)
def _read_locations(file: Path, *state: int) -> list[str]:
    """`state` changes with the file, so that a poll reads it only then."""
    data = file.read_bytes()
    paths = {data[found.end() : found.end() + ord(found[1])] for found in _ONNX_LOCATION.finditer(data)}
    names = [os.fsdecode(path) for path in sorted(paths) if b"\0" not in path]
    # The runtime refuses a path that leaves the folder.
    return [name for name in names if not os.path.isabs(name) and ".." not in Path(name).parts]


def contents(folder: Path) -> Fingerprint:
    return tuple(_walk(_entries(folder), "", {}))


def stamp(source: ModelSource) -> Stamp:
    tops = [] if source.bare_file else _entries(source.folder)
    files = fingerprint(source, 1) if source.bare_file else _walk(tops, "", {})
    return {path.name: None for path in tops if is_version(path.name)} | {name: (size, at) for name, size, at in files}


def _entries(folder: Path) -> list[Path]:
    try:
        return entries(folder)
    except Error:
        return []


def _walk(paths: Iterable[Path], prefix: str, visited: dict[Hashable, str]) -> Iterator[tuple[str, int, Hashable]]:
    """`visited` has the name under which each folder was listed."""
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
        elif (folder := (status.st_dev, status.st_ino)) in visited:
            # Links can form a loop, so a folder is listed once. Pointing such a link elsewhere is still a change.
            yield f"{prefix}{path.name}/", 0, visited[folder]
        else:
            # A folder's own time is left out, since writing __pycache__ changes it.
            visited[folder] = prefix + path.name
            yield from _walk(_entries(path), f"{prefix}{path.name}/", visited)
