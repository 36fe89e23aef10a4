"""Builds a model where no server looks, and moves it into the repository in one step."""

import contextlib
import errno
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from despina.plugins.errors import Code, Error, InvalidArgument
from despina_tools.terminal import progress

_CHUNK = 4 << 20


@contextlib.contextmanager
def staging(repository: Path) -> Iterator[Path]:
    """A hidden folder on the repository's file system. Whatever is still in it at the end is removed."""
    made = [folder for folder in (repository, *repository.parents) if not folder.exists()]
    handler = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        repository.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".adding-", dir=repository) as folder:
            yield Path(folder)
    except OSError as error:
        raise InvalidArgument(f"cannot add to {repository}: {error.strerror} ({error.filename})") from None
    finally:
        signal.signal(signal.SIGTERM, handler)
        for each in made:
            with contextlib.suppress(OSError):
                each.rmdir()


def copy_in(files: Mapping[str, Path | str], folder: Path) -> None:
    total = sum(source.stat().st_size for source in files.values() if isinstance(source, Path))
    if total > (free := shutil.disk_usage(folder.parent).free):
        raise InvalidArgument(
            f"the model takes {total / 1e6:,.0f} MB, and the repository has {free / 1e6:,.0f} MB free"
        )
    with progress(total, "copying", unit="B", unit_scale=True, delay=0.5) as bar:
        for name, source in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(source, str):
                (folder / name).write_text(source, encoding="utf-8")
                continue
            if not source.is_file():
                raise InvalidArgument(f"{source} is not a regular file")
            with source.open("rb") as reader, (folder / name).open("xb") as writer:
                while chunk := reader.read(_CHUNK):
                    bar.update(writer.write(chunk))
                # Or a power cut could leave the new name on an empty file.
                writer.flush()
                os.fsync(writer.fileno())


def publish(staged: Path, target: Path) -> None:
    """Renaming a folder replaces nothing but an empty one."""
    try:
        staged.rename(target)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
            raise
        raise Error(f"{target} exists already, and is left as it is", Code.ALREADY_EXISTS) from None
