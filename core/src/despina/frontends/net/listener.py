"""A listening socket. It is bound at once, so that a port in use fails early, and listens only when told to."""

import asyncio
import errno
import logging
import socket
from collections.abc import Callable

from despina.base.errors import Unavailable
from despina.base.settings import flag_of
from despina.base.timers import Timer

log = logging.getLogger("despina")

_BACKLOG = 4096
_AT_ONCE = 128
_EVICTIONS_AT_ONCE = 8  # A closed connection's descriptor is free only in the next turn of the loop.
_REST = 0.1  # Seconds without accepting, once descriptors have run out. No event says that some are free.


class Listener:
    """Accepts the connections of the port `name`, in the engine's process. `FrontendManager` owns it."""

    def __init__(self, name: str, host: str, port: int, *, reuse: bool = False) -> None:
        self.name = name
        self._wanted = f"{host}:{port}"
        try:
            # `localhost` must mean the address that most clients try.
            found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
            family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
            self._socket = socket.socket(family, kind, protocol)
        except (OSError, UnicodeError) as error:
            raise self._failure(error) from None
        try:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if reuse:
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            self._socket.bind(address)
        except OSError as error:
            self._socket.close()
            raise self._failure(error) from None
        self.host, port = self._socket.getsockname()[:2]
        self.address = f"[{self.host}]:{port}" if family == socket.AF_INET6 else f"{self.host}:{port}"
        self._loop = asyncio.get_running_loop()
        self._take: Callable[[str, socket.socket], bool | None] | None = None
        self._complained = False
        self._rest = Timer(self._watch)

    def _failure(self, error: Exception) -> Unavailable:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            return Unavailable(
                f"{self._wanted} is in use; stop what listens there, or choose another {flag_of(self.name)}-port"
            )
        return Unavailable(f"cannot listen for {self.name} on {self._wanted}: {getattr(error, 'strerror', error)}")

    def listen(self, take: Callable[[str, socket.socket], bool | None]) -> None:
        """`take` gets this listener's `name` and each new connection. It returns True if it closed another for it."""
        try:
            self._socket.listen(_BACKLOG)
        except OSError as error:
            raise self._failure(error) from None
        self._socket.setblocking(False)
        self._take = take
        self._watch()

    def _watch(self) -> None:
        if self._take is not None:
            self._loop.add_reader(self._socket.fileno(), self._accept, _AT_ONCE)

    def _accept(self, most: int) -> None:
        assert self._take is not None
        evictions = 0
        for _ in range(most):
            try:
                connection, _ = self._socket.accept()
            except (BlockingIOError, InterruptedError):
                return
            except ConnectionError:
                continue
            except OSError as error:
                if not self._complained:
                    log.error("cannot accept %s connections for now: %s", self.name, error.strerror)
                self._complained = True
                self._loop.remove_reader(self._socket.fileno())
                self._rest.start(_REST)
                return
            evictions += bool(self._take(self.name, connection))
            if evictions == _EVICTIONS_AT_ONCE:
                return

    def close(self) -> None:
        if self._take is not None:
            # Closing would reset the connections that the kernel has accepted already.
            self._accept(_BACKLOG)
            self._loop.remove_reader(self._socket.fileno())
            self._rest.cancel()
            self._take = None
        self._socket.close()
