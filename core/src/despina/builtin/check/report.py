"""Loads models in an engine with no ports, and gathers all that is wrong with each."""

import contextlib
import logging
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import uvloop

from despina.backend import Names
from despina.builtin.check.advice import advise
from despina.builtin.check.needs import Need, needs_of
from despina.builtin.check.rows import review_rows
from despina.builtin.check.scripts import review_scripts
from despina.plugins.commands import PluginManager, create_engine, load_plugins
from despina.plugins.engine import Engine, ModelRecord, with_labels
from despina.plugins.errors import NotFound
from despina.plugins.inspection import Inspection, inspect_models
from despina.plugins.settings import Options

_CLOSE_TIMEOUT = 10.0
# The settings that would put off a load, or stop at a fault.
_LATER = ("load_on_demand", "model_idle_secs", "model_memory_budget_mb", "pin_model", "exit_on_error")


@dataclass
class Checked:
    """One model's part of the report. Its fields are those of the JSON."""

    name: str
    backend: str = ""
    versions: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    config: dict[str, Any] | None = None
    """Completed, if the model loaded."""
    names: Names = field(default_factory=Names)
    rows: str = ""
    """Whether its rows are `independent`, `dependent` or `unknown`. Empty if that does not matter."""
    rows_reason: str = ""


@dataclass
class Report:
    models: list[Checked]
    needs: list[Need]
    warnings: list[str]


def examine(paths: Sequence[str], values: Mapping[str, Any]) -> Report:
    """`values` are the settings of a server. What that would load later, on request or on a change, is loaded now."""
    plugins = load_plugins(values.get("disable_plugin", ()))
    given = Options(values, plugins)  # Raises as `serve` would.
    values = {name: value for name, value in values.items() if name not in _LATER}
    if given.get("load_in_place", None) is not None:
        values["load_in_place"] = ["*"]  # Nothing is served, so the files need no private copy.
    if values.get("model_control_mode") == "explicit":
        values.setdefault("load_model", ["*"])
    else:
        values.pop("model_control_mode", None)
    with _collected_warnings() as records, _stdout_to_stderr():
        return uvloop.run(_examine(paths, Options(values, plugins), plugins, records))


async def _examine(
    paths: Sequence[str], options: Options, plugins: PluginManager, records: list[logging.LogRecord]
) -> Report:
    engine = create_engine(paths, options, plugins)
    try:
        failures = await engine.start()
        loaded, inspections = dict(engine.registry.records), await inspect_models(engine)
        scripts = {key: review_scripts(files, options) for key, files in inspections.items()}
        models = [Checked(key, faults=[error.message]) for key, error in failures.items() if key not in loaded]
        for key, record in sorted(loaded.items()):
            models.append(await _check(engine, record, inspections.get(key)))
            if key in scripts:
                models[-1].warnings += scripts[key].warnings
        report = Report(models, needs_of(inspections, scripts, engine), [])
    finally:
        await engine.close(_CLOSE_TIMEOUT)
    if not models:
        places = ", ".join([*paths, *engine.repository.model_repository])
        raise NotFound(f"{places} holds no model; a repository has a folder for each, such as ranker/1/model.onnx")
    for logged in records:
        message = logged.getMessage()
        owners = (model for model in models if _is_about(logged, model.name, inspections.get(model.name)))
        if message not in (warnings := next(owners, report).warnings):
            warnings.append(message)
    return report


async def _check(engine: Engine, record: ModelRecord, files: Inspection | None) -> Checked:
    checked = Checked(record.key, files.backend if files else "")
    if record.failure:
        # The engine stops at its first kind of fault, and joins those of that kind.
        first = re.split(f"; (?={re.escape(files.file.origin)}:)", record.failure) if files else [record.failure]
        checked.faults = _merged(first, files.faults if files else [])
    elif record.serving and files is not None:
        checked.versions = list(map(str, sorted(record.serving)))
        model = engine.registry.find(record.key)
        checked.config = model.config
        checked.names = with_labels(model.names, model.labels)
        checked.backend = model.config["backend"] or model.config["platform"]
        written = files.file.config
        rows = await review_rows(list(record.serving.values()), written)
        checked.rows, checked.rows_reason = rows.verdict, rows.reason
        checked.faults = list(map(files.file.explain, rows.faults))
        checked.warnings = list(map(files.file.explain, [*rows.advice, *await advise(engine, record.key)]))
    if files is not None:
        checked.faults.sort(key=lambda fault: fault != files.fatal)
    return checked


def _merged(first: list[str], others: list[str]) -> list[str]:
    """Both may have found a fault, and either may have added advice to it."""
    kept = [fault for fault in first if not any(fault in other for other in others)]
    faults = kept + [fault for fault in others if not any(fault in other for other in kept)]
    return sorted(
        dict.fromkeys(faults), key=lambda fault: int(at[1]) if (at := re.search(r"\.pbtxt:(\d+): ", fault)) else 0
    )


def _is_about(record: logging.LogRecord, name: str, files: Inspection | None) -> bool:
    message = record.getMessage()
    named = record.name == f"despina.models.{name}" or f"model '{name}'" in message
    return named or (files is not None and message.startswith(f"{files.file.origin}:"))


@contextlib.contextmanager
def _collected_warnings() -> Iterator[list[logging.LogRecord]]:
    """Errors are left out: they come back as failures."""
    log, records = logging.getLogger("despina"), list[logging.LogRecord]()

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.levelno == logging.WARNING:
                records.append(record)

    handler, propagates = Collector(), log.propagate
    log.addHandler(handler)
    log.propagate = False
    try:
        yield records
    finally:
        log.removeHandler(handler)
        log.propagate = propagates


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """What models print must not mix with the report."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
