"""The flag, control calls and hooks of shared memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from despina.builtin.shared_memory.copying import Copier
from despina.builtin.shared_memory.regions import Regions
from despina.plugins import hookimpl
from despina.plugins.endpoints import Endpoint, GrpcMethod, HttpRoute, from_base64
from despina.plugins.engine import Engine, ModelRegistry
from despina.plugins.gateway import ControlCall, Submit
from despina.plugins.settings import Options, setting

_GROUP = "shared-memory"


@dataclass(frozen=True)
class SharedMemorySettings:
    """Shared memory"""

    allow_client_shm: bool = setting(False, "let clients register system and CUDA shared memory")


@dataclass(frozen=True)
class RegisterSystemRegion(ControlCall[None]):
    name: str
    key: str
    offset: int
    size: int


@dataclass(frozen=True)
class RegisterCudaRegion(ControlCall[None]):
    name: str
    handle: bytes
    device: int
    size: int


@dataclass(frozen=True)
class UnregisterRegions(ControlCall[None]):
    kind: str
    name: str
    """Empty for all regions of that kind."""


@dataclass(frozen=True)
class RegionStatus(ControlCall[list[dict[str, Any]]]):
    kind: str
    name: str


Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class SystemRegion(msgspec.Struct):
    key: str
    byte_size: Count
    offset: Count = 0


class Handle(msgspec.Struct):
    b64: str


class CudaRegion(msgspec.Struct):
    raw_handle: Handle
    device_id: Count
    byte_size: Count


@hookimpl
def despina_settings() -> list[type]:
    return [SharedMemorySettings]


@hookimpl
def despina_endpoints() -> Iterator[Endpoint]:
    yield _endpoint(
        "system",
        HttpRoute(
            "POST",
            ["/v2/systemsharedmemory/region/{region}/register"],
            "Register part of a POSIX shared-memory object under a name.",
            lambda path, body: RegisterSystemRegion(path["region"], body.key, body.offset, body.byte_size),
            SystemRegion,
        ),
        GrpcMethod(
            "SystemSharedMemoryRegister",
            lambda message: RegisterSystemRegion(message.name, message.key, message.offset, message.byte_size),
        ),
    )
    yield _endpoint(
        "cuda",
        HttpRoute(
            "POST",
            ["/v2/cudasharedmemory/region/{region}/register"],
            "Register GPU memory, by its IPC handle, under a name.",
            lambda path, body: RegisterCudaRegion(
                path["region"], from_base64("raw_handle", body.raw_handle.b64), body.device_id, body.byte_size
            ),
            CudaRegion,
        ),
        GrpcMethod(
            "CudaSharedMemoryRegister",
            lambda message: RegisterCudaRegion(message.name, message.raw_handle, message.device_id, message.byte_size),
        ),
    )
    yield from _status_and_unregister("system")
    yield from _status_and_unregister("cuda")


def _status_and_unregister(kind: str) -> Iterator[Endpoint]:
    prefixes = (f"/v2/{kind}sharedmemory", f"/v2/{kind}sharedmemory/region/{{region}}")
    yield _endpoint(
        kind,
        HttpRoute(
            "GET",
            [f"{prefix}/status" for prefix in prefixes],
            "The registered regions, or one of them.",
            lambda path, body: RegionStatus(kind, path.get("region", "")),
        ),
        GrpcMethod(
            f"{kind.title()}SharedMemoryStatus",
            lambda message: RegionStatus(kind, message.name),
            lambda regions: {"regions": {region["name"]: region for region in regions}},
        ),
    )
    yield _endpoint(
        kind,
        HttpRoute(
            "POST",
            [f"{prefix}/unregister" for prefix in prefixes],
            "Unregister all regions, or one of them.",
            lambda path, body: UnregisterRegions(kind, path.get("region", "")),
        ),
        GrpcMethod(f"{kind.title()}SharedMemoryUnregister", lambda message: UnregisterRegions(kind, message.name)),
    )


def _endpoint(kind: str, route: HttpRoute, method: GrpcMethod) -> Endpoint:
    return Endpoint(method.name, _GROUP, [route], method, extension=f"{kind}_shared_memory")


@hookimpl
def despina_configure(engine: Engine, options: Options) -> object:
    allowed = options[SharedMemorySettings].allow_client_shm
    regions = Regions(allowed)
    engine.handle(RegisterSystemRegion, lambda call: regions.register_system(**vars(call)))
    engine.handle(RegisterCudaRegion, lambda call: regions.register_cuda(**vars(call)))
    engine.handle(UnregisterRegions, lambda call: regions.unregister(call.kind, call.name))
    engine.handle(RegionStatus, lambda call: regions.status(call.kind, call.name))
    return _Route(regions, engine.registry) if allowed else None


class _Route:
    def __init__(self, regions: Regions, models: ModelRegistry) -> None:
        self._models = models
        self._regions = regions

    # First, so that a request's inputs are read as it arrives, even if it then waits for its model to load.
    @hookimpl(tryfirst=True)
    def despina_route(self, next: Submit) -> Submit:
        return Copier(self._regions, self._models, next).submit
