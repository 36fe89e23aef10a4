"""What HTTP and gRPC both do around an inference request, apart from decoding and encoding it."""

import re

from despina.base.control import ModelMetadata
from despina.base.errors import Code, Error, InvalidArgument, explained, quote
from despina.base.gateway import Gateway
from despina.base.parameters import is_reserved
from despina.base.records import Request, Response
from despina.base.tensors import packing_work
from despina.frontends.net.access import Access, Headers
from despina.protocol.json_values import TOO_DEEP


async def decoding_fault(gateway: Gateway, model: str, version: str, exception: BaseException) -> Error:
    """The error to answer with. If the request's model is unknown too, that matters more."""
    # A value that the parser could just take may be too deep to quote.
    error = InvalidArgument(TOO_DEEP) if isinstance(exception, RecursionError) else explained(exception)
    if error.code is not Code.INVALID_ARG or not model:
        return error
    try:
        await gateway.call(ModelMetadata(model, version))
    except Error as unknown:
        return unknown
    return error if f"'{model}'" in error.message else Error(f"{error.message} (model '{model}')", error.code)


class Forwarder:
    """Picks the headers that become a request's parameters."""

    def __init__(self, pattern: str, access: Access) -> None:
        flags = re.NOFLAG if pattern.startswith("(?-i)") else re.IGNORECASE
        self._pattern = re.compile(pattern.removeprefix("(?-i)"), flags) if pattern else None
        self._secret = access.secret_headers
        self.active = self._pattern is not None

    def parameters(self, headers: Headers) -> dict[str, str]:
        """The names in `headers` are as the client wrote them."""
        if self._pattern is None:
            return {}
        chosen = {}
        for name, value in headers.items():
            key = name.decode("latin-1")
            if self._pattern.search(key) and name.lower() not in self._secret:
                if is_reserved(key.lower()):
                    raise InvalidArgument(f"header {quote(key)} cannot be forwarded: that parameter is reserved")
                chosen[key] = value.decode(errors="replace")
        return chosen


def add_parameters(request: Request, forwarded: dict[str, str]) -> None:
    """A header wins: a proxy may have set it to say who the caller is."""
    request.parameters = {**request.parameters, **forwarded}


def text_weight(response: Response, *, numbers: bool) -> int:
    """Roughly the bytes of text that writing a response takes. `numbers` says whether those are written as text."""
    weight = 0
    for tensor in response.outputs.values():
        if numbers or tensor.dtype.hasobject:
            weight += max(tensor.size * 20, packing_work(tensor))
    return weight
