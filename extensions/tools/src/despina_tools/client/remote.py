"""A blocking client. A refusal is raised as `despina.Error`, with the server's own words."""

import abc
import contextlib
from collections.abc import Iterator
from typing import Any, Self

from despina.plugins.errors import Error, Unavailable
from despina_predict.model import Model, Tensors
from despina_tools.client.endpoint import Endpoint
from despina_tools.client.wire import Query

KEY_HINT = "; give a key in $DESPINA_API_KEY, or with -H 'Authorization: Bearer KEY'"


class Remote(abc.ABC):
    """One server, over one connection. `connect` returns the subclass for an endpoint's protocol."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def metadata(self, name: str, version: str = "") -> dict[str, Any]: ...

    @abc.abstractmethod
    def config(self, name: str, version: str = "") -> dict[str, Any]: ...

    @abc.abstractmethod
    def statistics(self, name: str = "", version: str = "") -> list[dict[str, Any]]: ...

    @abc.abstractmethod
    def index(self) -> list[dict[str, str]]: ...

    @abc.abstractmethod
    def infer(self, model: Model, query: Query) -> Tensors: ...

    @abc.abstractmethod
    def stream(self, model: Model, query: Query) -> Iterator[Tensors]: ...

    def answers(self, model: Model, query: Query) -> Iterator[Tensors]:
        """The one answer, or all that a decoupled model gives."""
        return self.stream(model, query) if model.decoupled else iter([self.infer(model, query)])

    def model(self, name: str, version: str = "") -> Model:
        metadata, config = self.metadata(name, version), {}
        with contextlib.suppress(Error):
            config = self.config(name, version)
        try:
            return Model.of(name, version, metadata, config)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise Unavailable(f"what {self.endpoint} says of model '{name}' is not KServe v2 metadata") from None

    def members(self, model: Model) -> list[Model]:
        """The models of an ensemble's steps, in order."""
        versions = [str(step["model_version"]) if int(step["model_version"]) > 0 else "" for step in model.steps]
        return [self.model(step["model_name"], version) for step, version in zip(model.steps, versions, strict=True)]

    def keeps_state(self, model: Model) -> bool:
        """Whether requests must come in sequences."""
        with contextlib.suppress(Error):
            return "sequence_batching" in model.config or any(map(self.keeps_state, self.members(model)))
        return False


def connect(endpoint: Endpoint, binary: bool = True) -> Remote:
    """With `binary` false, HTTP tensors travel as JSON, which every KServe server reads."""
    if endpoint.protocol == "grpc":
        from despina_tools.client.over_grpc import GrpcRemote

        return GrpcRemote(endpoint)
    from despina_tools.client.over_http import HttpRemote

    return HttpRemote(endpoint, binary)
