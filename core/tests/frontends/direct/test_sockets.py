"""The transport on uvloop and real sockets, with grpcio as the client."""

import queue
import random
import socket
import ssl
import struct
import time

import grpc
import pytest
import trustme
from support.echo_service import EchoServer
from support.http2 import (
    END_HEADERS,
    HEADERS,
    INT31,
    PREFACE,
    Peer,
    data_frames,
    frame,
    prefixed,
    request,
    settings,
    window_update,
)
from support.python_models import settled
from support.triton import wait_until

from despina.builtin.grpc.http2.hpack import literal
from despina.frontends.settings import LimitSettings

OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
AUTHORITY = trustme.CA()


def noise(size):
    return random.Random(size).randbytes(size)


def tls():
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["h2"])
    AUTHORITY.issue_cert("127.0.0.1").configure_cert(context)
    return context


def connect(server, secure=False):
    if secure:
        credentials = grpc.ssl_channel_credentials(AUTHORITY.cert_pem.bytes())
        return grpc.secure_channel(server.address, credentials, OPTIONS)
    return grpc.insecure_channel(server.address, OPTIONS)


def next_call(server, start):
    """Return what `start` returns, and the handler once it has its message."""
    calls = server.service.calls
    count = len(calls)
    result = start()
    wait_until(lambda: len(calls) > count and calls[count].messages)
    return result, calls[count]


def raw(server, method, message):
    client = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    block = b"".join(literal(name.encode(), value.encode()) for name, value in request(method))
    greeting = PREFACE + settings((4, INT31)) + window_update(0, 1 << 30)
    client.sendall(greeting + frame(HEADERS, END_HEADERS, 1, block) + data_frames(1, prefixed(message)))
    return client


@pytest.fixture(params=[False, True], ids=["plain", "tls"])
def secure(request):
    return request.param


@pytest.fixture
def server(secure):
    with EchoServer(tls() if secure else None) as server:
        yield server


@pytest.fixture
def channel(server, secure):
    with connect(server, secure) as channel:
        yield channel


def test_large_and_small_calls_alternate(channel):
    call = channel.unary_unary("/test/Unary")
    for size in [0, 602_112, 602_113, *range(20), 40 << 20, 16_380, 70_000, *range(20), 5 << 20]:
        assert call(noise(size), timeout=120) == noise(size)


def test_messages_in_small_frames_arrive_intact():
    """grpcio uses large frames. These are cut as most other clients cut them, and two of the calls interleave."""
    contents = {stream: prefixed(noise(3_000_000 + stream)) for stream in range(1, 13, 2)}
    peer = Peer(greet=False)
    sent = [PREFACE, settings(), *(peer.headers(stream, request("Manual")) for stream in contents)]
    sent += [data_frames(stream, contents[stream]) for stream in (1, 3, 5)]
    for at in range(0, 3_100_000, 10 * 16384):
        sent += [data_frames(stream, contents[stream][at : at + 10 * 16384], end=False) for stream in (7, 9)]
    with EchoServer() as server, socket.create_connection(("127.0.0.1", server.port), timeout=60) as client:
        client.sendall(b"".join(sent) + data_frames(11, contents[11]))
        wait_until(lambda: sum(len(call.messages) for call in server.service.calls) == 6)
        assert [prefixed(bytes(call.messages[0])) for call in server.service.calls] == list(contents.values())


def test_many_calls_share_a_connection(server, channel):
    messages = [noise(size) for size in [*range(300), *range(100_000, 3_000_000, 200_000)]]
    random.Random(0).shuffle(messages)
    calls = [channel.unary_unary("/test/Unary").future(message, timeout=120) for message in messages]
    assert [call.result() for call in calls] == messages
    assert server.accepted == 1


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_compression_both_ways(compression):
    messages = [noise(size // 10) * 10 for size in (0, 1000, 8_000_000, 10, 100_000)]
    with EchoServer(grpc_infer_response_compression_level="low") as server, connect(server) as channel:
        assert list(channel.stream_stream("/test/Echo")(iter(messages), compression=compression)) == messages


def test_a_client_that_does_not_read_is_slowed(server, channel):
    sent = []

    def messages():
        for number in range(200):
            sent.append(number)
            yield bytes([number]) * 500_000

    responses, handler = next_call(server, lambda: channel.stream_stream("/test/Echo")(messages()))
    wait_until(lambda: handler.held)
    assert settled(lambda: len(sent), quiet=0.5) < 150
    assert channel.unary_unary("/test/Unary")(b"others go on", timeout=60) == b"others go on"
    assert [(response[0], len(response)) for response in responses] == [(number, 500_000) for number in range(200)]


def test_cancelling_reaches_the_service(server, channel):
    future, handler = next_call(server, lambda: channel.unary_unary("/test/Manual").future(b"x"))
    future.cancel()
    wait_until(lambda: handler.ended)
    assert handler.events[-1] == "cancelled"


def test_the_server_keeps_a_deadline_that_the_client_does_not():
    block = b"".join(literal(n.encode(), v.encode()) for n, v in request("Manual", ("grpc-timeout", "50m")))
    with EchoServer() as server, socket.create_connection(("127.0.0.1", server.port), timeout=60) as client:
        started = time.monotonic()
        client.sendall(PREFACE + settings() + frame(HEADERS, END_HEADERS, 1, block))
        received = b""
        while b"Deadline Exceeded" not in received:
            received += client.recv(1000)
        assert time.monotonic() - started >= 0.05


def test_shutdown_lets_a_large_response_finish(server, channel):
    future, handler = next_call(server, lambda: channel.unary_unary("/test/Manual").future(b"x"))
    server.shutdown()
    server.on_loop(handler.reply, noise(30 << 20))
    assert future.result() == noise(30 << 20)
    wait_until(lambda: not server.connections)


def test_shutdown_does_not_cut_off_a_slow_reader():
    """Had the server closed on its last write, the client's next frame would draw a TCP reset."""
    message = noise(1_000_000)
    with EchoServer() as server:
        client, handler = next_call(server, lambda: raw(server, "Manual", b"x"))
        with client:
            server.shutdown()
            wait_until(lambda: server.on_loop(lambda: next(iter(server.connections))._session.capacity == 0))
            server.on_loop(handler.reply, message)
            peer = Peer(greet=False)
            while received := client.recv(100_000):
                peer.writes.append(received)
                client.sendall(window_update(0, 1))
                time.sleep(0.01)
        assert (peer[1].status, peer[1].messages) == (0, [message])


def test_old_connections_are_replaced_without_a_failed_call(secure):
    with (
        EchoServer(tls() if secure else None, grpc_max_connection_age=300) as server,
        connect(server, secure) as channel,
    ):
        inputs = queue.Queue()
        stream = channel.stream_stream("/test/Echo")(iter(inputs.get, None))
        deadline = time.monotonic() + 120
        while server.accepted < 4:
            assert time.monotonic() < deadline
            calls = [channel.unary_unary("/test/Unary").future(b"%d" % number) for number in range(10)]
            assert [call.result() for call in calls] == [b"%d" % number for number in range(10)]
        inputs.put(b"outlived its connection's age")
        inputs.put(None)
        assert list(stream) == [b"outlived its connection's age"]


def test_a_client_answers_keepalive_pings():
    flags = {"grpc_keepalive_time": 50, "grpc_http2_max_pings_without_data": 0}
    with EchoServer(**flags) as server, connect(server) as channel:
        future, handler = next_call(server, lambda: channel.unary_unary("/test/Manual").future(b"x"))
        (connection,) = server.connections
        wait_until(lambda: connection._timeouts._pings >= 3)
        server.on_loop(handler.reply, b"alive")
        assert future.result() == b"alive"


def test_a_client_that_vanishes_harms_no_other():
    with EchoServer() as server, connect(server) as channel:
        for size in (10, 20 << 20):
            client, handler = next_call(server, lambda: raw(server, "Manual", b"x"))
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            # The reply meets the reset before the loop has heard of it.
            server.on_loop(
                lambda client=client, handler=handler, size=size: (client.close(), handler.reply(bytes(size)))
            )
            wait_until(lambda: not server.connections)
        assert channel.unary_unary("/test/Unary")(b"fine", timeout=60) == b"fine"


def test_a_client_that_never_reads_is_dropped():
    with EchoServer(limits=LimitSettings(write_timeout_secs=0.3)) as server:
        client, handler = next_call(server, lambda: raw(server, "Manual", b"x"))
        with client:
            server.on_loop(handler.reply, bytes(64 << 20))
            wait_until(lambda: not server.connections)
