"""`Routes`, with which the core and plugins add routes to the HTTP port."""

import copy
import functools
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.convertors import Convertor, register_url_convertor
from starlette.routing import compile_path

from despina.base.client import Client
from despina.base.errors import InvalidArgument, quote
from despina.base.gateway import ThreadsafeGateway
from despina.base.offload import offload
from despina.base.tensors import copy_bytes
from despina.frontends.endpoints import GROUPS, PUBLIC
from despina.frontends.http.head import Route
from despina.frontends.http.port import Action
from despina.frontends.http.router import Router
from despina.protocol.compression import decompress
from despina.protocol.json_values import UNPARSABLE, check_depth, dumps, parse
from despina.protocol.limits import HEAVY, LIGHT, MAX_FIELDS
from despina.protocol.plan import Buffer

T = TypeVar("T")
Handler = Callable[[Request], Awaitable[Any]]


class _Digits(Convertor[str]):
    regex = "[0-9]+"

    def convert(self, value: str) -> str:
        return value

    def to_string(self, value: str) -> str:
        return value


register_url_convertor("digits", _Digits())


class DirectRoute(NamedTuple):
    method: str
    pattern: re.Pattern[str]
    group: str
    choose: Callable[[Route, dict[str, str]], Action | None]


class Routes:
    """The routes of the HTTP port in one process. The core adds its own, and `despina_api_routes` those of plugins.

    A path is a template, such as `/v2/models/{model}/predict`. The port checks a route's access group, and admits its
    requests, before the route sees them.
    """

    def __init__(self, app: FastAPI, port: Router, prefixes: Sequence[str]) -> None:
        self.prefixes = prefixes
        """Those under which `despina_routes` has added routers. A route that is added here comes before theirs."""
        self._app = app
        self._port = port
        self.admission = port.admission
        self.call = port.admission.gateway.call
        self.client = Client(ThreadsafeGateway(port.admission.gateway))
        """For a route that works in threads, like the client that a router of `despina_routes` gets."""
        self.direct_routes: list[DirectRoute] = []
        self._describers: list[tuple[str, Callable[[dict[str, Any]], Awaitable[None]]]] = []

    def direct(
        self,
        method: str,
        paths: Sequence[str],
        group: str,
        choose: Callable[[Route, dict[str, str]], Action | None],
        *,
        suffix: str = "",
    ) -> None:
        """Add a route that runs by callbacks, with no task and no FastAPI.

        `choose` gets a `Route` and the path's parameters, once for all requests that share them, and returns their
        action. An ordinary route of the same path describes it in /openapi.json. That one also gets the requests for
        which `choose` returns None, and those that the action passes to `head.route.application`.
        """
        _check_group(group)
        for path in paths:
            self.direct_routes.append(DirectRoute(method, compile_path(path + suffix)[0], group, choose))

    def describe(self, group: str, extend: Callable[[dict[str, Any]], Awaitable[None]]) -> None:
        """Have `extend` change the OpenAPI document each time that a caller who may use `group` asks for it."""
        _check_group(group)
        self._describers.append((group, extend))

    async def openapi(self, request: Request) -> dict[str, Any]:
        """The OpenAPI document, as this caller may see it."""
        document = self._app.openapi()
        extensions = [each for group, each in self._describers if self._port.allows(group, request.state.head.route)]
        if extensions:
            document = copy.deepcopy(document)
        for extend in extensions:
            await extend(document)
        return document

    async def plain_body(self, request: Request) -> Buffer:
        """The body, decompressed. That much counts against the server's budget until the request has been answered."""
        body: Buffer = request.state.take_body()
        coding = request.state.head.route.text(b"content-encoding").lower()
        if coding in ("", "identity"):
            return body
        # Whatever its size, it may hold the most that is allowed.
        return await _offload(request, len(body), decompress, body, coding, self._port.max_body)

    async def decode(self, request: Request, size: int, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function that decodes `size` bytes: in a thread if they are many, charging what it reserves."""
        if size > LIGHT:
            return await _offload(request, size, function, *arguments)
        return function(*arguments)

    async def compute(self, size: int, function: Callable[..., T], *arguments: Any, model: str = "") -> T:
        """Call a function that reads or writes `size` bytes of text: in a thread, if that would stall the loop.

        There, the jobs for one `model` take turns with those for others.
        """
        if size > HEAVY:
            return await offload(size, function, *arguments, owner=model)
        return function(*arguments)

    def route(
        self, method: str, paths: str | Sequence[str], group: str, *, suffix: str = "", body: Any = None
    ) -> Callable[[Handler], Handler]:
        """Add an ordinary route. Its async handler returns a response, plain data for JSON, or None for an empty body.

        Its docstring, and the type of `body`, describe it at /docs.
        """
        _check_group(group)

        def register(handler: Handler) -> Handler:
            @functools.wraps(handler)
            async def guarded(request: Request) -> Response:
                self._port.check_access(group, request.state.head.route)
                result = await handler(request)
                if isinstance(result, Response):
                    return result
                return Response(b"" if result is None else dumps(result), media_type="application/json")

            for path in (paths,) if isinstance(paths, str) else paths:
                self._app.add_api_route(
                    path + suffix,
                    guarded,
                    methods=[method],
                    tags=[group],
                    response_model=None,
                    include_in_schema=group != PUBLIC,
                    openapi_extra=_description(path + suffix, body),
                )
            return handler

        return register


def _check_group(group: str) -> None:
    if group not in (PUBLIC, *GROUPS):
        raise ValueError(f"there is no group {quote(group)}")


def _description(path: str, body: Any) -> dict[str, Any]:
    digits = {"type": "string", "pattern": "^[0-9]+$"}
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": digits if kind else {"type": "string"}}
        for name, kind in re.findall(r"{(\w+)(:digits)?}", path)
    ]
    error = {"type": "object", "properties": {"error": {"type": "string"}}, "required": ["error"]}
    failure = {"description": "What went wrong", "content": {"application/json": {"schema": error}}}
    described: dict[str, Any] = {"parameters": parameters, "responses": {"default": failure}}
    if body is not None:
        [schema], parts = msgspec.json.schema_components([body], ref_template="{name}")
        described["requestBody"] = {"content": {"application/json": {"schema": _inlined(schema, parts)}}}
    return described


def _inlined(schema: Any, parts: dict[str, Any]) -> Any:
    if isinstance(schema, dict):
        schema = parts[schema["$ref"]] if "$ref" in schema else schema
        return {key: _inlined(value, parts) for key, value in schema.items()}
    return [_inlined(item, parts) for item in schema] if isinstance(schema, list) else schema


def named_model(request: Request) -> tuple[str, str]:
    """The model and version in the path. Either may be empty."""
    return request.path_params.get("model", ""), request.path_params.get("version", "")


def read_body(body: Buffer, kind: type[T]) -> T:
    """A control call's JSON as a msgspec type. An empty body counts as `{}`."""
    text = copy_bytes(body)
    check_depth(document := parse(text, max_values=MAX_FIELDS) if text and not text.isspace() else {})
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        raise InvalidArgument(f"{UNPARSABLE}: {error}") from None


async def _offload(request: Request, size: int, function: Callable[..., T], *arguments: Any) -> T:
    model = request.state.connection.claim().model
    return await offload(size, function, *arguments, charge=request.state.charge, owner=model)
