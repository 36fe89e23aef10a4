"""Writes the log from a thread, so that a full pipe or a stuck disk stops nobody who logs."""

import contextlib
import logging
import os
import select
import sys
import threading
from time import monotonic

_BACKLOG = 4 << 20  # Characters that may wait to be written.
# Whoever logs waits for the line to be written, so that a crash cannot lose the lines that led up to it. All that
# waiting comes out of one allowance of seconds, which refills slowly.
_WAIT_ALLOWANCE, _WAIT_REFILL = 0.05, 0.02
_CLOSING = 1.0  # Seconds.


class StandardError:
    """Where the log goes by default."""

    def write(self, text: str) -> None:
        stream, is_replaced = sys.stderr, sys.stderr is not sys.__stderr__
        if is_replaced:
            stream.write(text)
            stream.flush()
        else:
            # Not through the stream: Python aborts at exit if a blocked thread holds its lock.
            _write_all(stream.fileno(), text.encode(stream.encoding, "backslashreplace"))

    def close(self) -> None:
        pass


class LogFile(StandardError):
    """Follows logrotate. While the file cannot be written, the lines go to standard error."""

    def __init__(self, path: str) -> None:
        self._path = os.path.abspath(path)
        self._descriptor = self._open()

    def _open(self) -> int:
        return os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)

    def write(self, text: str) -> None:
        try:
            if not (os.path.exists(self._path) and os.path.samestat(os.stat(self._path), os.fstat(self._descriptor))):
                rotated, self._descriptor = self._descriptor, self._open()
                os.close(rotated)
            _write_all(self._descriptor, text.encode())
        except OSError:
            super().write(text)

    def close(self) -> None:
        os.close(self._descriptor)


def _write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            # Whoever shares the pipe has made it non-blocking.
            select.select([], [descriptor], [])


class LogWriter(logging.Handler):
    """Owns the log's backlog, and the thread that writes it. Lines that do not fit are dropped and counted."""

    def __init__(self, destination: StandardError) -> None:
        super().__init__()
        self._destination = destination
        self._changed = threading.Condition(self.lock)
        self._lines: list[str] = []
        self._queued = self._written = 0
        """Characters since the start."""
        self._allowance, self._refilled_at = _WAIT_ALLOWANCE, monotonic()
        self._closing = False
        self.dropped = self._reported = 0
        """Lines since the start."""
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="despina-log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        """`logging` holds the lock."""
        try:
            line = self.format(record) + "\n"
        except Exception as error:
            # `handleError` would write to standard error, which may block.
            line = self._notice(f"a log call at {record.filename}:{record.lineno} is faulty: {error}")
        if os.getpid() != self._pid:
            # A model has forked, and its child has no writing thread.
            self._write([line])
        elif self._queued - self._written > _BACKLOG:
            self.dropped += 1
        else:
            self._lines.append(line)
            self._queued += len(line)
            self._changed.notify_all()
            if record.name != "despina.access":
                self._wait_briefly(self._queued)

    def _wait_briefly(self, position: int) -> None:
        started = monotonic()
        allowance = min(self._allowance + (started - self._refilled_at) * _WAIT_REFILL, _WAIT_ALLOWANCE)
        if allowance > _WAIT_ALLOWANCE / 10:
            self._changed.wait_for(lambda: self._written >= position, allowance)
        self._refilled_at = monotonic()
        self._allowance = allowance - (self._refilled_at - started)

    def _run(self) -> None:
        while lines := self._next_lines():
            written = self._write(lines)
            with self._changed:
                self._written += sum(map(len, lines))
                self._changed.notify_all()
                if not written:
                    self.dropped += len(lines)
                    continue
                unreported, self._reported = self.dropped - self._reported, self.dropped
            if unreported:
                self._write([self._notice(f"{unreported} log lines were dropped, because the log was not being read")])
        self._destination.close()

    def _next_lines(self) -> list[str]:
        """Empty only once the handler is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._lines or self._closing)
            lines, self._lines = self._lines, []
            return lines

    def _write(self, lines: list[str]) -> bool:
        with contextlib.suppress(OSError, ValueError, AttributeError):  # It is broken, closed or None.
            self._destination.write("".join(lines))
            return True
        return False

    def _notice(self, message: str) -> str:
        return self.format(logging.LogRecord("despina", logging.WARNING, __file__, 0, message, None, None)) + "\n"

    def close(self) -> None:
        """Write what is left, unless that takes long."""
        with self._changed:
            if not self._closing:
                self._closing = True
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._written >= self._queued, _CLOSING)
        super().close()
