"""A request's first line and headers.

Behind a proxy no two heads are the same, but they differ in headers that the server ignores or only passes on. So
llhttp checks every head in full, and one regular expression picks out the few lines that decide how a request is
handled. Their meaning is a `Route`, which many requests share.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from urllib.parse import unquote

import httptools

from despina.base.errors import quote
from despina.frontends.http.replies import BINARY, Refusal

MAX_HEAD = 64 << 10

ROUTING_HEADERS = (
    b"accept-encoding",
    b"access-control-request-method",
    b"connection",
    b"content-encoding",
    b"expect",
    b"host",
    b"origin",
    b"proxy-connection",
    b"transfer-encoding",
)
"""The headers that a route depends on, apart from those that access checks read."""

# A route knows where a head has these, and each request has its own value.
_LENGTH, _JSON_LENGTH, _TRACE = b"content-length", b"inference-header-content-length", b"traceparent"


def line_splitter(routing_headers: Iterable[bytes]) -> Callable[[bytes], list[bytes]]:
    """Make a function that cuts a head into text that is ignored, a key, a value, more ignored text, and so on.

    The key of a routing header is its whole line. For a header whose value is the request's own, it is only the name.
    """
    endings = dict.fromkeys((_LENGTH, _JSON_LENGTH, _TRACE), b":") | dict.fromkeys(routing_headers, rb":.*")
    # `re` skips a choice that begins with the wrong literal far more quickly than one that ignores case from the start.
    choices = [
        re.escape(initial) + b"(?i:" + re.escape(name[1:]) + b")" + ending
        for name, ending in sorted(endings.items())
        for initial in dict.fromkeys((name[:1], name[:1].upper()))
    ]
    return re.compile(rb"\n(" + b"|".join(choices) + rb")(.*)").split


class Fields:
    """A head as llhttp reads it, with every header."""

    def __init__(self, raw: bytes) -> None:
        self.target, self.method = b"", ""
        self.written: dict[bytes, bytes] = {}
        """The headers, with names as the client wrote them."""
        self.headers: dict[bytes, bytes] = {}
        """The same in lower case. Repeated ones are joined by commas."""
        self._parser: Any = httptools.HttpRequestParser(self)
        try:
            self._parser.feed_data(raw)
        except httptools.HttpParserUpgrade:
            pass  # An offer, such as Java's of h2c, which a server may ignore.
        except httptools.HttpParserError as error:
            raise not_http(error) from None
        finally:
            del self._parser

    def on_url(self, part: bytes) -> None:
        self.target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self.written[name] = value = value.rstrip(b" \t")
        name = name.lower()
        self.headers[name] = self.headers[name] + b"," + value if name in self.headers else value

    def on_headers_complete(self) -> None:
        self.method = self._parser.get_method().decode()
        self.keep_alive: bool = self._parser.should_keep_alive()
        self.is_http10: bool = self._parser.get_http_version() != "1.1"

    def text(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")


class Route(Fields):
    """What a first line and a set of routing headers mean. `headers` has no others. Its port decides the rest."""

    def __init__(self, first_line: bytes, keys: Sequence[bytes]) -> None:
        """`keys` are those of `line_splitter`. Every line keeps its CR."""
        super().__init__(b"\n".join((first_line, *(key for key in keys if key.endswith(b"\r")), b"\r\n")))
        if not self.method or first_line.startswith(b"PRI *"):
            raise Refusal(400, "this port speaks HTTP/1.1, and gRPC has a port of its own")
        try:
            url = httptools.parse_url(self.target)
            self.raw_path, self.query = url.path or b"/", url.query or b""
            self.path = unquote(self.raw_path.decode("ascii"))
        except (httptools.HttpParserInvalidURLError, UnicodeDecodeError):
            raise Refusal(400, "the request's URL is not valid; percent-encode what is not ASCII") from None
        self.chunked = b"transfer-encoding" in self.headers
        if self.chunked and self.headers[b"transfer-encoding"].lower() != b"chunked":
            raise Refusal(501, "the only Transfer-Encoding that is supported is chunked")
        self.expects = self.headers.get(b"expect", b"").lower() == b"100-continue"

        # Where a split head has each value, or 0.
        names = [key.lower() for key in keys]
        self.length_at = _position(names, _LENGTH)
        self.json_length_at = _position(names, _JSON_LENGTH)
        self.trace_at = _position(names, _TRACE) if names.count(_TRACE + b":") == 1 else 0
        if names.count(_JSON_LENGTH + b":") > 1:
            raise Refusal(400, "Unable to parse Inference-Header-Content-Length: the request has it twice")

        self.action: Callable[[Any, Head, Any], None]
        """Called with the connection, the head and the body."""
        self.application: Callable[[Any, Head, Any], None]
        """The action that runs FastAPI, to which a direct route may leave a request."""
        self.refusal: Refusal | None = None
        self.max_body = 0
        self.is_anonymous = False
        """Whether an authenticator does not know the caller at all."""
        self.counted = True
        """Whether admission limits apply. Probes are exempt."""
        self.is_direct = False
        """Whether a direct route has it. Its errors then have the server's own form, under any prefix."""
        self.takes_tensors = False
        """Whether the body is an inference request, which may end in binary tensors."""
        self.forwards: Callable[[dict[bytes, bytes]], dict[str, str]] | None = None
        """Picks the headers that become a request's parameters."""
        self.reply_headers = b""
        self.binary_headers = BINARY
        """The header lines of an answer with binary tensors, with `%d` for the length of its JSON."""
        self.model = self.version = self.coding = ""


class Head:
    """One request's head: its route, and the values that are its own."""

    __slots__ = ("_fields", "header_size", "length", "raw", "refusal", "route", "trace")

    def __init__(self, raw: bytes, parts: list[bytes], route: Route) -> None:
        """llhttp has accepted `raw`, and `parts` is what `line_splitter` made of it."""
        self.raw = raw
        self.route = route
        self.refusal = route.refusal
        self._fields: Fields | None = None
        if route.length_at:
            try:
                self.length = int(parts[route.length_at])
            except ValueError:
                # llhttp takes any number of leading zeros, and Python only a few thousand digits.
                self.length = int(b"0" + parts[route.length_at].lstrip(b" \t0"))
        else:
            self.length = -1 if route.chunked else 0
        self.trace = parts[route.trace_at].strip().decode("latin-1") if route.trace_at else ""
        self.header_size: int | None = None
        """How much of the body is JSON, if binary tensors follow."""
        if route.json_length_at and route.takes_tensors and (size := parts[route.json_length_at].strip()):
            if size.isdigit() and len(size) < 19:
                self.header_size = int(size)
            elif self.refusal is None:
                shown = quote(size.decode("latin-1"))
                self.refusal = Refusal(400, f"Unable to parse Inference-Header-Content-Length: {shown} is not a length")

    @property
    def fields(self) -> Fields:
        """Every header. An ordinary inference request never needs them."""
        if self._fields is None:
            self._fields = Fields(self.raw)
        return self._fields


def _position(names: list[bytes], name: bytes) -> int:
    return 3 * names.index(name + b":") + 2 if name + b":" in names else 0


def not_http(error: Exception) -> Refusal:
    return Refusal(400, f"the request is not valid HTTP: {error}")
