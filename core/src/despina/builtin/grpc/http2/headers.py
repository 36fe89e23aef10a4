"""Turns a request's header block into what its call needs.

Every call has its own timeout and metadata. The fields that say which method is called, how and by whom are the same
from call to call, so their meaning, a `CallTemplate`, is worked out once and cached.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

from despina.builtin.grpc.http2.bounds import MAX_METADATA
from despina.builtin.grpc.http2.compression import WINDOW_BITS
from despina.builtin.grpc.http2.hpack import ENTRY_OVERHEAD, HpackDecoder, Value, literal, most_bytes, text_of
from despina.builtin.grpc.http2.metadata import DEFINING, HeaderLayout, Malformed, is_value, read_metadata, show
from despina.builtin.grpc.http2.responses import ACCEPTED, RESPONSE, refusal
from despina.builtin.grpc.interface import Handler, Refusal, Service, Status, Stream
from despina.plugins.inference import NotKept

# The units of grpc-timeout, by their letters.
_SECONDS = dict(zip(b"HMSmun", (3600.0, 60.0, 1.0, 1e-3, 1e-6, 1e-9), strict=True))

_MOST_USUAL_FIELDS = 16

# The bounds of each connection's caches.
_MAX_LAYOUTS, _MAX_TEMPLATES = 32, 256
_LONGEST_KEPT = 1024  # A layout with more bytes of names, or a template with more of values, is not cached.


@dataclass(slots=True)
class CallTemplate:
    """What the calls with the same method, encodings and credentials share."""

    open: Callable[[Stream], Handler]
    """Begins a call in the service. Raises `Refusal` or `Malformed`."""
    response: bytes = RESPONSE
    """The header block that begins the response."""
    inflate: int = 0
    """zlib's `wbits` for requests, or 0 if they may not be compressed."""
    deflate: int = 0
    """The same for responses."""
    probe: bool = False


class HeaderReader:
    """Owns one connection's HPACK decoder, and its caches of layouts and templates. The `Session` calls it."""

    def __init__(self, service: Service, compress: bool) -> None:
        self.decoder = HpackDecoder()
        self._find_layout = functools.lru_cache(_MAX_LAYOUTS)(functools.partial(_make_layout, service))
        self._find_template = functools.lru_cache(_MAX_TEMPLATES)(
            functools.partial(_make_template, service, compress, self.decoder)
        )

    def read(self, block: bytes) -> tuple[CallTemplate, HeaderLayout, list[Value], float, int]:
        """The call's template, layout and values; its timeout in seconds, or 0; and its content's length, or -1.

        Faulty headers give a template whose `open` raises.
        """
        decoder = self.decoder
        names, values = decoder.decode(block)
        try:
            if decoder.saw_forbidden_byte or (
                len(names) * decoder.largest_field > MAX_METADATA and most_bytes(names, values) > MAX_METADATA
            ):
                _check_every_value(names, decoder.texts(values))
            try:
                layout = self._find_layout(*names)
            except NotKept as outcome:
                layout = outcome.result
            try:
                template = self._find_template(layout.shared_names, layout.pick_shared(values))
            except NotKept as outcome:
                template = outcome.result
            timeout = _seconds(text_of(values[layout.timeout_at])) if layout.timeout_at else 0.0
            length = _length(text_of(values[layout.length_at])) if layout.length_at else -1
        except _Refused as refused:
            return refused.template, _NO_FIELDS, [], 0.0, -1
        except Malformed:
            return _MALFORMED, _NO_FIELDS, [], 0.0, -1
        return template, layout, values, timeout, length


def _check_every_value(names: Sequence[bytes], texts: Sequence[bytes]) -> None:
    size = 0
    for name, text in zip(names, texts, strict=True):
        size += ENTRY_OVERHEAD + len(name) + len(text)
        if size > MAX_METADATA:
            raise _Refused(Status.RESOURCE_EXHAUSTED, f"too much metadata: the limit is {MAX_METADATA} bytes")
        if not is_value(text.strip(b" \t")):
            raise Malformed


def _make_layout(service: Service, *names: bytes) -> HeaderLayout:
    layout = HeaderLayout(service.credentials, *names)
    if sum(map(len, names)) > _LONGEST_KEPT:
        raise NotKept(layout)
    return layout


def _make_template(
    service: Service, compress: bool, decoder: HpackDecoder, names: Sequence[bytes], values: Sequence[Value]
) -> CallTemplate:
    # `decoder.texts` never decodes an entry twice, which matters if a block names one many times. But it rewrites the
    # table, so that the next call has another cache key. So it is used only for unusually many fields.
    texts = decoder.texts(values) if len(values) > _MOST_USUAL_FIELDS else list(map(text_of, values))
    defining: dict[bytes, bytes] = {}
    credentials = []
    for name, value in zip(names, texts, strict=True):
        if name not in DEFINING:
            try:
                credentials.append(read_metadata(name, value))
            except Refusal as fault:
                raise _Refused(fault.status, fault.message, 400) from None
        elif not is_value(value):
            raise Malformed
        else:
            # Repeated fields are one list, which only grpc-accept-encoding may be.
            defining[name] = defining[name] + b"," + value if name in defining else value
    _check_is_grpc(defining)
    method = service.method(defining[b":path"], credentials)
    template = CallTemplate(method.open, probe=method.probe)
    _choose_compression(template, defining, compress)
    if sum(map(len, texts)) > _LONGEST_KEPT:
        raise NotKept(template)
    return template


def _check_is_grpc(fields: dict[bytes, bytes]) -> None:
    method = fields.get(b":method")
    if not method or (method != b"CONNECT" and not (fields.get(b":scheme") and fields.get(b":path"))):
        raise Malformed
    if fields.get(b"te", b"trailers").lower() != b"trailers":
        raise Malformed
    kind = fields.get(b"content-type", b"").lower()
    if not kind.startswith(b"application/grpc") or kind.startswith((b"application/grpc-web", b"application/grpc+json")):
        raise _Refused(Status.INVALID_ARGUMENT, "this port serves gRPC: send content-type application/grpc", 415)
    if method != b"POST":
        raise _Refused(Status.INTERNAL, f"a gRPC call is a POST, not {show(method)}", 405)


def _choose_compression(template: CallTemplate, fields: dict[bytes, bytes], compress: bool) -> None:
    if (encoding := fields.get(b"grpc-encoding", b"identity")) != b"identity":
        if encoding not in WINDOW_BITS:
            raise _Refused(Status.UNIMPLEMENTED, f"grpc-encoding is {show(encoding)}; use gzip or deflate")
        template.response += ACCEPTED
        template.inflate = WINDOW_BITS[encoding]
    if compress:
        accepted = fields.get(b"grpc-accept-encoding", b"").replace(b" ", b"").split(b",")
        if encoding := next((name for name in WINDOW_BITS if name in accepted), b""):
            template.response += literal(b"grpc-encoding", encoding)
            template.deflate = WINDOW_BITS[encoding]


def _seconds(timeout: bytes) -> float:
    digits = timeout[:-1]
    if len(digits) > 8 or not digits.isdigit() or timeout[-1] not in _SECONDS:
        raise _Refused(Status.INTERNAL, f"grpc-timeout is {show(timeout)}, not up to 8 digits and a unit", 400)
    return (int(digits) or 1e-9) * _SECONDS[timeout[-1]]


def _length(length: bytes) -> int:
    if not (length.isdigit() and len(length) < 20):
        raise Malformed
    return int(length)


class _Refused(Exception):
    """Headers that HTTP/2 allows and gRPC does not."""

    def __init__(self, status: Status, message: str, http_status: int = 200) -> None:
        def refuse(stream: Stream) -> NoReturn:
            raise Refusal(status, message)

        self.template = CallTemplate(refuse, refusal(http_status))


def _reject(stream: Stream) -> NoReturn:
    raise Malformed


_MALFORMED = CallTemplate(_reject)
_NO_FIELDS = HeaderLayout((), b":method", b":path")
