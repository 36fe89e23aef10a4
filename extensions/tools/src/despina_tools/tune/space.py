"""The settings that can be tried for a model, and each one's change to its config."""

import argparse
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from despina.plugins.errors import InvalidArgument, quote
from despina_tools.terminal import counted, number
from despina_tools.tune.editing import set_field, set_parameter

# Each backend's parameter for its threads, then any other names for it.
_THREADS = {
    "onnxruntime": ("intra_op_thread_count",),
    "pytorch": ("INTRA_OP_THREAD_COUNT", "NUM_THREADS"),
    "openvino": ("INFERENCE_NUM_THREADS", "CPU_THREADS_NUM"),
    "tensorflow": ("TF_NUM_INTRA_THREADS",),
    "fil": ("cpu_nthread",),
}
_LARGEST_BATCH = 64


@dataclass(frozen=True)
class Point:
    """One combination of settings to try. None leaves a setting as the config has it."""

    batch: int | None = None
    delay_us: int | None = None
    instances: int | None = None
    threads: int | None = None
    variant: str = ""
    """The label of another runtime or precision."""

    def __str__(self) -> str:
        parts = [self.variant] if self.variant else []
        if self.batch:
            parts.append(f"batch {self.batch}")
        if self.delay_us is not None:
            parts.append(f"delay {number(self.delay_us / 1000)} ms" if self.delay_us else "no delay")
        if self.instances:
            parts.append(counted(self.instances, "instance"))
        if self.threads:
            parts.append(counted(self.threads, "thread"))
        return ", ".join(parts) or "the current config"


CURRENT = Point()


def _doublings(first: int, last: int) -> list[int]:
    """At most seven, so that a wide range takes longer strides."""
    values = [first << power for power in range(64) if first << power < last] + [last]
    return sorted({values[round(index * (len(values) - 1) / 6)] for index in range(7)})


def points(
    config: Mapping[str, Any], flags: argparse.Namespace, cores: int, rows_are_independent: Callable[[], bool]
) -> list[Point]:
    """Every candidate for a completed config. `rows_are_independent` is asked only if the config does not say."""
    name, groups = quote(config["name"]), config["instance_group"]
    if steps := config.get("ensemble_scheduling", {}).get("step"):
        names = ", ".join(dict.fromkeys(step["model_name"] for step in steps))
        raise InvalidArgument(f"{name} is an ensemble, which has nothing to tune itself; tune its steps: {names}")
    batches = config["max_batch_size"] > 0 and "sequence_batching" not in config
    # A Python model gets each request apart.
    batches = batches and ("dynamic_batching" in config or config["backend"] == "python" or rows_are_independent())
    delays = batches and "despina.latency_target_ms" not in config["parameters"]
    on_cpu = all(group["kind"] == "KIND_CPU" for group in groups)
    scales = len(groups) == 1 and groups[0]["kind"] != "KIND_MODEL" and config["backend"] != "vllm"
    threaded = on_cpu and config["backend"] in _THREADS
    for flag, possible, reason in (
        ("batch_sizes", batches, "it does not batch dynamically"),
        ("delays", delays, "it does not batch dynamically, or has a latency target"),
        ("instances", scales, "it has several instance groups, or places itself"),
        ("threads", threaded, "it is not on the CPU, or its backend has no such setting"),
    ):
        if getattr(flags, flag) and not possible:
            raise InvalidArgument(f"--{flag.replace('_', '-')} does not apply to {name}: {reason}")
    if flags.batch_sizes and min(flags.batch_sizes) < flags.batch_size:
        raise InvalidArgument(f"--batch-sizes cannot be below the {flags.batch_size} rows of a request")

    sizes = flags.batch_sizes or _doublings(flags.batch_size, max(config["max_batch_size"], _LARGEST_BATCH))
    waits = [round(each * 1e6) for each in flags.delays or (0, flags.latency_budget / 20, flags.latency_budget / 4)]
    counts = flags.instances or _doublings(1, max(2, min(cores, 16)) if on_cpu else 4)
    found = []
    for batch, delay, instances, threads in itertools.product(
        sizes if batches else [None],
        waits if delays else [None],
        counts if scales else [None],
        (flags.threads or _doublings(1, cores)) if threaded else [None],
    ):
        crowded = (instances or 1) * (threads or 1) > max(cores, instances or 1)
        # A request that fills the batch never waits.
        pointless = batch == flags.batch_size and delay not in (None, min(waits))
        if not pointless and (not crowded or flags.threads):
            found.append(Point(batch, delay, instances, threads))
    return [point for point in dict.fromkeys(found) if point != CURRENT]


def edited(text: str, config: Mapping[str, Any], point: Point) -> str:
    """The config's text with the point's settings. `config` is what the original text completes to."""
    if point.batch is not None:
        # Lowering the limit would refuse requests that work today. A preferred size caps what the batcher joins,
        # until requests have waited out a delay.
        text = set_field(text, ["max_batch_size"], str(max(point.batch, config["max_batch_size"])))
        text = set_field(text, ["dynamic_batching", "preferred_batch_size"], f"[ {point.batch} ]")
    if point.delay_us is not None:
        delay = str(point.delay_us) if point.delay_us else None
        text = set_field(text, ["dynamic_batching", "max_queue_delay_microseconds"], delay)
    if point.instances is not None:
        text = set_field(text, ["instance_group", "count"], str(point.instances))
    if point.threads is not None:
        names = _THREADS[config["backend"]]
        for name in [name for name in names if name in config["parameters"]] or names[:1]:
            text = set_parameter(text, name, str(point.threads))
    return text
