"""Triton's `checksum` repository agent: a model loads only if its files have the digests that its config lists."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from despina.base.errors import ConfigError, quote
from despina.config.agents import checksums
from despina.repository.source import is_version


def checked_versions(config: Mapping[str, Any]) -> set[int]:
    """The versions that have a file with a checksum."""
    tops = [top for checksum in checksums(config) for top in PurePosixPath(checksum.file).parts[:1]]
    return {int(top) for top in tops if is_version(top)}


def verify_checksums(folder: Path, config: Mapping[str, Any]) -> None:
    for checksum in checksums(config):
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
