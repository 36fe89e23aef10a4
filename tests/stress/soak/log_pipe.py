"""Passes the server's output through a pipe whose reader can be stopped, as a log shipper's can."""

import contextlib
import os
import signal
import sys

_THROUGH_PIPE = '(cat "$0" & echo $! > "$0.pid"); exec "$@" > "$0" 2>&1'


class LogPipe:
    def __init__(self, path):
        os.mkfifo(path)
        self._path = path
        self.command = ("sh", "-c", _THROUGH_PIPE, str(path), sys.executable, "-m", "despina")
        """For `ServerProcess`, whose log then has what the reader has read."""

    @contextlib.contextmanager
    def stalled(self):
        """The reader stops and the pipe is filled, so that the server's next write blocks."""
        reader = int(self._path.with_name(f"{self._path.name}.pid").read_text())
        pipe = os.open(self._path, os.O_WRONLY | os.O_NONBLOCK)
        os.kill(reader, signal.SIGSTOP)
        try:
            with contextlib.suppress(BlockingIOError):
                while True:
                    os.write(pipe, b"\n" * 512)
            yield
        finally:
            os.close(pipe)
            os.kill(reader, signal.SIGCONT)
