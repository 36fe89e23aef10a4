"""gRPC on top of HTTP/2: messages, metadata, statuses, deadlines and back-pressure."""

import json
import random

import numpy as np
import pytest
from support.echo_service import OVERLOADED
from support.http2 import (
    CANCEL,
    DATA,
    END_STREAM,
    FLOW_CONTROL_ERROR,
    HEADERS,
    INT31,
    WINDOW_UPDATE,
    Peer,
    data_frames,
    frame,
    prefixed,
    request,
    reset,
    window_update,
)

from despina.builtin.grpc.http2 import bounds
from despina.builtin.grpc.interface import Status


def noise(size):
    return random.Random(size).randbytes(size)


def roomy(**keywords):
    peer = Peer((4, INT31), **keywords)
    peer.send(window_update(0, INT31 - 65535))
    return peer


@pytest.mark.parametrize("frame_size", [1000, 16384, 200_000])
@pytest.mark.parametrize("size", [0, 1, 16379, 16380, 65530, 65531, 65535, 65536, 602_112])
def test_a_message_comes_back(size, frame_size):
    peer = roomy()
    response = peer[peer.open("Unary", content=prefixed(noise(size)), size=frame_size)]
    assert (response.status, response.reset, response.messages) == (0, None, [noise(size)])
    assert response.headers.items() >= {(":status", "200"), ("content-type", "application/grpc")}
    assert max(len(found.payload) for found in peer.frames) <= 16384
    assert not peer.session.calls
    assert peer.service.budget.taken == 0


@pytest.mark.parametrize("size", [65536, 65537, 602_150])
def test_a_large_message_ends_on_a_boundary(size):
    peer = Peer()
    peer.open(content=prefixed(noise(size)))
    assert (np.frombuffer(peer.calls[0].messages[0], np.uint8).ctypes.data + size) % 64 == 0


def test_a_message_that_is_kept_is_never_written_again():
    peer = Peer()
    for value in range(40):
        peer.open(content=prefixed(bytes([value]) * 100_000))
        if value % 2:
            peer.calls[-1].messages.clear()
        else:
            peer.calls[-1].messages[0] = np.frombuffer(peer.calls[-1].messages[0][-10:], np.uint8)
    assert [set(call.messages[0]) for call in peer.calls[::2]] == [{value} for value in range(0, 40, 2)]


def test_interleaved_large_messages_stay_apart():
    peer = roomy()
    bodies = {peer.open("Unary"): noise(200_000 + number) for number in range(2)}
    for start in range(0, 300_000, 50_000):
        pieces = {stream: prefixed(body)[start : start + 50_000] for stream, body in bodies.items()}
        peer.send(*(data_frames(stream, piece, 5000, start == 250_000) for stream, piece in pieces.items()))
    assert {stream: peer[stream].messages[0] for stream in bodies} == bodies


@pytest.mark.parametrize("frame_size", [16384, 16375, 200_000])
def test_a_large_message_is_read_into_place_wherever_the_reads_end(frame_size):
    peer, body = roomy(), noise(400_000)
    for first in (100, frame_size + 9):
        for second in range(-2, 12):
            stream = peer.open("Unary")
            sent = data_frames(stream, prefixed(body), frame_size)
            cut = max(first, 3 * (min(frame_size, 20_000) + 9) + second)
            peer.feed(sent[:first])
            for piece in (sent[first:cut], sent[cut:]):
                peer.feed_in_place(piece)
            assert peer[stream].messages == [body]
    assert len(peer.forecasts) >= 14 and all(peer.forecasts)


@pytest.mark.parametrize("surprise", ["other stream", "shorter frame", "padding", "reset"])
def test_frames_that_break_the_forecast_are_read_as_usual(surprise):
    peer, content = roomy(), prefixed(noise(400_000))
    stream, other = peer.open("Unary"), peer.open("Unary")
    before, after = content[: 5 * 16384], content[5 * 16384 :]
    between, after = {
        "other stream": (data_frames(other, prefixed(noise(16379))), after),
        "shorter frame": (frame(DATA, 0, stream, after[:100]), after[100:]),
        "padding": (frame(DATA, 8, stream, b"\0" + after[:16383]), after[16383:]),
        "reset": (reset(stream), after),
    }[surprise]
    sent = data_frames(stream, before, end=False) + between + data_frames(stream, after)
    peer.feed(sent[:100])
    peer.feed_in_place(sent[100:])
    assert peer.forecasts[0] is False
    assert peer[stream].messages == ([] if surprise == "reset" else [noise(400_000)])
    assert peer[other].messages == ([noise(16379)] if surprise == "other stream" else [])
    peer.assert_healthy()


def test_a_message_in_parts_is_sent_whole():
    peer = roomy()
    stream = peer.open(content=b"")
    tensor = np.arange(60_000, dtype=np.float32).reshape(3, -1)
    peer.calls[0].reply([b"head", b"", np.empty((0, 3)).data, tensor.data, b"tail"])
    assert peer[stream].messages == [b"head" + tensor.tobytes() + b"tail"]


def test_a_lone_reply_is_written_at_once_and_several_share_a_write():
    peer = Peer()
    peer.open(content=prefixed(b""))
    peer.calls[0].reply(b"alone")
    assert len(peer.writes) == 1
    peer.take()
    streams = [peer.open(content=prefixed(b"")) for _ in range(20)]
    for call in peer.calls[1:]:
        call.reply(b"together")
    peer.turn()
    assert len(peer.writes) == 1
    assert all(peer[stream].messages == [b"together"] for stream in streams)


def test_a_call_that_has_ended_ignores_the_service():
    peer = Peer()
    answered, cancelled = peer.open(content=b""), peer.open()
    peer.calls[0].reply(b"once")
    peer.send(reset(cancelled))
    for call in peer.calls:
        call.stream.send(b"more")
        call.stream.reply(b"twice")
        call.stream.finish(Status.INTERNAL)
        call.stream.hold(True)
    assert (peer[answered].status, peer[answered].messages) == (0, [b"once"])
    assert not peer[cancelled].headers
    assert [call.events for call in peer.calls] == [["half_closed"], ["cancelled"]]


def test_a_lost_connection_cancels_its_calls_and_frees_their_bytes():
    peer = Peer()
    peer.open(content=prefixed(bytes(100_000))[:50_000], end=False)
    assert peer.service.budget.taken in range(49_995, 100_000)
    peer.session.lost()
    assert peer.calls[0].events == ["cancelled"]
    assert peer.service.budget.taken == 0


def test_a_large_message_counts_as_it_arrives_and_ends_when_the_room_does():
    peer = Peer()
    message = prefixed(bytes(1 << 20))
    call = peer.open(content=message[:100], end=False)
    assert peer.service.budget.taken == 0
    peer.service.budget.limit = 10_000
    peer.send(frame(DATA, 0, call, message[100:16_000]))
    assert (peer[call].status, peer.service.budget.taken) == (Status.UNAVAILABLE, 0)


def test_metadata_reaches_the_service_as_grpcio_gives_it():
    peer = Peer()
    extra = [("a", "1"), ("grpc-timeout", "5S"), ("a", "2"), ("k-bin", "AAE"), ("p-bin", "AAE="), ("empty", "")]
    peer.call(b"", *extra, ("grpc-accept-encoding", "gzip"), ("content-length", "5"))
    expected = [(b"a", b"1"), (b"a", b"2"), (b"k-bin", b"\0\1"), (b"p-bin", b"\0\1"), (b"empty", b"")]
    assert peer.calls[0].metadata == expected


def test_headers_are_interpreted_once_though_every_timeout_differs():
    peer = Peer()
    for number in range(300):
        assert peer.call(b"", ("grpc-timeout", f"{49_000_000 + number}u"), ("who", "me")).status == 0
    assert peer.service.lookups == 1


def test_the_same_bytes_mean_other_headers_once_the_table_has_changed():
    peer = Peer()
    for key in "aaabbbaaaccc":
        peer.call(b"", ("authorization", key))
    assert b"".join(call.metadata[0][1] for call in peer.calls) == b"aaabbbaaaccc"
    # The newest entry of the table, before and after a block that no call ever sees.
    newest = b"".join(b"\0%c%b%c%b" % (len(n), n.encode(), len(v), v.encode()) for n, v in request()) + b"\xbe"
    peer.send(frame(HEADERS, 5, 101, newest), frame(HEADERS, 5, 101, b"\x40\x01k\x01v"), frame(HEADERS, 5, 103, newest))
    assert [call.metadata for call in peer.calls[-2:]] == [[(b"authorization", b"c")], [(b"k", b"v")]]


@pytest.mark.parametrize(
    ("change", "http", "status", "words"),
    [
        ({":path": "/nowhere"}, "200", Status.UNIMPLEMENTED, "no such method"),
        ({"content-type": "application/json"}, "415", Status.INVALID_ARGUMENT, "application/grpc"),
        ({"content-type": "application/grpc-web+proto"}, "415", Status.INVALID_ARGUMENT, "application/grpc"),
        ({"content-type": "application/grpc+json"}, "415", Status.INVALID_ARGUMENT, "application/grpc"),
        ({":method": "GET"}, "405", Status.INTERNAL, "'GET'"),
        ({"grpc-timeout": "5 seconds"}, "400", Status.INTERNAL, "grpc-timeout is '5 seconds'"),
        ({"grpc-timeout": "123456789S"}, "400", Status.INTERNAL, "8 digits"),
        ({"grpc-timeout": "5x"}, "400", Status.INTERNAL, "a unit"),
        ({"secret-bin": "not base64!"}, "400", Status.INTERNAL, "'secret-bin'"),
        ({"grpc-encoding": "snappy"}, "200", Status.UNIMPLEMENTED, "gzip or deflate"),
    ],
)
def test_a_call_is_refused(change, http, status, words):
    peer = Peer()
    peer.send(peer.headers(1, list((dict(request()) | change).items())), frame(DATA, END_STREAM, 1, prefixed(b"x")))
    assert (peer[1].headers[":status"], peer[1].status, peer[1].reset) == (http, status, None)
    assert words in peer[1].details
    assert len(peer.sent(HEADERS)) == 1
    peer.assert_healthy()


def test_http_1_is_told_of_the_other_port():
    peer = Peer(greet=False)
    peer.send(b"GET /v2/health/ready HTTP/1.1\r\nhost: a\r\n\r\n")
    head, body = peer.take().split(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 400")
    assert head.endswith(b"content-length: %d" % len(body))
    assert "--http-port" in json.loads(body)["error"]
    assert peer.eof


@pytest.mark.parametrize("text", [" padded ", "100%", "é\r\n\0😀", " ", "x" * 7000])
def test_an_error_keeps_its_text(text):
    peer = Peer()
    response = peer[peer.open("Fail", content=prefixed(text.encode()))]
    assert (response.status, response.details) == (Status.INVALID_ARGUMENT, text)
    sent = response.headers["grpc-message"]
    assert sent.isascii() and sent.isprintable() and sent == sent.strip()


@pytest.mark.parametrize("filler", ["x", "😀"])
def test_a_long_error_keeps_both_ends(filler):
    peer = Peer()
    response = peer[peer.open("Fail", content=prefixed(f"Traceback {filler * 50_000} ValueError".encode()))]
    assert response.details.startswith("Traceback ") and response.details.endswith(" ValueError")
    assert 5000 < len(response.headers["grpc-message"]) <= 7000


@pytest.mark.parametrize(
    ("content", "status", "words"),
    [
        (prefixed(bytes(101)), Status.RESOURCE_EXHAUSTED, "101 bytes, and --grpc-max-input-size is 100"),
        (b"\0\xff\xff\xff\xff", Status.RESOURCE_EXHAUSTED, "--grpc-max-input-size"),
        (prefixed(b"abc")[:-1], Status.INTERNAL, "middle of a message"),
        (b"\0\0", Status.INTERNAL, "middle of a message"),
        (prefixed(b"abc", 1), Status.INTERNAL, "no grpc-encoding"),
        (b"\x0a\x05model", Status.INTERNAL, "prefix"),
    ],
)
def test_a_bad_message_ends_its_call(content, status, words):
    peer = Peer(grpc_max_input_size=100)
    response = peer[peer.open(content=content)]
    assert response.status == status
    assert words in response.details
    assert peer.calls[0].events == ["cancelled"]
    assert peer.call(bytes(100)).status == 0


def test_a_message_that_the_budget_cannot_hold_is_refused_at_its_first_bytes():
    peer = Peer()
    peer.service.budget.limit = 0
    response = peer[peer.open(content=prefixed(bytes(100_000))[:100], end=False)]
    assert (response.status, response.details) == (Status.UNAVAILABLE, OVERLOADED)
    assert peer[peer.open("Unary", content=prefixed(b"health"), size=2)].status == 0


@pytest.mark.parametrize(
    ("timeout", "seconds"),
    [("1H", 3600), ("2M", 120), ("3S", 3), ("40m", 0.04), ("50000u", 0.05), ("60000000n", 0.06), ("0n", 0)],
)
def test_a_deadline_sets_the_alarm(timeout, seconds):
    peer = Peer()
    stream = peer.open("Manual", ("grpc-timeout", timeout), content=b"")
    assert peer.alarm - peer.time == pytest.approx(seconds, abs=1e-6)
    peer.wait(seconds + 1e-6, step=3600)
    assert peer[stream].status == Status.DEADLINE_EXCEEDED
    assert peer.calls[0].events == ["half_closed", "cancelled"]


def test_deadlines_fire_in_order_from_few_alarms():
    peer = Peer()
    for _ in range(50):
        peer.call(b"", ("grpc-timeout", "2S"))
    assert peer.alarms_set == 1
    streams = {seconds: peer.open("Manual", ("grpc-timeout", f"{seconds}S")) for seconds in (5, 1, 3)}
    for waited in range(1, 6):
        peer.wait(1)
        assert {seconds for seconds, stream in streams.items() if peer[stream].ended} == {
            seconds for seconds in streams if seconds <= waited
        }
    assert peer.alarm is None


def test_a_deadline_in_the_middle_of_a_response_resets_the_stream():
    peer = Peer((4, 10))
    stream = peer.open("Unary", ("grpc-timeout", "1S"), content=prefixed(bytes(100)))
    peer.wait(1)
    assert (peer[stream].ended, peer[stream].reset) == (False, CANCEL)


def test_a_held_call_gets_nothing_until_released_and_others_go_on():
    peer = Peer()
    stream = peer.open()
    call = peer.calls[0]
    call.hold(True)
    messages = [b"a", noise(100_000), b"", noise(1_500_000), b"b"]
    peer.send(frame(DATA, 0, stream, prefixed(b"first")), data_frames(stream, b"".join(map(prefixed, messages))))
    assert call.events == []
    assert peer.sent(WINDOW_UPDATE) == []
    assert peer.service.budget.taken > 1_600_000
    peer.assert_healthy()
    call.hold(False)
    assert call.events == []
    peer.settle()
    assert call.messages == [b"first", *messages]
    assert call.events[-1] == "half_closed"
    assert peer.service.budget.taken == 0


def test_a_call_that_holds_as_it_opens_gets_nothing():
    peer = Peer()
    peer.service.on_open = lambda call: call.hold(True)
    peer.open(content=prefixed(b"x"))
    assert peer.calls[0].events == []
    peer.calls[0].hold(False)
    peer.settle()
    assert peer.calls[0].events == ["message", "half_closed"]


def test_a_call_that_is_answered_as_it_opens_hears_nothing():
    peer = Peer()
    peer.service.on_open = lambda call: call.reply(b"early")
    assert peer[peer.open(content=prefixed(b"x"))].messages == [b"early"]
    assert peer.calls[0].events == []


@pytest.mark.parametrize("padding", [0, 255])
def test_a_client_that_overruns_a_held_window_is_reset(padding):
    peer = Peer()
    stream = peer.open()
    peer.calls[0].hold(True)
    piece = frame(DATA, 8, stream, bytes([padding]) + bytes(4095))
    peer.send(piece * (bounds.STREAM_WINDOW // 4096))
    assert peer[stream].reset is None
    peer.send(frame(DATA, 0, stream, b"\0"))
    assert peer[stream].reset == FLOW_CONTROL_ERROR
    assert peer.service.budget.taken == 0


def test_the_connection_gets_its_window_back_even_for_closed_streams():
    peer = Peer()
    peer.call()
    piece = frame(DATA, 0, 1, bytes(bounds.MAX_FRAME))
    for _ in range(count := bounds.CONNECTION_WINDOW // 2 // bounds.MAX_FRAME):
        peer.feed(piece)
    returned = sum(int.from_bytes(found.payload) for found in peer.sent(WINDOW_UPDATE) if not found.stream)
    assert 0 < returned <= count * bounds.MAX_FRAME + 9


@pytest.mark.parametrize("cause", ["window", "socket"])
def test_the_service_hears_of_congestion(cause):
    peer = Peer() if cause == "window" else roomy()
    stream = peer.open()
    call, sent = peer.calls[0], []
    peer.reading = cause == "window"
    while "congested" not in call.events:
        sent.append(noise(1000 + len(sent)))
        call.stream.send(sent[-1])
        peer.settle()
        assert len(sent) < 2000
    assert peer.get_write_buffer_size() < 100_000
    if cause == "window":
        peer.send(window_update(0, 1 << 30), window_update(stream, 1 << 30))
    peer.read_again()
    assert call.events == ["congested", "drained"]
    assert peer[stream].messages == sent


def test_a_huge_response_takes_turns_with_other_calls_and_with_the_loop():
    peer = roomy()
    huge, modest = peer.open(content=b""), peer.open(content=b"")
    peer.calls[0].reply(bytes(20 << 20))
    peer.calls[1].reply(bytes(100_000))
    peer.turn()
    assert sum(map(len, peer.writes)) < 2 << 20
    assert [found.stream for found in peer.frames if found.flags & END_STREAM] == [modest, huge]


def test_calls_share_a_narrow_connection_window():
    peer = Peer((4, INT31))
    streams = [peer.open("Unary", content=prefixed(bytes(500_000))) for _ in range(3)]
    for _ in range(9):
        peer.send(window_update(0, 10_000))
    assert [len(peer[stream].content) for stream in streams] == [65535 + 30_000, 30_000, 30_000]
