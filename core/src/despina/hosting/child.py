"""A worker as the operating system sees it: how it starts, and how it ended."""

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
from dataclasses import dataclass
from pathlib import Path

from despina.base.errors import Error
from despina.ipc import arena
from despina.ipc.frames import Codec


@dataclass(frozen=True)
class Environment:
    """A Python other than the server's, for a model's workers. It needs numpy, and nothing of Despina."""

    python: str
    variables: dict[str, str]
    """The environment variables that a worker needs on top of the server's."""


class Child:
    """Owns a worker's process group, and the server's ends of its sockets and arenas. A `ProcessHost` makes one."""

    def __init__(
        self,
        name: str,
        modules: Iterable[str],
        environment: Environment | None,
        importer: str,
        on_exit: Callable[[str], None],
    ) -> None:
        """The worker can import `modules` in any environment. `importer` is a `DeviceExporter`'s, or empty."""
        if importer:
            modules = (*modules, importer.partition(":")[0].partition(".")[0])
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self.work, work = _pair(ours, theirs)
            self.control, control = _pair(ours, theirs)
            lifeline, self._lifeline = os.pipe()
            ours.callback(os.close, self._lifeline)
            theirs.callback(os.close, lifeline)
            incoming, outgoing = arena.create_arenas(theirs)
            self.codec = Codec(outgoing=incoming, incoming=outgoing)
            inherited = {"work": work, "control": control, "lifeline": lifeline}
            inherited |= {"incoming": incoming, "outgoing": outgoing}
            orders = {
                **inherited,
                "importer": importer,
                "folders": {module: _folder(module) for module in ("despina", *modules)},
                "log_level": logging.getLogger("despina").getEffectiveLevel(),
            }
            python = sys.executable if environment is None else environment.python
            try:
                self._process = subprocess.Popen(
                    # The name is there for `ps`.
                    [python, str(Path(__file__).with_name("bootstrap.py")), name],
                    env=_variables(environment) | {"DESPINA_WORKER": json.dumps(orders)},
                    pass_fds=[descriptor for descriptor in inherited.values() if descriptor >= 0],
                    stdin=subprocess.DEVNULL,
                    # Its own group: Ctrl-C reaches only the server, and its children can be killed with it.
                    start_new_session=True,
                )
            except OSError as error:
                raise Error(f"cannot start {python}: {error.strerror}") from None
            ours.pop_all()
        self.pid = self._process.pid
        threading.Thread(target=self._wait, args=(asyncio.get_running_loop(), on_exit), daemon=True).start()

    def _wait(self, loop: asyncio.AbstractEventLoop, on_exit: Callable[[str], None]) -> None:
        status = self._process.wait()
        self._kill_group()
        os.close(self._lifeline)
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(on_exit, _ending(status))

    def kill(self) -> None:
        if self._process.returncode is None:
            self._kill_group()

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)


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
    if status >= 0:
        return f"exited with status {status}"
    try:
        name = signal.Signals(-status).name
    except ValueError:
        name = f"signal {-status}"
    return f"was killed by {name}" + (" (perhaps for lack of memory)" if name == "SIGKILL" else "")
