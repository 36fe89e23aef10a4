import gzip
import random
import zlib

import pytest
from support.echo_service import OVERLOADED
from support.http2 import INT31, Peer, data_frames, prefixed, reset, split_messages, window_update

from despina.builtin.grpc.interface import Status

GZIP = ("grpc-encoding", "gzip")
CODECS = {"gzip": gzip, "deflate": zlib}


def text(size):
    return random.Random(size).randbytes(size // 2 + 1).hex().encode()[:size]


def packed(message):
    return prefixed(gzip.compress(message, 1), 1)


@pytest.mark.parametrize("encoding", CODECS)
@pytest.mark.parametrize("size", [0, 100, 65535, 65536, 65537, 3_000_000])
def test_a_request_is_decompressed(encoding, size):
    peer = Peer(grpc_max_input_size=max(size, 200))
    content = prefixed(CODECS[encoding].compress(text(size), 1), 1)
    stream = peer.open("Manual", ("grpc-encoding", encoding), content=content)
    assert peer.calls[0].messages == [text(size)]
    assert peer.service.budget.taken == 0
    peer.calls[0].reply(b"")
    assert encoding in peer[stream].headers["grpc-accept-encoding"]


@pytest.mark.parametrize("large", [bytes(1_000_000), text(1_000_000)], ids=["small when packed", "large when packed"])
def test_a_large_request_waits_for_a_thread_and_keeps_its_place(large):
    peer = Peer()
    peer.open("Manual", GZIP, content=packed(b"a") + packed(large) + prefixed(b"plain") + packed(b"z"), jobs=False)
    call = peer.calls[0]
    assert call.messages == [b"a"]
    call.hold(True)
    peer.settle()
    assert call.messages == [b"a"]
    call.hold(False)
    peer.settle()
    assert call.messages == [b"a", large, b"plain", b"z"]
    assert call.events[-1] == "half_closed"


@pytest.mark.parametrize("limit", [1000, 200_000])
def test_decompression_stops_at_the_size_limit(limit):
    peer = Peer(grpc_max_input_size=limit)
    response = peer[peer.open("Unary", GZIP, content=packed(bytes(limit + 1)))]
    assert response.status == Status.RESOURCE_EXHAUSTED
    assert f"--grpc-max-input-size, which is {limit}" in response.details


def test_decompression_stops_when_the_budget_is_spent():
    peer = Peer()
    peer.service.budget.limit = 5 << 20
    assert peer[peer.open("Unary", GZIP, content=packed(bytes(20 << 20)))].details == OVERLOADED
    assert peer.service.budget.taken == 0


def test_decompression_stops_when_the_call_is_cancelled():
    peer = Peer()
    stream = peer.open("Manual", GZIP, content=packed(bytes(20 << 20)), jobs=False)
    peer.send(reset(stream), jobs=False)
    for function in peer.jobs.pop():
        function()
    assert (peer.jobs, peer.calls[0].events, peer.service.budget.taken) == ([], ["cancelled"], 0)


@pytest.mark.parametrize("size", [100, 300_000])
@pytest.mark.parametrize("damage", [lambda good: good[:-1], lambda good: good + b"x", lambda good: b"x" + good[1:]])
def test_a_damaged_request_ends_its_call(damage, size):
    peer = Peer()
    response = peer[peer.open("Unary", GZIP, content=prefixed(damage(gzip.compress(text(size))), 1))]
    assert response.status == Status.INTERNAL
    assert "cannot be decompressed" in response.details
    peer.assert_healthy()


@pytest.mark.parametrize(
    ("level", "accepted", "encoding"),
    [
        ("low", "identity, deflate, gzip", "gzip"),
        ("high", "deflate", "deflate"),
        ("medium", "snappy", None),
        ("none", "gzip", None),
    ],
)
def test_responses_are_compressed_in_order_where_that_helps(level, accepted, encoding):
    peer = Peer((4, INT31), grpc_infer_response_compression_level=level)
    peer.send(window_update(0, 1 << 30))
    messages = [text(1000), text(300_000), b"tiny", random.Random(0).randbytes(100_000), b"", text(2000)]
    stream = peer.open("Echo", ("grpc-accept-encoding", accepted))
    peer.send(data_frames(stream, b"".join(map(prefixed, messages))), jobs=False)
    assert bool(peer.jobs) == bool(encoding)
    peer.settle()
    assert (peer[stream].status, peer[stream].headers.get("grpc-encoding")) == (0, encoding)
    found = split_messages(peer[stream].content)
    assert [flag for flag, _ in found] == ([1, 1, 0, 0, 0, 1] if encoding else [0] * 6)
    assert [CODECS[encoding].decompress(body) if flag else body for flag, body in found] == messages


def test_a_unary_response_is_compressed():
    response = Peer(grpc_infer_response_compression_level="low").call(text(1000), ("grpc-accept-encoding", "gzip"))
    assert gzip.decompress(response.messages[0]) == text(1000)
