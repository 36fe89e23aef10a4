"""How a plugin takes part in a load."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from despina.engine.execution.model_version import ModelVersion
from despina.engine.models.snapshot import ModelSnapshot
from despina.engine.models.states import ModelRecord
from despina.repository import ModelSource
from despina.repository.plan import LoadPlan, Recipe


@dataclass(frozen=True)
class Load:
    """One load of one model, as the hook `despina_load` sees it. It holds the model's lock throughout."""

    record: ModelRecord
    snapshot: ModelSnapshot
    recipes: Mapping[int, Recipe]
    """For each wanted version, a value that is equal between two loads if they would build the same thing."""
    plan: LoadPlan
    """Which versions stay, are resized, are built, and go."""


class LoadObserver:
    """The steps of one load, in order. An `Error` from an async one fails the load, which then changes nothing."""

    async def before_build(self) -> None:
        """Something is to be built or resized, and the load is about to wait for its turn."""

    async def prepare_files(self, source: ModelSource, versions: Sequence[int]) -> ModelSource:
        """Check the files that these versions will be built from, or return others, as a repository agent does.

        For a temporary folder, set the result's `scratch` and add it to `record.scratch`. It is removed once no version
        runs from it.
        """
        return source

    async def after_build(self, built: Mapping[int, ModelVersion]) -> None:
        """The new versions are warm."""

    async def before_commit(self, versions: Mapping[int, ModelVersion]) -> None:
        """These are about to be the model's versions, those that stay included."""

    def finished(self) -> None:
        """The load has been published, or has failed."""

    def explain(self, message: str) -> str:
        """Reword a failure, for instance to name the repository's paths in place of a temporary folder's."""
        return message
