"""HTTP's content codings."""

import contextlib
import zlib
from collections.abc import Iterable

from despina.base.errors import InvalidArgument, Unsupported, quote
from despina.base.offload import reserve
from despina.protocol.plan import Buffer

WORTHWHILE = 1024
"""A shorter response is sent as it is."""

RAISE_LIMIT = "raise it with --http-max-input-size"

_WINDOWS = {"gzip": 31, "deflate": 15}
_PIECE = 1 << 20
_MAX_MEMBERS = 1024  # A body may be several compressed streams, one after another.


def choose_coding(accepted: str) -> str:
    """What to compress a response with, given Accept-Encoding, or an empty string."""
    weights = {}
    for item in accepted.lower().split(","):
        coding, _, weight = (part.strip() for part in item.partition(";"))
        if coding in _WINDOWS or coding == "identity":
            with contextlib.suppress(ValueError):
                weights[coding] = float(weight.removeprefix("q=") or 1)
    best = max(weights, key=weights.__getitem__, default="identity")
    return best if best != "identity" and weights[best] > 0 else ""


def compress(parts: Iterable[Buffer], coding: str) -> bytes:
    # Tensors gain little from higher levels, which take several times as long.
    compressor = zlib.compressobj(1, wbits=_WINDOWS[coding])
    return b"".join([*map(compressor.compress, parts), compressor.flush()])


def decompress(body: Buffer, coding: str, limit: int) -> bytes:
    """It works in pieces, and reserves each before the next is made."""
    if coding not in _WINDOWS:
        raise Unsupported(f"Unsupported compression type {quote(coding)}; use gzip or deflate")
    parts: list[bytes] = []
    unread, room = memoryview(body), limit
    for _ in range(_MAX_MEMBERS):
        decompressor = zlib.decompressobj(_WINDOWS[coding])
        while not decompressor.eof:
            # zlib copies the input that it does not consume, so it gets a little at a time.
            piece = unread[:_PIECE]
            try:
                part = decompressor.decompress(piece, min(room + 1, _PIECE))
            except zlib.error as error:
                raise InvalidArgument(f"failed to decompress the request as {coding}: {error}") from None
            if (room := room - len(part)) < 0:
                raise InvalidArgument(f"Decompressed data size exceeds the maximum of {limit} bytes; {RAISE_LIMIT}")
            if not (piece or part or decompressor.eof):
                raise InvalidArgument(f"failed to decompress the request as {coding}: it is cut short")
            left = decompressor.unused_data if decompressor.eof else decompressor.unconsumed_tail
            unread = unread[len(piece) - len(left) :]
            reserve(len(part))
            parts.append(part)
        if not unread:
            return b"".join(parts)
    raise InvalidArgument(f"failed to decompress the request: it has more than {_MAX_MEMBERS} members")
