"""One look at a model: its config, its rollout, and the versions that they select. All of this blocks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from despina.base.errors import ConfigError, InvalidArgument, NotFound
from despina.builtin.rollouts.rollout import Rollout, read_rollout
from despina.config import ConfigFile, read_config
from despina.engine.models.overrides import Override
from despina.repository import ModelSource, select_versions
from despina.repository.files import Fingerprint, Stamp
from despina.repository.source import ROLLOUT
from despina.repository.stored import StoredModel


class Choice(NamedTuple):
    """A rollout that only this server knows of. It holds until the repository's own changes."""

    rollout: Rollout | None
    filed: Rollout | None


class Move(NamedTuple):
    """A call that changes a model's rollout."""

    apply: Callable[[Rollout | None], Rollout | None]
    persist: bool
    """Whether to keep the result in the repository."""


@dataclass(frozen=True)
class Reading:
    stored: StoredModel
    source: ModelSource
    file: ConfigFile
    override: Override | None
    rollout: Rollout | None
    filed: Rollout | None
    """The rollout that the repository holds."""
    persist: bool
    """Whether `rollout` is to be written there."""
    folders: dict[int, Path]
    files: dict[int, Fingerprint]

    @property
    def steps(self) -> list[dict[str, Any]]:
        return list(self.file.config.get("ensemble_scheduling", {}).get("step", ()))

    @property
    def choice(self) -> Choice | None:
        return None if self.persist or self.rollout == self.filed else Choice(self.rollout, self.filed)

    def applied(self) -> "Reading":
        """The same, once its rollout has been written."""
        return replace(self, filed=self.rollout, persist=False) if self.persist else self


def standing(given: Override | None, earlier: Override | None, stamp: Stamp | None) -> Override | None:
    """The override for a load. A plain one keeps the earlier override until the repository's files change."""
    files = stamp and {path: value for path, value in stamp.items() if path != ROLLOUT}
    if given is not None:
        given.replaces = files
        return given
    return earlier if earlier is not None and earlier.replaces == files else None


def read(
    stored: StoredModel,
    source: ModelSource,
    config_name: str,
    override: Override | None,
    choice: Choice | None,
    move: Move | None,
) -> Reading:
    file = read_config(source.config_path(config_name)) if override is None else override.file
    filed = None if source.bare_file else read_rollout(source.folder / ROLLOUT)
    rollout = choice.rollout if choice is not None and choice.filed == filed else filed
    persist = False
    if move is not None:
        rollout = move.apply(rollout)
        persist = move.persist
        _check_exists(source, rollout)
    try:
        folders = select_versions(source, file.config, rollout)
    except ConfigError as error:
        raise InvalidArgument(file.explain(error)) from None
    files = {version: stored.fingerprint(version) for version in folders}
    return Reading(stored, source, file, override, rollout, filed, persist, folders, files)


def _check_exists(source: ModelSource, rollout: Rollout | None) -> None:
    available = source.versions()
    for version in (rollout.live, rollout.staged) if rollout is not None and available else ():
        if version is not None and version not in available:
            raise NotFound(f"{source.folder} has no version {version}, only {', '.join(map(str, available))}")
