"""Finds the models under the paths that the server was given."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from despina.base.errors import Error, InvalidArgument, NotFound, Unsupported, suggest
from despina.repository.source import CONFIG, ModelSource, entries, is_version, version_folders

# The file that makes a folder an MLflow model.
_MLFLOW_MODEL = "MLmodel"


def models_at(path: Path, *, shorthand: bool = False) -> list[ModelSource]:
    """The models in a local repository. With `shorthand`, the path may also be one model's folder or a model file."""
    _check_exists(path)
    return _anything(path) if shorthand else _repository(path)


def printable(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")


def conflict(name: str, places: Sequence[str]) -> str:
    """Why the models of this name at these places cannot be served, if there is a reason."""
    if printable(name) != name:
        return f"the name of model '{printable(name)}' is not valid UTF-8; rename it"
    if len(places) > 1:
        return (
            f"model '{name}' appears in two or more repositories ({' and '.join(places)}); "
            "rename one, or set --model-namespacing=true"
        )
    return ""


def _check_exists(path: Path) -> None:
    # pathlib folds the two slashes of a URL into one.
    if (url := re.match(r"(s3|gs|as|https?|hf):/", str(path))) and not os.path.exists(path):
        raise Unsupported(f"{url[1]}:// repositories are not supported here; give a local path")
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        near = [each.name for each in entries(path.parent)] if _readable(path.parent) else []
        hint = " (it is a broken link)" if os.path.islink(path) else suggest(path.name, near)
        raise NotFound(f"the model path {path} does not exist{hint}") from None
    except OSError as error:
        raise InvalidArgument(f"cannot read the model path {path}: {error.strerror}") from None


def _readable(folder: Path) -> bool:
    return os.path.isdir(folder) and os.access(folder, os.R_OK)


def _repository(path: Path) -> list[ModelSource]:
    if not path.is_dir():
        raise InvalidArgument(f"the model repository {path} is a file; to serve one file, run: despina serve {path}")
    if _is_model(path):
        raise InvalidArgument(
            f"{path} is one model's folder, not a repository; give its parent, or run: despina serve {path}"
        )
    return [ModelSource(folder.name, folder, path) for folder in entries(path) if os.path.isdir(folder)]


def _anything(path: Path) -> list[ModelSource]:
    if not path.is_dir():
        if path.name in (CONFIG, _MLFLOW_MODEL):
            return _anything(path.parent)
        name = _name_of(path.parent) if path.stem == "model" else path.stem
        return [ModelSource(name, path.parent, path.parent, bare_file=path)]
    parent = Path(os.path.abspath(path)).parent
    if _is_model(path):
        return [ModelSource(_name_of(path), path, parent, flat=not version_folders(path))]
    if any(_is_model_file(each) for each in entries(path)) and not _holds_models(path):
        return [ModelSource(_name_of(path), path, parent, flat=True)]
    return _repository(path)


def _name_of(folder: Path) -> str:
    """A model is named after its folder, unless that is a version folder."""
    folder = Path(os.path.abspath(folder))
    return (folder.parent.name if is_version(folder.name) and not _has_layout(folder) else folder.name) or "model"


def _is_model_file(path: Path) -> bool:
    return path.name == _MLFLOW_MODEL or (path.stem == "model" and bool(path.suffix))


def _is_model(folder: Path) -> bool:
    # A repository may hold a stray config.pbtxt, or a model that is named by a number.
    return _has_layout(folder) and not _holds_models(folder)


def _holds_models(folder: Path) -> bool:
    versions: Collection[Path] = version_folders(folder).values()
    if versions and os.path.lexists(folder / CONFIG):
        return False
    # A version folder may hold a copy of the config, so only its own version folders make it a model.
    return any(_has_layout(each, config=each not in versions) for each in entries(folder) if os.path.isdir(each))


def _has_layout(folder: Path, config: bool = True) -> bool:
    try:
        return (config and os.path.lexists(folder / CONFIG)) or bool(version_folders(folder))
    except Error:
        # One unreadable model must not hide the others. Its own load reports it.
        return False
