"""A call's header fields. Their names come in a few orders that a client repeats, and each order is checked once."""

import binascii
import operator
import re
from collections.abc import Collection, Sequence

from despina.builtin.grpc.http2.frames import Violation
from despina.builtin.grpc.http2.hpack import Value, text_of
from despina.builtin.grpc.interface import Refusal, Status
from despina.plugins.errors import quote

TIMEOUT, LENGTH = b"grpc-timeout", b"content-length"

_PSEUDO = {b":method", b":scheme", b":path", b":authority"}
_SHARED = {b"te", b"content-type", b"grpc-encoding", b"grpc-accept-encoding"}
DEFINING = _PSEUDO | _SHARED
"""The fields that gRPC itself defines, and that a client's calls to one method have in common."""
_FORBIDDEN = {b"connection", b"proxy-connection", b"keep-alive", b"transfer-encoding", b"upgrade"}

_is_name = re.compile(rb"[!-9;-@\[-~]+").fullmatch
is_value = re.compile(rb"(?![ \t])[^\0\r\n]*(?<![ \t])").fullmatch


class Malformed(Exception):
    """Headers that HTTP/2 forbids: a stream error."""


class HeaderLayout:
    """Where each field is, in every block that has these names in this order."""

    __slots__ = ("length_at", "names", "pick_shared", "positions", "shared_names", "timeout_at")

    def __init__(self, credentials: Collection[bytes], *names: bytes) -> None:
        """Raises `Malformed`. `credentials` names the metadata that the service needs to open a call."""
        pseudo = [name for name in names if name in _PSEUDO]
        if list(names[: len(pseudo)]) != pseudo or len(set(pseudo)) < len(pseudo) or len(pseudo) < 2:
            raise Malformed
        if not all(_is_name(name) and name not in _FORBIDDEN for name in names[len(pseudo) :]):
            raise Malformed
        if names.count(TIMEOUT) > 1 or names.count(LENGTH) > 1:
            raise Malformed
        self.names = names
        self.positions = {name: position for position, name in enumerate(names)}
        # Position 0 always holds a pseudo-header, such as `:method`, so 0 can mean that the field is absent.
        self.timeout_at = self.positions.get(TIMEOUT, 0)
        self.length_at = self.positions.get(LENGTH, 0)
        shared = [position for position, name in enumerate(names) if name in DEFINING or name in credentials]
        self.shared_names = tuple(names[position] for position in shared)
        self.pick_shared = operator.itemgetter(*shared)
        """Gives the values that decide what a call is, and whether it is allowed."""

    def header(self, values: Sequence[Value], name: bytes) -> bytes:
        """The last value of this name. A faulty one counts as absent, since it is too late to refuse the call."""
        try:
            text = text_of(values[self.positions[name]]).strip(b" \t")
        except Violation:
            return b""
        return b"" if 0 in text else text

    def metadata(self, texts: Sequence[bytes]) -> list[tuple[bytes, bytes]]:
        """The fields that are the caller's own. Raises as `read_metadata` does."""
        pairs = zip(self.names, texts, strict=True)
        others = (pair for pair in pairs if pair[0] not in DEFINING and pair[0] not in (TIMEOUT, LENGTH))
        return [read_metadata(name, text) for name, text in others]


def read_metadata(name: bytes, value: bytes) -> tuple[bytes, bytes]:
    """Raises `Malformed` or `Refusal`."""
    # gRPC's clients send metadata with spaces at its ends, which HTTP/2 forbids and gRPC lets a server strip.
    value = value.strip(b" \t")
    if not is_value(value):
        raise Malformed
    if not name.endswith(b"-bin"):
        return name, value
    parts = value.replace(b" ", b"").split(b",")
    try:
        return name, b"".join(binascii.a2b_base64(part + b"=" * (-len(part) % 4), strict_mode=True) for part in parts)
    except binascii.Error:
        raise Refusal(Status.INTERNAL, f"metadata {show(name)} is not in base64") from None


def are_trailers(names: Sequence[bytes], texts: Sequence[bytes]) -> bool:
    good_names = all(_is_name(name) and name not in _FORBIDDEN for name in names)
    return good_names and all(map(is_value, set(texts)))


def show(value: bytes) -> str:
    return quote(value.decode(errors="replace"))
