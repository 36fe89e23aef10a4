"""`Model`: a name and a version on a server."""

import dataclasses
from typing import TYPE_CHECKING, Any

from despina_embed.enums import ModelBatchFlag, ModelTxnPropertyFlag
from despina_embed.server import version_text
from tritonserver._errors import InvalidArgumentError, triton_errors
from tritonserver._iterators import AsyncResponseIterator, ResponseIterator
from tritonserver._records import InferenceRequest

if TYPE_CHECKING:
    from tritonserver._server import Server


class Model:
    """Version -1 lets the server choose. As on Triton, a response sets `version` to the one that answered."""

    def __init__(
        self, server: "Server", name: str, version: int = -1, state: str | None = None, reason: str | None = None
    ) -> None:
        self._server = server
        self.name = name
        self.version = version
        self.state = state
        self.reason = reason

    def __repr__(self) -> str:
        return str({"name": self.name, "version": self.version, "state": self.state})

    def create_request(self, **fields: Any) -> InferenceRequest:
        return InferenceRequest(self, **fields)

    def infer(
        self, inference_request: InferenceRequest | None = None, raise_on_error: bool = True, **fields: Any
    ) -> ResponseIterator:
        """Submit a request now. `fields` are those of `InferenceRequest`, in place of one."""
        return ResponseIterator(self._server._running(), self._request(inference_request, fields), raise_on_error)

    def async_infer(
        self, inference_request: InferenceRequest | None = None, raise_on_error: bool = True, **fields: Any
    ) -> AsyncResponseIterator:
        """`infer`, for `async for`. The call itself is not awaited."""
        return AsyncResponseIterator(self._server._running(), self._request(inference_request, fields), raise_on_error)

    def _request(self, given: InferenceRequest | None, fields: dict[str, Any]) -> InferenceRequest:
        if given is None:
            return InferenceRequest(self, **fields)
        if not isinstance(given, InferenceRequest):
            raise InvalidArgumentError(f"a {type(given).__name__} is no InferenceRequest; pass tensors as inputs=...")
        return dataclasses.replace(given, **fields) if fields else given

    @triton_errors()
    def ready(self) -> bool:
        return self._server._running().model_ready(self.name, self.version)

    @triton_errors()
    def metadata(self) -> dict[str, Any]:
        return self._server._running().metadata(self.name, version_text(self.version))

    @triton_errors()
    def config(self, config_version: int = 1) -> dict[str, Any]:
        return self._server._running().model_config(self.name, self.version, config_version)

    @triton_errors()
    def statistics(self) -> dict[str, Any]:
        return self._server._running().model_statistics(self.name, self.version)

    @triton_errors()
    def batch_properties(self) -> ModelBatchFlag:
        return self._server._running().batch_properties(self.name, self.version)

    @triton_errors()
    def transaction_properties(self) -> ModelTxnPropertyFlag:
        return self._server._running().transaction_properties(self.name, self.version)
