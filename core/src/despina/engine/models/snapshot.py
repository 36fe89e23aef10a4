"""One look at a model in its repository: its config, and the versions to load. All of this blocks."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from despina.base.errors import ConfigError, Error, InvalidArgument
from despina.config import ConfigFile
from despina.discovery.manager import PluginManager
from despina.engine.models.overrides import Override
from despina.engine.models.selection import VersionQuestion, VersionSelection
from despina.repository import ModelSource
from despina.repository.files import Fingerprint
from despina.repository.source import ROLLOUT
from despina.repository.stored import StoredModel
from despina.repository.versions import available_versions, versions_by_policy

log = logging.getLogger("despina")


@dataclass(frozen=True)
class ModelSnapshot:
    """What a load builds from. Later changes to the repository do not reach it."""

    stored: StoredModel
    source: ModelSource
    file: ConfigFile
    override: Override | None
    selection: VersionSelection
    folders: dict[int, Path]
    """Of each selected version."""
    files: dict[int, Fingerprint]

    @property
    def steps(self) -> list[dict[str, Any]]:
        """Empty unless the model is an ensemble."""
        return list(self.file.config.get("ensemble_scheduling", {}).get("step", ()))


def take_snapshot(
    stored: StoredModel,
    source: ModelSource,
    file: ConfigFile,
    plugins: PluginManager,
    *,
    override: Override | None = None,
    current: VersionSelection | None = None,
    change: object = None,
    serving: bool = False,
) -> ModelSnapshot:
    available = available_versions(source, file.config)
    uploaded = override is not None and override.upload is not None
    question = VersionQuestion(stored, source, file.config, available, current, change, serving, uploaded)
    try:
        selection = _by_plugin(question, plugins) or _by_policy(question, plugins)
    except ConfigError as error:
        raise InvalidArgument(file.explain(error)) from None
    folders = {version: available[version] for version in selection.versions}
    files = {version: stored.fingerprint(version) for version in folders}
    return ModelSnapshot(stored, source, file, override, selection, folders, files)


def _by_plugin(question: VersionQuestion, plugins: PluginManager) -> VersionSelection | None:
    """The selection is checked now, since publishing it must not fail."""
    plugin, selection = plugins.first_by_plugin("despina_select_versions", question=question)
    if selection is None:
        return None
    if not isinstance(selection, VersionSelection):
        raise Error(f"{plugin} returned a {type(selection).__name__} from despina_select_versions")
    if missing := set(selection.versions) - question.available.keys():
        raise Error(f"{plugin} selects version {missing.pop()!r}, which has no folder")
    if selection.live not in selection.versions or selection.live == selection.on_trial:
        raise Error(f"{plugin} makes version {selection.live!r} live, which it does not select or has on trial")
    selection.plugin = plugin
    return selection


def _by_policy(question: VersionQuestion, plugins: PluginManager) -> VersionSelection:
    source = question.source
    if not source.bare_file and os.path.lexists(source.folder / ROLLOUT):
        log.warning("model '%s': %s has no effect, since no plugin reads it%s", source.name, ROLLOUT, plugins.absent())
    versions = versions_by_policy(source, question.config, question.available)
    return VersionSelection(versions, live=max(versions))
