"""The blocking client over HTTP."""

import contextlib
import http.client
import json
import select
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

from despina.plugins.errors import Code, Error, error_for
from despina_predict.model import Model, Tensors
from despina_tools.client import wire
from despina_tools.client.endpoint import Endpoint
from despina_tools.client.remote import KEY_HINT, Remote

_CODES = {400: Code.INVALID_ARG, 404: Code.NOT_FOUND, 501: Code.UNSUPPORTED, 503: Code.UNAVAILABLE}


class HttpRemote(Remote):
    def __init__(self, endpoint: Endpoint, binary: bool = True) -> None:
        super().__init__(endpoint)
        self._binary = binary
        self._connection = (
            http.client.HTTPSConnection(
                endpoint.host, endpoint.port, timeout=endpoint.timeout, context=endpoint.tls_context()
            )
            if endpoint.tls
            else http.client.HTTPConnection(endpoint.host, endpoint.port, timeout=endpoint.timeout)
        )

    def close(self) -> None:
        self._connection.close()

    def metadata(self, name: str, version: str = "") -> dict[str, Any]:
        return dict(self._json(self.endpoint.model_path(name, version)))

    def config(self, name: str, version: str = "") -> dict[str, Any]:
        return dict(self._json(f"{self.endpoint.model_path(name, version)}/config"))

    def statistics(self, name: str = "", version: str = "") -> list[dict[str, Any]]:
        path = self.endpoint.model_path(name, version) if name else "/v2/models"
        return list(self._json(f"{path}/stats").get("model_stats", ()))

    def index(self) -> list[dict[str, str]]:
        return list(self._json("/v2/repository/index", {}))

    def load(self, name: str, config: Mapping[str, Any]) -> None:
        body = wire.http_body({"parameters": {"config": json.dumps(config)}})
        with self._exchange(f"/v2/repository/models/{urllib.parse.quote(name, '')}/load", *body) as response:
            response.read()

    def unload(self, name: str) -> None:
        with self._exchange(f"/v2/repository/models/{urllib.parse.quote(name, '')}/unload", b"", {}) as response:
            response.read()

    def infer(self, model: Model, query: wire.Query) -> Tensors:
        body = wire.http_body(*wire.http_request(query, self._binary))
        with self._exchange(f"{self.endpoint.model_path(model.name, model.version)}/infer", *body) as response:
            length = response.getheader(wire.HEADER_LENGTH)
            return wire.http_answer(response.read(), None if length is None else int(length))

    def stream(self, model: Model, query: wire.Query) -> Iterator[Tensors]:
        path = f"{self.endpoint.model_path(model.name, model.version)}/generate_stream"
        with self._exchange(path, *wire.http_body(wire.generate_request(query))) as response:
            for line in response:
                if line.startswith(b"data:"):
                    event = json.loads(line[5:])
                    if "error" in event and "error" not in model.outputs:
                        raise Error(str(event["error"]))
                    answer = wire.generate_answer(model, event)
                    yield {name: array for name, array in answer.items() if name in (query.outputs or answer)}

    def _json(self, path: str, document: Mapping[str, Any] | None = None) -> Any:
        body, headers = (None, {}) if document is None else wire.http_body(document)
        with self._exchange(path, body, headers) as response:
            return json.loads(response.read())

    @contextlib.contextmanager
    def _exchange(
        self, path: str, body: bytes | None, headers: Mapping[str, str]
    ) -> Iterator[http.client.HTTPResponse]:
        endpoint, connection, response = self.endpoint, self._connection, None
        if connection.sock is not None and select.select([connection.sock], [], [], 0)[0]:
            # The server closed it while it was idle.
            connection.close()
        try:
            # A server that refuses a large body may stop reading it, and its answer says why.
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                method = "GET" if body is None else "POST"
                connection.request(method, endpoint.prefix + path, body, {**headers, **dict(endpoint.headers)})
            response = connection.getresponse()
            if response.status != 200:
                message = wire.http_error(response.status, response.read())
                if response.status == 401:
                    message += KEY_HINT
                raise error_for(_CODES.get(response.status, Code.INTERNAL), message)
            yield response
        except OSError as error:
            raise endpoint.unreachable(error.strerror or error) from None
        except (http.client.HTTPException, KeyError, ValueError):
            raise endpoint.unreachable("its reply is cut short or is not the KServe protocol") from None
        finally:
            if response is None or not response.isclosed():
                connection.close()
