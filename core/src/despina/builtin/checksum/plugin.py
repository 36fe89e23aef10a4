"""A model loads only if its files have the digests that its config lists under the agent `checksum`."""

import asyncio
import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from despina.plugins import hookimpl
from despina.plugins.config import check_file_name
from despina.plugins.engine import Load, LoadObserver
from despina.plugins.errors import ConfigError, quote
from despina.plugins.repository import ModelSource, is_version

_ALGORITHMS = ("MD5", "SHA1", "SHA256", "SHA512")


class _Checksum(NamedTuple):
    algorithm: str
    file: str
    digest: str
    field: str

    def hasher(self) -> Any:
        # The flag lets MD5 work where OpenSSL is in FIPS mode.
        return hashlib.new(self.algorithm.lower(), usedforsecurity=False)


def _checksums(config: Mapping[str, Any]) -> Iterator[_Checksum]:
    for index, agent in enumerate(config.get("model_repository_agents", {}).get("agents", ())):
        if agent["name"] == "checksum":
            for key, digest in agent["parameters"].items():
                algorithm, _, file = key.partition(":")
                field = f"model_repository_agents.agents[{index}].parameters[{key}]"
                yield _Checksum(algorithm.upper(), file, digest.strip().lower(), field)


@hookimpl
def despina_config_fields() -> list[str]:
    return ["model_repository_agents[checksum]"]


@hookimpl
def despina_check_config(config: dict[str, Any]) -> Iterator[ConfigError]:
    for checksum in _checksums(config):
        yield from check_file_name(checksum.file, checksum.field)
        if checksum.algorithm not in _ALGORITHMS or not checksum.file:
            message = f"a checksum's key is ALGORITHM:FILE, such as 'MD5:1/model.onnx', with {', '.join(_ALGORITHMS)}"
            yield ConfigError(message, checksum.field)
            continue
        length = checksum.hasher().digest_size * 2
        if len(checksum.digest) != length or not re.fullmatch("[0-9a-f]+", checksum.digest):
            message = f"the {checksum.algorithm} of {quote(checksum.file)} must be {length} hexadecimal digits"
            yield ConfigError(message, checksum.field)


# Last, so that it checks the very files that the model will load, and not those that they were copied from.
@hookimpl(trylast=True)
def despina_load(load: Load) -> LoadObserver | None:
    return _Verifier(load) if any(_checksums(load.snapshot.file.config)) else None


class _Verifier(LoadObserver):
    def __init__(self, load: Load) -> None:
        self._snapshot = load.snapshot

    async def prepare_files(self, source: ModelSource, versions: Sequence[int]) -> ModelSource:
        await asyncio.to_thread(self._verify_all, source.folder)
        return source

    def _verify_all(self, folder: Path) -> None:
        snapshot = self._snapshot
        if faults := list(despina_check_config(snapshot.file.config)):
            raise faults[0]
        checksums = list(_checksums(snapshot.file.config))
        # A remote repository has so far fetched only the versions that are to be loaded.
        tops = [top for checksum in checksums for top in PurePosixPath(checksum.file).parts[:1]]
        snapshot.stored.fetch(snapshot.source, {int(top) for top in tops if is_version(top)})
        for checksum in checksums:
            _verify(folder, checksum)


def _verify(folder: Path, checksum: _Checksum) -> None:
    path = folder / checksum.file
    if not os.path.isfile(path):
        raise ConfigError(f"{quote(checksum.file)} has a checksum, but {folder} has no such file", checksum.field)
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, checksum.hasher).hexdigest()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}", checksum.field) from None
    if digest != checksum.digest:
        raise ConfigError(
            f"Mismatched {checksum.algorithm} hash for file {quote(checksum.file)}: expected {checksum.digest}, "
            f"got {digest}; is the file damaged, or still being copied?",
            checksum.field,
        )
