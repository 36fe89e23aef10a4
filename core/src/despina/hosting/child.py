"""A worker as the operating system sees it: how it starts, how an instance is connected to it, and how it ended."""

import abc
import asyncio
import contextlib
import importlib.util
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from despina.base.errors import Error
from despina.base.timers import Timer
from despina.hosting.shared_worker import send_instance
from despina.hosting.worker import FATAL_CUDA_ERROR
from despina.ipc import arena
from despina.ipc.frames import Codec

LINGER = 2.0
"""How long a worker may outlive its models or its socket, and its socket may outlive it, in seconds."""

OnExit = Callable[[str], None]
"""Hears how a worker ended, such as "was killed by SIGSEGV"."""


@dataclass(frozen=True)
class Environment:
    """A Python other than the server's, for a model's workers. It needs numpy, and nothing of Despina."""

    python: str
    variables: dict[str, str]
    """The environment variables that a worker needs on top of the server's."""


class Child:
    """Owns a worker's process group."""

    def __init__(
        self,
        name: str,
        main: str,
        descriptors: dict[str, int],
        arguments: dict[str, Any],
        on_exit: OnExit,
        modules: Iterable[str] = (),
        environment: Environment | None = None,
    ) -> None:
        """It calls the function `main` with `descriptors` and `arguments`, and can import `modules` anywhere."""
        lifeline, self._lifeline = os.pipe()
        python = sys.executable if environment is None else environment.python
        with contextlib.ExitStack() as undo:
            undo.callback(os.close, self._lifeline)
            try:
                orders = {
                    **descriptors,
                    **arguments,
                    "main": main,
                    "lifeline": lifeline,
                    "folders": {module: _folder(module) for module in ("despina", *modules)},
                    "log_level": logging.getLogger("despina").getEffectiveLevel(),
                }
                self._process = subprocess.Popen(
                    # The name is there for `ps`.
                    [python, str(Path(__file__).with_name("bootstrap.py")), name],
                    env=_variables(environment) | {"DESPINA_WORKER": json.dumps(orders)},
                    pass_fds=[descriptor for descriptor in (lifeline, *descriptors.values()) if descriptor >= 0],
                    stdin=subprocess.DEVNULL,
                    # Its own group: Ctrl-C reaches only the server, and its children can be killed with it.
                    start_new_session=True,
                )
            except OSError as error:
                raise Error(f"cannot start {python}: {error.strerror}") from None
            finally:
                os.close(lifeline)
            undo.pop_all()
        self.pid = self._process.pid
        self._on_exit = on_exit
        self._deadline = Timer(self.kill)
        threading.Thread(target=self._wait, args=(asyncio.get_running_loop(),), daemon=True).start()

    def _wait(self, loop: asyncio.AbstractEventLoop) -> None:
        status = self._process.wait()
        self._kill_group()
        os.close(self._lifeline)
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(self._exited, _ending(status))

    def _exited(self, ending: str) -> None:
        self._deadline.cancel()
        self._on_exit(ending)

    def expect_exit(self) -> None:
        """Exit handlers get a moment; threads that a model left running do not get more."""
        if self._process.returncode is None:
            self._deadline.start(LINGER)

    def kill(self) -> None:
        if self._process.returncode is None:
            self._kill_group()

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)


class Connection(abc.ABC):
    """The server's ends of the sockets and arenas of one instance in a worker. A `ProcessHost` takes them over."""

    pid: int

    def _open(self, ours: contextlib.ExitStack, theirs: contextlib.ExitStack) -> dict[str, int]:
        """Make them, and return the worker's descriptors."""
        self.work, work = _pair(ours, theirs)
        self.control, control = _pair(ours, theirs)
        incoming, outgoing = arena.create_arenas(theirs)
        self.codec = Codec(outgoing=incoming, incoming=outgoing)
        return {"work": work, "control": control, "incoming": incoming, "outgoing": outgoing}

    @abc.abstractmethod
    def kill(self) -> None:
        """Kill the worker."""

    @abc.abstractmethod
    def release(self) -> None:
        """The instance has closed. Its `OnExit` follows."""


class OwnConnection(Connection):
    """Starts a worker for one instance."""

    def __init__(
        self, name: str, modules: Iterable[str], environment: Environment | None, importer: str, on_exit: OnExit
    ) -> None:
        """`importer` is a `DeviceExporter`'s, or empty."""
        if importer:
            modules = (*modules, importer.partition(":")[0].partition(".")[0])
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            descriptors, main = self._open(ours, theirs), "despina.hosting.worker:main"
            self._child = Child(name, main, descriptors, {"importer": importer}, on_exit, modules, environment)
            ours.pop_all()
        self.pid = self._child.pid

    def kill(self) -> None:
        self._child.kill()

    def release(self) -> None:
        self._child.expect_exit()


class SharedChild:
    """Starts a worker that runs any number of instances. Each is passed to it through a socket, its door."""

    def __init__(self, name: str) -> None:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self._door, door = _pair(ours, theirs)
            path = {"import_path": list(map(str, sys.path))}
            self._child = Child(name, "despina.hosting.shared_worker:main", {"door": door}, path, self._exited)
            ours.pop_all()
        self.pid = self._child.pid
        self.ended = asyncio.Event()
        self.listeners: set[OnExit] = set()
        # Sending blocks while the worker is too busy to read.
        self._sender = ThreadPoolExecutor(1, "door")
        self._open = True

    def send(self, descriptors: dict[str, int], closing: contextlib.ExitStack, version: int, importer: str) -> None:
        def send() -> None:
            with closing, contextlib.suppress(OSError):  # If the worker has ended, `_exited` says so.
                send_instance(self._door, descriptors, version, importer)

        self._sender.submit(send)

    def kill(self) -> None:
        self._child.kill()

    def dismiss(self) -> None:
        """Have it exit, now that it has no instances."""
        self._close_door()
        self._child.expect_exit()

    def _close_door(self) -> None:
        if self._open:
            self._open = False
            self._sender.submit(self._door.close)
            self._sender.shutdown(wait=False)

    def _exited(self, ending: str) -> None:
        self._close_door()
        self.ended.set()
        while self.listeners:
            self.listeners.pop()(ending)


class SharedConnection(Connection):
    """Adds one instance to a `SharedChild`. Instances with the same `version` share their weights there."""

    def __init__(self, child: SharedChild, name: str, version: int, importer: str, on_exit: OnExit) -> None:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            try:
                descriptors = self._open(ours, theirs)
            except OSError as error:
                raise Error(f"cannot connect instance '{name}' to its worker: {error.strerror}") from None
            child.send(descriptors, theirs.pop_all(), version, importer)
            ours.pop_all()
        self.pid = child.pid
        self._child, self._on_exit = child, on_exit
        child.listeners.add(on_exit)

    def kill(self) -> None:
        self._child.kill()

    def release(self) -> None:
        if self._on_exit in self._child.listeners:
            self._child.listeners.remove(self._on_exit)
            self._on_exit("was closed")


def _pair(ours: contextlib.ExitStack, theirs: contextlib.ExitStack) -> tuple[socket.socket, int]:
    near, far = socket.socketpair()
    return ours.enter_context(near), theirs.enter_context(far).fileno()


def _folder(module: str) -> str:
    spec = importlib.util.find_spec(module)
    if spec is None or spec.origin is None:
        raise Error(f"its backend needs module '{module}', which is not installed")
    origin = Path(spec.origin)
    return str((origin.parent if spec.submodule_search_locations is not None else origin).parent)


def _variables(environment: Environment | None) -> dict[str, str]:
    variables = {**os.environ, "PYTHONUNBUFFERED": "1"}
    if environment is None:
        return variables
    for name in ("PYTHONPATH", "PYTHONHOME"):
        variables.pop(name, None)
    return variables | {"PYTHONNOUSERSITE": "1"} | environment.variables


def _ending(status: int) -> str:
    if status == FATAL_CUDA_ERROR:
        return "exited after a fatal CUDA error"
    if status >= 0:
        return f"exited with status {status}"
    try:
        name = signal.Signals(-status).name
    except ValueError:
        name = f"signal {-status}"
    return f"was killed by {name}" + (" (perhaps for lack of memory)" if name == "SIGKILL" else "")
