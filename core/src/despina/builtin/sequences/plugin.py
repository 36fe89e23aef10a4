"""The hooks of `sequence_batching`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from despina.builtin.sequences.batcher import DEFAULT_BACKLOG, SequenceBatcher
from despina.plugins import hookimpl
from despina.plugins.config import number_parameter
from despina.plugins.errors import ConfigError
from despina.plugins.scheduling import Scheduler
from despina.plugins.tensors import Array, read_tensor

_BACKLOG = "despina.max_backlog"


@hookimpl
def despina_config_fields() -> list[str]:
    return ["sequence_batching", f"parameters[{_BACKLOG}]"]


@hookimpl
def despina_check_config(config: dict[str, Any], completed: bool) -> Iterator[ConfigError]:
    try:
        number_parameter(config, _BACKLOG)
    except ConfigError as fault:
        yield fault
    if completed and _BACKLOG in config["parameters"] and "sequence_batching" not in config:
        yield ConfigError(f"'{_BACKLOG}' needs 'sequence_batching'", f"parameters[{_BACKLOG}]")


# Innermost, so that other plugins get the sequence batcher as their `next`.
@hookimpl(trylast=True)
def despina_scheduler(config: dict[str, Any], folder: Path, instances: int) -> Scheduler | None:
    if "sequence_batching" not in config:
        return None
    max_backlog = int(number_parameter(config, _BACKLOG, DEFAULT_BACKLOG))
    return SequenceBatcher(config, instances, initial_state=_initial_states(config, folder), max_backlog=max_backlog)


def _initial_states(config: dict[str, Any], folder: Path) -> dict[str, Array]:
    states = {}
    for index, state in enumerate(config["sequence_batching"]["state"]):
        for entry in state["initial_state"]:
            if entry.get("data_file"):
                field = f"sequence_batching.state[{index}].initial_state[0].data_file"
                states[state["input_name"]] = read_tensor(folder / "initial_state" / entry["data_file"], entry, field)
    return states
