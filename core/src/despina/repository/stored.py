"""What the engine asks of a repository and of a model in it, wherever they are kept. All of it may block."""

import abc
from collections.abc import Collection

from despina.repository.files import Fingerprint, Stamp
from despina.repository.source import ModelSource


class StoredModel(abc.ABC):
    """One model as a listing found it.

    A load calls `open`, reads the config, chooses versions, takes their `fingerprint`, and calls `fetch` for those that
    it must build. The calls come from threads, and raise an `Error` to fail the load.
    """

    def __init__(self, name: str, namespace: str, place: str) -> None:
        self.name = name
        self.namespace = namespace
        """Its repository, as the operator wrote it."""
        self.place = place
        """Its path or URL."""

    @abc.abstractmethod
    def stamp(self) -> Stamp:
        """All of its files. Polling loads the model again once this has changed, and then stayed the same."""

    @abc.abstractmethod
    def fingerprint(self, version: int) -> Fingerprint:
        """The files that a version is built from, without the configs."""

    @abc.abstractmethod
    def open(self) -> ModelSource:
        """A local folder with at least its configs and its version folders. The caller removes its `scratch`."""

    def fetch(self, source: ModelSource, versions: Collection[int]) -> None:  # noqa: B027 - optional
        """Complete that folder with all that these versions need."""

    @abc.abstractmethod
    def write(self, name: str, content: bytes | None) -> None:
        """Replace one of its files in one step. None removes the file."""


class Repository(abc.ABC):
    """A place that holds models. A plugin returns one from `despina_repository`, and the engine owns it from then on.

    Several threads may call it at once. An `Error` from `models` or `find` is an outage: what is loaded stays loaded.
    """

    name: str
    """Its path or URL, which appears in logs and errors, and so must hold no secret."""

    @abc.abstractmethod
    def models(self) -> list[StoredModel]:
        """Every model in it. It is called at start, at each poll, and for the repository index."""

    @abc.abstractmethod
    def find(self, name: str) -> list[StoredModel]:
        """The model of that name if there is one, at a cost that does not grow with the repository."""

    def is_empty(self) -> bool:
        """Asked when `models` has found none. False means that it holds something else, and so is no lost mount."""
        return True

    def stop(self) -> None:  # noqa: B027 - optional
        """The server is stopping: cut short whatever other threads are fetching."""

    def close(self) -> None:  # noqa: B027 - optional
        """Every model has closed: remove the local copies that only this server uses."""
