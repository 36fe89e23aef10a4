"""A read that brings hundreds of calls or messages is worked through in several turns, and nothing is lost."""

import pytest
from support.http2 import DATA, Peer, data_frames, frame, prefixed, request

MESSAGES = [b"%d" % number for number in range(500)]


@pytest.fixture
def peer():
    peer = Peer()
    peer.spent = True
    return peer


def test_many_calls(peer):
    streams = range(1, 1000, 2)
    calls = (
        peer.headers(stream, request()) + data_frames(stream, prefixed(message))
        for stream, message in zip(streams, MESSAGES, strict=True)
    )
    peer.feed(b"".join(calls))
    assert 0 < len(peer.calls) <= 8 and peer.reader.unparsed
    peer.settle()
    assert [peer[stream].messages for stream in streams] == [[message] for message in MESSAGES]
    assert not peer.reader.unparsed


@pytest.mark.parametrize("together", [True, False])
def test_many_messages_of_one_call(peer, together):
    stream, parts = peer.open("Echo"), [prefixed(message) for message in MESSAGES]
    parts = [b"".join(parts)] if together else parts
    peer.feed(b"".join(frame(DATA, 0, stream, part) for part in parts) + frame(DATA, 1, stream))
    assert b"".join(peer.writes).count(prefixed(b"1")) > 0 and prefixed(b"20") not in b"".join(peer.writes)
    peer.settle()
    assert (peer[stream].status, peer[stream].messages) == (0, MESSAGES)
