"""The faults that show in a model's files. A load stops at the first kind, and this goes on past each."""

import contextlib
import difflib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format

from despina.base.errors import ConfigError, Error
from despina.base.settings import for_model
from despina.cli.check_numpy import numpy_warning
from despina.cli.check_scripts import Scripts, read_scripts
from despina.config import ConfigFile, fill_defaults, normalise, validate
from despina.config.convert import to_dict
from despina.config.diagnose import field_faults, syntax_fault
from despina.config.file import config_text, parse_text
from despina.config.outline import Node, drop_trailing_commas, outline
from despina.config.vocabulary import CONFIG
from despina.engine.engine import Engine
from despina.engine.models.config_checks import check_with_plugins
from despina.engine.models.names import label_file, read_output_labels
from despina.engine.models.parameters import ModelParameters
from despina.engine.models.placement import on_device
from despina.engine.models.snapshot import take_snapshot
from despina.repository import ModelSource, Resolved, resolve
from despina.repository.foreign import named_backend, never_loads
from despina.repository.local import LocalModel
from despina.schema import message_class
from despina.server.options import Options

Config = dict[str, Any]

_LEFT_TO_THE_BACKEND = ("has no 'data_type'", "has no 'dims'", "is not supported by this model's backend")
_ANY_BATCH = 2**30


@dataclass
class Inspection:
    source: ModelSource
    file: ConfigFile
    """What can be read of the config."""
    backend: str = ""
    resolved: list[Resolved] = field(default_factory=list)
    """One for each version whose backend and file were found."""
    faults: list[str] = field(default_factory=list)
    fatal: str = ""
    """Why the model can never load here, whatever else is repaired."""
    scripts: Scripts = field(default_factory=Scripts)
    numpy: str = ""
    """The major version of the numpy that a Python model gets, unless its own environment decides."""
    warnings: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.faults.append(self.file.explain(error) if isinstance(error, ConfigError) else error.message)


def inspect_files(source: ModelSource, engine: Engine, options: Options) -> Inspection:
    path = source.config_path(engine.repository.model_config_name)
    found, doubtful = Inspection(source, ConfigFile(normalise({}), str(path))), set[str]()
    try:
        text = config_text(path)
    except Error as error:
        found.faults.append(error.message)
        return found
    found.backend = named_backend(text).name
    directory = Path(engine.hosting.backend_directory)
    found.fatal = never_loads(source, path, text, engine.backends, directory, bool(engine.gpus))
    try:
        found.file = parse_text(text, str(path))
    except Error:
        with found.noting():
            doubtful = _salvage(found, path)
        if not doubtful:
            return found
    config = found.file.config
    folders = []
    with found.noting():
        folders = list(take_snapshot(LocalModel(source, ""), source, found.file, engine.plugins).folders.values())
        for folder in folders:
            if doubtful.isdisjoint(("backend", "platform", "default_model_filename", "ensemble_scheduling")):
                _resolve(found, folder, engine)
    with found.noting():
        ModelParameters.read(config, engine.plugins)
    for index, entry in enumerate(config["output"]):
        name = entry["label_filename"]
        # A name that leads out of the folder is a fault of its own, and is not opened.
        if name and not name.startswith("/") and ".." not in name:
            try:
                for folder in folders or [source.folder]:
                    read_output_labels(label_file(source.folder, folder, name), entry)
            except Error as error:
                found.faults.append(found.file.explain(ConfigError(error.message, f"output[{index}].label_filename")))
    settled = found.resolved[-1].config if found.resolved else {**config, "name": source.name}
    settled = on_device(settled, engine.hosting.device)
    faults = _certain_faults(settled, [gpu.index for gpu in engine.gpus], doubtful)
    found.faults += map(found.file.explain, [*faults, *check_with_plugins(settled, engine.plugins, completed=False)[0]])
    _read_scripts(found, options)
    return found


def _read_scripts(found: Inspection, options: Options) -> None:
    files, config = [resolved.file for resolved in found.resolved], found.file.config
    found.scripts = read_scripts(found.source.folder, files)
    folders = [found.source.folder, *(file.parent for file in files)]
    requirements = any((folder / "requirements.txt").exists() for folder in folders)
    if "EXECUTION_ENV_PATH" in config["parameters"] or (requirements and options.get("allow_requirements", False)):
        return
    found.numpy = for_model(options.get("numpy", ()), found.source.name) or np.__version__.partition(".")[0]
    if found.numpy == "2" and (warning := numpy_warning(found.scripts.trees, config)):
        found.warnings.append(warning)


def _resolve(found: Inspection, folder: Path, engine: Engine) -> None:
    with found.noting():
        resolved = resolve(
            found.source,
            found.file.config,
            folder,
            engine.backends,
            backend_directory=Path(engine.hosting.backend_directory),
            auto_complete=not engine.repository.disable_auto_complete_config,
            compute_capability=engine.gpus[0].compute_capability if engine.gpus else "",
        )
        found.resolved.append(resolved)
        found.backend = resolved.config["backend"] or resolved.config["platform"]


def _certain_faults(config: Config, gpus: list[int], doubtful: set[str]) -> Iterator[ConfigError]:
    """Those that neither auto-complete nor the repair of a `doubtful` field could take away."""

    def faults(variant: Config) -> list[ConfigError]:
        return validate(fill_defaults(variant, gpus=gpus, cpu_instances=1), gpus=gpus)

    open_ended = not config["max_batch_size"] and (doubtful or not (config["input"] and config["output"]))
    lasting = {fault.field for fault in faults({**config, "max_batch_size": _ANY_BATCH} if open_ended else config)}
    for fault in faults(config):
        about_ensemble = "ensemble" in fault.message and not doubtful.isdisjoint(("platform", "ensemble_scheduling"))
        completable = any(words in fault.message for words in _LEFT_TO_THE_BACKEND) and fault.field.startswith(
            ("input", "output")
        )
        if fault.field in lasting and not (completable or about_ensemble):
            yield fault


def _salvage(found: Inspection, path: Path) -> set[str]:
    """Note each fault in the text, and read the fields that have none. Returns the names of the others."""
    text = drop_trailing_commas(config_text(path))
    tree = outline(text)
    faults = list(field_faults(tree.root, CONFIG))
    if tree.stop is not None and not tree.root.children:
        # It is no config at all, and the load says what it is.
        return set()
    # A template may use one placeholder on many lines.
    lines: dict[str, list[int]] = {}
    for line, fault in faults:
        lines.setdefault(fault, []).append(line)
    for fault, (first, *others) in lines.items():
        also = f" (and at {', '.join(f'line {line}' for line in others)})" if others else ""
        found.faults.append(f"{path}:{first}: {fault}{also}")
    if tree.stop is not None:
        found.faults.append(f"{path}:{tree.stop.token.line}: {syntax_fault(tree.stop, text)}")
        return set()
    message, doubtful = message_class("ModelConfig")(), set()
    for name in dict.fromkeys(node.name for node in tree.root.children or ()):
        # All of a field or none, so that the entries of a list keep their numbers.
        part = " ".join(map(_written, tree.root.named(name)))
        try:
            to_dict(text_format.Parse(part, message_class("ModelConfig")()))
            text_format.Merge(part, message)
        except (text_format.ParseError, ValueError, TypeError, Error):
            doubtful |= {name, *difflib.get_close_matches(name, list(CONFIG.fields_by_name), n=1)}
    found.file = ConfigFile(to_dict(message), str(path), text)
    return doubtful


def _written(node: Node) -> str:
    if node.children is None:
        return f"{node.name}: {node.value.text if node.value else ''}"
    return f"{node.name} {{ {' '.join(map(_written, node.children))} }}"
