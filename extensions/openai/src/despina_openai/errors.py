"""Errors in OpenAI's shape."""

from typing import Any

from despina import Code, Error

_STATUSES = {Code.INVALID_ARG: 400, Code.UNSUPPORTED: 400, Code.NOT_FOUND: 404, Code.UNAVAILABLE: 503}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# How vLLM words a prompt that is too long. Clients shorten a conversation when they see the code.
_TOO_LONG = ("maximum context length", "maximum model length")


class Refusal(Error):
    """A field of the request is wrong, or cannot be honoured."""

    code = Code.INVALID_ARG

    def __init__(self, message: str, param: str | None) -> None:
        super().__init__(message)
        self.param = param


def body(status: int, message: str, param: str | None = None, code: str | None = None) -> dict[str, Any]:
    kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def explain(error: Error) -> tuple[int, dict[str, Any]]:
    status = _STATUSES.get(error.code, 500)
    if status == 404:
        return status, body(status, error.message, "model", "model_not_found")
    if isinstance(error, Refusal):
        return status, body(status, error.message, error.param)
    too_long = status == 400 and any(words in error.message for words in _TOO_LONG)
    return status, body(status, error.message, code="context_length_exceeded" if too_long else None)
