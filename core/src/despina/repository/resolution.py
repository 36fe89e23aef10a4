"""Chooses a model's backend and file, from its config and from what the installed backends say of themselves."""

import os
import pkgutil
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from despina.base.errors import ConfigError, Error, InvalidArgument, NotFound, lookalike, quote, suggest
from despina.base.text import LFS_POINTER
from despina.config import check_file_names, is_ensemble, normalise
from despina.discovery.backends import Backends
from despina.discovery.first_party import FIRST_PARTY, reader_of
from despina.discovery.specs import BackendSpec
from despina.repository.advice import porting_advice, stand_ins, unread_config
from despina.repository.files import contents
from despina.repository.source import ModelSource, entries, listing

Config = dict[str, Any]


@dataclass(frozen=True)
class Resolved:
    spec: BackendSpec | None
    """None for an ensemble."""
    config: Config
    file: Path


def resolve(
    source: ModelSource,
    config: Config,
    version_folder: Path,
    backends: Backends,
    *,
    backend_directory: Path,
    auto_complete: bool,
    compute_capability: str = "",
) -> Resolved:
    """The backend, the file, and a new config with `name`, `backend`, `platform` and `default_model_filename` set."""
    config = normalise(config)
    _check_names(source, config)
    config["name"] = source.name
    if is_ensemble(config) or config["backend"] == "ensemble":
        if config["backend"] not in ("", "ensemble"):
            raise ConfigError(f"an ensemble has no backend, but this one names {quote(config['backend'])}", "backend")
        config["platform"] = config["platform"] or "ensemble"
        return Resolved(None, config, version_folder)
    if source.bare_file is not None:
        config["default_model_filename"] = source.bare_file.name
    if not config["platform"] and (config["backend"] or auto_complete):
        _choose_by_content(config, version_folder, backends)
    if not config["backend"]:
        config["backend"] = _choose(source, config, version_folder, backends, auto_complete)
    spec, script = _backend(config, backends, [version_folder, source.folder, backend_directory / config["backend"]])
    _fill_platform(config, spec)
    file = script or _model_file(config, spec, version_folder, compute_capability)
    if not os.path.isdir(file):
        _check_content(file)
    elif file != version_folder and (clause := stand_ins(file, contents(file))):
        # A model that is a folder may load without complaint, and take a pointer for its vocabulary.
        raise InvalidArgument(f"in {file}, {clause}")
    return Resolved(spec, config, file)


def _check_names(source: ModelSource, config: Config) -> None:
    if faults := list(check_file_names(config)):
        raise faults[0]
    for field in ("name", "backend", "platform", "default_model_filename"):
        if config[field] != source.name and re.search(r"\$\{.*\}|\{\{.*\}\}", config[field]):
            message = f"{field} is {quote(config[field])}, a template's placeholder that was never filled in"
            raise ConfigError(message, field)
    if config["name"] not in ("", source.name) and not source.renamed:
        message = f"name is {quote(config['name'])} but the model's folder is '{source.name}'"
        message += lookalike(config["name"], source.name)
        raise ConfigError(f"{message}; make them equal, or leave 'name' out", "name")
    if "/" in config["backend"] or config["backend"].startswith("."):
        raise ConfigError(f"backend is {quote(config['backend'])} but must be a name, not a path", "backend")


def _choose_by_content(config: Config, folder: Path, backends: Backends) -> None:
    """Set the backend and the file, if some backend's `finder` claims one."""
    named = config["default_model_filename"]
    for name in [named] if named else [name for spec in backends.specs if spec.finder for name in spec.filenames]:
        if found := backends.recognise(folder / name, config["backend"]):
            config["backend"], config["default_model_filename"] = found[0].name, name
            return


def _choose(source: ModelSource, config: Config, folder: Path, backends: Backends, auto_complete: bool) -> str:
    if platform := config["platform"]:
        owners = {name: spec.name for spec in backends.specs for name in (spec.name, *spec.platforms)}
        if platform in owners:
            return owners[platform]
        if advice := porting_advice(platform):
            raise ConfigError(advice, "platform")
        # A platform starts with its backend's name, so this can say what to install.
        stem = platform.partition("_")[0]
        absent = stem in FIRST_PARTY and stem not in backends.found
        hint = ("" if absent else suggest(platform, owners)) or _missing(stem, backends)
        raise ConfigError(f"no installed backend has platform {quote(platform)}{hint}", "platform")
    if not auto_complete:
        raise ConfigError("the config names neither 'backend' nor 'platform', and auto-complete is off")
    named = config["default_model_filename"]
    held = [path.name for path in entries(folder)]
    wanted = [named] if named else held
    chosen = _best(backends, lambda name: folder / name if name in wanted else None)
    if not chosen and _suffix(named):
        chosen = _best(backends, lambda name: folder / named if _suffix(name) == _suffix(named) else None)
    if not chosen and source.name.rpartition(".")[2] in (*backends.found, *backends.broken) and "." in source.name:
        chosen = source.name.rpartition(".")[2]
    if chosen:
        return chosen
    if (reader := reader_of(wanted)) and reader not in backends.found:
        return reader  # It is not installed, and the search for it says how to get it.
    if "model.dali" in wanted:
        raise ConfigError(porting_advice("dali"))
    known = list(dict.fromkeys(name for spec in backends.specs if not spec.finder for name in spec.filenames))
    if named:
        advice = "install the backend that reads it" + ("" if source.bare_file else ", or set 'backend'")
        message = f"no installed backend reads files like {quote(named)}; {advice} {backends.summary()}"
        raise ConfigError(message, "default_model_filename")
    if clause := unread_config(source, folder):
        raise NotFound(clause)
    advice = _rename(folder, known)
    if not advice and not held:
        raise NotFound(f"{folder} holds nothing; put the model's file in it")
    advice = advice or f"install the backend that reads it, or set 'backend' {backends.summary()}"
    raise NotFound(
        f"{folder} holds {listing(entries(folder))}, and the installed backends look for "
        f"{', '.join(known) or 'nothing'}; {advice}"
    )


def _missing(name: str, backends: Backends) -> str:
    try:
        return f"; backend '{name}' has {', '.join(backends.get(name).platforms) or 'none'}"
    except Error as error:
        return f": {error.message}"


def _suffix(name: str) -> str:
    return Path(name).suffix.lower()


def _best(backends: Backends, file_for: Callable[[str], Path | None]) -> str:
    """The backend for the model's files, or nothing. `file_for` gives the file that matches a backend's file name."""
    # A name that two backends share goes to the one that lists it earlier.
    specs = [spec for spec in backends.specs if not spec.finder]
    claims = sorted((rank, spec.name, name) for spec in specs for rank, name in enumerate(spec.filenames))
    owners: dict[str, tuple[BackendSpec, Path]] = {}
    contenders: dict[str, Path] = {}
    for _, backend, name in claims:
        if (file := file_for(name)) is None:
            continue
        if backends.get(backend).contests:
            contenders.setdefault(backend, file)
        else:
            owners.setdefault(name, (backends.get(backend), file))
    if not owners:
        return next(iter(contenders), "")
    # Among different files, Triton takes a platform's own format first, then a script, which may read the others.
    best, rival = min(owners.values(), key=lambda owner: (not owner[0].platforms, not owner[0].script))
    for backend, file in contenders.items():
        if os.path.isfile(file) and pkgutil.resolve_name(backends.get(backend).contests)(file, rival):
            return backend
    return best.name


def _backend(config: Config, backends: Backends, folders: Sequence[Path]) -> tuple[BackendSpec, Path | None]:
    """The backend's spec, and its script if it is one that another backend runs."""
    name, places = config["backend"], []
    if name not in backends.found and name not in backends.broken:
        for folder in folders:
            for spec in backends.specs:
                if spec.script:
                    places.append(folder / (config["runtime"] or spec.script))
                    if os.path.isfile(places[-1]):
                        return spec, places[-1]
        if advice := porting_advice(name, folders):
            raise ConfigError(advice, "backend")
    try:
        return backends.get(name), None
    except Error as error:
        where = f"; nor is there a script at {places[-1]}" if places and name not in FIRST_PARTY else ""
        raise ConfigError(error.message + where, "backend") from None


def _fill_platform(config: Config, spec: BackendSpec) -> None:
    platform = config["platform"]
    if not platform and spec.name == config["backend"]:
        config["platform"] = next(iter(spec.platforms), "")
    # Triton lets a backend without platforms of its own carry any label.
    elif spec.platforms and platform and platform not in (*spec.platforms, spec.name):
        raise ConfigError(
            f"platform {quote(platform)} contradicts backend '{spec.name}', which has {', '.join(spec.platforms)}",
            "platform",
        )


def _model_file(config: Config, spec: BackendSpec, folder: Path, capability: str) -> Path:
    names, field = list(spec.filenames), ""
    if capability in config["cc_model_filenames"]:
        names, field = [config["cc_model_filenames"][capability]], f"cc_model_filenames[{capability}]"
    elif config["default_model_filename"]:
        names, field = [config["default_model_filename"]], "default_model_filename"
    elif not names:
        return folder
    elif config["runtime"] in names:
        names.insert(0, config["runtime"])
    for name in names:
        if os.path.lexists(folder / name):
            if not field:
                config["default_model_filename"] = name
            return folder / name
    names = list(dict.fromkeys(names))
    message = f"{folder} holds {listing(entries(folder))}, but backend '{spec.name}' needs {' or '.join(names)}"
    advice = _rename(folder, names)
    message += f"; {advice}" if advice else ""
    raise ConfigError(message, field) if field else NotFound(message)


def _rename(folder: Path, names: list[str]) -> str:
    for name in names:
        if os.path.lexists(folder.parent / name):
            return f"move {folder.parent / name} into it"
    for path in entries(folder):
        for name in names:
            if path.suffix and _suffix(name) == _suffix(path.name) and name != path.name:
                return f'rename {path.name} to {name}, or set default_model_filename: "{path.name}"'
    return ""


def _check_content(file: Path) -> None:
    if not os.path.isfile(file):
        raise InvalidArgument(f"{file} is {'not a regular file' if os.path.exists(file) else 'a broken link'}")
    try:
        with file.open("rb") as stream:
            start = stream.read(len(LFS_POINTER))
    except OSError as error:
        raise InvalidArgument(f"cannot read {file}: {error.strerror}") from None
    if not start:
        raise InvalidArgument(f"{file} is empty; was a copy or a download cut short?")
    if start == LFS_POINTER.encode():
        raise InvalidArgument(f"{file} is a Git LFS pointer, not the model; run `git lfs pull`")
