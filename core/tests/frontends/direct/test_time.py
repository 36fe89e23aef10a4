"""Shutdown, connection age, keepalive and the timeouts, on a clock that the tests move."""

import pytest
from support.http2 import (
    ACK,
    CANCEL,
    DATA,
    ENHANCE_YOUR_CALM,
    HEADERS,
    INT31,
    NO_ERROR,
    PING,
    PREFACE,
    REFUSED_STREAM,
    Peer,
    frame,
    prefixed,
    window_update,
)

from despina.builtin.grpc.http2 import bounds
from despina.builtin.grpc.interface import Status
from despina.frontends.settings import LimitSettings

A_PING = frame(PING, 0, 0, bytes(8))


def answer_ping(peer):
    peer.send(frame(PING, ACK, 0, peer.sent(PING)[-1].payload))


def test_shutdown_takes_two_steps_and_loses_no_call():
    peer = Peer()
    before = peer.open(content=b"")
    peer.session.go_away("bye")
    assert peer.goaways == [(INT31, NO_ERROR, "bye")]
    crossing = peer.open(content=b"")
    answer_ping(peer)
    assert peer.goaways[1:] == [(crossing, NO_ERROR, "bye")]
    assert peer.call().reset == REFUSED_STREAM
    peer.wait(100)
    for call, stream in zip(peer.calls, (before, crossing), strict=True):
        assert not peer.eof
        call.reply(b"done")
        assert peer[stream].messages == [b"done"]
    assert peer.eof


def test_an_error_while_draining_promises_no_later_stream():
    peer = Peer()
    stream = peer.open()
    peer.session.go_away("bye")
    answer_ping(peer)
    peer.call()
    peer.send(window_update(0, 0))
    assert [last for last, _, _ in peer.goaways] == [INT31, stream, stream]


def test_shutdown_does_not_wait_long_for_a_silent_client():
    peer = Peer()
    peer.session.go_away("bye")
    peer.wait(2)
    assert len(peer.goaways) == 2
    assert peer.closed and not peer.aborted


def test_shutdown_closes_a_connection_that_has_said_nothing():
    peer = Peer(greet=False)
    peer.session.go_away("bye")
    assert peer.closed
    assert peer.frames == []


@pytest.mark.parametrize(("size", "stalled", "linger"), [(10, 0, 1), (10, 100, 30), (60_000, 0, 30)])
def test_the_socket_stays_open_while_the_client_may_be_reading(size, stalled, linger):
    peer = Peer()
    peer.open(content=b"")
    peer.session.go_away("bye")
    answer_ping(peer)
    peer.reading = not stalled
    peer.calls[0].reply(bytes(size))
    peer.wait(stalled)
    peer.read_again()
    assert peer.eof
    peer.wait(linger - 0.5)
    assert not peer.closed
    peer.wait(1)
    assert peer.closed and not peer.aborted


def test_a_client_that_keeps_talking_delays_the_close_but_not_for_ever():
    peer = Peer()
    peer.session.go_away("bye")
    answer_ping(peer)
    while not peer.closed:
        peer.send(A_PING)
        peer.wait(0.5)
    assert 30 <= peer.time - 1000 <= 31


def test_connections_retire_near_their_age_but_not_together():
    ages = []
    for _ in range(20):
        peer = Peer(grpc_max_connection_age=100_000)
        while not peer.goaways:
            peer.wait(1, step=1)
        assert peer.goaways == [(INT31, NO_ERROR, "max_age")]
        ages.append(peer.time - 1000)
    assert 90 <= min(ages) < max(ages) <= 111


@pytest.mark.parametrize("grace", [0, 5000])
def test_the_grace_limits_the_calls_of_an_old_connection(grace):
    peer = Peer(grpc_max_connection_age=1000, grpc_max_connection_age_grace=grace)
    peer.open()
    peer.wait(5.5)
    assert len(peer.goaways) == 2
    assert not peer.calls[0].ended
    peer.wait(3)
    assert peer.calls[0].ended == peer.closed == bool(grace)


def test_only_a_connection_without_calls_is_idle():
    peer = Peer(limits=LimitSettings(idle_timeout_secs=10))
    for _ in range(3):
        peer.wait(9)
        peer.call()
    peer.open(content=b"")
    peer.wait(50)
    peer.calls[-1].reply(b"")
    peer.wait(9)
    assert peer.goaways == []
    peer.send(A_PING)
    peer.wait(4)
    assert peer.goaways[0][2] == "max_idle"
    assert peer.closed


def test_a_timeout_of_zero_is_never():
    peer = Peer((4, 0), limits=LimitSettings(idle_timeout_secs=0, read_timeout_secs=0, write_timeout_secs=0))
    peer.call()
    peer.open(content=b"\0\0", end=False)
    peer.send(b"\0")
    peer.wait(7000, step=100)
    assert len(peer.session.calls) == 2


def test_keepalive_finds_a_dead_client():
    peer = Peer(grpc_keepalive_time=10_000, grpc_keepalive_timeout=2000)
    peer.open()
    peer.wait(9.5)
    assert peer.sent(PING) == []
    peer.wait(1)
    answer_ping(peer)
    peer.wait(11.5)
    assert (len(peer.sent(PING)), peer.calls[0].ended) == (2, False)
    peer.wait(3)
    assert peer.calls[0].ended and peer.closed


@pytest.mark.parametrize(("permit", "most", "pings"), [(False, 2, 0), (True, 2, 2), (True, 0, 5)])
def test_keepalive_without_calls(permit, most, pings):
    peer = Peer(
        grpc_keepalive_time=1000, grpc_keepalive_permit_without_calls=permit, grpc_http2_max_pings_without_data=most
    )
    for _ in range(5):
        peer.wait(1.5)
        peer.send(frame(PING, ACK, 0, bytes(8)))
    assert len(peer.sent(PING)) == pings


@pytest.mark.parametrize(
    ("flags", "has_call", "interval", "answered"),
    [
        ({}, True, 299, 3),
        ({}, True, 301, 8),
        ({}, False, 301, 3),
        ({"grpc_keepalive_permit_without_calls": True}, False, 301, 8),
        ({"grpc_http2_min_recv_ping_interval_without_data": 1000}, True, 2, 8),
        ({"grpc_http2_max_ping_strikes": 5}, True, 1, 6),
        ({"grpc_http2_max_ping_strikes": 0}, True, 1, 8),
    ],
)
def test_early_pings_are_strikes(flags, has_call, interval, answered):
    peer = Peer(**flags)
    if has_call:
        peer.open()
    for _ in range(8):
        peer.send(A_PING)
        peer.wait(interval, step=interval)
    assert len(peer.sent(PING)) == answered
    assert [found[1:] for found in peer.goaways] == [(ENHANCE_YOUR_CALM, "too_many_pings")] * (answered < 8)


def test_a_response_forgives_pings():
    peer = Peer()
    for _ in range(10):
        peer.send(A_PING * 3)
        peer.assert_healthy()


@pytest.mark.parametrize(
    ("greet", "sent"),
    [
        (False, b""),
        (False, PREFACE),
        (True, A_PING[:4]),
        (True, frame(HEADERS, 0, 1, b"\x83")),
        (True, frame(0x77, 0, 0, bytes(100))[:50]),
    ],
)
def test_an_unfinished_frame_times_out(greet, sent):
    peer = Peer(greet=greet)
    peer.send(sent)
    peer.wait(59)
    assert not peer.session.ended
    peer.wait(4)
    assert "--read-timeout-secs" in peer.goaways[0][2]
    assert peer.closed


@pytest.mark.parametrize(("piece", "status"), [(100, Status.DEADLINE_EXCEEDED), (bounds.MIN_PROGRESS, None)])
def test_a_message_must_keep_coming(piece, status):
    peer = Peer()
    stream = peer.open(content=prefixed(bytes(10**6))[:5], end=False)
    for _ in range(6):
        peer.wait(40, step=1)
        peer.send(frame(DATA, 0, stream, bytes(piece)))
    assert peer[stream].status == status
    assert bool(peer.service.budget.taken) == (status is None)
    peer.assert_healthy()


def test_a_quiet_stream_and_a_held_one_are_not_slow():
    peer = Peer()
    peer.open(content=prefixed(b"whole"), end=False)
    held = peer.open(content=prefixed(b"half")[:7], end=False)
    peer.calls[1].hold(True)
    peer.wait(500, step=1)
    peer.calls[1].hold(False)
    peer.wait(30)
    peer.send(frame(DATA, 0, held, b"lf"))
    assert [(call.messages, call.ended) for call in peer.calls] == [([b"whole"], False), ([b"half"], False)]


def test_a_stream_that_is_not_read_is_reset():
    peer = Peer((4, 100))
    stream = peer.open("Unary", content=prefixed(bytes(1000)))
    peer.wait(290, step=1)
    peer.send(window_update(stream, 10))
    peer.wait(290, step=1)
    assert peer[stream].reset is None
    peer.wait(20, step=1)
    assert peer[stream].reset == CANCEL
    peer.assert_healthy()


def test_a_socket_that_is_not_read_is_closed():
    peer = Peer()
    peer.reading = False
    peer.call()
    peer.call()
    peer.wait(290, step=1)
    peer.unread.pop()
    peer.wait(290, step=1)
    assert not peer.closed
    peer.wait(20, step=1)
    assert peer.aborted
