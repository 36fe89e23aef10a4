"""Runs a user's file, and finds the function or class that a model stands for."""

import contextlib
import importlib.util
import itertools
import os
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from despina.backend import ConfigError, Context, Error, InvalidArgument, suggest
from despina_function.calls import serve_calls
from despina_function.decorator import ModelOptions, options_of

_numbers = itertools.count(1)
_shared_interpreter = threading.RLock()


class _SourceLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        # Cached bytecode misses an edit within the same second.
        return self.source_to_code(self.get_data(self.path), self.path)


class Program:
    """A user's file once it has run, with the modules beside it. Each instance has its own.

    In a worker process the file's folder stays on `sys.path`, as under `python app.py`. Where instances share an
    interpreter, it and its modules are visible only inside `loading`.
    """

    target: Any
    options: ModelOptions

    def __init__(self, context: Context) -> None:
        self._context = context
        self._folder = str(context.file.parent)
        self._modules: dict[str, ModuleType] = {}
        name = context.file.stem
        if not context.isolated or not name.isidentifier() or name in sys.modules or name in sys.stdlib_module_names:
            name = f"_despina_function_{next(_numbers)}"
        loader = _SourceLoader(name, str(context.file))
        spec = importlib.util.spec_from_file_location(name, context.file, loader=loader)
        assert spec is not None
        module = self._modules[name] = importlib.util.module_from_spec(spec)
        with self.loading():
            loader.exec_module(module)
        self.target, self.options = _choose(module, context)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Run the user's code outside a request. What it raises fails the load, and shows its line."""
        serve_calls(self._context)
        with _shared_interpreter:
            sys.modules.update(self._modules)
            if self not in sys.meta_path:
                sys.path.insert(0, self._folder)
                sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
            try:
                yield
            except BaseException as exception:
                raise InvalidArgument(self._explain(exception)) from None
            finally:
                if not self._context.isolated:
                    self._withdraw()

    def _withdraw(self) -> None:
        sys.path.remove(self._folder)
        sys.path_importer_cache.pop(self._folder, None)
        # A new list, since another thread may be half-way through this one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        for name in self._modules.keys() & sys.modules.keys():
            self._modules[name] = sys.modules.pop(name)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Import the modules beside the file from their source."""
        top = os.path.join(self._folder, name.partition(".")[0])
        spec = PathFinder.find_spec(name, path, target)
        if spec is None:
            return None
        place = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
        if place not in (top, f"{top}.py") and not place.startswith(top + os.sep):
            return None
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _SourceLoader(name, spec.loader.path)
        if not self._context.isolated:
            self._modules[name] = ModuleType(name)  # `_withdraw` puts the real one here.
        return spec

    def _explain(self, exception: BaseException) -> str:
        if isinstance(exception, SyntaxError) and exception.filename:
            return f"{exception.filename}:{exception.lineno}: {exception.msg}"
        frames = traceback.extract_tb(exception.__traceback__)
        own = [frame for frame in frames if Path(frame.filename).is_relative_to(self._folder)]
        place = f"{own[-1].filename}:{own[-1].lineno}" if own else self._context.file
        return f"{place}: {describe_exception(exception)}"


def describe_exception(exception: BaseException) -> str:
    return exception.message if isinstance(exception, Error) else f"{type(exception).__name__}: {exception}"


def _choose(module: ModuleType, context: Context) -> tuple[Any, ModelOptions]:
    """The one that the parameter `function` names, or else that has the model's name, or else the only one."""
    marked = {}
    for key, value in list(vars(module).items()):
        if not (callable(value) and (options := options_of(value)) and value.__module__ == module.__name__):
            continue
        # `functools.wraps` copies the mark to a wrapper, which the module may keep under another name.
        if options.name not in marked or key == getattr(value, "__name__", ""):
            marked[options.name] = value, options
    if not marked:
        raise InvalidArgument(f"{context.file} has no function or class with @despina.model")
    name = context.parameter("function", "")
    if not name and len(marked) == 1:
        return marked.popitem()[1]
    name = name or context.name
    if name not in marked:
        advice = suggest(name, marked) or "; name the model's folder after one, or set the parameter 'function'"
        message = f"{context.file} defines {', '.join(marked)}, but not '{name}'{advice}"
        raise ConfigError(message, "parameters[function]")
    return marked[name]
