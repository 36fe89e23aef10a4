"""HTTP's content codings."""

import contextlib
import zlib
from collections.abc import Iterable

from despina.base.errors import InvalidArgument, Unsupported, quote
from despina.protocol.plan import Buffer

WORTHWHILE = 1024
"""A shorter response is sent as it is."""

RAISE_LIMIT = "raise it with --http-max-input-size"

_WINDOWS = {"gzip": 31, "deflate": 15}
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
    if coding not in _WINDOWS:
        raise Unsupported(f"Unsupported compression type {quote(coding)}; use gzip or deflate")
    parts: list[bytes] = []
    room = limit
    while len(parts) < _MAX_MEMBERS:
        decompressor = zlib.decompressobj(_WINDOWS[coding])
        try:
            parts.append(decompressor.decompress(body, room + 1))
        except zlib.error as error:
            raise InvalidArgument(f"failed to decompress the request as {coding}: {error}") from None
        if (room := room - len(parts[-1])) < 0:
            raise InvalidArgument(f"Decompressed data size exceeds the maximum of {limit} bytes; {RAISE_LIMIT}")
        if not decompressor.eof:
            raise InvalidArgument(f"failed to decompress the request as {coding}: it is cut short")
        if not (body := decompressor.unused_data):
            return b"".join(parts)
    raise InvalidArgument(f"failed to decompress the request: it has more than {_MAX_MEMBERS} members")
