"""Chooses where a version's instances run: in the server, in a worker that they share, or each in its own."""

import logging
import pkgutil
from pathlib import Path

from despina.base.errors import ConfigError
from despina.discovery.specs import HOSTINGS, BackendSpec
from despina.engine.models.config_checks import ModelParameters
from despina.engine.models.placement import Config
from despina.engine.settings import HostingSettings

log = logging.getLogger("despina")


def required_hosting(
    name: str, settings: HostingSettings, parameters: ModelParameters, *, own_environment: bool
) -> str:
    """What the operator or the config calls for, or nothing."""
    chosen = settings.hosting_of(name) or parameters.hosting
    if not (own_environment or parameters.execution_deadline_ms):
        return chosen or settings.hosting_of("")
    if chosen not in ("", "process"):
        need = "its own environment" if own_environment else "an execution deadline"
        raise ConfigError(f"a model with {need} needs a worker process, but its hosting is '{chosen}'", "parameters")
    return "process"


def default_hosting(backend: BackendSpec, file: Path, config: Config, *, on_gpu: bool, in_program: bool) -> str:
    """Only what its backend shows to be safe runs in the server. It blocks.

    `in_program` is whether the backend is part of a program that embeds the server, where a worker cannot get at it.
    """
    # An operator library cannot be unloaded, and PyTorch aborts when a second copy of one is loaded.
    if backend.isolate or config.get("model_operations", {}).get("op_library_filename"):
        return "process"
    if not backend.hosting:
        return "thread" if in_program else "shared"
    try:
        hosting: str = pkgutil.resolve_name(backend.hosting)(file, config)
        if hosting not in HOSTINGS:
            raise ValueError(f"it returned {hosting!r}")
    except Exception as error:
        log.warning("%s runs in a worker, since %s failed: %s", file, backend.hosting, error)
        return "shared"
    return "shared" if on_gpu and hosting == "thread" else hosting


def keeps_state(config: Config) -> bool:
    """Whether a restart would end sequences or streams, so that no other version may cause one."""
    return "sequence_batching" in config or config.get("model_transaction_policy", {}).get("decoupled", False)
