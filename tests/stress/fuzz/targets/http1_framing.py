"""Pipelined HTTP/1 requests. However they are cut into reads, each must end where h11 says that it does."""

import h11
from stress.fuzz.mutations import change_tokens
from stress.fuzz.sockets import Socket

from despina.frontends.http import connection
from despina.frontends.http.head import ROUTING_HEADERS
from despina.frontends.http.port import Port
from despina.frontends.http.replies import Refusal
from despina.frontends.net.access import Access
from despina.frontends.net.admission import AdmissionController
from despina.frontends.settings import LimitSettings
from despina.plugins.ports import PortContext

connection._LARGE = 16  # So that short bodies are read in place too.
# There is no event loop. Every pipelined request is put off, and no read counts as slow.
DEFERRED = []
connection.turn_is_spent, connection.defer = lambda: True, DEFERRED.append
connection.ReadPacer.rest_after = lambda self, seconds: 0
ADMISSION = AdmissionController(None, Access(), LimitSettings(max_pending_bytes=1 << 20), log_access=False)

REQUESTS = [
    b"GET /a?b=c HTTP/1.1\r\nHost: h\r\n\r\n",
    b"POST /a HTTP/1.1\r\nHost: h\r\nContent-Length: 5\r\n\r\nhello",
    b"POST /tensor HTTP/1.1\r\nHost: h\r\nExpect: 100-continue\r\nInference-Header-Content-Length: 3\r\n"
    b"Content-Length: 20\r\n\r\n0123456789\r\n\r\nabcdef",
    b"POST /a HTTP/1.1\r\nhOST: h\r\nX-A: Content-Length: 1\r\ncontent-length:\t02 \r\nX-Content-Length: 3\r\n\r\nhi",
    b"POST /refused HTTP/1.1\r\nHost: h\r\nContent-Length: 3\r\n\r\nGET",
    b"PUT /a HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n4;x=y\r\n\r\n\r\n\r\n1\r\nb\r\n0\r\nA: b\r\n\r\n",
    b"POST /a HTTP/1.1\r\nHost: h\r\nConnection: Upgrade\r\nUpgrade: h2c\r\nContent-Length: 2\r\n\r\nhi",
    b"POST /a HTTP/1.0\r\nConnection: keep-alive\r\nContent-Length: 1\r\n\r\n!",
]
TOKENS = [
    *(b"\r\n", b"\n", b"\r", b" ", b"\t", b",", b"0", b"-1", b"+5", b"f" * 17, b"9" * 20, b"CONNECT", b"HEAD", b"*"),
    *(b"\r\nContent-Length: 5", b"\r\nTransfer-Encoding: chunked", b"\r\nConnection: close", b"\r\nUpgrade: a"),
]


class Recorder(Port):
    max_body = 1000

    def __init__(self):
        super().__init__(PortContext(ADMISSION))
        self.seen = []

    def route(self, route):
        if route.path == "/refused":
            raise Refusal(404, "Not Found")
        route.action, route.takes_tensors = self.note, True

    def note(self, connection, head, body):
        # What the regular expression picked must be what llhttp finds in the whole head.
        route, fields = head.route, head.fields
        assert route.headers == {name: fields.headers[name] for name in ROUTING_HEADERS if name in fields.headers}
        assert (route.method, route.target, route.keep_alive) == (fields.method, fields.target, fields.keep_alive)
        self.seen.append((route.method.encode(), route.target, bytes(body)))
        connection.reply(200, b"", b"")

    def error_body(self, head, refusal):
        if head is not None and head.refusal is refusal:
            self.seen.append(None)
        return super().error_body(head, refusal)


def seeds():
    return [bytes([number]) + request + REQUESTS[number - 1] + request for number, request in enumerate(REQUESTS)]


def mutate(data, chance):
    return change_tokens(data, chance, TOKENS + REQUESTS)


def ours(data, size):
    socket = Socket(port := Recorder())
    for at in range(0, len(data), size):
        socket.feed(data[at : at + size])
        while DEFERRED:
            DEFERRED.pop()()
    socket.hang_up()
    assert (ADMISSION.admitted, ADMISSION.held, ADMISSION.bytes) == ({}, {}, 0)
    return port.seen


def theirs(data):
    """Up to the first that h11 refuses."""
    while data := data.lstrip(b"\r\n"):
        server, body = h11.Connection(h11.SERVER), b""
        server.receive_data(data)
        try:
            request = server.next_event()
            while isinstance(event := server.next_event(), h11.Data):
                body += event.data
        except h11.RemoteProtocolError:
            return
        if not isinstance(event, h11.EndOfMessage):
            return
        yield request.method, request.target, body
        data = server.trailing_data[0]


def check(data):
    size, data = 1 + sum(data[:1]) % 64, data[1:]
    seen = ours(data, 1 << 20)
    assert ours(data, size) == seen
    for found, expected in zip(seen, theirs(data), strict=False):
        assert found in (None, expected), (found, expected)
    return "accepted" if any(seen) else "refused"
