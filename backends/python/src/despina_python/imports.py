"""Imports a model's files.

A worker process has one instance, so its folders and the server's working directory simply join `sys.path`, as on
Triton. Where instances share an interpreter, each gets a private package, and an `__import__` that sends its siblings'
names there.
"""

import builtins
import contextlib
import importlib
import importlib.util
import itertools
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from despina_python.scope import MARK, Scope

_numbers = itertools.count(1)
_refreshing = threading.Lock()  # Two calls of `invalidate_caches` at once raise KeyError.
# Taken before any model can add its own folders.
_INSTALLED = [os.path.abspath(entry) for entry in sys.path]


def _working_directory() -> list[str]:
    """Nothing if it has been deleted, or if this interpreter imports from it already."""
    with contextlib.suppress(FileNotFoundError):
        if os.getcwd() not in _INSTALLED:
            return [os.getcwd()]
    return []


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, names: dict[str, Any] | None) -> None:
        super().__init__(name, path)
        self._builtins = names

    def get_code(self, fullname: str) -> CodeType:
        # Cached bytecode misses an edit within the same second, and writing it looks like a change to the repository.
        source = self.get_data(self.path)
        if b"\0" in source:
            raise SyntaxError(f"{self.path} holds NUL bytes, as UTF-16 does; save it as UTF-8")
        return self.source_to_code(source, self.path)

    def exec_module(self, module: ModuleType) -> None:
        if self._builtins is not None:
            vars(module)["__builtins__"] = self._builtins
        super().exec_module(module)


class Importer:
    """One instance's modules. It is on `sys.meta_path` from `load` to `unload`."""

    def __init__(self, scope: Scope) -> None:
        context = scope.context
        self._file = context.file.absolute()
        version = context.path.absolute()
        self._folders = list(dict.fromkeys(map(str, (self._file.parent, version, version.parent))))
        self._alone = scope.isolated
        # Triton's name, `1.model`, is one that a child process can import too.
        plain = self._alone and self._file.parent == version
        self._package = version.name if plain else f"_despina_model_{next(_numbers)}"
        # The working directory comes last, so that a stray file there replaces no package and none of the model's own.
        self._path = list(dict.fromkeys([*self._folders, *_working_directory()]))
        self._siblings: dict[str, bool] = {}
        self._builtins = None if self._alone else {**vars(builtins), "__import__": self._import, MARK: scope}

    def load(self) -> ModuleType:
        """Run the model file."""
        with _refreshing:
            importlib.invalidate_caches()
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        if self._alone:
            sys.path += self._path
        package = sys.modules[self._package] = importlib.util.module_from_spec(
            ModuleSpec(self._package, None, is_package=True)
        )
        package.__path__ = self._path
        stem = self._file.stem.replace(".", "_")
        loader = _Loader(f"{self._package}.{stem}", str(self._file), self._builtins)
        spec = importlib.util.spec_from_file_location(loader.name, self._file, loader=loader)
        assert spec is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        setattr(package, stem, module)
        loader.exec_module(module)
        return module

    def unload(self) -> None:
        if self in sys.meta_path:
            # A new list, since another thread may be half-way through this one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        for name in list(sys.modules):
            if name.partition(".")[0] == self._package:
                del sys.modules[name]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not self._alone and name.partition(".")[0] != self._package:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return spec
        if not self._alone or self._holds(spec.loader.path):
            spec.loader = _Loader(name, spec.loader.path, self._builtins)
        return spec

    def _holds(self, path: str) -> bool:
        # A model's folder may hold its whole environment, which is not its own code.
        if sys.prefix.startswith(tuple(self._folders)) and path.startswith(sys.prefix + os.sep):
            return False
        return os.path.abspath(path).startswith(tuple(folder + os.sep for folder in self._folders))

    def _is_sibling(self, name: str) -> bool:
        if name not in self._siblings:
            added = [entry for entry in map(os.path.abspath, sys.path) if self._holds(entry)]
            self._path += [entry for entry in added if entry not in self._path]
            if name in sys.stdlib_module_names or PathFinder.find_spec(name, self._path) is None:
                if name in sys.modules:
                    self._siblings[name] = False
                return False
            # As on Triton, an installed package wins over a file or a folder of the same name.
            elsewhere = [entry for entry in _INSTALLED if entry not in self._path]
            self._siblings[name] = PathFinder.find_spec(name, elsewhere) is None
        return self._siblings[name]

    def _import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level == 0 and self._is_sibling(top):
            module = importlib.__import__(f"{self._package}.{name}", globals, locals, fromlist)
            return module if fromlist else sys.modules[f"{self._package}.{top}"]
        module = builtins.__import__(name, globals, locals, fromlist, level)
        return self._own_importlib() if module is importlib else module

    def _own_importlib(self) -> ModuleType:
        """`importlib.import_module` does not go through `__import__`, so the model gets a version that does."""

        def import_module(name: str, package: str | None = None) -> ModuleType:
            name = importlib.util.resolve_name(name, package)
            sibling = self._is_sibling(name.partition(".")[0])
            return importlib.import_module(f"{self._package}.{name}" if sibling else name)

        module = ModuleType("importlib")
        vars(module).update(import_module=import_module, __getattr__=lambda name: getattr(importlib, name))
        return module
