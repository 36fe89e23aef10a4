"""Loads a file that may run code: checks the operator's permission, finds its modules, and explains a failure."""

import contextlib
import importlib
import importlib.metadata
import sys
import threading
import warnings
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

from despina.backend import Context, Error, InvalidArgument, Unavailable
from despina_sklearn.files import saved_release

# `sys.path` and the warning filters belong to the whole process, which models share under `--hosting=thread`.
_LOADING = threading.Lock()


def require_permission(context: Context, reason: str) -> None:
    if not _switch(context, "allow-pickle"):
        raise InvalidArgument(
            f"{context.file} {reason}, and loading it can run any code; if you trust it, "
            "add the flag --backend-config=allow-pickle=true"
        )


def load_estimator(context: Context) -> Any:
    """The object in a joblib, pickle or skops file. The content tells which."""
    file = context.file
    with file.open("rb") as stream:
        is_skops = stream.read(4) == b"PK\3\4" and zipfile.is_zipfile(stream)

    def load() -> Any:
        if not is_skops:
            require_permission(context, "is not a skops file, so it is read as a pickle")
            import joblib

            return joblib.load(file)  # It also reads plain pickles, and cloudpickle's.
        import skops.io

        if untrusted := skops.io.get_untrusted_types(file=file):
            require_permission(context, f"holds types that skops does not trust ({', '.join(untrusted)})")
        return skops.io.load(file, trusted=untrusted)

    return guarded(context, load)


def guarded(context: Context, load: Callable[[], Any]) -> Any:
    """Call `load` with the model's own modules in reach, and hold the result to the installed scikit-learn."""
    with _LOADING, _own_modules(context), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            loaded = load()
        except Error:
            raise
        except Exception as error:
            raise _explain(context, error) from None
    for saved in {getattr(each.message, "original_sklearn_version", "") for each in caught} - {""}:
        if _minor(saved) != _minor(_installed_release()) and not _switch(context, "allow-other-release"):
            raise InvalidArgument(
                f"{_other_release(context, saved)}. To load it anyway, at the risk of wrong answers, "
                "add the flag --backend-config=sklearn,allow-other-release=true"
            )
        context.logger.warning("%s", _other_release(context, saved))
    for text in {str(each.message) for each in caught if each.category is UserWarning}:
        context.logger.warning("%s", text)
    return loaded


@contextlib.contextmanager
def _own_modules(context: Context) -> Iterator[None]:
    # Without permission, a numpy.py or a prettytable.py in the folder must not be imported either.
    if not _switch(context, "allow-pickle"):
        yield
        return
    folder, path_before, modules_before = str(context.file.parent), list(sys.path), set(sys.modules)
    # Last, so that an xgboost.py among somebody's scripts does not hide the library.
    sys.path.append(folder)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        if not context.isolated:
            # The next model in this process may have other modules of the same names.
            sys.path[:] = path_before
            for name in set(sys.modules) - modules_before:
                places = vars(sys.modules[name])
                if str(places.get("__file__") or next(iter(places.get("__path__") or ()), "")).startswith(f"{folder}/"):
                    del sys.modules[name]


def _explain(context: Context, error: Exception) -> Error:
    file, reason = context.file, f"{type(error).__name__}: {error}"
    if isinstance(error, ModuleNotFoundError) and error.name and not error.name.startswith("sklearn."):
        module = error.name.partition(".")[0]
        return Unavailable(
            f"{file} needs the module '{error.name}', which is not installed; "
            f"install the package that has it or, if it is your own, put {module}.py beside the file"
        )
    if isinstance(error, AttributeError) and "__main__" in str(error):
        return InvalidArgument(
            f"{file} refers to code in the script or notebook that saved it ({reason}); move that code to a module "
            "beside the file, import it from there, and save the model again"
        )
    saved = saved_release(file)
    if saved and saved != _installed_release():
        return InvalidArgument(f"{_other_release(context, saved)}. It does not load: {reason}")
    return InvalidArgument(f"cannot read {file}: {reason}")


def _other_release(context: Context, saved: str) -> str:
    return (
        f"{context.file} was saved by scikit-learn {saved}, but {_installed_release()} is installed; "
        f"install scikit-learn=={saved}, or fit and save the model again"
    )


def _installed_release() -> str:
    return importlib.metadata.version("scikit-learn")


def _minor(release: str) -> list[str]:
    return release.split(".")[:2]


def _switch(context: Context, name: str) -> bool:
    text = context.settings.get(name, "false").lower()
    if text not in ("true", "false", "1", "0"):
        raise InvalidArgument(f"--backend-config {name} is {text!r} but must be true or false")
    return text in ("true", "1")
