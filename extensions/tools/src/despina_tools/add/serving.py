"""Lets `despina serve` take a Hugging Face id or a saved folder, by laying out a model for it in the cache.

The model's files are links, to Hugging Face's cache or to the user's folder. An id's entry also records the commit that
was first found for it, so that a restart serves the same weights, and needs no network.
"""

import contextlib
import fcntl
import hashlib
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from despina.plugins.errors import Error, Unavailable
from despina.plugins.repository import CONFIG, Backends, cache_root
from despina.plugins.settings import HostingSettings
from despina_tools.add import hub, pretrained
from despina_tools.add.sources import Parts

log = logging.getLogger("despina")


def model_path(path: str, hosting: HostingSettings, backends: Backends) -> Path | None:
    choices = pretrained.Choices(hosting)
    if source := hub.hub_id(path, backends):
        return _from_hub(source, choices, backends)
    if not pretrained.is_saved_folder(Path(path), "", backends):
        return None
    parts = pretrained.from_folder(Path(path), choices, backends)
    backends.get(parts.backend)
    with _entry(parts.name, (os.path.abspath(path), parts.config, sorted(parts.files))) as folder:
        if not _is_whole(folder):
            _lay_out(parts, folder)
    return folder


def _from_hub(source: hub.HubId, choices: pretrained.Choices, backends: Backends) -> Path:
    with _entry(source.name, (source.id, source.revision)) as folder:
        pin = folder.with_name(".commit")
        commit = pin.read_text() if pin.exists() else ""
        pinned = source._replace(revision=commit or source.revision)
        if not commit or not _is_whole(folder):
            commit = _fetch(pinned, folder, choices, backends)
            (draft := pin.with_name(".commit.draft")).write_text(commit)
            draft.replace(pin)
        elif _lacks_packages(folder, choices, backends):
            # An environment with PyTorch chose these files, and the hub may have an ONNX file too.
            with contextlib.suppress(Unavailable):  # The load then names the packages.
                _fetch(pinned, folder, choices, backends)
    log.info("%s is held at commit %s; to serve another, name it as %s@COMMIT", source.id, commit, source.id)
    return folder


def _fetch(source: hub.HubId, folder: Path, choices: pretrained.Choices, backends: Backends) -> str:
    """Lay the model out, and return its commit."""
    log.info("fetching %s from Hugging Face", source.id)
    with contextlib.closing(hub.HubRepository(source)) as repository:
        parts = hub.from_hub(repository, choices, backends)
    backends.get(parts.backend)
    _lay_out(parts, folder)
    return repository.commit


def _lacks_packages(folder: Path, choices: pretrained.Choices, backends: Backends) -> bool:
    try:
        if pretrained.is_saved_folder(folder / "1", pretrained.BACKEND, backends):
            pretrained.from_folder(folder / "1", choices, backends)
    except Error as error:
        return isinstance(error, Unavailable)
    return False


@contextlib.contextmanager
def _entry(name: str, key: object) -> Iterator[Path]:
    """The place of a model's folder. Servers that start together take turns at it."""
    entry = cache_root() / "pretrained" / "v1" / f"{name[:100]}-{hashlib.sha256(ascii(key).encode()).hexdigest()[:16]}"
    try:
        entry.mkdir(parents=True, exist_ok=True)
        with (entry / ".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield entry / name
    except OSError as error:
        raise Unavailable(f"cannot write {entry}: {error.strerror}; set DESPINA_CACHE to a writable folder") from None


def _is_whole(folder: Path) -> bool:
    """A link breaks when Hugging Face's cache is cleared."""
    return (folder / CONFIG).exists() and all(path.exists() for path in folder.rglob("*"))


def _lay_out(parts: Parts, folder: Path) -> None:
    shutil.rmtree(draft := folder.with_name(".draft"), ignore_errors=True)
    for name, source in parts.files.items():
        (target := draft / "1" / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(source, str):
            target.write_text(source, encoding="utf-8")
        else:
            target.symlink_to(source.absolute())
    (draft / CONFIG).write_text(parts.config, encoding="utf-8")
    shutil.rmtree(folder, ignore_errors=True)
    draft.rename(folder)
