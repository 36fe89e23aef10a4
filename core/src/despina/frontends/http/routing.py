"""What the route files share. A handler takes the plain request, and `route` says who may call it."""

import functools
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.convertors import Convertor, register_url_convertor

from despina.base.errors import InvalidArgument
from despina.frontends.access import Denied
from despina.frontends.gate import AdmissionController
from despina.frontends.http.head import Route
from despina.frontends.http.replies import Refusal
from despina.protocol.json_values import UNPARSABLE, check_depth, dumps, parse

T = TypeVar("T")
Handler = Callable[[Request], Awaitable[Any]]


class _Digits(Convertor[str]):
    regex = "[0-9]+"

    def convert(self, value: str) -> str:
        return value

    def to_string(self, value: str) -> str:
        return value


register_url_convertor("digits", _Digits())


def check_access(gate: AdmissionController, group: str, route: Route) -> None:
    try:
        gate.access.check("http", group, route.headers)
    except Denied as denied:
        raise denial(gate, denied) from None


def denial(gate: AdmissionController, denied: Denied) -> Refusal:
    gate.refused["http", "access"] += 1
    return Refusal(401 if denied.reason == "unauthenticated" else 403, denied.message)


class Routes:
    def __init__(self, app: FastAPI, gate: AdmissionController, max_body: int) -> None:
        self._app = app
        self.gate = gate
        self.max_body = max_body
        self.call = gate.gateway.call

    def route(
        self, method: str, paths: str | Sequence[str], group: str, *, suffix: str = "", body: Any = None
    ) -> Callable[[Handler], Handler]:
        """A handler returns a response, plain data for JSON, or None for an empty body.

        Its docstring, and the type of `body`, describe it at /docs.
        """

        def register(handler: Handler) -> Handler:
            @functools.wraps(handler)
            async def guarded(request: Request) -> Response:
                check_access(self.gate, group, request.state.head.route)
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
                    include_in_schema=group != "public",
                    openapi_extra=_description(path + suffix, body),
                )
            return handler

        return register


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


def read_body(request: Request, kind: type[T]) -> T:
    """The JSON body as a msgspec type. An empty one counts as `{}`."""
    check_depth(document := parse(bytes(request.state.body).strip() or b"{}"))
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        raise InvalidArgument(f"{UNPARSABLE}: {error}") from None
