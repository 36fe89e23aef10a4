"""The tree's own extensions, whether or not this environment has them."""

import contextlib
import importlib
import importlib.util
import sys
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[3]


def extensions(submodule=""):
    folders = [file.parent for file in sorted(ROOT.glob("extensions/*/src/*/plugin.py"))]
    with mock.patch.object(sys, "path", [*sys.path, *(str(folder.parent) for folder in folders)]):
        return [importlib.import_module(folder.name + submodule) for folder in folders]


@contextlib.contextmanager
def without_ray():
    """Ray has an environment of its own, and reading signatures calls nothing in it."""
    with contextlib.ExitStack() as stack:
        if importlib.util.find_spec("ray") is None:
            sys.modules["ray"] = mock.Mock()
            stack.callback(sys.modules.pop, "ray")
        yield
