"""Chooses the scheduler that a config asks for."""

from pathlib import Path
from typing import Any

from despina.engine.execution.warmup import initial_states
from despina.engine.models.parameters import ModelParameters
from despina.scheduling.dynamic import DynamicBatcher, Fifo
from despina.scheduling.latency import LatencyTarget
from despina.scheduling.lengths import LengthGrouper
from despina.scheduling.scheduler import Scheduler
from despina.scheduling.sequence import SequenceBatcher


def scheduler_for(config: dict[str, Any], options: ModelParameters, instances: int, folder: Path) -> Scheduler:
    if "sequence_batching" in config:
        states = initial_states(config, folder)
        return SequenceBatcher(config, instances, initial_state=states, max_backlog=int(options.max_backlog))
    if "dynamic_batching" not in config:
        return Fifo()
    grouper = target = None
    if "despina.pad" in config["parameters"]:
        grouper = LengthGrouper(int(options.pad_max_wait_ms * 1e6), options.pad_max_waste)
    if options.latency_target_ms:
        target = LatencyTarget(int(options.latency_target_ms * 1e6), max(1, config["max_batch_size"]), instances)
    return DynamicBatcher(config, grouper=grouper, target=target)
