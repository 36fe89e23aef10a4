"""What follows a client's preface. The first byte sets how it is cut into reads, which must not change a message."""

import gzip

import hpack
from support import http2
from support.http2 import END_HEADERS, HEADERS, Peer, data_frames, frame, prefixed, request


def seeds():
    for method in ("Unary", "Echo", "Fail", "Manual", "Missing"):
        encoder = hpack.Encoder()
        first = encoder.encode(request(method, ("grpc-timeout", "5S"), ("grpc-encoding", "gzip"), ("a-bin", "YQ")))
        second = encoder.encode(request(method, ("content-length", "35")))
        frames = [
            http2.settings((4, 20), (1, 0)),
            frame(HEADERS, END_HEADERS, 1, first),
            data_frames(1, prefixed(b"ping") + prefixed(gzip.compress(b"pong" * 9, mtime=0), 1), 16),
            frame(HEADERS, http2.PADDED | http2.HAS_PRIORITY, 3, b"\1" + bytes(5) + second[:4] + b"\0"),
            frame(http2.CONTINUATION, END_HEADERS, 3, second[4:]),
            frame(http2.DATA, http2.PADDED, 3, b"\2" + prefixed(b"x" * 30) + bytes(2)),
            frame(http2.PING, 0, 0, bytes(8)),
            http2.window_update(1, 100),
            frame(HEADERS, END_HEADERS | http2.END_STREAM, 3, encoder.encode([("last", "words")])),
            http2.reset(1),
        ]
        yield b"\7" + b"".join(frames)
        yield b"\xff" + b"".join(frames[1:3])


def mutate(data, chance):
    frames, at = [], 1
    while at + 9 <= len(data):
        end = at + 9 + int.from_bytes(data[at : at + 3])
        frames.append([data[at + 3], data[at + 4], int.from_bytes(data[at + 5 : at + 9]), data[at + 9 : end]])
        at = end
    if not frames:
        return None
    kind, flags, stream, payload = chosen = frames[at := chance.randrange(len(frames))]
    cut = chance.randint(0, len(payload))
    frames[at : at + 1] = chance.choice(
        [
            [],
            [chosen, chance.choice(frames)],
            [[chance.randrange(11), flags, stream, payload]],
            [[kind, flags ^ 1 << chance.randrange(6), stream, payload]],
            [[kind, flags, chance.randrange(8), payload]],
            [[kind, 0, stream, payload[:cut]], [http2.CONTINUATION * (kind == HEADERS), flags, stream, payload[cut:]]],
            [[kind, flags, stream, payload[:cut] + chance.randbytes(chance.randrange(5))]],
        ]
    )
    return data[:1] + b"".join(frame(*each) for each in frames)


def converse(data, size):
    peer = Peer(grpc_max_input_size=1 << 16)
    for at in range(0, len(data), size):
        peer.feed_in_place(data[at : at + size])
        peer.settle()
    # Reading the frames checks that they are whole, and in a lawful order.
    failed = bool(peer.goaways)
    assert not any(code == 2 for _, code, _ in peer.goaways), "INTERNAL_ERROR"
    peer.wait(20_000, step=2000)
    assert peer.closed
    assert all(call.ended for call in peer.calls)
    assert peer.service.budget.taken == 0
    return failed, [[bytes(message) for message in call.messages] for call in peer.calls]


def check(data):
    failed, whole = converse(data[1:], 1 << 20)
    _, pieces = converse(data[1:], 3 + sum(data[:1]))
    # A fault may overtake a message that is still being decompressed, so one reading may have fewer.
    for one, other in zip(whole, pieces, strict=False):
        assert one[: len(other)] == other[: len(one)]
    return "refused" if failed else "accepted" if any(whole) else "no message"
