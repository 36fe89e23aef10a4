"""The blocking client over gRPC."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import grpc

from despina.plugins.errors import Code, Error, error_for
from despina.plugins.schema import SERVICE, message_class, to_dict
from despina_predict.model import Model, Tensors
from despina_tools.client import wire
from despina_tools.client.endpoint import Endpoint
from despina_tools.client.remote import KEY_HINT, Remote

_CODES = {"INVALID_ARGUMENT": Code.INVALID_ARG, "NOT_FOUND": Code.NOT_FOUND, "UNIMPLEMENTED": Code.UNSUPPORTED}
_OPTIONS = (("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0))


class GrpcRemote(Remote):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        if endpoint.tls_context() is None:
            self._channel = grpc.insecure_channel(endpoint.authority, _OPTIONS)
        else:
            credentials = grpc.ssl_channel_credentials(endpoint.ca_file.read_bytes() if endpoint.ca_file else None)
            self._channel = grpc.secure_channel(endpoint.authority, credentials, _OPTIONS)

    def close(self) -> None:
        self._channel.close()

    def metadata(self, name: str, version: str = "") -> dict[str, Any]:
        return self._ask("ModelMetadata", name=name, version=version)

    def config(self, name: str, version: str = "") -> dict[str, Any]:
        return dict(self._ask("ModelConfig", name=name, version=version).get("config", {}))

    def statistics(self, name: str = "", version: str = "") -> list[dict[str, Any]]:
        return list(self._ask("ModelStatistics", name=name, version=version)["model_stats"])

    def index(self) -> list[dict[str, str]]:
        return list(self._ask("RepositoryIndex")["models"])

    def infer(self, model: Model, query: wire.Query) -> Tensors:
        return wire.grpc_answer(self._call("ModelInfer", wire.grpc_request(model, query)))

    def stream(self, model: Model, query: wire.Query) -> Iterator[Tensors]:
        request = wire.grpc_request(
            model, dataclasses.replace(query, parameters={**query.parameters, **wire.WANT_FINAL})
        )
        method: Any = self._channel.stream_stream(
            f"/{SERVICE.full_name}/ModelStreamInfer", None, message_class("ModelStreamInferResponse").FromString
        )
        call = method(iter([request.SerializeToString()]), self.endpoint.timeout, self.endpoint.headers)
        with self._translated(), contextlib.ExitStack() as stack:
            stack.callback(call.cancel)
            for reply in call:
                if reply.error_message:
                    raise Error(reply.error_message)
                if reply.infer_response.outputs:
                    yield wire.grpc_answer(reply.infer_response)
                if wire.is_final(reply.infer_response):
                    return

    def _ask(self, name: str, /, **fields: str) -> dict[str, Any]:
        return to_dict(self._call(name, message_class(f"{name}Request")(**fields)))

    def _call(self, name: str, request: Any) -> Any:
        method: Any = self._channel.unary_unary(
            f"/{SERVICE.full_name}/{name}", None, message_class(f"{name}Response").FromString
        )
        with self._translated():
            return method(request.SerializeToString(), self.endpoint.timeout, self.endpoint.headers)

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            status, details = error.code().name, error.details() or ""
            if status == "DEADLINE_EXCEEDED" or details.startswith(("failed to connect", "errors resolving", "DNS")):
                raise self.endpoint.unreachable(details.rpartition(": ")[2]) from None
            message = details or status
            if status == "UNAUTHENTICATED":
                message += KEY_HINT
            raise error_for(_CODES.get(status, Code.INTERNAL), message) from None
