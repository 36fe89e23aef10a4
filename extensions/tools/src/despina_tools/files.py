"""Writes results so that a failure costs neither the old file nor a long measurement."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from despina.plugins.errors import InvalidArgument


def check_writable(*paths: Path | None, sources: Iterable[str | Path] = ()) -> None:
    """Call it before the work starts. No result may replace another, or one of the `sources` that the work reads."""
    taken = {os.path.realpath(source) for source in sources if os.path.isfile(source)}
    for path in filter(None, paths):
        if path.is_dir():
            raise InvalidArgument(f"cannot write {path}: it is a folder")
        if not path.parent.is_dir():
            raise InvalidArgument(f"cannot write {path}: the folder {path.parent} does not exist")
        if _is_stream(path):
            needed = [path]
        elif (real := os.path.realpath(path)) in taken:
            raise InvalidArgument(f"cannot write {path}: this command also uses it for something else")
        else:
            taken.add(real)
            needed = [Path(real).parent, path] if path.exists() else [Path(real).parent]
        if not all(os.access(each, os.W_OK) for each in needed):
            raise InvalidArgument(f"cannot write {path}: permission denied")


def _is_stream(path: Path) -> bool:
    """Standard output is one even when it leads to a file."""
    named = re.fullmatch(r"/dev/std(out|err)|/(dev|proc/self)/fd/\d+", str(path))
    return named is not None or (path.exists() and not path.is_file())


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """A file that replaces `path` in one step, if the block ends well. A link is followed, and a pipe is written to."""
    draft = (target := Path(os.path.realpath(path))).with_name(f".{target.name}.{os.getpid()}")
    try:
        if _is_stream(path):
            with path.open("ab") as stream:
                yield stream
            return
        try:
            with draft.open("wb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InvalidArgument(f"cannot write {path}: {error.strerror or error}") from None


def write_whole(path: Path, text: str) -> None:
    with whole_file(path) as file:
        file.write(text.encode(errors="surrogateescape"))  # A config's comments keep their bytes.


def write_json(path: Path, document: dict[str, Any]) -> None:
    write_whole(path, json.dumps({"version": 1, **document}, indent=2) + "\n")
