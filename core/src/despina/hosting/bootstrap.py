"""A worker's first lines. Run as a script, perhaps by an interpreter that has nothing of Despina installed."""

import importlib.machinery
import json
import os
import pkgutil
import signal
import sys
from typing import Any


class _Finder:
    """Shows the interpreter our packages, and nothing else of the folders that hold them."""

    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name not in self._folders:
            return None
        return importlib.machinery.PathFinder.find_spec(name, [self._folders[name]])


def _die_with_server(lifeline: int) -> None:
    """Have Linux kill this process group when the server's end of the pipe closes, even if a model holds the GIL."""
    import fcntl

    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


if __name__ == "__main__":
    if os.path.realpath(sys.path[0]) == os.path.dirname(os.path.realpath(__file__)):
        del sys.path[0]
    del sys.argv[1:]  # Some models parse arguments as they are imported.
    orders = json.loads(os.environ.pop("DESPINA_WORKER"))
    _die_with_server(orders.pop("lifeline"))
    sys.meta_path.insert(0, _Finder(orders.pop("folders")))
    pkgutil.resolve_name(orders.pop("main"))(**orders)
