"""A connection cannot make the server hold, or do, more than its share."""

import gc
import tracemalloc

import pytest
from support.http2 import (
    CONTINUATION,
    DATA,
    END_HEADERS,
    ENHANCE_YOUR_CALM,
    GOAWAY,
    HEADERS,
    INT31,
    PING,
    PRIORITY,
    REFUSED_STREAM,
    Peer,
    frame,
    prefixed,
    request,
    reset,
    settings,
    window_update,
)

from despina.builtin.grpc.http2 import bounds
from despina.builtin.grpc.http2.hpack import literal
from despina.builtin.grpc.interface import Status

BLOCK = b"".join(literal(name.encode(), value.encode()) for name, value in request("Manual"))

WASTE = {
    "resets": lambda stream: frame(HEADERS, END_HEADERS, stream, BLOCK) + reset(stream),
    "stream errors": lambda stream: frame(HEADERS, END_HEADERS, stream, BLOCK) + window_update(stream, 0),
    "pings": lambda _: frame(PING, 0, 0, bytes(8)),
    "SETTINGS frames": lambda _: settings(),
    "empty frames": lambda _: frame(DATA, 0, 1),
    "PRIORITY frames": lambda _: frame(PRIORITY, 0, 1, bytes(5)),
    "unknown frames": lambda _: frame(0x77, 0, 0),
    "GOAWAY frames": lambda _: frame(GOAWAY, 0, 0, bytes(8)),
    "CONTINUATION frames": lambda stream: frame(CONTINUATION if stream > 3 else HEADERS, 0, 3),
}


@pytest.mark.parametrize("kind", WASTE)
def test_useless_frames_are_tolerated_at_a_rate_and_no_faster(kind):
    peer = Peer(grpc_http2_max_ping_strikes=0)
    peer.open()
    streams = iter(range(3, 10**6, 2))

    def send(count):
        peer.send(*(WASTE[kind](next(streams)) for _ in range(count)))

    send(bounds.ALLOWANCE - 1)
    peer.wait(2)
    send(2 * bounds.ALLOWANCE_PER_SECOND)
    assert peer.goaways == []
    send(2)
    assert peer.goaways[0][1:] == (ENHANCE_YOUR_CALM, f"too many {kind}")


def test_responses_earn_resets():
    peer = Peer()
    peer.call()
    peer.send(reset(1) * (bounds.ALLOWANCE - 1))
    for _ in range(100):
        peer.call()
        peer.send(reset(1) * bounds.ALLOWANCE_PER_RESPONSE)
    assert peer.goaways == []


def test_answers_that_are_never_read_end_the_connection():
    peer = Peer()
    peer.reading = False
    while not peer.session.ended:
        peer.send(settings() * 9000)
        peer.wait(10, step=10)
        assert peer.get_write_buffer_size() < 2 * bounds.MAX_UNREAD_CONTROL
    peer.read_again()
    assert "are not being read" in peer.goaways[0][2]


def test_streams_past_the_limit_are_refused_and_their_headers_still_count():
    peer = Peer()
    assert (3).to_bytes(2) + bounds.MAX_STREAMS.to_bytes(4) in peer.greeting[0].payload
    peer.send(*(frame(HEADERS, END_HEADERS, 2 * number + 1, BLOCK) for number in range(bounds.MAX_STREAMS)))
    peer.next_id = 2 * bounds.MAX_STREAMS + 1
    assert peer.call(b"", ("new", "entry")).reset == REFUSED_STREAM
    assert len(peer.calls) == bounds.MAX_STREAMS
    peer.send(reset(1))
    assert peer.call(b"", ("new", "entry")).status == 0
    assert peer.calls[-1].metadata == [(b"new", b"entry")]


def test_much_metadata_fails_only_its_call():
    peer = Peer()
    assert peer.call(b"", ("token", "a" * 30_000)).status == 0
    # A few bytes can name a large entry of the table many times.
    for fields in ([("token", "a" * 33_000)], [("key", "a" * 3000)] * 5000):
        response = peer.call(b"", *fields)
        assert response.status == Status.RESOURCE_EXHAUSTED
        assert f"the limit is {bounds.MAX_METADATA}" in response.details
    peer.assert_healthy()


@pytest.mark.parametrize(
    "sent", [frame(HEADERS, END_HEADERS, 1, bytes(bounds.MAX_BLOCK + 1))[:9], settings(*[(4, 1)] * 65)]
)
def test_an_oversized_frame_ends_the_connection(sent):
    peer = Peer()
    peer.send(sent)
    assert peer.goaways[0][1] == ENHANCE_YOUR_CALM


def test_a_client_that_reads_no_responses_gets_no_more_calls():
    peer = Peer((4, 0))
    large = bytes(bounds.MAX_UNREAD // bounds.MAX_UNREAD_CALLS)
    for _ in range(bounds.MAX_UNREAD_CALLS + 1):
        peer.open(content=b"")
        peer.calls[-1].reply(large)
    peer.wait(0.25)
    assert peer.call().reset == REFUSED_STREAM
    peer.send(reset(1))
    peer.wait(0.25)
    assert peer.call().reset is None


def test_replies_to_a_full_socket_wait_in_their_streams():
    peer = Peer((4, INT31))
    peer.send(window_update(0, 1 << 30))
    peer.reading = False
    streams = [peer.open("Unary", content=prefixed(bytes(10_000))) for _ in range(100)]
    assert peer.get_write_buffer_size() < 100_000
    assert len(peer.session.calls) > 90
    peer.read_again()
    assert all(peer[stream].messages == [bytes(10_000)] for stream in streams)


@pytest.mark.parametrize("name", [b"x-request-id", b"grpc-timeout", b"content-length"])
def test_headers_that_never_repeat_are_not_hoarded(name):
    peer = Peer()

    def held_after(numbers):
        for number in numbers:
            value = b"%d%b" % (number, b"S" * (name == b"grpc-timeout"))
            peer.send(frame(HEADERS, END_HEADERS, 2 * number + 1, BLOCK + literal(name, value)), reset(2 * number + 1))
            peer.calls.clear()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = held_after(range(1))
        assert held_after(range(1, 3000)) - before < 300_000
    finally:
        tracemalloc.stop()
    peer.assert_healthy()
