"""Inside a worker process that instances share. The main thread takes them in, and each runs on threads of its own."""

import contextlib
import json
import os
import pkgutil
import socket
import sys
import threading
from typing import Any, NoReturn

from despina.backend.context import SharedObjects
from despina.base.errors import Error
from despina.base.memory import release, trim_heap, tune_allocator
from despina.hosting.worker import Worker, prepare_process
from despina.ipc.channel import BlockingChannel
from despina.ipc.frames import Codec

# Each message at the door has this size, so that it is read together with its own descriptors and no others.
_MESSAGE_BYTES = 512
_MOST_DESCRIPTORS = 4


def send_instance(door: socket.socket, descriptors: dict[str, int], version: int, importer: str) -> None:
    """In the server: pass an instance's sockets and arenas to the worker. It blocks."""
    present = {name: descriptor for name, descriptor in descriptors.items() if descriptor >= 0}
    message = json.dumps([list(present), version, importer]).encode().ljust(_MESSAGE_BYTES)
    socket.send_fds(door, [message], list(present.values()))


class SharedProcess:
    """Owns the channels of the process's instances, and what the instances of each version share."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._channels: dict[BlockingChannel, int] = {}
        """With the version of each one's instance."""
        self._shared: dict[int, SharedObjects] = {}
        self._threads: list[threading.Thread] = []
        self._own = threading.local()

    def serve(self, door: socket.socket) -> None:
        """Until the server closes the door."""
        while True:
            message, descriptors, _, _ = socket.recv_fds(door, _MESSAGE_BYTES, _MOST_DESCRIPTORS)
            if not message:
                break
            names, version, importer = json.loads(message)
            self._add(version, importer, **dict(zip(names, descriptors, strict=True)))
        for thread in self._threads:
            thread.join(1)

    def _add(
        self, version: int, importer: str, work: int, control: int, outgoing: int = -1, incoming: int = -1
    ) -> None:
        work_socket, control_socket = socket.socket(fileno=work), socket.socket(fileno=control)
        work_socket.set_inheritable(False)
        control_socket.set_inheritable(False)
        channel = BlockingChannel(Codec(outgoing, incoming), work_socket, _end_thread)
        for arena in {outgoing, incoming} - {-1}:
            os.close(arena)
        with self._lock:
            self._channels[channel] = version
            shared = self._shared.setdefault(version, SharedObjects())
        Worker(channel, pkgutil.resolve_name(importer)(channel) if importer else None, shared)
        worker = threading.Thread(target=self._work, args=(channel, work_socket), name="instance", daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), worker]
        worker.start()
        threading.Thread(target=_control, args=(channel, control_socket), name="control", daemon=True).start()

    def _work(self, channel: BlockingChannel, work: socket.socket) -> None:
        """An instance's main thread. Closing its socket tells the server that it holds nothing any more."""
        self._own.channel = channel
        with work:
            try:
                channel.serve(work)
            finally:
                self._own.channel = None
                self._remove(channel)

    def _remove(self, channel: BlockingChannel) -> None:
        with self._lock:
            version = self._channels.pop(channel)
            unused = None if version in self._channels.values() else self._shared.pop(version)
        if unused is not None:
            release(unused.clear)
            trim_heap()
        channel.close(Error("the instance has closed"))

    def send(self, kind: str, fields: Any) -> None:
        """Send a log line: in order with this thread's responses if it has any, or else on any instance's channel."""
        for channel in [own] if (own := getattr(self._own, "channel", None)) else list(self._channels)[:1]:
            channel.send(kind, fields)

    def disown(self, error: Error) -> None:
        for channel in list(self._channels):
            channel.disown(error)


def _control(channel: BlockingChannel, control: socket.socket) -> None:
    with control:
        channel.serve(control)


def _end_thread() -> NoReturn:
    """The server has closed one instance's socket. Whether the process ends is for the door to say."""
    sys.exit()


def main(door: int, import_path: list[str], log_level: int) -> None:
    sys.path[:] = import_path
    # An instance whose runtime has returned then waits less for the GIL while another one loads.
    sys.setswitchinterval(0.001)
    tune_allocator()
    os.set_inheritable(door, False)
    process = SharedProcess()
    prepare_process(process.send, process.disown, log_level, all_threads=False)
    with contextlib.suppress(ConnectionError), socket.socket(fileno=door) as door_socket:
        process.serve(door_socket)
