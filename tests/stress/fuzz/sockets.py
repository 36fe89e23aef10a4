"""An HTTP/1 connection with no socket, and h11 as the reader of what it writes."""

import asyncio

import h11

from despina.frontends.http.connection import Connection


class Socket:
    """Plays the transport."""

    def __init__(self, port):
        self.written, self.closed, self.eof = bytearray(), False, False
        self.connection = self.protocol = Connection(port)
        self.connection.connection_made(self)

    def feed(self, data):
        while data and not self.closed:
            if not isinstance(self.protocol, asyncio.BufferedProtocol):
                return self.protocol.data_received(data)
            room = self.protocol.get_buffer(-1)
            size = min(len(room), len(data))
            assert size
            room[:size], data = data[:size], data[size:]
            self.protocol.buffer_updated(size)
        return None

    def hang_up(self):
        self.closed = True
        self.protocol.connection_lost(None)

    def write(self, data):
        assert not self.eof
        self.written += data

    def writelines(self, parts):
        self.write(b"".join(parts))

    def set_protocol(self, protocol):
        self.protocol = protocol

    def get_extra_info(self, name, default=None):
        return default

    def is_closing(self):
        return self.closed

    def can_write_eof(self):
        return True

    def write_eof(self):
        self.eof = True

    def close(self):
        self.closed = True

    def pause_reading(self):
        pass

    resume_reading = pause_reading


def replies(written):
    """The status and body of each reply. None of the requests may have been a HEAD."""
    found, rest = [], bytes(written)
    while rest:
        client = h11.Connection(h11.CLIENT, 1 << 20)
        client.send(h11.Request(method="GET", target="/", headers=[("Host", "a")]))
        client.receive_data(rest)
        events = []
        while not isinstance(event := client.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                assert events and all(isinstance(each, h11.InformationalResponse) for each in events), "half a reply"
                return found
            events.append(event)
        [status] = [each.status_code for each in events if isinstance(each, h11.Response)]
        found.append((status, b"".join(each.data for each in events if isinstance(each, h11.Data))))
        rest = client.trailing_data[0]
    return found
