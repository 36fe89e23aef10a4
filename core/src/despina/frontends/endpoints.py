"""The table of control calls that clients can make: for each, its access group, HTTP routes and gRPC method.

Both frontends serve whatever is in the table, and plugins add rows with the hook `despina_endpoints`.
"""

import base64
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from despina.base import control
from despina.base.errors import InvalidArgument, Unsupported, quote
from despina.base.parameters import flag
from despina.base.version import __version__
from despina.config import to_message
from despina.discovery.manager import PluginManager
from despina.protocol.limits import TooMany
from despina.schema import SERVICE

GROUPS = (
    "health",
    "inference",
    "metadata",
    "model-config",
    "statistics",
    "model-repository",
    "shared-memory",
    "trace",
    "logging",
)
"""Triton's groups of routes and methods."""

PUBLIC = "public"
"""The group of routes that anyone may call. No authenticator is asked."""

MODEL_PATHS = ("/v2/models/{model}", "/v2/models/{model}/versions/{version:digits}")

_REPOSITORY_PATHS = ("/v2/repository", "/v2/repository/{repository}")
_FILE = "file:"
_MAX_CONFIG = 1 << 20
_BASE64_PIECE = 256 << 10

# The protocol's extensions in Triton's order, each with whether the core itself has it.
_EXTENSIONS = {
    "classification": False,
    "sequence": False,
    "model_repository": True,
    "model_repository(unload_dependents)": True,
    "schedule_policy": True,
    "model_configuration": True,
    "system_shared_memory": False,
    "cuda_shared_memory": False,
    "binary_tensor_data": True,
    "parameters": True,
    "statistics": True,
    "trace": False,
    "logging": True,
}


@dataclass(frozen=True)
class HttpRoute:
    method: str
    paths: Sequence[str]
    description: str
    """For /docs and /openapi.json."""
    read: Callable[[Mapping[str, str], Any], control.ControlCall[Any]]
    """Makes the call from the path's parameters and the body."""
    body: Any = None
    """The msgspec type of the JSON body, if there is one."""
    write: Callable[[Any], Any] = lambda result: result
    """Makes the JSON answer from the call's result. None is an empty body."""
    content_type: str = "application/json"


@dataclass(frozen=True)
class GrpcMethod:
    name: str
    """One of the inference service's methods, such as `ModelConfig`."""
    read: Callable[[Any], control.ControlCall[Any]]
    """Makes the call from the request message."""
    write: Callable[[Any], dict[str, Any]] = lambda result: {}
    """Makes the fields of the response message from the call's result."""


@dataclass(frozen=True)
class Endpoint:
    name: str
    group: str
    """Who may call it: one of Triton's restricted-API groups, such as `model-repository`."""
    http: Sequence[HttpRoute] = ()
    grpc: GrpcMethod | None = None
    extension: str = ""
    """The protocol extension that it belongs to, for the server's metadata."""


def all_endpoints(plugins: PluginManager) -> list[Endpoint]:
    """The core's and the plugins'. A faulty one is left out, and becomes its plugin's `fault`."""
    endpoints = list(_CORE)
    for plugin, endpoint in plugins.specs("despina_endpoints", Endpoint):
        if endpoint.group not in (PUBLIC, *GROUPS):
            plugin.fault = f"its endpoint {endpoint.name} has the unknown group {quote(endpoint.group)}"
        elif endpoint.grpc is not None and endpoint.grpc.name not in SERVICE.methods_by_name:
            plugin.fault = f"its endpoint {endpoint.name} has the unknown gRPC method {quote(endpoint.grpc.name)}"
        else:
            endpoints.append(endpoint)
    return endpoints


def server_metadata(name: str, plugins: PluginManager) -> dict[str, Any]:
    extensions = _EXTENSIONS | {endpoint.extension: True for endpoint in all_endpoints(plugins) if endpoint.extension}
    fields = plugins.collect_items("despina_config_fields")
    extensions |= {"classification": "output.label_filename" in fields, "sequence": "sequence_batching" in fields}
    return {"name": name, "version": __version__, "extensions": [each for each, has in extensions.items() if has]}


def under(prefixes: Sequence[str], suffix: str) -> list[str]:
    return [prefix + suffix for prefix in prefixes]


def from_base64(key: str, text: Any) -> bytes:
    """It may have spaces and line breaks. A long text is read in pieces, so that other threads get turns."""
    parts, rest, padded = [], "", False
    try:
        if not isinstance(text, str):
            raise ValueError("it is not a string")
        for start in range(0, len(text), _BASE64_PIECE):
            piece = rest + "".join(text[start : start + _BASE64_PIECE].split())
            whole = len(piece) if start + _BASE64_PIECE >= len(text) else len(piece) // 4 * 4
            if padded and piece:
                raise ValueError("it goes on after its padding")
            parts.append(base64.b64decode(piece[:whole], validate=True))
            rest, padded = piece[whole:], padded or piece[:whole].endswith("=")
    except ValueError:
        raise InvalidArgument(f"{quote(key)} must be a string in base64") from None
    return b"".join(parts)


def parameter_values(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """A protobuf map of parameters, each a one-of message, as plain values."""
    values = {}
    for key in parameters:
        parameter = parameters[key]
        choice = parameter.WhichOneof("parameter_choice")
        values[key] = getattr(parameter, choice) if choice else None
    return values


class Index(msgspec.Struct):
    ready: bool = False


class Control(msgspec.Struct):
    parameters: dict[str, Any] | None = None


def _refuse_repository(name: str) -> None:
    """Ignoring the name would act on a model of any repository."""
    if name:
        raise Unsupported("'repository_name' specification is not supported; repositories have no names")


def _index(message: Any) -> control.RepositoryIndex:
    _refuse_repository(message.repository_name)
    return control.RepositoryIndex(message.ready)


def _load(repository: str, model: str, parameters: Mapping[str, Any]) -> control.LoadModel:
    _refuse_repository(repository)
    config, files = "", {}
    for key, value in parameters.items():
        if key == "config" and isinstance(value, str):
            if len(config := value) > _MAX_CONFIG:
                raise TooMany(_MAX_CONFIG, "characters in its 'config'")
        elif key.startswith(_FILE) and isinstance(value, bytes):
            files[key.removeprefix(_FILE)] = value
        else:
            raise InvalidArgument(
                f"unrecognized load parameter {quote(key)}, or one of the wrong type: "
                f"there are 'config', a string of JSON, and '{_FILE}<version>/<name>', a file's bytes"
            )
    return control.LoadModel(model, config, files)


def _load_over_http(path: Mapping[str, str], body: Control) -> control.LoadModel:
    given = body.parameters or {}
    parameters = {key: from_base64(key, value) if key.startswith(_FILE) else value for key, value in given.items()}
    return _load(path.get("repository", ""), path["model"], parameters)


def _unload(repository: str, model: str, parameters: Mapping[str, Any]) -> control.UnloadModel:
    _refuse_repository(repository)
    if unknown := parameters.keys() - {"unload_dependents"}:
        raise InvalidArgument(f"unrecognized unload parameter {quote(min(unknown))}; there is only 'unload_dependents'")
    return control.UnloadModel(model, flag("unload_dependents", parameters.get("unload_dependents", False)))


def _require_ready(ready: bool) -> None:
    if not ready:
        raise InvalidArgument("Model version not ready")


def _metadata_fields(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """gRPC's properties are all text."""
    properties = metadata.get("properties", {})
    as_text = {key: value if isinstance(value, str) else json.dumps(value) for key, value in properties.items()}
    return {**metadata, "properties": as_text}


def _log_fields(settings: Mapping[str, Any]) -> dict[str, Any]:
    kinds = {bool: "bool_param", int: "uint32_param", str: "string_param"}
    return {"settings": {key: {kinds[type(value)]: value} for key, value in settings.items()}}


def _model_endpoint(
    name: str,
    group: str,
    kind: Callable[[str, str], control.ControlCall[Any]],
    paths: Sequence[str],
    description: str,
    grpc_fields: Callable[[Any], dict[str, Any]],
    **http: Any,
) -> Endpoint:
    """For a call that takes a model's name and version. `name` is the gRPC method's."""

    def from_path(path: Mapping[str, str], body: None) -> control.ControlCall[Any]:
        return kind(path.get("model", ""), path.get("version", ""))

    method = GrpcMethod(name, lambda message: kind(message.name, message.version), grpc_fields)
    return Endpoint(name, group, [HttpRoute("GET", paths, description, from_path, **http)], method)


_CORE = (
    # Over HTTP, the port answers the server's probes itself.
    Endpoint(
        "ServerReady",
        "health",
        grpc=GrpcMethod("ServerReady", lambda message: control.ServerReady(), lambda ready: {"ready": ready}),
    ),
    _model_endpoint(
        "ModelReady",
        "health",
        control.ModelReady,
        under(MODEL_PATHS, "/ready"),
        "200 if the model can take requests, else 400.",
        lambda ready: {"ready": ready},
        write=_require_ready,
        content_type="text/plain",
    ),
    Endpoint(
        "ServerMetadata",
        "metadata",
        [
            HttpRoute(
                "GET",
                ["/v2"],
                "The server's name, version and protocol extensions.",
                lambda path, body: control.ServerMetadata(),
            )
        ],
        GrpcMethod("ServerMetadata", lambda message: control.ServerMetadata(), dict),
    ),
    # Before ModelMetadata, or /v2/models/stats would mean a model named `stats`.
    _model_endpoint(
        "ModelStatistics",
        "statistics",
        control.ModelStatistics,
        under(("/v2/models", *MODEL_PATHS), "/stats"),
        "Counts and durations, for each ready version.",
        lambda rows: {"model_stats": rows},
        write=lambda rows: {"model_stats": rows},
    ),
    _model_endpoint(
        "ModelMetadata",
        "metadata",
        control.ModelMetadata,
        MODEL_PATHS,
        "The model's versions, inputs and outputs.",
        _metadata_fields,
    ),
    _model_endpoint(
        "ModelConfig",
        "model-config",
        control.ModelConfig,
        under(MODEL_PATHS, "/config"),
        "The model's completed config.",
        lambda config: {"config": to_message(config)},
    ),
    Endpoint(
        "RepositoryIndex",
        "model-repository",
        [
            HttpRoute(
                "POST",
                under(_REPOSITORY_PATHS, "/index"),
                "Every model's versions, their states, and the reason for each that does not serve.",
                lambda path, body: control.RepositoryIndex(body.ready),
                Index,
            )
        ],
        GrpcMethod("RepositoryIndex", _index, lambda rows: {"models": rows}),
    ),
    Endpoint(
        "RepositoryModelLoad",
        "model-repository",
        [
            HttpRoute(
                "POST",
                under(_REPOSITORY_PATHS, "/models/{model}/load"),
                "Load or reload a model, and wait for it. The parameter `config` is JSON that replaces its config.",
                _load_over_http,
                Control,
            )
        ],
        GrpcMethod(
            "RepositoryModelLoad",
            lambda message: _load(message.repository_name, message.model_name, parameter_values(message.parameters)),
        ),
    ),
    Endpoint(
        "RepositoryModelUnload",
        "model-repository",
        [
            HttpRoute(
                "POST",
                under(_REPOSITORY_PATHS, "/models/{model}/unload"),
                "Unload a model once its requests have ended. `unload_dependents` also unloads an ensemble's steps.",
                lambda path, body: _unload(path.get("repository", ""), path["model"], body.parameters or {}),
                Control,
            )
        ],
        GrpcMethod(
            "RepositoryModelUnload",
            lambda message: _unload(message.repository_name, message.model_name, parameter_values(message.parameters)),
        ),
    ),
    Endpoint(
        "LogSettings",
        "logging",
        [
            HttpRoute("GET", ["/v2/logging"], "The log settings.", lambda path, body: control.ChangeLogSettings()),
            HttpRoute(
                "POST",
                ["/v2/logging"],
                "Change the given settings, and return all.",
                lambda path, body: control.ChangeLogSettings(body),
                dict[str, Any],
            ),
        ],
        GrpcMethod(
            "LogSettings", lambda message: control.ChangeLogSettings(parameter_values(message.settings)), _log_fields
        ),
    ),
)
