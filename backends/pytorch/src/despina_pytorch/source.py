"""`model.py` files that define a `torch.nn.Module`."""

import collections
import contextlib
import copy
import importlib
import importlib.util
import inspect
import itertools
import json
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from despina.backend import ConfigError, Context, InvalidArgument
from despina.backend.cuda import capture_lock
from despina_pytorch import training
from despina_pytorch.forward import Forward, python_arguments
from despina_pytorch.untrained import build_trained

COMPILE_OPTIONS = "TORCH_COMPILE_OPTIONAL_PARAMETERS"

_GRAPHS_ON_ANY_THREAD = torch.__version__ >= "2.13"

_importing = threading.Lock()
_numbers = itertools.count()


class Source(Forward):
    def __init__(self, context: Context, file: Path, device: torch.device | None, names: Sequence[str]) -> None:
        options = _compile_options(context)
        package = f"despina_pytorch_model_{next(_numbers)}"
        weakref.finalize(self, _forget, package)
        if (weights := file.with_name("model.pt")).is_symlink() and not weights.exists():
            raise InvalidArgument(f"{weights} is a broken link")
        has_weights = weights.exists()
        with _private_imports(file.parent, package):
            try:
                build = _module_class(_import(file, package), file)
                module = build() if has_weights else build_trained(build, weights)
            except InvalidArgument:
                raise
            except (Exception, SystemExit) as error:
                hint = _wide_source(file.parent) if "null bytes" in str(error) else ""
                raise InvalidArgument(f"{_place(file, error)}: {type(error).__name__}: {error}{hint}") from None
        if has_weights:
            module.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
        if not context.parameter(training.ALLOW, False):
            module.eval()
        self.module = module if device is None else module.to(device)
        super().__init__(_Compiled(context, module, options), python_arguments(module.forward, names), names)

    def uncompiled(self) -> "Source":
        assert self.module is not None
        plain = copy.copy(self)
        plain._function = self.module
        return plain


class _Compiled:
    """The module through `torch.compile`, or as it is once that has failed."""

    def __init__(self, context: Context, module: torch.nn.Module, options: dict[str, Any]) -> None:
        self._logger = context.logger
        self._module = module
        tuning = options.get("options")
        self._captures = (
            options.get("mode") in ("reduce-overhead", "max-autotune") or options.get("backend") == "cudagraphs"
        )
        self._captures |= isinstance(tuning, dict) and bool(tuning.get("triton.cudagraphs"))
        self._captures &= context.device.kind != "CPU"
        try:
            self._call: Any = module if options.get("disable") else torch.compile(module, **options)
        except (TypeError, RuntimeError) as error:
            message = f"torch.compile refuses parameter '{COMPILE_OPTIONS}': {str(error).splitlines()[0]}"
            raise ConfigError(message, f"parameters[{COMPILE_OPTIONS}]") from None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            if not self._captures:
                return self._call(*arguments, **keywords)
            _prepare_thread_for_graphs()
            # Any call may capture a graph, and waits for the whole GPU first.
            with capture_lock:
                return self._call(*arguments, **keywords)
        except Exception as error:
            if not _is_the_compilers(error):
                raise
            reason = str(error).strip().partition("\n")[0]
        # Bad input also stops the compiler. Then this raises the plain error, and the next request is compiled.
        result = self._module(*arguments, **keywords)
        self._logger.warning("torch.compile failed, so the model runs uncompiled from now on: %s", reason)
        self._call = self._module
        return result


def _is_the_compilers(error: Exception) -> bool:
    """It also fails on assertions of its own, which must not be taken for the model's refusal of an input."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    origin = frame.f_globals.get("__name__", "") if type(error) is AssertionError else type(error).__module__
    return bool(origin.startswith(("torch._dynamo.", "torch._inductor.")))


def _prepare_thread_for_graphs() -> None:
    """Before 2.13, PyTorch sets up its CUDA graphs only for the thread that imports them."""
    if not _GRAPHS_ON_ANY_THREAD:
        from torch._inductor.cudagraph_trees import local

        if not hasattr(local, "tree_manager_containers"):
            local.tree_manager_containers = {}
            local.tree_manager_locks = collections.defaultdict(threading.Lock)


def _compile_options(context: Context) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(options := json.loads(context.parameter(COMPILE_OPTIONS, "{}")), dict):
            return options
    message = f"parameter '{COMPILE_OPTIONS}' must be a JSON object, such as {{\"disable\": true}}"
    raise ConfigError(message, f"parameters[{COMPILE_OPTIONS}]")


def _import(file: Path, package: str) -> Any:
    spec = importlib.util.spec_from_file_location(package, file, submodule_search_locations=[str(file.parent)])
    assert spec is not None
    module = sys.modules[package] = importlib.util.module_from_spec(spec)
    # Cached bytecode could outlive an edit made within the same second.
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module


def _wide_source(folder: Path) -> str:
    """Python names neither the file nor its encoding."""
    for path in sorted(filter(Path.is_file, folder.rglob("[!.]*.py"))):
        if b"\0" in path.read_bytes():
            return f"; {path} holds NUL bytes, as UTF-16 does; save it as UTF-8"
    return ""


def _module_class(module: Any, file: Path) -> type[torch.nn.Module]:
    for _, found in sorted(vars(module).items()):
        if inspect.isclass(found) and issubclass(found, torch.nn.Module) and not found.__module__.startswith("torch."):
            with contextlib.suppress(TypeError):
                inspect.signature(found).bind()
                return found
    raise InvalidArgument(
        f"{file} has no subclass of torch.nn.Module that can be built without arguments"
        + ('; it has a TritonPythonModel, so set backend: "python"' if hasattr(module, "TritonPythonModel") else "")
    )


@contextlib.contextmanager
def _private_imports(folder: Path, package: str) -> Iterator[None]:
    """Let the file import its neighbours, then move them under `package`: another model may have its own `utils`."""
    with _importing:
        before, writes_none = set(sys.modules), sys.dont_write_bytecode
        sys.path.insert(0, str(folder))
        # A new file in the repository would count as a change to the model.
        sys.dont_write_bytecode = True
        importlib.invalidate_caches()
        try:
            yield
        finally:
            sys.path.remove(str(folder))
            sys.dont_write_bytecode = writes_none
            added = [name for name in set(sys.modules) - before if name.partition(".")[0] != package]
            for name in [name for name in added if _lives_in(sys.modules[name], folder)]:
                module = sys.modules.pop(name)
                # torch.compile finds a function's globals by this name.
                module.__name__ = f"{package}._absolute_{name.replace('.', '_')}"
                sys.modules[module.__name__] = module


def _lives_in(module: Any, folder: Path) -> bool:
    spec = getattr(module, "__spec__", None)
    places = [spec.origin] if spec and spec.origin else spec and spec.submodule_search_locations
    return any(Path(place).is_relative_to(folder.absolute()) for place in places or ())


def _forget(package: str) -> None:
    for name in list(sys.modules):
        if name.partition(".")[0] == package:
            del sys.modules[name]


def _place(file: Path, error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if Path(frame.filename).absolute().is_relative_to(file.parent.absolute())]
    return f"{ours[-1].filename}:{ours[-1].lineno}" if ours else str(file)
