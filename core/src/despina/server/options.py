"""Every setting of a server, in the groups that its parts take."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from despina.base.errors import InvalidArgument, quote, suggest
from despina.base.settings import flag_of
from despina.builtin.tracing import TraceSettings
from despina.engine.settings import HostingSettings, RepositorySettings, SharingSettings
from despina.frontends.metrics import MetricsSettings
from despina.frontends.settings import AccessSettings, GrpcSettings, HttpSettings, LimitSettings, ServerSettings
from despina.server.logs import LogSettings


@dataclass(frozen=True)
class Options:
    repository: RepositorySettings
    server: ServerSettings
    http: HttpSettings
    grpc: GrpcSettings
    access: AccessSettings
    limits: LimitSettings
    hosting: HostingSettings
    sharing: SharingSettings
    metrics: MetricsSettings
    logs: LogSettings
    tracing: TraceSettings

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Options":
        """The keys are the flags' names, with underscores."""
        for name in values:
            if name not in SETTINGS:
                raise InvalidArgument(f"there is no option {quote(name)}{suggest(name, SETTINGS)}")
        groups = {}
        for name, group in GROUPS.items():
            fields = [field for field in dataclasses.fields(group) if field.name in values]
            groups[name] = group(**{field.name: _typed(field, values[field.name]) for field in fields})
        return cls(**groups)

    def warnings(self) -> list[str]:
        """The flags that do nothing beside the others. Triton starts with them, so they are not refused."""
        needs = {
            "repository_poll_secs": (self.repository.model_control_mode == "poll", "--model-control-mode=poll"),
            "rate_limit_resource": (self.sharing.rate_limit != "off", "--rate-limit=execution_count"),
            "grpc_max_connection_age_grace": (self.grpc.grpc_max_connection_age > 0, "--grpc-max-connection-age"),
            "grpc_root_cert": (self.grpc.grpc_use_ssl_mutual, "--grpc-use-ssl-mutual=true, so any client may connect"),
            "http_root_cert": (self.http.http_use_ssl_mutual, "--http-use-ssl-mutual=true, so any client may connect"),
        }
        values = {name: value for group in vars(self).values() for name, value in vars(group).items()}
        changed = {name for name, value in values.items() if value != SETTINGS[name].default}
        found = [
            f"{flag_of(name)} has no effect without {need}"
            for name, (met, need) in needs.items()
            if name in changed and not met
        ]
        if "write_timeout_secs" in changed and self.grpc.grpc_transport == "grpcio":
            found.append("--write-timeout-secs has no effect on gRPC with --grpc-transport=grpcio")
        return found


GROUPS: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(Options)}
SETTINGS = {field.name: field for group in GROUPS.values() for field in dataclasses.fields(group)}


def _typed(field: dataclasses.Field[Any], value: Any) -> Any:
    kind = type(field.default)
    if kind is tuple:
        items = value if isinstance(value, (list, tuple)) else [value]
        return tuple(_text(field, item) for item in items)
    if kind is str:
        return _text(field, value)
    if type(value) is not kind and (type(value), kind) != (int, float):
        raise InvalidArgument(f"{flag_of(field.name)} is {quote(value)} but takes {KINDS[kind]}")
    return value


def _text(field: dataclasses.Field[Any], value: Any) -> str:
    if not isinstance(value, (str, os.PathLike)):
        raise InvalidArgument(f"{flag_of(field.name)} is {quote(value)} but takes text")
    return os.fspath(value)


KINDS: dict[type, str] = {bool: "true or false", int: "a whole number", float: "a number"}
