"""The faults that show in a model's files. A load stops at the first kind, and this goes on past each."""

import asyncio
import contextlib
import difflib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from despina.backend.rows import RowFinding
from despina.base.errors import ConfigError, Error
from despina.config import ConfigFile, fill_defaults, normalise, validate
from despina.config.convert import to_dict
from despina.config.diagnose import CONFIG, field_faults, syntax_fault
from despina.config.file import config_text, parse_text
from despina.config.outline import Node, drop_trailing_commas, outline
from despina.discovery.first_party import FIRST_PARTY, how_to_install, reader_of
from despina.engine.engine import Engine
from despina.engine.execution.backend_model import BackendModel
from despina.engine.execution.model_version import ModelVersion
from despina.engine.models.config_checks import ModelParameters, check_with_plugins
from despina.engine.models.names import label_file, read_output_labels
from despina.engine.models.placement import on_device
from despina.engine.models.row_probe import probe_rows
from despina.engine.models.snapshot import take_snapshot
from despina.engine.models.states import ModelRecord
from despina.repository import ModelSource, Resolved, resolve
from despina.repository.advice import fatal_fault, named_backend, porting_advice
from despina.repository.local import LocalModel
from despina.repository.repositories import Listing
from despina.schema import message_class

Config = dict[str, Any]

_LEFT_TO_THE_BACKEND = ("has no 'data_type'", "has no 'dims'", "is not supported by this model's backend")
_ANY_BATCH = 2**30


@dataclass
class Inspection:
    """What one model's files show, found without loading it."""

    source: ModelSource
    file: ConfigFile
    """What can be read of the config."""
    backend: str = ""
    resolved: list[Resolved] = field(default_factory=list)
    """One for each version whose backend and file were found."""
    faults: list[str] = field(default_factory=list)
    fatal: str = ""
    """Why the model can never load here, whatever else is repaired."""

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Record an `Error` of the block as a fault, and go on."""
        try:
            yield
        except Error as error:
            self.faults.append(self.file.explain(error) if isinstance(error, ConfigError) else error.message)


async def inspect_models(engine: Engine) -> dict[str, Inspection]:
    """By key, each model that a started engine has loaded or failed to load, if its files are on this machine."""
    listing, inspections = await engine.models.access.scan(), {}
    for key, record in sorted(engine.registry.records.items()):
        if source := _local_source(record, listing, engine.repository.model_namespacing):
            inspections[key] = await asyncio.to_thread(_inspect, source, engine)
    return inspections


async def probe_model_rows(model: ModelVersion) -> RowFinding | None:
    """Whether an idle version's rows are independent. None if the server never joins its requests into one tensor."""
    return await probe_rows(model.instances[0]) if isinstance(model, BackendModel) else None


def _local_source(record: ModelRecord, listing: Listing, namespacing: bool) -> ModelSource | None:
    """A model in cloud storage has local files only while it is loaded."""
    if record.serving:
        return next(iter(record.serving.values())).source
    stored = [
        each for each in listing.models.get(record.name, ()) if not namespacing or each.namespace == record.namespace
    ]
    return stored[0].open() if len(stored) == 1 and isinstance(stored[0], LocalModel) else None


def _inspect(source: ModelSource, engine: Engine) -> Inspection:
    path = source.config_path(engine.repository.model_config_name)
    found, doubtful = Inspection(source, ConfigFile(normalise({}), str(path))), set[str]()
    try:
        text = config_text(path)
    except Error as error:
        found.faults.append(error.message)
        return found
    found.backend = named_backend(text).name
    directory = Path(engine.hosting.backend_directory)
    found.fatal = fatal_fault(source, path, text, engine.backends, directory, bool(engine.gpus))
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
    found.faults += map(found.file.explain, faults)
    with found.noting():
        found.faults += map(found.file.explain, check_with_plugins(settled, engine.plugins, completed=False)[0])
    return found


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


def backend_needs(model: Inspection, engine: Engine) -> Iterator[tuple[str, str]]:
    """The package or backend that the model needs, and in words whether this machine has it."""
    config, folder, backends = model.file.config, model.source.folder, engine.backends
    names = {resolved.spec.name for resolved in model.resolved if resolved.spec}
    if not model.resolved:
        files = {path.name for path in folder.glob("*/*")}
        by_file = "dali" if "model.dali" in files else reader_of(files)
        named = config["backend"] or model.backend
        names = {(named if config["backend"] or porting_advice(named) else named.partition("_")[0]) or by_file}
        names -= {"", "ensemble"}
    for name in names:
        places = [folder, *model.source.versions().values(), Path(engine.hosting.backend_directory, name)]
        if name in backends.found:
            package, _, version = backends.found[name].package.partition(" ")
            yield package, f"installed, {version}"
        elif name in backends.broken:
            yield f"backend {name}", f"broken: {backends.broken[name]}"
        elif name in FIRST_PARTY:
            yield f"despina-{name}", f"MISSING: {how_to_install(name)}"
        elif porting_advice(name, places) or config["runtime"].endswith(".so"):
            yield f"backend {name}", "a compiled Triton backend, which Despina cannot load"
        else:
            yield f"backend {name}", "MISSING"
