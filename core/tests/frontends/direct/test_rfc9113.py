"""The error cases of RFC 9113. Each name begins with its section."""

import pytest
from support.http2 import (
    ACK,
    COMPRESSION_ERROR,
    CONTINUATION,
    DATA,
    END_HEADERS,
    END_STREAM,
    ENHANCE_YOUR_CALM,
    FLOW_CONTROL_ERROR,
    FRAME_SIZE_ERROR,
    GOAWAY,
    HAS_PRIORITY,
    HEADERS,
    INT31,
    NO_ERROR,
    PADDED,
    PING,
    PREFACE,
    PRIORITY,
    PROTOCOL_ERROR,
    PUSH_PROMISE,
    RST_STREAM,
    SETTINGS,
    STREAM_CLOSED,
    WINDOW_UPDATE,
    Peer,
    data_frames,
    frame,
    prefixed,
    request,
    reset,
    settings,
    window_update,
)

from despina.builtin.grpc.http2 import bounds
from despina.builtin.grpc.http2.hpack import literal


def block(fields):
    return b"".join(literal(name.encode("latin-1"), value.encode("latin-1")) for name, value in fields)


BLOCK = block(request("Manual"))
UNFINISHED = frame(HEADERS, 0, 7, BLOCK[:10])
OVERSIZED = (bounds.MAX_FRAME + 1).to_bytes(3)


def opening(content):
    return frame(HEADERS, END_HEADERS, 7, content)


@pytest.fixture
def peer():
    """Stream 1 was skipped, 3 is open, 5 is half-closed by the client, and 7 is idle."""
    peer = Peer()
    peer.send(frame(HEADERS, END_HEADERS, 3, BLOCK), frame(HEADERS, END_HEADERS | END_STREAM, 5, BLOCK))
    return peer


CONNECTION_ERRORS = {
    "4.2 DATA over the frame size": (OVERSIZED + frame(DATA, 0, 3)[3:], FRAME_SIZE_ERROR),
    "4.2 HEADERS over the frame size": (OVERSIZED + opening(b"")[3:], FRAME_SIZE_ERROR),
    "4.2 DATA too short for its pad length": (frame(DATA, PADDED, 3), FRAME_SIZE_ERROR),
    "4.2 HEADERS too short for its pad length": (frame(HEADERS, END_HEADERS | PADDED, 7), FRAME_SIZE_ERROR),
    "4.2 HEADERS too short for its priority": (frame(HEADERS, HAS_PRIORITY, 7, bytes(4)), FRAME_SIZE_ERROR),
    "4.2 GOAWAY too short": (frame(GOAWAY, 0, 0, bytes(7)), FRAME_SIZE_ERROR),
    "4.3 index 0": (opening(b"\x80"), COMPRESSION_ERROR),
    "4.3 index past the table": (opening(b"\xbe"), COMPRESSION_ERROR),
    "4.3 name past the table": (opening(b"\x7e\x01a"), COMPRESSION_ERROR),
    "4.3 string cut short": (opening(BLOCK[:-1]), COMPRESSION_ERROR),
    "4.3 endless integer": (opening(b"\xff" * 20), COMPRESSION_ERROR),
    "4.3 Huffman padding of 8 bits": (opening(BLOCK + b"\x0f\x10\x81\xff"), COMPRESSION_ERROR),
    "4.3 Huffman padding of zeros": (opening(BLOCK + b"\x0f\x10\x81\x18"), COMPRESSION_ERROR),
    "4.3 Huffman EOS": (opening(b"\x04\x84\xff\xff\xff\xff"), COMPRESSION_ERROR),
    "4.3 table larger than allowed": (opening(b"\x3f\xe2\x1f" + BLOCK), COMPRESSION_ERROR),
    "4.3 table resized after a field": (opening(BLOCK + b"\x20"), COMPRESSION_ERROR),
    "4.3 bad block on a closed stream": (frame(HEADERS, END_HEADERS, 1, b"\x80"), COMPRESSION_ERROR),
    "5.1 DATA on an idle stream": (frame(DATA, 0, 7, prefixed(b"x")), PROTOCOL_ERROR),
    "5.1 RST_STREAM on an idle stream": (reset(7), PROTOCOL_ERROR),
    "5.1 WINDOW_UPDATE on an idle stream": (window_update(7, 1), PROTOCOL_ERROR),
    "5.1 WINDOW_UPDATE on a stream of the server": (window_update(2, 1), PROTOCOL_ERROR),
    "5.1.1 even stream": (frame(HEADERS, END_HEADERS, 8, BLOCK), PROTOCOL_ERROR),
    "5.1.1 lower stream": (frame(HEADERS, END_HEADERS, 1, BLOCK), PROTOCOL_ERROR),
    "5.5 unknown frame inside a block": (UNFINISHED + frame(0x77, 0, 7), PROTOCOL_ERROR),
    "6.1 DATA on stream 0": (frame(DATA, 0, 0, prefixed(b"x")), PROTOCOL_ERROR),
    "6.1 padding as long as the payload": (frame(DATA, PADDED, 3, b"\x04abc"), PROTOCOL_ERROR),
    "6.2 HEADERS on stream 0": (frame(HEADERS, END_HEADERS, 0, BLOCK), PROTOCOL_ERROR),
    "6.2 padding as long as the payload": (frame(HEADERS, END_HEADERS | PADDED, 7, b"\x02\x83"), PROTOCOL_ERROR),
    "6.2 DATA inside a block": (UNFINISHED + frame(DATA, 0, 3, prefixed(b"x")), PROTOCOL_ERROR),
    "6.2 HEADERS inside a block": (UNFINISHED + frame(HEADERS, END_HEADERS, 9, BLOCK), PROTOCOL_ERROR),
    "6.2 WINDOW_UPDATE inside a block": (UNFINISHED + window_update(0, 1), PROTOCOL_ERROR),
    "6.3 PRIORITY inside a block": (UNFINISHED + frame(PRIORITY, 0, 7, bytes(5)), PROTOCOL_ERROR),
    "6.3 PRIORITY on stream 0": (frame(PRIORITY, 0, 0, bytes(5)), PROTOCOL_ERROR),
    "6.3 PRIORITY of 4 bytes, on a stream that cannot be reset": (frame(PRIORITY, 0, 7, bytes(4)), FRAME_SIZE_ERROR),
    "6.4 RST_STREAM on stream 0": (reset(0), PROTOCOL_ERROR),
    "6.4 RST_STREAM of 3 bytes": (frame(RST_STREAM, 0, 3, bytes(3)), FRAME_SIZE_ERROR),
    "6.5 acknowledgement with a payload": (frame(SETTINGS, ACK, 0, bytes(6)), FRAME_SIZE_ERROR),
    "6.5 SETTINGS on a stream": (frame(SETTINGS, 0, 3), PROTOCOL_ERROR),
    "6.5 SETTINGS of 5 bytes": (frame(SETTINGS, 0, 0, bytes(5)), FRAME_SIZE_ERROR),
    "6.5.2 ENABLE_PUSH of 2": (settings((2, 2)), PROTOCOL_ERROR),
    "6.5.2 window too large": (settings((4, INT31 + 1)), FLOW_CONTROL_ERROR),
    "6.5.2 frame size too small": (settings((5, 16383)), PROTOCOL_ERROR),
    "6.5.2 frame size too large": (settings((5, 2**24)), PROTOCOL_ERROR),
    "6.7 PING on a stream": (frame(PING, 0, 3, bytes(8)), PROTOCOL_ERROR),
    "6.7 PING of 6 bytes": (frame(PING, 0, 0, bytes(6)), FRAME_SIZE_ERROR),
    "6.8 GOAWAY on a stream": (frame(GOAWAY, 0, 3, bytes(8)), PROTOCOL_ERROR),
    "6.9 increment of 0": (window_update(0, 0), PROTOCOL_ERROR),
    "6.9 WINDOW_UPDATE of 3 bytes": (frame(WINDOW_UPDATE, 0, 3, bytes(3)), FRAME_SIZE_ERROR),
    "6.9.1 window overflows": (window_update(0, INT31 - 65534), FLOW_CONTROL_ERROR),
    "6.9.2 SETTINGS overflow a window": (window_update(3, INT31 - 65535) + settings((4, 65536)), FLOW_CONTROL_ERROR),
    "6.10 CONTINUATION on stream 0": (UNFINISHED + frame(CONTINUATION, END_HEADERS, 0, BLOCK[10:]), PROTOCOL_ERROR),
    "6.10 CONTINUATION on another stream": (UNFINISHED + frame(CONTINUATION, 0, 3, BLOCK[10:]), PROTOCOL_ERROR),
    "6.10 CONTINUATION after END_HEADERS": (frame(CONTINUATION, END_HEADERS, 5), PROTOCOL_ERROR),
    "8.4 PUSH_PROMISE": (frame(PUSH_PROMISE, END_HEADERS, 3, bytes([0, 0, 0, 2]) + BLOCK), PROTOCOL_ERROR),
    "10.5.1 endless block": (UNFINISHED + frame(CONTINUATION, 0, 7, bytes(16384)) * 4, ENHANCE_YOUR_CALM),
}


def deliver(peer, sent, piece):
    if piece == "whole":
        peer.send(sent)
    else:
        for at in range(0, len(sent), size := max(1, len(sent) // 300)):
            peer.send(sent[at : at + size])


@pytest.mark.parametrize("piece", ["whole", "in pieces"])
@pytest.mark.parametrize("case", CONNECTION_ERRORS)
def test_connection_error(peer, case, piece):
    sent, code = CONNECTION_ERRORS[case]
    deliver(peer, sent + frame(PING, 0, 0, b"too late"), piece)
    ((last_stream, given, reason),) = peer.goaways
    assert (last_stream, given) == (5, code)
    assert reason
    assert peer.frames[-1].kind == GOAWAY
    assert peer.eof
    assert [call.events[-1] for call in peer.calls] == ["cancelled", "cancelled"]
    peer.wait(2)
    assert peer.closed


def malformed(fields):
    return opening(block(fields)) + frame(DATA, END_STREAM, 7, prefixed(b"x")), 7, PROTOCOL_ERROR


def without(name):
    return [field for field in request() if field[0] != name]


def sized(length, *content):
    return opening(block(request("Manual", ("content-length", length)))) + b"".join(content), 7, PROTOCOL_ERROR


STREAM_ERRORS = {
    "5.1 DATA after END_STREAM": (frame(DATA, 0, 5, prefixed(b"x")), 5, STREAM_CLOSED),
    "5.1 HEADERS after END_STREAM": (frame(HEADERS, END_HEADERS | END_STREAM, 5), 5, STREAM_CLOSED),
    "6.3 PRIORITY of 4 bytes": (frame(PRIORITY, 0, 3, bytes(4)), 3, FRAME_SIZE_ERROR),
    "6.9 increment of 0": (window_update(3, 0), 3, PROTOCOL_ERROR),
    "6.9.1 window overflows": (window_update(3, INT31 - 65534), 3, FLOW_CONTROL_ERROR),
    "6.9.1 window overflows at once": (opening(BLOCK) + window_update(7, INT31), 7, FLOW_CONTROL_ERROR),
    "8.1 trailers without END_STREAM": (frame(HEADERS, END_HEADERS, 3, block([("a", "b")])), 3, PROTOCOL_ERROR),
    "8.1 pseudo-header in trailers": (frame(HEADERS, END_HEADERS | END_STREAM, 3, b"\x83"), 3, PROTOCOL_ERROR),
    "8.1.1 content longer than its length": sized("5", frame(DATA, END_STREAM, 7, prefixed(b"x"))),
    "8.1.1 content shorter than its length": sized("7", data_frames(7, prefixed(b"x"), 2)),
    "8.1.1 length that is no number": sized("-1"),
    "8.2.1 upper-case name": malformed(request("Unary", ("X-Key", "a"))),
    "8.2.1 space in a name": malformed(request("Unary", ("a b", "a"))),
    "8.2.1 colon in a name": malformed(request("Unary", ("a:b", "a"))),
    "8.2.1 high byte in a name": malformed(request("Unary", ("é", "a"))),
    "8.2.1 empty name": malformed(request("Unary", ("", "a"))),
    "8.2.1 NUL in a value": malformed(request("Unary", ("a", "x\0y"))),
    "8.2.1 line feed in a value": malformed(request("Unary", ("a", "x\n"))),
    "8.2.1 carriage return in a path": malformed(request("Unary\r")),
    "8.2.1 leading space": malformed(request("Unary", ("grpc-encoding", " gzip"))),
    "8.2.1 trailing tab": malformed(request("Unary", ("grpc-encoding", "gzip\t"))),
    "8.2.2 connection": malformed(request("Unary", ("connection", "close"))),
    "8.2.2 transfer-encoding": malformed(request("Unary", ("transfer-encoding", "chunked"))),
    "8.2.2 te other than trailers": malformed([*without("te"), ("te", "trailers, deflate")]),
    "8.3 unknown pseudo-header": malformed([(":test", "a"), *request()]),
    "8.3 pseudo-header of a response": malformed([(":status", "200"), *request()]),
    "8.3 pseudo-header after a field of gRPC": malformed([*without(":authority"), (":authority", "a")]),
    "8.3 pseudo-header after metadata": malformed([("a", "b"), *request()]),
    "8.3 repeated pseudo-header": malformed([(":method", "POST"), *request()]),
    "8.3.1 no method": malformed(without(":method")),
    "8.3.1 no scheme": malformed(without(":scheme")),
    "8.3.1 no path": malformed(without(":path")),
    "8.3.1 empty path": malformed([(":path", ""), *without(":path")]),
}


@pytest.mark.parametrize("piece", ["whole", "in pieces"])
@pytest.mark.parametrize("case", STREAM_ERRORS)
def test_stream_error(peer, case, piece):
    sent, stream, code = STREAM_ERRORS[case]
    deliver(peer, sent, piece)
    assert [(found.kind, found.stream) for found in peer.frames] == [(RST_STREAM, stream)]
    assert peer[stream].reset == code
    for number, call in zip((3, 5, 7), peer.calls, strict=False):
        assert call.ended == (number == stream)
    peer.assert_healthy()


HARMLESS = {
    "4.1 unknown type": frame(0x77, 0xFF, 3, b"anything"),
    "4.1 unknown type, large": frame(0x77, 0, 0, bytes(200_000)),
    "4.1 unknown flags": frame(WINDOW_UPDATE, 0xFF, 0, (1).to_bytes(4)),
    "4.1 reserved bit of the stream": frame(WINDOW_UPDATE, 0, 2**31 + 3, (1).to_bytes(4)),
    "5.1 PRIORITY on an idle stream": frame(PRIORITY, 0, 99, bytes(5)),
    "5.1 frames on a closed stream": reset(1) + window_update(1, 5) + frame(DATA, END_STREAM, 1, b"abc"),
    "5.1 trailers on a closed stream": frame(HEADERS, END_HEADERS | END_STREAM, 1, block([("a", "b")])),
    "5.1 WINDOW_UPDATE after END_STREAM": window_update(5, 1),
    "5.4.2 no reset in answer to a reset": reset(3) + frame(DATA, 0, 3, b"abc"),
    "6.5 acknowledgement": frame(SETTINGS, ACK, 0),
    "6.7 acknowledgement": frame(PING, ACK, 0, bytes(8)),
    "6.9 reserved bit of the increment": window_update(0, 2**31 + 1),
    "6.9.1 largest window": window_update(0, INT31 - 65535) + window_update(3, INT31 - 65535),
    "7 unknown code in RST_STREAM": reset(3, 0xFFFF),
    "7 unknown code in GOAWAY": frame(GOAWAY, 0, 0, bytes(4) + b"\xff" * 4 + b"bye"),
}


@pytest.mark.parametrize("piece", ["whole", "in pieces"])
@pytest.mark.parametrize("case", HARMLESS)
def test_ignored(peer, case, piece):
    deliver(peer, HARMLESS[case], piece)
    assert peer.frames == []
    peer.assert_healthy()


@pytest.mark.parametrize(
    "sent",
    [b"\x16\x03\x01\x02\x00", PREFACE[:-1] + b"x", PREFACE + frame(PING, 0, 0, bytes(8)), PREFACE + opening(BLOCK)],
)
def test_3_4_bad_preface(sent):
    peer = Peer(greet=False)
    peer.send(sent)
    assert peer.frames[0].kind == SETTINGS
    assert peer.goaways[0][:2] == (0, PROTOCOL_ERROR)
    assert peer.calls == []


def test_3_4_the_server_begins_with_settings_and_acknowledges():
    first, *rest = Peer((0xFF, 1), (2, 0)).greeting
    assert first[:3] == (SETTINGS, 0, 0)
    assert (SETTINGS, ACK, 0, b"") in rest


def test_4_3_1_a_smaller_table_is_confirmed_once():
    peer = Peer((1, 0))
    assert peer.call().status == peer.call().status == 0
    assert [found.payload[0] == 0x20 for found in peer.sent(HEADERS)] == [True, False, False, False]


def test_6_2_padding_priority_and_continuation(peer):
    fields = block(request())
    peer.send(
        frame(HEADERS, PADDED | HAS_PRIORITY, 2**31 + 7, b"\x03" + bytes(5) + fields[:7] + bytes(3)),
        frame(CONTINUATION, 0, 7),
        frame(CONTINUATION, END_HEADERS, 7, fields[7:]),
        frame(DATA, PADDED, 7, b"\xff" + prefixed(b"hello")[:6] + bytes(255)),
        frame(DATA, PADDED | END_STREAM, 7, b"\x00ello"),
    )
    assert peer[7].messages == [b"hello"]


def test_6_5_3_the_last_value_wins():
    peer = Peer((4, 100), (4, 1))
    assert peer.call().content == b"\0"


def test_6_7_a_ping_comes_back(peer):
    peer.send(frame(PING, 0, 0, b"12345678"))
    assert peer.frames == [(PING, ACK, 0, b"12345678")]


def test_6_9_2_a_window_can_go_negative():
    peer = Peer((4, 10))
    stream = peer.open("Unary", content=prefixed(bytes(100)))
    for sent, total in [(settings((4, 5)), 10), (window_update(stream, 6), 11), (settings((4, 50)), 56)]:
        peer.send(sent)
        assert len(peer[stream].content) == total


def test_8_1_trailers_end_a_request(peer):
    peer.send(frame(DATA, 0, 3, prefixed(b"x")), frame(HEADERS, END_HEADERS | END_STREAM, 3, block([("a", "b")])))
    assert peer.calls[0].events == ["message", "half_closed"]


def test_8_1_an_early_response_is_followed_by_a_reset(peer):
    peer.calls[0].reply(b"early")
    peer.calls[1].reply(b"in time")
    assert [(peer[stream].status, peer[stream].reset) for stream in (3, 5)] == [(0, NO_ERROR), (0, None)]
