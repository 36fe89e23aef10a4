"""Requests that all differ are routed once, and one client's variety makes no more work for another."""

import uuid

import hpack
import pytest
from support.http2 import END_HEADERS, END_STREAM, HEADERS, Peer, frame, request

from despina.builtin.grpc.http2 import huffman
from despina.builtin.grpc.http2.hpack import literal
from despina.frontends.http.port import Port
from despina.frontends.http.replies import Refusal
from despina.frontends.net.access import Access
from despina.frontends.net.admission import AdmissionController
from despina.frontends.settings import LimitSettings
from despina.plugins.ports import PortContext


class CountingPort(Port):
    max_body = 1 << 20

    def __init__(self):
        super().__init__(PortContext(AdmissionController(None, Access(), LimitSettings(), log_access=False)))
        self.routed = []

    def route(self, route):
        self.routed.append(route.path)
        route.takes_tensors = True

    def parse(self, path, *lines):
        return self.parse_and_route("\r\n".join([f"POST {path} HTTP/1.1", "Host: h", *lines, "", ""]).encode())


def proxied(number):
    return [
        f"x-request-id: {uuid.UUID(int=number)}",
        f"x-only-in-{number}: 1",
        f"traceparent: 00-{number:032x}-{number:016x}-00",
        f"Content-Length: {number}",
        f"Inference-Header-Content-Length: {number // 2}",
    ]


def test_heads_that_differ_share_a_route_and_keep_their_own_values():
    port = CountingPort()
    for number in range(100):
        head = port.parse("/a", *proxied(number))
        assert (head.length, head.header_size, head.refusal) == (number, number // 2, None)
        assert head.trace == f"00-{number:032x}-{number:016x}-00"
        assert head.fields.text(b"x-request-id") == str(uuid.UUID(int=number))
    assert port.routed == ["/a"]


def test_a_flood_of_routes_leaves_one_that_is_in_use():
    port = CountingPort()
    for number in range(10_000):
        port.parse(f"/flood?{number}")
        if number % 1000 == 0:
            port.parse("/steady")
    assert port.routed.count("/steady") == 1


@pytest.mark.parametrize(
    "lines",
    [
        ["Content-Length: 1", "content-length: 2"],
        ["Content-Length: 1", "Transfer-Encoding: chunked"],
        ["Content-Length : 1"],
        ["Content-Length: +1"],
        ["Content-Length: 1_0"],
        ["X-A: b\nContent-Length: 1"],
        ["X-A: b\rContent-Length: 1"],
        ["X-A: b", " Content-Length: 1"],
        ["X-A: \0", "Content-Length: 1"],
        ["Inference-Header-Content-Length: 1", "inference-header-content-length: 1"],
    ],
)
def test_a_head_that_two_parsers_could_read_differently_is_refused_though_its_route_is_known(lines):
    port = CountingPort()
    port.parse("/a")
    port.parse("/a", "Content-Length: 1")
    with pytest.raises(Refusal) as caught:
        port.parse("/a", *lines)
    assert caught.value.status == 400


def test_grpc_calls_with_their_own_metadata_share_a_method_and_keep_their_values():
    """So many go through HPACK's table that it turns over many times."""
    peer = Peer()
    for number in range(500):
        own = [("x-request-id", str(uuid.UUID(int=number**9))), ("grpc-timeout", f"{number + 1}S")]
        if number % 2:
            own.append(("traceparent", f"00-{number:032x}-{number:016x}-01"))
        assert peer.call(b"", *own, ("authorization", f"key {number % 3}")).status == 0
        call = peer.calls[-1]
        assert call.credentials == [(b"authorization", b"key %d" % (number % 3))]
        for name in ("x-request-id", "traceparent"):
            assert call.stream.header(name.encode()).decode() == dict(own).get(name, "")
    assert peer.service.lookups == 3


@pytest.mark.parametrize("trailers", [False, True])
@pytest.mark.parametrize("sizes", [[3900], [190] * 17])
def test_an_entry_of_the_table_is_decoded_once_however_often_it_is_named(monkeypatch, sizes, trailers):
    decoded, decode = [], huffman.decode
    monkeypatch.setattr(huffman, "decode", lambda coded: decoded.append(len(coded)) or decode(coded))
    peer, encoder = Peer(), hpack.Encoder()
    fields = [("x", f"{number:02}".ljust(size, "0")) for number, size in enumerate(sizes)]
    ours = b"".join(literal(name.encode(), value.encode()) for name, value in request("Manual"))
    for stream in range(1, 200, 2):
        many = encoder.encode((fields * 200)[: 60 if trailers else 200])
        peer.send(frame(HEADERS, END_HEADERS, stream, ours if trailers else ours + many))
        if trailers:
            peer.send(frame(HEADERS, END_HEADERS | END_STREAM, stream, many))
    assert 0 < sum(decoded) <= 3 * sum(sizes)


def test_a_long_token_leaves_the_other_values_coded(monkeypatch):
    peer, token = Peer(), ("x-envoy-peer-metadata", "t" * 2000)
    others = [(f"x-{number}", "a") for number in range(12)]
    assert peer.call(b"", token, *others, ("x-request-id", "first")).status == 0
    peer.call(b"", token, *others, ("x-request-id", "second"))
    monkeypatch.setattr(huffman, "decode", lambda coded: pytest.fail("a value that nothing reads was decoded"))
    assert peer.call(b"", token, *others, ("x-request-id", "third")).status == 0
