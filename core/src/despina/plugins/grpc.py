"""For a transport that carries the gRPC service."""

from despina.base.caching import NotKept
from despina.frontends.grpc.interface import (
    PROBE_SIZE,
    Budget,
    Buffer,
    Handler,
    Message,
    Metadata,
    Method,
    Refusal,
    Service,
    Status,
    Stream,
)
from despina.frontends.grpc.service import INFER, GrpcService

__all__ = [
    "INFER",
    "PROBE_SIZE",
    "Budget",
    "Buffer",
    "GrpcService",
    "Handler",
    "Message",
    "Metadata",
    "Method",
    "NotKept",
    "Refusal",
    "Service",
    "Status",
    "Stream",
]
