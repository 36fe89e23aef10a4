"""The header blocks of responses. None uses the client's dynamic table."""

import re
from urllib.parse import quote_from_bytes

from despina.builtin.grpc.http2.hpack import literal
from despina.builtin.grpc.interface import Status

# These use HPACK's static table: its entry 31 is the name `content-type`, and its entry 8 is `:status: 200`.
_CONTENT_TYPE = b"\x0f\x10\x10application/grpc"
RESPONSE = b"\x88" + _CONTENT_TYPE
OK = literal(b"grpc-status", b"0")
ACCEPTED = literal(b"grpc-accept-encoding", b"identity,deflate,gzip")

_UNESCAPED = bytes(range(0x20, 0x7F)).replace(b"%", b"")
# Clients refuse trailers of more than 8 KiB, and then show nothing of the message.
_LONGEST_MESSAGE = 7000


def refusal(http_status: int) -> bytes:
    """The response's headers for a request that is not valid gRPC."""
    return b"\x08\x03%d" % http_status + _CONTENT_TYPE + ACCEPTED


def trailers(status: Status, message: str) -> bytes:
    block = literal(b"grpc-status", b"%d" % status)
    if not message:
        return block
    text = _escape(message[: _LONGEST_MESSAGE + 1])
    keep = min(len(message), _LONGEST_MESSAGE) // 2
    while len(text) > _LONGEST_MESSAGE:
        # A traceback says most at its two ends.
        keep = keep * 9 // 10
        text = _escape(f"{message[:keep]} [...] {message[-keep:]}")
    return block + literal(b"grpc-message", text)


def _escape(message: str) -> bytes:
    text = quote_from_bytes(message.encode(errors="replace"), _UNESCAPED).encode()
    # A field may not begin or end with a space.
    return re.sub(rb"\A | \Z", b"%20", text)
