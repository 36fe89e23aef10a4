"""Hears the signals that stop the server, and sees to it that the process then ends, whatever a model does."""

import atexit
import contextlib
import faulthandler
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

log = logging.getLogger("despina")

_SIGNALS = (signal.SIGTERM, signal.SIGINT)

# All in seconds.
_MARGIN = 8.0  # After the exit timeout: models get 5 s to close, and their workers 2 s to exit.
_THREAD_GRACE = 2.0  # For threads that a model has left running, once the server has closed.
_LAST_WORDS = 0.5  # For the log to be written.


class StopSignals:
    """Takes SIGTERM and SIGINT on a thread of its own, so that they count even while the event loop is blocked.

    The first starts the clock. If the process is still there `seconds` and a margin later, it is ended.
    """

    def __init__(self, seconds: float) -> None:
        self._limit = min(seconds + _MARGIN, threading.TIMEOUT_MAX / 2)
        self._signalled = False
        self._status: int | None = None
        """The exit status, once the server has closed."""
        self._threads: list[threading.Thread] = []
        self._undo = contextlib.ExitStack()

    def listen(self, callback: Callable[[int], object]) -> None:
        """`callback` gets each signal's number, on another thread. Call this in the running loop's main thread."""
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        # Python's handler in C writes the number there at once. A handler in Python has to wait for the main thread.
        signal.set_wakeup_fd(writer)
        self._undo.callback(os.close, writer)
        self._undo.callback(signal.set_wakeup_fd, -1)
        for number in _SIGNALS:
            self._undo.callback(signal.signal, number, signal.getsignal(number) or signal.SIG_DFL)
            signal.signal(number, _do_nothing)
            signal.siginterrupt(number, False)
        os.register_at_fork(after_in_child=_reset_in_child)
        self._start(self._read, reader, callback)

    def _start(self, function: Callable[..., None], *arguments: object) -> None:
        self._threads.append(threading.Thread(target=function, args=arguments, name="stopping", daemon=True))
        self._threads[-1].start()

    def _read(self, reader: int, callback: Callable[[int], object]) -> None:
        while numbers := os.read(reader, 1):
            if numbers[0] not in _SIGNALS:
                continue
            if not self._signalled:
                self._signalled = True
                self._start(self._end_after, self._limit)
                # That thread needs the GIL, and this one in C does not. Writing to standard error could block it.
                nowhere = os.open(os.devnull, os.O_WRONLY)
                faulthandler.dump_traceback_later(self._limit + 2 * _LAST_WORDS, exit=True, file=nowhere)
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                callback(numbers[0])
        os.close(reader)

    def _end_after(self, seconds: float) -> NoReturn:
        time.sleep(seconds)
        if self._status is None:
            log.error("the server has not stopped in %g s, since something blocks it; exiting now", seconds)
            time.sleep(_LAST_WORDS)
        os._exit(1 if self._status is None else self._status)

    def stop_listening(self) -> None:
        """If no signal has come, give the signals their earlier handlers back. Call it before the loop stops."""
        if not self._signalled:
            self._undo.close()

    def finish(self, status: int) -> None:
        """The server has closed, and the process is about to exit with this status."""
        self._status = status
        if any(not thread.daemon for thread in self._other_threads()):
            self._start(self._end_after, _THREAD_GRACE)
        if self._signalled:
            atexit.register(self._skip_teardown, status)

    def _other_threads(self) -> list[threading.Thread]:
        return [each for each in threading.enumerate() if each not in (threading.main_thread(), *self._threads)]

    def _skip_teardown(self, status: int) -> None:
        """Tearing down the interpreter and its libraries under a thread in native code can abort the process."""
        if self._other_threads():
            atexit.unregister(self._skip_teardown)
            atexit._run_exitfuncs()
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(OSError, ValueError):
                    stream.flush()
            os._exit(status)


def _do_nothing(*arguments: object) -> None:
    pass


def _reset_in_child() -> None:
    """A signal for a process that a model has forked must end that process, and not the server."""
    if signal.getsignal(signal.SIGTERM) is _do_nothing:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
