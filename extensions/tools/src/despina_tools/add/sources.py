"""What a model is made of, when it is a file or a folder on this machine."""

import mmap
import pkgutil
import re
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from despina.plugins import BackendSpec, FileContents
from despina.plugins.errors import InvalidArgument, quote
from despina.plugins.repository import CONFIG, Backends, ModelSource, entries, models_at, resolve, version_folders

_SAVED_MODEL = ("saved_model.pb", "model.savedmodel")
# An ONNX tensor's `external_data` entry whose key is "location", up to its value.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x07])")


@dataclass
class Parts:
    """What `despina add` puts in a version folder, and what the source says about the model."""

    name: str
    files: dict[str, Path | str]
    """By their path in the version folder. Text is the content itself."""
    backend: str = ""
    labels: list[str] = field(default_factory=list)
    config: str = ""
    """If the source settles it. Otherwise it is read off the model."""
    models: tuple[str, ...] = ()
    """The names of the models in a file that defines its own, such as one of functions."""
    task: str = ""
    """For the huggingface backend."""


def from_disk(path: Path, backend: str, backends: Backends) -> Parts:
    if path.is_dir():
        return _folder(path, backend, backends)
    if path.name == "MLmodel":
        return _folder(path.parent, backend, backends)
    name = next((source.name for source in models_at(path, shorthand=True)), path.stem)
    return from_file(path, name, backend, backends)


def from_file(path: Path, name: str, backend: str, backends: Backends) -> Parts:
    if found := backends.recognise(path, backend):
        return _self_describing(path, *found)
    source = ModelSource(name, path.parent, path.parent, bare_file=path)
    resolved = resolve(
        source, {"backend": backend}, path.parent, backends, backend_directory=path.parent, auto_complete=True
    )
    assert resolved.spec is not None
    # A name with no suffix, such as MLmodel, describes a folder and suits no other file.
    known = [each for each in resolved.spec.filenames if Path(each).suffix or each == path.name]
    alike = (each for each in known if Path(each).suffix == path.suffix.lower())
    target = path.name if path.name in known else next(alike, known[0] if known else path.name)
    files: dict[str, Path | str] = {target: path}
    if target.endswith(".onnx"):
        for location in external_data(path):
            if not (path.parent / location).is_file():
                raise InvalidArgument(f"{path} keeps its weights in {quote(location)}, which is not beside it")
            files[location] = path.parent / location
    for suffix, partner in ((".xml", ".bin"), (".pdmodel", ".pdiparams")):
        if path.suffix.lower() == suffix and path.with_suffix(partner).exists():
            files[f"model{partner}"] = path.with_suffix(partner)
    if resolved.spec.companions:
        files |= pkgutil.resolve_name(resolved.spec.companions)(path)
    return Parts(name, files, resolved.spec.name)


def _self_describing(path: Path, spec: BackendSpec, contents: FileContents) -> Parts:
    """Its config names only the backend, so that each version can have tensors and options of its own."""
    beside = (*contents.modules, *contents.data)
    free = [name for name in spec.filenames if name not in beside]
    if not free:
        raise InvalidArgument(f"{path} must be stored as {' or '.join(spec.filenames)}; rename the file of that name")
    files: dict[str, Path | str] = {path.name if path.name in free else free[0]: path}
    files |= {name: path.parent / name for name in beside}
    return Parts(contents.models[0], files, spec.name, config=f'backend: "{spec.name}"\n', models=contents.models)


def external_data(path: Path) -> list[str]:
    """The files in which an ONNX model keeps its weights."""
    if not path.stat().st_size:
        return []
    names = set()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for end, length in [(match.end(), match[1]) for match in _LOCATION.finditer(data)]:
            size = length[0] if len(length) == 1 else (length[0] & 127) | length[1] << 7
            names.add(data[end : end + size].decode(errors="replace"))
    for name in names:
        if name.startswith("/") or ".." in PurePosixPath(name).parts or "\0" in name:
            raise InvalidArgument(f"{path} keeps its weights outside its own folder, in {quote(name)}")
    return sorted(names)


def _folder(path: Path, backend: str, backends: Backends) -> Parts:
    name, held = path.resolve().name, {each.name for each in entries(path)}
    if CONFIG in held or version_folders(path):
        raise InvalidArgument(f"{path} is laid out as a model already; copy or link it into the repository")
    if _SAVED_MODEL[0] in held:
        return Parts(name.partition(".")[0], tree(path, f"{_SAVED_MODEL[1]}/"), backend)
    if not any(held.intersection(spec.filenames) for spec in backends.specs):
        known = ", ".join(dict.fromkeys(file for spec in backends.specs for file in spec.filenames))
        raise InvalidArgument(f"{path} holds none of {known}; name the model's file itself")
    for file in sorted(held.intersection(file for spec in backends.specs if spec.finder for file in spec.filenames)):
        if found := backends.recognise(path / file, backend):
            return replace(_self_describing(path / file, *found), files=tree(path))
    return Parts(name, tree(path), backend)


def tree(folder: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> dict[str, Path | str]:
    if folder.resolve() in above:
        raise InvalidArgument(f"the link {folder} leads back to a folder that holds it")
    files: dict[str, Path | str] = {}
    for path in entries(folder):
        inner = f"{prefix}{path.name}"
        files |= tree(path, f"{inner}/", (*above, folder.resolve())) if path.is_dir() else {inner: path}
    return files
