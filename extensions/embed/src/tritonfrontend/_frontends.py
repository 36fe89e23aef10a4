"""The three ports, and the settings of `despina.Server` that their options stand for."""

import abc
import enum
import logging
from typing import Annotated, Any, ClassVar, Self

import tritonserver
from pydantic import ConfigDict, Field
from pydantic.dataclasses import dataclass
from tritonserver._errors import triton_errors

log = logging.getLogger("despina")

Port = Annotated[int, Field(ge=0, le=65535)]
Count = Annotated[int, Field(ge=0)]
Threads = Annotated[int, Field(gt=0)]

_NO_OTHER_FIELDS = ConfigDict(extra="forbid")


class _Frontend(abc.ABC):
    Options: ClassVar[type[Any]]
    _WITHOUT_EFFECT: ClassVar[tuple[str, ...]]
    """The options that size Triton's own threads and pools."""

    def __init__(self, server: tritonserver.Server, options: Any = None) -> None:
        if not isinstance(server, tritonserver.Server):
            raise tritonserver.InvalidArgumentError(f"a {type(server).__name__} is not a tritonserver.Server")
        if options is not None and not isinstance(options, self.Options):
            raise tritonserver.InvalidArgumentError(f"the options must be a {type(self).__name__}.Options")
        server._running()
        self._server = server
        self.options = self.Options() if options is None else options
        self.address: str | None = None
        """`host:port` while it is open, which tells what port 0 has become."""
        self._ports: Any = None

    @abc.abstractmethod
    def _settings(self) -> dict[str, Any]: ...

    @triton_errors()
    def start(self) -> None:
        """Open the port, and return. The server's own thread serves it."""
        name = type(self).__name__
        if self._ports is not None:
            raise tritonserver.AlreadyExistsError(f"{name} is already running")
        self._ports = self._server._running().open_ports(**self._settings())
        [self.address] = self._ports.addresses.values()
        for option in self._WITHOUT_EFFECT:
            if getattr(self.options, option) != getattr(self.Options(), option):
                log.warning("the option %s of %s has no effect on Despina, and is ignored", option, name)

    @triton_errors()
    def stop(self) -> None:
        """Finish the requests that the port has accepted, and close it."""
        ports, self._ports, self.address = self._ports, None, None
        if ports is not None:
            ports.close()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


class KServeHttp(_Frontend):
    """The HTTP port."""

    @dataclass(config=_NO_OTHER_FIELDS)
    class Options:
        address: str = "0.0.0.0"
        port: Port = 8000
        reuse_port: bool = False
        thread_count: Threads = 8
        header_forward_pattern: str = ""

    options: Options
    _WITHOUT_EFFECT = ("thread_count",)

    def _settings(self) -> dict[str, Any]:
        return {
            "http_address": self.options.address,
            "http_port": self.options.port,
            "reuse_http_port": self.options.reuse_port,
            "http_header_forward_pattern": self.options.header_forward_pattern,
        }


class Metrics(_Frontend):
    """The port that Prometheus reads."""

    @dataclass(config=_NO_OTHER_FIELDS)
    class Options:
        address: str = "0.0.0.0"
        port: Port = 8002
        thread_count: Threads = 1

    options: Options
    _WITHOUT_EFFECT = ("thread_count",)

    def _settings(self) -> dict[str, Any]:
        self._server._running().check_metrics()
        return {"metrics_address": self.options.address, "metrics_port": self.options.port}


class CompressionLevel(enum.IntEnum):
    NONE = 0
    LOW = 1
    MED = 2
    HIGH = 3
    COUNT = 4


_COMPRESSION = ("none", "low", "medium", "high")


class KServeGrpc(_Frontend):
    """The gRPC port."""

    Grpc_compression_level = CompressionLevel

    @dataclass(config=_NO_OTHER_FIELDS)
    class Options:
        address: str = "0.0.0.0"
        port: Port = 8001
        reuse_port: bool = False
        use_ssl: bool = False
        server_cert: str = ""
        server_key: str = ""
        root_cert: str = ""
        use_mutual_auth: bool = False
        keepalive_time_ms: Count = 7_200_000
        keepalive_timeout_ms: Count = 20_000
        keepalive_permit_without_calls: bool = False
        http2_max_pings_without_data: Count = 2
        http2_min_recv_ping_interval_without_data_ms: Count = 300_000
        http2_max_ping_strikes: Count = 2
        max_connection_age_ms: Count = 0
        max_connection_age_grace_ms: Count = 0
        infer_compression_level: Count = 0
        infer_thread_count: Count = 2
        infer_allocation_pool_size: Count = 8
        max_response_pool_size: Count = 2**31 - 1
        forward_header_pattern: str = ""

    options: Options
    _WITHOUT_EFFECT = ("infer_thread_count", "infer_allocation_pool_size", "max_response_pool_size")

    def _settings(self) -> dict[str, Any]:
        options = self.options
        if options.infer_compression_level >= len(_COMPRESSION):
            raise tritonserver.InvalidArgumentError("infer_compression_level takes NONE, LOW, MED or HIGH")
        return {
            "grpc_address": options.address,
            "grpc_port": options.port,
            "reuse_grpc_port": options.reuse_port,
            "grpc_use_ssl": options.use_ssl,
            "grpc_server_cert": options.server_cert,
            "grpc_server_key": options.server_key,
            "grpc_root_cert": options.root_cert,
            "grpc_use_ssl_mutual": options.use_mutual_auth,
            "grpc_keepalive_time": options.keepalive_time_ms,
            "grpc_keepalive_timeout": options.keepalive_timeout_ms,
            "grpc_keepalive_permit_without_calls": options.keepalive_permit_without_calls,
            "grpc_http2_max_pings_without_data": options.http2_max_pings_without_data,
            "grpc_http2_min_recv_ping_interval_without_data": options.http2_min_recv_ping_interval_without_data_ms,
            "grpc_http2_max_ping_strikes": options.http2_max_ping_strikes,
            "grpc_max_connection_age": options.max_connection_age_ms,
            "grpc_max_connection_age_grace": options.max_connection_age_grace_ms,
            "grpc_infer_response_compression_level": _COMPRESSION[options.infer_compression_level],
            "grpc_header_forward_pattern": options.forward_header_pattern,
        }
