"""The control call and hooks of tracing."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from despina.builtin.tracing.settings import TraceSettings
from despina.builtin.tracing.tracer import Tracer
from despina.plugins import hookimpl
from despina.plugins.endpoints import MODEL_PATHS, Endpoint, GrpcMethod, HttpRoute
from despina.plugins.engine import Engine
from despina.plugins.gateway import ControlCall
from despina.plugins.settings import Options


@dataclass(frozen=True)
class ChangeTraceSettings(ControlCall[dict[str, Any]]):
    """For one model or, with no name, for the server. It returns every setting."""

    model: str
    changes: Mapping[str, Any] = field(default_factory=dict)


@hookimpl
def despina_settings() -> list[type]:
    return [TraceSettings]


@hookimpl
def despina_endpoints() -> list[Endpoint]:
    paths = [f"{prefix}/trace/setting" for prefix in ("/v2", *MODEL_PATHS)]
    routes = [
        HttpRoute("GET", paths, "The trace settings of the server or of one model.", _from_http),
        HttpRoute(
            "POST",
            paths,
            "Change the given settings, and return all. For a model, `null` goes back to the server's value.",
            _from_http,
            dict[str, Any],
        ),
    ]
    method = GrpcMethod("TraceSetting", _from_grpc, _to_grpc)
    return [Endpoint("TraceSetting", "trace", routes, method, extension="trace")]


@hookimpl
def despina_configure(engine: Engine, options: Options) -> object:
    tracer = Tracer(engine, options[TraceSettings])
    engine.handle(ChangeTraceSettings, lambda call: tracer.settings(call.model, call.changes))
    return tracer


def _from_http(path: Mapping[str, str], body: dict[str, Any] | None) -> ChangeTraceSettings:
    return ChangeTraceSettings(path.get("model", ""), body or {})


def _from_grpc(message: Any) -> ChangeTraceSettings:
    """gRPC sends each value as a list. As over HTTP, no value clears a setting, and only the level stays a list."""
    changes: dict[str, Any] = {}
    for key in message.settings:
        values = list(message.settings[key].value)
        changes[key] = values[0] if len(values) == 1 and key != "trace_level" else values or None
    return ChangeTraceSettings(message.model_name, changes)


def _to_grpc(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {"settings": {key: {"value": [it] if isinstance(it, str) else it} for key, it in settings.items()}}
