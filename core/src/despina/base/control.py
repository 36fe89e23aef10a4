"""Control calls: everything that can be asked of the engine apart from inference.

A call is a frozen dataclass of plain data, so it can cross to another process. Its type parameter is its result,
which is plain data too. `frontends/endpoints.py` says how HTTP and gRPC carry each one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from despina.base.errors import Unsupported, quote

R = TypeVar("R")

_KINDS: dict[str, type["ControlCall[Any]"]] = {}


@dataclass(frozen=True)
class ControlCall(Generic[R]):
    """Subclass it as a frozen dataclass. Fields may hold None, bools, numbers, text, bytes, lists and dicts."""

    _name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._name = f"{cls.__module__}.{cls.__qualname__}"
        _KINDS[cls._name] = cls


def pack_call(call: ControlCall[Any]) -> list[Any]:
    return [call._name, vars(call)]


def unpack_call(packed: Sequence[Any]) -> ControlCall[Any]:
    name, fields = packed
    if name not in _KINDS:
        raise Unsupported(f"the server has no control call {quote(name)}")
    return _KINDS[name](**fields)


@dataclass(frozen=True)
class ServerLive(ControlCall[bool]):
    """False once only a new process can help."""


@dataclass(frozen=True)
class ServerReady(ControlCall[bool]):
    pass


@dataclass(frozen=True)
class ServerMetadata(ControlCall[dict[str, Any]]):
    pass


@dataclass(frozen=True)
class ModelReady(ControlCall[bool]):
    model: str
    version: str = ""


@dataclass(frozen=True)
class ModelMetadata(ControlCall[dict[str, Any]]):
    model: str
    version: str = ""


@dataclass(frozen=True)
class ModelConfig(ControlCall[dict[str, Any]]):
    model: str
    version: str = ""


@dataclass(frozen=True)
class ModelDescription(ControlCall[dict[str, Any]]):
    """All that decides how to make a version's inputs and read its outputs, as of one moment.

    `metadata` has the tensors and `properties`, with the labels of shared files too. `config` has `max_batch_size`,
    `input` and `model_transaction_policy`. `signature` is a digest of both, for a request's field of that name.
    """

    model: str
    version: str = ""


@dataclass(frozen=True)
class ModelStatistics(ControlCall[list[dict[str, Any]]]):
    """With no name, those of every model."""

    model: str = ""
    version: str = ""


@dataclass(frozen=True)
class RepositoryIndex(ControlCall[list[dict[str, str]]]):
    only_ready: bool = False


@dataclass(frozen=True)
class LoadModel(ControlCall[None]):
    model: str
    config: str = ""
    """JSON that replaces the model's config."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """Files that replace the model's folder, by their paths in it."""
    trusted: bool = field(default=False, kw_only=True)
    """Whether it comes from the program that runs the server, and so needs no --allow-model-upload."""


@dataclass(frozen=True)
class UnloadModel(ControlCall[None]):
    model: str
    dependents: bool = False
    """Whether to unload the steps that were loaded only for this ensemble, too."""


@dataclass(frozen=True)
class RegisterRepository(ControlCall[None]):
    """Adds a repository, in explicit mode. No port offers this call or the next two."""

    path: str
    names: Mapping[str, str] = field(default_factory=dict)
    """By folder, the name of each model that is not to be called after its folder."""


@dataclass(frozen=True)
class UnregisterRepository(ControlCall[None]):
    """The models that were loaded from it go on serving."""

    path: str


@dataclass(frozen=True)
class PollRepositories(ControlCall[None]):
    """In poll mode, looks for changes now, and waits for the loads that follow."""


@dataclass(frozen=True)
class ChangeLogSettings(ControlCall[dict[str, Any]]):
    """Makes all of the changes or none, and returns every setting."""

    changes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class TrimMemory(ControlCall[None]):
    """A frontend process reports that a burst is over, so that free memory can go back to the system."""


@dataclass(frozen=True)
class CountRefusals(ControlCall[None]):
    """A frontend reports the requests that it has turned away, as (protocol, reason, count)."""

    counts: Sequence[Sequence[Any]]


@dataclass(frozen=True)
class CountDroppedLogLines(ControlCall[int]):
    """How many lines the server's log has dropped, because they could not be written as fast as they came."""


@dataclass(frozen=True)
class MetricsPage(ControlCall[bytes]):
    """Every series of the models and the machine, in Prometheus's text format."""


# A model's own metrics. `handle` is a number that the model's instance chose for one open series.


@dataclass(frozen=True)
class DeclareMetric(ControlCall[None]):
    kind: str
    name: str
    description: str


@dataclass(frozen=True)
class OpenMetric(ControlCall[None]):
    handle: int
    kind: str
    name: str
    description: str
    labels: Mapping[str, str]
    buckets: Sequence[float]


@dataclass(frozen=True)
class UpdateMetric(ControlCall[None]):
    handle: int
    action: str
    """`add`, `set` or `observe`."""
    value: float


@dataclass(frozen=True)
class ReadMetric(ControlCall[float]):
    handle: int


@dataclass(frozen=True)
class CloseMetric(ControlCall[None]):
    handle: int
