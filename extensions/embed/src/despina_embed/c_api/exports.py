"""The functions that `libtritonserver.so` calls by name, on the host's threads.

Each returns nothing, a number or bytes. The library passes what they raise to `explain`. Servers and options are known
by number, so a handle that is null or has been deleted is an error and not a crash.
"""

import itertools
import json
import sys
from typing import Any

from despina.backend.cuda import gpu
from despina.plugins.errors import Code, Error, InvalidArgument, NotFound, explained, quote
from despina.plugins.frontends import relax_collector
from despina.plugins.gateway import Request
from despina_embed.c_api import sources
from despina_embed.c_api.delivery import Deliver
from despina_embed.c_api.options import OptionsBuilder
from despina_embed.c_api.server import HostedServer
from despina_embed.c_api.values import Input, Parameter, read_input, read_parameters, write_text
from despina_embed.server import version_text

_SEQUENCE_START, _SEQUENCE_END = 1, 2

_handles = itertools.count(1)
_options: dict[int, OptionsBuilder] = {}
_servers: dict[int, HostedServer] = {}
_deliver: Deliver


def connect(deliver: Deliver, own_python: bool, digest: str) -> None:
    """The library's first call. `own_python` is false if the host is itself a Python program."""
    global _deliver
    if digest != sources.digest():
        raise Error("the library was built from another release of despina-embed")
    _deliver = deliver
    if own_python:
        sys.setswitchinterval(0.001)  # The longest that a host's thread waits for the server's.
        relax_collector()


def explain(exception: BaseException) -> tuple[int, bytes]:
    if isinstance(exception, UnicodeDecodeError):
        return Code.INVALID_ARG.value, write_text(f"a string is not UTF-8: {exception.object[:80]!r}")
    error = explained(exception)
    return error.code.value, write_text(error.message)


def new_options() -> int:
    handle = next(_handles)
    _options[handle] = OptionsBuilder()
    return handle


def delete_options(handle: int) -> None:
    _options.pop(handle, None)


def set_option(handle: int, setter: str, *values: Any) -> None:
    _builder(handle).set(setter, values)


def _builder(handle: int) -> OptionsBuilder:
    if handle not in _options:
        raise InvalidArgument("the options are null, or have been deleted")
    return _options[handle]


def new_server(options: int) -> int:
    server = HostedServer(_builder(options), _deliver)
    server.launch()
    handle = next(_handles)
    _servers[handle] = server
    return handle


def _server(handle: int) -> HostedServer:
    if (server := _servers.get(handle)) is None:
        raise InvalidArgument("the server is null, or has been deleted")
    return server


def _live(handle: int) -> HostedServer:
    server = _server(handle)
    server.check_live()
    return server


def stop_server(handle: int) -> None:
    _server(handle).stop()


def delete_server(handle: int) -> None:
    if handle in _servers:
        stop_server(handle)
        _servers.pop(handle, None)


def abandon_servers() -> None:
    for server in list(_servers.values()):
        server.abandon()


def is_live(handle: int) -> bool:
    return _live(handle).live()


def is_ready(handle: int) -> bool:
    return _live(handle).ready()


def _json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def server_metadata(handle: int) -> bytes:
    return _json(_live(handle).server_metadata())


def metrics(handle: int) -> bytes:
    return _live(handle).metrics_page().encode()


def model_is_ready(handle: int, model: str, version: int) -> bool:
    return _live(handle).model_ready(model, version)


def model_metadata(handle: int, model: str, version: int) -> bytes:
    return _json(_live(handle).metadata(model, version_text(version)))


def model_statistics(handle: int, model: str, version: int) -> bytes:
    return _json(_live(handle).model_statistics(model, version))


def model_config(handle: int, model: str, version: int, config_version: int) -> bytes:
    return _json(_live(handle).model_config(model, version, config_version))


def batch_properties(handle: int, model: str, version: int) -> int:
    return _live(handle).batch_properties(model, version)


def transaction_properties(handle: int, model: str, version: int) -> int:
    return _live(handle).transaction_properties(model, version)


def model_index(handle: int, only_ready: int) -> bytes:
    return _json(_live(handle).index(ready=bool(only_ready)))


def load_model(handle: int, model: str, parameters: list[Parameter]) -> None:
    _live(handle).load_with_parameters(model, read_parameters(parameters))


def unload_model(handle: int, model: str, dependents: int) -> None:
    _live(handle).unload(model, dependents=bool(dependents))


def poll(handle: int) -> None:
    _live(handle).poll_once()


def register_repository(handle: int, path: str, parameters: list[Parameter]) -> None:
    names = read_parameters(parameters)
    if len(names) != len(parameters) or not all(isinstance(name, str) for name in names.values()):
        raise InvalidArgument("each folder of a repository may be mapped once, to a name that is a STRING")
    _live(handle).register_repository(path, names)


def unregister_repository(handle: int, path: str) -> None:
    _live(handle).unregister_repository(path)


def check_model(handle: int, model: str, version: int) -> None:
    server = _server(handle)
    if not server.running:
        raise NotFound(f"Request for unknown model: {quote(model)} has no available versions: the server has stopped")
    if not server.serves(model, version_text(version)):
        server.describe(model, version_text(version))


def submit(
    handle: int,
    ticket: int,
    callbacks: bytes,
    model: str,
    version: int,
    request_id: str | None,
    flags: int,
    correlation_number: int,
    correlation_text: str | None,
    priority: int,
    timeout_us: int,
    inputs: list[Input],
    outputs: list[str],
    parameters: list[Parameter],
) -> None:
    request = Request(model, version_text(version), {each[0]: read_input(model, *each) for each in inputs})
    request.streaming = True
    request.id = request_id or ""
    request.outputs = tuple(outputs)
    request.priority = priority
    request.sequence_id = correlation_text or correlation_number
    if flags:
        request.sequence_start, request.sequence_end = bool(flags & _SEQUENCE_START), bool(flags & _SEQUENCE_END)
    if timeout_us:
        request.timeout_us = timeout_us
    if parameters:
        request.parameters = read_parameters(parameters)
    _server(handle).start_request(ticket, callbacks, request)


def cancel(handle: int, ticket: int) -> None:
    _server(handle).cancel_request(ticket)


def label(handle: int, model: str, version: int, output: str, index: int) -> bytes | None:
    properties = _live(handle).describe(model, version_text(version))["metadata"]["properties"]
    labels = properties.get("labels", {}).get(output, ())
    return write_text(labels[index]) if index < len(labels) and labels[index] else None


def copy_to_gpu(device: int, target: int, source: int, size: int) -> None:
    gpu(device).copy([(target, source, size)])
