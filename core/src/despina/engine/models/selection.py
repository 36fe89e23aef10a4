"""Which versions of a model a load wants. `version_policy` decides, unless a plugin does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from despina.base.records import Request
from despina.discovery.manager import Plugin
from despina.engine.execution.model_version import ModelVersion
from despina.repository import ModelSource
from despina.repository.stored import StoredModel


class VersionSelection:
    """The versions that should serve, and which of them answers a request that names none.

    A plugin subclasses it to keep state of its own. The selection that is in effect stays on the model's record until
    the model is unloaded, and the next load's `VersionQuestion` has it.
    """

    plugin: Plugin | None = None
    """The one that made it. The engine sets this, to report a fault under that name."""

    def __init__(self, versions: Sequence[int], live: int) -> None:
        self.versions = versions
        self.live = live
        self.on_trial: int | None = None
        """A version whose health does not decide whether the server is ready."""
        self.trial_may_fail = False
        """Whether the others go into service even if that version does not load."""
        self.router: Callable[[Request], ModelVersion] | None = None
        """If `activate` sets it, it chooses the version for each request that names none."""

    def verify(self, versions: Mapping[int, ModelVersion]) -> None:
        """The versions are built and warm. Raise an `Error` to keep them out of service."""

    def save(self) -> None:
        """The last step of a load that may fail. It runs in a thread."""

    def activate(self, serving: Mapping[int, ModelVersion], previous: "VersionSelection | None") -> None:
        """These versions serve from now on, and none do after an eviction. It must not raise."""


@dataclass(frozen=True)
class VersionQuestion:
    """What the hook `despina_select_versions` is told."""

    stored: StoredModel
    source: ModelSource
    config: Mapping[str, Any]
    """As it is written."""
    available: Mapping[int, Path]
    """Each version's folder. There is at least one."""
    current: VersionSelection | None = None
    """None if the model has not been loaded, or has been unloaded since."""
    change: object = None
    """The `change` of the `LoadRequest`, for the plugin that made it."""
    serving: bool = False
    uploaded: bool = False
    """Whether its files came with a load call, so that it has no folder in a repository."""
