"""gRPC's own services: health checks and reflection."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from typing import Any

from google.protobuf import descriptor_pb2, message_factory, text_format
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from despina.plugins.errors import NotFound, quote
from despina.plugins.gateway import Gateway, ServerReady
from despina.plugins.schema import POOL, SERVICE

HEALTH = "grpc.health.v1.Health"
# The two versions differ only in name.
REFLECTION = ("grpc.reflection.v1.ServerReflection", "grpc.reflection.v1alpha.ServerReflection")

HealthRequest = health_pb2.HealthCheckRequest
ReflectionRequest = reflection_pb2.ServerReflectionRequest

_Health = health_pb2.HealthCheckResponse
_WATCH_PERIOD = 0.25
_SERVICES = ("", SERVICE.full_name)


def _health_file() -> Any:
    """The library's descriptor, with `List`, which health.proto has and the library may lack."""
    file = descriptor_pb2.FileDescriptorProto.FromString(health_pb2.DESCRIPTOR.serialized_pb)
    if all(method.name != "List" for method in file.service[0].method):
        kinds, name = descriptor_pb2.FieldDescriptorProto, f".{file.package}.Health"
        file.message_type.add(name="HealthListRequest")
        answer = file.message_type.add(name="HealthListResponse")
        entry = answer.nested_type.add(name="StatusesEntry", options={"map_entry": True})
        one, many = {"label": kinds.LABEL_OPTIONAL}, {"label": kinds.LABEL_REPEATED}
        entry.field.add(name="key", number=1, type=kinds.TYPE_STRING, **one)
        entry.field.add(name="value", number=2, type=kinds.TYPE_MESSAGE, type_name=f"{name}CheckResponse", **one)
        entries = f"{name}ListResponse.StatusesEntry"
        answer.field.add(name="statuses", number=1, type=kinds.TYPE_MESSAGE, type_name=entries, **many)
        file.service[0].method.add(name="List", input_type=f"{name}ListRequest", output_type=f"{name}ListResponse")
    return file


_MESSAGES = POOL.AddSerializedFile(_health_file().SerializeToString()).message_types_by_name
ListRequest = message_factory.GetMessageClass(_MESSAGES["HealthListRequest"])
_ListResponse: Any = message_factory.GetMessageClass(_MESSAGES["HealthListResponse"])


async def _health(gateway: Gateway, service: str) -> Any:
    if service not in _SERVICES:
        return _Health(status=_Health.SERVICE_UNKNOWN)
    return _Health(status=_Health.SERVING if await gateway.call(ServerReady()) else _Health.NOT_SERVING)


async def check_health(gateway: Gateway, message: Any) -> AsyncIterator[Any]:
    answer = await _health(gateway, message.service)
    if answer.status == _Health.SERVICE_UNKNOWN:
        raise NotFound(f"there is no service {quote(message.service)}; ask for '' or '{SERVICE.full_name}'")
    yield answer


async def list_health(gateway: Gateway, message: Any) -> AsyncIterator[Any]:
    status = {"status": (await _health(gateway, "")).status}
    yield _ListResponse(statuses=dict.fromkeys(_SERVICES, status))


async def watch_health(gateway: Gateway, stopping: asyncio.Event, message: Any) -> AsyncIterator[Any]:
    """Ends when the server stops, which would otherwise wait for it."""
    sent = None
    while True:
        last = stopping.is_set()
        if (answer := await _health(gateway, message.service)) != sent:
            yield (sent := answer)
        if last:
            return
        # A gateway has no event for readiness, so that is asked again.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stopping.wait(), _WATCH_PERIOD)


async def reflect(message: Any) -> AsyncIterator[Any]:
    servicer, question = _reflection(), message
    # The protocol lets a symbol be a method, which the pool's search for symbols does not find.
    with contextlib.suppress(KeyError):
        service = POOL.FindMethodByName(message.file_containing_symbol).containing_service
        question = ReflectionRequest(file_containing_symbol=service.full_name)
    answer = next(servicer.ServerReflectionInfo(iter([question]), None))
    answer.original_request.CopyFrom(message)
    yield answer


@functools.cache
def _reflection() -> Any:
    # This imports grpcio, which takes long and is not otherwise needed.
    from grpc_reflection.v1alpha.reflection import ReflectionServicer

    alpha = descriptor_pb2.FileDescriptorProto.FromString(reflection_pb2.DESCRIPTOR.serialized_pb)
    alpha.ClearField("options")
    stable = text_format.Parse(text_format.MessageToString(alpha).replace("v1alpha", "v1"), type(alpha)())
    for file in (alpha, stable):
        POOL.AddSerializedFile(file.SerializeToString())
    return ReflectionServicer([SERVICE.full_name, HEALTH, *REFLECTION], POOL)
