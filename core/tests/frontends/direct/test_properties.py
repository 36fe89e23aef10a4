"""Seeded conversations: with the `h2` library as a strict client, and with their bytes cut and damaged."""

import contextlib
import gzip
import itertools
import random
from collections import defaultdict

import h2.config
import h2.connection
import h2.events
import hpack
import pytest
from h2.settings import SettingCodes
from support.http2 import PREFACE, Machine, Peer, frame, prefixed, request, split_messages

from despina.builtin.grpc.http2.frames import Violation
from despina.builtin.grpc.http2.hpack import HpackDecoder, text_of

FLAGS = {"grpc_http2_max_ping_strikes": 0, "grpc_infer_response_compression_level": "low"}


def pieces(chance, data):
    at = 0
    while at < len(data):
        size = chance.choice([1, 3, 9, 14, 100, 5000, 70_000, len(data)])
        yield data[at : at + size]
        at += size


def frame_starts(data, at):
    while at < len(data):
        yield at
        at += 9 + int.from_bytes(data[at : at + 3])


def feed(chance, machine, data):
    for piece in pieces(chance, data):
        chance.choice([machine.feed, machine.feed_in_place])(piece)
        if chance.random() < 0.3:
            machine.turn()


class Conversation:
    """Random calls at once. `h2` raises at anything that the server may not send."""

    def __init__(self, seed, sizes):
        self.chance, self.sizes = random.Random(seed), sizes
        self.machine = Machine(**FLAGS)
        self.machine.spent = seed % 2 == 1
        self.client = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding="ascii"))
        self.client.initiate_connection()
        self.unsent, self.expected, self.unacknowledged = {}, {}, []
        self.content, self.statuses = defaultdict(bytes), {}
        self.transcript = b""

    def run(self, calls):
        chance = self.chance
        for _ in range(50_000):
            if self.statuses.keys() >= self.expected.keys() and not calls:
                return self
            if calls and chance.random() < 0.3:
                calls -= 1
                self._begin()
            if self.unsent:
                self._continue(chance.choice(list(self.unsent)))
            if chance.random() < 0.1:
                self._meddle()
            if chance.random() < 0.5:
                self._exchange()
        raise AssertionError("the conversation is stuck")

    def _begin(self):
        chance = self.chance
        method = chance.choice(["Unary", "Echo"])
        messages = [chance.randbytes(chance.choice(self.sizes)) for _ in range(chance.choice([0, 1, 1, 1, 4, 9]))]
        messages = [message if chance.random() < 0.5 else message[:7] * (len(message) // 7) for message in messages]
        optional = [
            ("grpc-encoding", "gzip"),
            ("grpc-accept-encoding", "gzip"),
            ("grpc-timeout", f"{chance.randrange(1, 10**8)}S"),
            ("x-id", chance.randbytes(chance.choice([4, 1000])).hex()),
        ]
        extra = [field for field in optional if chance.random() < 0.25]
        packing = optional[0] in extra
        stream = self.client.get_next_available_stream_id()
        self.client.send_headers(stream, request(method, *extra), priority_weight=chance.choice([None] * 5 + [7]))
        if chance.random() < 0.3:
            self.client.increment_flow_control_window(5, stream)
        self.expected[stream] = messages if method == "Echo" else [b"".join(messages)]
        framed = [prefixed(gzip.compress(m, 1, mtime=0), 1) if packing else prefixed(m) for m in messages]
        self.unsent[stream] = framed if chance.random() < 0.5 else [b"".join(framed)]
        if chance.random() < 0.5:
            self._continue(stream)

    def _continue(self, stream):
        chance, client, unsent = self.chance, self.client, self.unsent[stream]
        size = min(chance.choice([3, 5000, 16384, 16384, 1 << 20]), client.max_outbound_frame_size - 256)
        padding = chance.choice([None] * 8 + [0, 255])
        for _ in range(chance.choice([1, 1, 10])):
            if (room := client.local_flow_control_window(stream) - 256) <= 0:
                return
            content = unsent.pop(0) if unsent else b""
            if rest := content[min(size, room) :]:
                unsent.insert(0, rest)
            last = not unsent and chance.random() < 0.8
            client.send_data(stream, content[: min(size, room)], last, padding)
            if last:
                del self.unsent[stream]
                return

    def _meddle(self):
        chance, client = self.chance, self.client
        action = chance.randrange(5)
        if action == 0:
            client.ping(chance.randbytes(8))
        elif action == 1:
            name, values = chance.choice(
                [
                    (SettingCodes.INITIAL_WINDOW_SIZE, [20_000, 65535, 1 << 22]),
                    (SettingCodes.MAX_FRAME_SIZE, [16384, 100_000]),
                    (SettingCodes.HEADER_TABLE_SIZE, [0, 100, 8192]),
                ]
            )
            # `h2` applies a change at the next acknowledgement, even that of an earlier SETTINGS.
            self._exchange(fully=True)
            client.update_settings({name: chance.choice(values)})
            self._exchange(fully=True)
        elif action == 2 and self.unsent and chance.random() < 0.3:
            stream = chance.choice(list(self.unsent))
            client.reset_stream(stream, 8)
            del self.unsent[stream], self.expected[stream]
        elif action == 3:
            self.machine.reading = False
        elif action == 4:
            client.increment_flow_control_window(chance.choice([1, 1 << 20]))

    def _exchange(self, fully=False):
        chance, machine = self.chance, self.machine
        data = self.client.data_to_send()
        self.transcript += data
        feed(chance, machine, data)
        if fully or chance.random() < 0.5:
            machine.read_again()
        for event in self._events(machine.take()):
            assert not isinstance(event, h2.events.ConnectionTerminated | h2.events.StreamReset)
            if isinstance(event, h2.events.DataReceived):
                self.content[event.stream_id] += event.data
                self.unacknowledged.append((event.flow_controlled_length, event.stream_id))
            elif isinstance(event, h2.events.ResponseReceived | h2.events.TrailersReceived) and event.stream_ended:
                self.statuses[event.stream_id] = dict(event.headers)["grpc-status"]
        while self.unacknowledged and chance.random() < 0.95:
            size, stream = self.unacknowledged.pop()
            self.client.increment_flow_control_window(size)
            if stream in self.expected and stream not in self.statuses:
                self.client.increment_flow_control_window(size, stream)

    def _events(self, data):
        # `h2` takes up a new frame size only between reads.
        for start, end in itertools.pairwise([*frame_starts(data, 0), len(data)]):
            yield from self.client.receive_data(data[start:end])

    def check(self):
        for stream, messages in self.expected.items():
            found = [gzip.decompress(body) if flag else body for flag, body in split_messages(self.content[stream])]
            assert (self.statuses[stream], found) == ("0", messages)
        self._exchange(fully=True)
        assert not self.machine.session.calls
        assert self.machine.service.budget.taken == 0


@pytest.mark.parametrize("seed", range(30))
def test_a_strict_client_gets_every_message_back(seed):
    Conversation(seed, [0, 1, 100, 100, 100, 16379, 16380, 70_000, 300_000]).run(15).check()


@pytest.mark.parametrize("seed", range(3))
def test_streams_longer_than_their_windows_flow(seed):
    Conversation(seed, [100, 2_500_000]).run(3).check()


def damage(chance, data):
    data = bytearray(data)
    starts = list(frame_starts(data, len(PREFACE)))
    for _ in range(chance.randint(1, 3)):
        index = chance.randrange(len(starts) - 1)
        start, end = starts[index : index + 2]
        # Most bytes are messages, which the transport does not look at.
        at = min(start + chance.randrange(20), len(data) - 1)
        match chance.randrange(7):
            case 0 | 1:
                data[at] ^= 1 << chance.randrange(8)
            case 2:
                data[at] = chance.choice([0, 1, 4, 8, 9, 127, 128, 255])
            case 3:
                del data[start:end]
            case 4:
                data[start:start] = data[start:end]
            case 5:
                data[at:at] = chance.randbytes(chance.randint(1, 9))
            case 6:
                payload = chance.randbytes(chance.choice([0, 1, 4, 5, 6, 8]))
                data[start:start] = frame(chance.randrange(11), chance.randrange(64), chance.randrange(8), payload)
    return bytes(data)


@pytest.mark.parametrize("seed", range(20))
def test_damaged_bytes_cost_no_more_than_their_connection(seed):
    transcript = Conversation(seed, [0, 1, 100, 100, 100, 20_000, 70_000]).run(6).transcript
    chance = random.Random(seed)
    outcomes = set()
    for _ in range(100):
        peer = Peer(greet=False, **FLAGS)
        peer.service.budget.limit = 1 << 24
        feed(chance, peer, damage(chance, transcript))
        peer.settle()
        # Reading the frames checks that they are whole, and in a lawful order.
        outcomes.add(bool(peer.goaways))
        peer.wait(20_000, step=500)
        assert peer.closed
        assert all(call.ended for call in peer.calls)
        assert peer.service.budget.taken == 0
    assert outcomes == {False, True}


@pytest.mark.parametrize("seed", range(10))
def test_the_header_decoder_agrees_with_the_hpack_library(seed):
    chance = random.Random(seed)
    names = [b":path", b"te", b"grpc-timeout", b"x" * 200, b"cookie"]
    encoder, ours, theirs = hpack.Encoder(), HpackDecoder(), hpack.Decoder(1 << 30)
    for _ in range(300):
        if chance.random() < 0.05:
            encoder.header_table_size = chance.choice([0, 30, 31, 200, 4096, 4096])
        fields = [
            (chance.choice(names), chance.randbytes(chance.choice([0, 1, 1, 1, 9, 127, 300])), chance.random() < 0.1)
            for _ in range(chance.randrange(12))
        ]
        block = bytearray(encoder.encode(fields, huffman=chance.random() < 0.7))
        if block and chance.random() < 0.05:
            block[chance.randrange(len(block))] = chance.randrange(256)
        expected = found = None
        past_the_table = False
        try:
            expected = theirs.decode(bytes(block), raw=True)
        except hpack.HPACKError as error:
            past_the_table = isinstance(error, hpack.InvalidTableIndex)
        with contextlib.suppress(Violation):
            found_names, values = ours.decode(bytes(block))
            found = list(zip(found_names, map(text_of, values), strict=True))
        # Ours keeps an entry for longer than it must, so it may accept an index that is past the client's table.
        assert found == expected or (expected is None and past_the_table)
        if expected is None:
            encoder, ours, theirs = hpack.Encoder(), HpackDecoder(), hpack.Decoder(1 << 30)
