"""A connection's keepalive pings, age limit and timeouts. Traffic only sets flags, which `sweep` reads."""

import math
import random

from despina.builtin.grpc.http2 import bounds, frames
from despina.builtin.grpc.http2.call import Http2Call
from despina.builtin.grpc.http2.frames import Code, Violation
from despina.builtin.grpc.http2.session import Phase, Session
from despina.builtin.grpc.interface import Status
from despina.plugins.ports import GrpcSettings, LimitSettings

_KEEPALIVE = b"alive..?"
# Seconds that a client with no open call must leave between pings, unless --grpc-keepalive-permit-without-calls.
_IDLE_PING_INTERVAL = 7200.0
# The longest wait between the two GOAWAY frames. An idle client may take seconds to answer the ping after the first.
_WARNING_SECS = 1.0
# A connection that has ended is closed once it has been quiet this long, and at the latest after `_LINGER_SECS`.
_QUIET_SECS = 1.0
_LINGER_SECS = 30.0
# Varies --grpc-max-connection-age, so that clients which connected together do not all reconnect together.
_AGE_JITTER = 0.1


class ConnectionTimeouts:
    """Owns a session's keepalive and timeout state. Its `Connection` calls `sweep` a few times a second."""

    def __init__(self, session: Session, settings: GrpcSettings, limits: LimitSettings) -> None:
        self._session = session
        self._settings = settings
        self._idle_timeout = limits.idle_timeout_secs or math.inf
        self._read_timeout = limits.read_timeout_secs or math.inf
        self._write_timeout = limits.write_timeout_secs or math.inf
        now = session.loop.now()
        age = settings.grpc_max_connection_age / 1000 * random.uniform(1 - _AGE_JITTER, 1 + _AGE_JITTER)
        self._retire_at = now + (age or math.inf)
        self._cut_at = self._retire_at + (settings.grpc_max_connection_age_grace / 1000 or math.inf)

        self.heard = False
        """Set by the reader at every read."""
        self.stuck_since: float | None = now
        """Since when the reader has waited for the rest of one frame. The reader clears it when it makes progress."""
        self._heard_at = self._sent_at = self._called_at = self._phase_at = self._written_at = now
        self._wrote_much_at = -math.inf
        self._phase = session.phase
        self._last_id = self._responses = self._unwritten = 0
        self._pinged_at: float | None = None
        self._pings = 0
        self._strikes = 0
        self._last_ping = -math.inf, 0

    def pinged(self) -> None:
        """Apply gRPC's rule for a client's pings: one that comes too soon is a strike, and a response clears those."""
        session, settings = self._session, self._settings
        now, responses = session.loop.now(), session.writer.responses
        then, earlier = self._last_ping
        self._last_ping = now, responses
        interval = _IDLE_PING_INTERVAL
        if session.calls or settings.grpc_keepalive_permit_without_calls:
            interval = settings.grpc_http2_min_recv_ping_interval_without_data / 1000
        if responses != earlier:
            self._strikes = 0
        elif now - then < interval:
            self._strikes += 1
            if 0 < settings.grpc_http2_max_ping_strikes < self._strikes:
                # Clients look for these words, and then ping less often.
                raise Violation("too_many_pings", Code.ENHANCE_YOUR_CALM)

    def last_used(self) -> float:
        """When a call last began or a response was last sent. A call that is open and silent is no use."""
        session = self._session
        if session.last_id != self._last_id or session.writer.responses != self._responses:
            return session.loop.now()
        return self._sent_at

    def sweep(self, now: float, mid_frame: bool) -> None:
        session = self._session
        self._observe(now)
        if now - self._written_at >= self._write_timeout:
            session.abort()
        elif session.ended:
            self._check_linger(now)
        elif now >= self._cut_at:
            session.fail(Code.NO_ERROR, "the calls outlasted --grpc-max-connection-age-grace")
        elif self._pinged_at is not None and now - self._pinged_at >= self._settings.grpc_keepalive_timeout / 1000:
            session.fail(Code.NO_ERROR, "a ping had no answer within --grpc-keepalive-timeout")
        elif mid_frame and self.stuck_since is not None and now - self.stuck_since >= self._read_timeout:
            session.fail(Code.NO_ERROR, "a frame did not arrive within --read-timeout-secs")
        else:
            if mid_frame and self.stuck_since is None:
                self.stuck_since = now
            if now >= self._retire_at:
                session.go_away("max_age")
            elif now - self._called_at >= self._idle_timeout:
                session.go_away("max_idle")
            if self._phase is Phase.WARNED and now - self._phase_at >= _WARNING_SECS:
                session.drain()
            self._keep_alive(now)
            self._check_calls(now)

    def _observe(self, now: float) -> None:
        """Note the time of whatever has happened since the last sweep."""
        session = self._session
        if self.heard:
            self.heard = False
            self._heard_at = now
            self._pinged_at = None
        sent = session.writer.responses != self._responses
        if sent:
            self._responses = session.writer.responses
            self._sent_at = now
            self._pings = 0
        if session.calls or session.last_id != self._last_id or sent:
            self._last_id = session.last_id
            self._called_at = now
        if session.phase is not self._phase:
            self._phase, self._phase_at = session.phase, now
        unwritten = session.socket.get_write_buffer_size()
        if not unwritten or unwritten < self._unwritten or sent:
            self._written_at = now
        self._unwritten = unwritten
        if unwritten or session.writer.wrote_much:
            session.writer.wrote_much = False
            self._wrote_much_at = now

    def _check_linger(self, now: float) -> None:
        """Close the socket of a session that has ended, once the client is likely to have read everything."""
        session = self._session
        lingered = now - self._phase_at
        if session.phase is Phase.FAILED:
            if lingered >= _QUIET_SECS:
                session.abort()
        elif self._unwritten:
            self._phase_at = now
        elif session.phase is Phase.CLOSED:
            # TLS waits for the client to close too.
            if lingered >= _QUIET_SECS:
                session.abort()
        else:
            # The kernel may hold megabytes for a slow client. Clients close once they have them, which ends the wait.
            done = max(self._heard_at + _QUIET_SECS, self._sent_at + _QUIET_SECS, self._wrote_much_at + _LINGER_SECS)
            if now >= done or lingered >= _LINGER_SECS:
                session.close()

    def _keep_alive(self, now: float) -> None:
        session, settings = self._session, self._settings
        if (
            now - self._heard_at >= settings.grpc_keepalive_time / 1000
            and self._pinged_at is None
            and session.phase is not Phase.NEW
            and not session.ended
            and (session.calls or settings.grpc_keepalive_permit_without_calls)
            and not 0 < settings.grpc_http2_max_pings_without_data <= self._pings
        ):
            self._pings += 1
            self._pinged_at = now
            session.writer.control(frames.frame(frames.PING, 0, 0, _KEEPALIVE))

    def _check_calls(self, now: float) -> None:
        """End the calls that read or write too slowly, and accept no new ones while too much is left unread."""
        session = self._session
        unread = []
        for call in [call for call in session.calls.values() if call.inbox is not None or call.outbox is not None]:
            self._check_reading(call, now)
            if (outbox := call.outbox) is not None and outbox.ready:
                unread.append(outbox.size)
                if outbox.stuck_since is None or (call.window > 0 and session.writer.window > 0):
                    outbox.stuck_since = now
                elif now - outbox.stuck_since >= self._write_timeout:
                    session.reset(call, Code.CANCEL)
        if session.phase is Phase.OPEN or session.phase is Phase.WARNED:
            swamped = len(unread) > bounds.MAX_UNREAD_CALLS and sum(unread) > bounds.MAX_UNREAD
            session.capacity = 0 if swamped else bounds.MAX_STREAMS

    def _check_reading(self, call: Http2Call, now: float) -> None:
        if (inbox := call.inbox) is None:
            return
        if inbox.mark is None or inbox.stopped or inbox.filled >= inbox.mark[1] + bounds.MIN_PROGRESS:
            inbox.mark = now, inbox.filled
        elif now - inbox.mark[0] >= self._read_timeout:
            call.fail(Status.DEADLINE_EXCEEDED, "a message arrived too slowly for --read-timeout-secs")
