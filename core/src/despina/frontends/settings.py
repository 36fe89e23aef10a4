"""The flags that concern the ports."""

import re
from dataclasses import dataclass
from typing import Protocol, TypeVar

from despina.base.errors import InvalidArgument, quote
from despina.base.settings import setting

S = TypeVar("S")

_PORT = 65535
_INT32 = 2**31 - 1


class SettingGroups(Protocol):
    """A server's `Options`, as the frontends use them."""

    def __getitem__(self, group: type[S]) -> S: ...


def _check_pattern(flag: str, pattern: str) -> None:
    try:
        re.compile(pattern.removeprefix("(?-i)"))
    except re.error as error:
        raise InvalidArgument(f"{flag} is {quote(pattern)}, which is not a regular expression: {error}") from None


@dataclass(frozen=True)
class ServerSettings:
    """Server"""

    id: str = setting("triton", "the name in the server's metadata", value="NAME")
    host: str = setting("", "the address of every port; the default is $DESPINA_HOST, else loopback", value="ADDRESS")
    exit_timeout_secs: float = setting(30.0, "how long accepted requests get to finish at shutdown")
    exit_delay_secs: float = setting(0.0, "at shutdown, keep serving this long after readiness goes false")
    disable_plugin: tuple[str, ...] = setting((), "a plugin to leave out; `despina plugins` lists them", value="NAME")


@dataclass(frozen=True)
class LimitSettings:
    """Limits"""

    max_pending_requests: int = setting(16384, "requests accepted and not yet answered", least=1)
    max_pending_bytes: int = setting(0, "their bytes; 0 means an eighth of the memory, from 256 MiB to 4 GiB")
    max_connections: int = setting(16384, "open connections", least=1)
    idle_timeout_secs: float = setting(3700.0, "close a connection that has had no request for this long; 0 is never")
    read_timeout_secs: float = setting(60.0, "drop a request that arrives too slowly for this long; 0 is never")
    write_timeout_secs: float = setting(300.0, "close a connection that reads nothing for this long; 0 is never")


@dataclass(frozen=True)
class HttpSettings:
    """HTTP"""

    allow_http: bool = setting(True, "listen for HTTP")
    http_address: str = setting("", "its address, in place of --host", value="ADDRESS")
    http_port: int = setting(8000, "its port; 0 picks a free one", most=_PORT)
    reuse_http_port: bool = setting(False, "let several servers listen on the port")
    http_header_forward_pattern: str = setting("", "headers that become request parameters", value="REGEX")
    http_max_input_size: int = setting(64 << 20, "the largest body in bytes, also after decompression", least=1)
    http_use_ssl: bool = setting(False, "speak TLS")
    http_use_ssl_mutual: bool = setting(False, "speak TLS, and demand a client certificate")
    http_server_cert: str = setting("", "the certificate chain, in PEM", value="FILE")
    http_server_key: str = setting("", "its private key, in PEM", value="FILE")
    http_root_cert: str = setting(
        "",
        "the authorities that sign client certificates, in PEM",
        value="FILE",
        needs=(lambda http: http.http_use_ssl_mutual, "--http-use-ssl-mutual=true, so any client may connect"),
    )

    def __post_init__(self) -> None:
        _check_pattern("--http-header-forward-pattern", self.http_header_forward_pattern)


@dataclass(frozen=True)
class GrpcSettings:
    """gRPC"""

    allow_grpc: bool = setting(True, "listen for gRPC")
    grpc_address: str = setting("", "its address, in place of --host", value="ADDRESS")
    grpc_port: int = setting(8001, "its port; 0 picks a free one", most=_PORT)
    reuse_grpc_port: bool = setting(False, "let several servers listen on the port")
    grpc_transport: str = setting("direct", "Despina's own HTTP/2, or grpcio's", choices=("direct", "grpcio"))
    grpc_header_forward_pattern: str = setting("", "metadata that becomes request parameters", value="REGEX")
    grpc_max_input_size: int = setting(_INT32, "the largest message in bytes, also after decompression", most=_INT32)
    grpc_infer_response_compression_level: str = setting(
        "none", "compress responses for clients that accept it", choices=("none", "low", "medium", "high")
    )
    grpc_keepalive_time: int = setting(7_200_000, "milliseconds of silence before a ping", least=1, most=_INT32)
    grpc_keepalive_timeout: int = setting(20_000, "milliseconds to wait for its answer", least=1, most=_INT32)
    grpc_keepalive_permit_without_calls: bool = setting(False, "ping, and accept pings, with no call open")
    grpc_http2_max_pings_without_data: int = setting(2, "pings to send between messages; 0 is any", most=_INT32)
    grpc_http2_min_recv_ping_interval_without_data: int = setting(
        300_000, "milliseconds that a client must leave between pings while no message is sent", most=_INT32
    )
    grpc_http2_max_ping_strikes: int = setting(2, "early pings to tolerate; 0 is any", most=_INT32)
    grpc_max_connection_age: int = setting(0, "milliseconds until a client is asked to reconnect", most=_INT32)
    grpc_max_connection_age_grace: int = setting(
        0,
        "milliseconds that its calls then get; 0 is any",
        most=_INT32,
        needs=(lambda grpc: grpc.grpc_max_connection_age, "--grpc-max-connection-age"),
    )
    grpc_use_ssl: bool = setting(False, "speak TLS")
    grpc_use_ssl_mutual: bool = setting(False, "speak TLS, and demand a client certificate")
    grpc_server_cert: str = setting("", "the certificate chain, in PEM", value="FILE")
    grpc_server_key: str = setting("", "its private key, in PEM", value="FILE")
    grpc_root_cert: str = setting(
        "",
        "the authorities that sign client certificates, in PEM",
        value="FILE",
        needs=(lambda grpc: grpc.grpc_use_ssl_mutual, "--grpc-use-ssl-mutual=true, so any client may connect"),
    )

    def __post_init__(self) -> None:
        _check_pattern("--grpc-header-forward-pattern", self.grpc_header_forward_pattern)


@dataclass(frozen=True)
class AccessSettings:
    """Web pages"""

    cors_origin: tuple[str, ...] = setting((), "an origin whose pages may call the server, or *", value="ORIGIN")
    allowed_host: tuple[str, ...] = setting((), "a name by which a server on loopback may be called", value="NAME")
