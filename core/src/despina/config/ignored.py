"""Fields that only tune speed or memory, and that nothing here acts on."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from despina.base.errors import ConfigError, quote

_IGNORED = (
    "instance_group.host_policy",
    "instance_group.profile",
    "instance_group.secondary_devices",
    "model_operations.op_library_filename",
    "optimization.cuda.busy_wait_events",
    "optimization.cuda.graph_spec",
    "optimization.cuda.graphs",
    "optimization.cuda.output_copy_stream",
    "optimization.eager_batching",
    "optimization.execution_accelerators.cpu_execution_accelerator",
    "optimization.execution_accelerators.gpu_execution_accelerator",
    "optimization.gather_kernel_buffer_threshold",
    "optimization.graph.level",
    "optimization.input_pinned_memory",
    "optimization.output_pinned_memory",
    "optimization.priority",
    "sequence_batching.state.use_growable_memory",
    "sequence_batching.state.use_same_buffer_for_input_output",
)
_DEFAULTS = ("PRIORITY_DEFAULT", {"enable": True})


def warnings(config: Mapping[str, Any], *, acted_on: Collection[str] = ()) -> list[ConfigError]:
    """A warning for each such field that is set.

    `acted_on` holds the paths that the model's backend takes care of, without subscripts, such as
    `instance_group.profile`. A block's path, such as `optimization.cuda`, covers all that is in it.
    """
    found = [
        ConfigError(f"'{path}' is ignored: it only tunes speed or memory, and has no effect on this model here", field)
        for path, field in unclaimed(config, _IGNORED, acted_on)
    ]
    return [*found, *_without_effect(config, acted_on)]


def _without_effect(config: Mapping[str, Any], acted_on: Collection[str]) -> Iterator[ConfigError]:
    """Settings that Triton loads and that do nothing there either."""
    runtime = config["runtime"]
    usual = ("", f"libtriton_{config['backend']}.so", config["default_model_filename"])
    if runtime not in usual and "runtime" not in acted_on:
        yield ConfigError(f"runtime {quote(runtime)} is ignored: this backend has only one runtime", "runtime")
    batcher = config.get("dynamic_batching", {})
    for name in ("default_priority_level", "priority_queue_policy"):
        if batcher.get(name) and not batcher["priority_levels"]:
            yield ConfigError(f"'{name}' has no effect without 'priority_levels'", f"dynamic_batching.{name}")
    for index, entry in enumerate(config.get("sequence_batching", {}).get("control_input", ())):
        for position, control in enumerate(entry["control"]):
            if control["data_type"] != "TYPE_INVALID" and control["kind"] != "CONTROL_SEQUENCE_CORRID":
                field = f"sequence_batching.control_input[{index}].control[{position}].data_type"
                yield ConfigError(f"'data_type' has no effect on {control['kind']}, whose values give its type", field)
    for name in ("batch_input", "batch_output", "default_model_filename", "cc_model_filenames"):
        if config[name] and "ensemble_scheduling" in config:
            yield ConfigError(f"'{name}' has no effect on an ensemble; it belongs in a step's model", name)
    for index, sample in enumerate(config["model_warmup"]):
        if not sample["batch_size"]:
            yield ConfigError(f"model_warmup[{index}] is skipped: it has no 'batch_size'", f"model_warmup[{index}]")


def unclaimed(config: Mapping[str, Any], paths: Iterable[str], acted_on: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each of `paths` that is set and not acted on, with the first field that sets it."""
    for path in paths:
        claimed = any(f"{path}.".startswith(f"{prefix}.") for prefix in acted_on)
        if not claimed and (field := next(_set_at(config, path.split("."), ""), None)):
            yield path, field


def _set_at(value: Any, names: list[str], field: str) -> Iterator[str]:
    if not names:
        if value and value not in _DEFAULTS:
            yield field.lstrip(".")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _set_at(item, names, f"{field}[{index}]")
    elif names[0] in value:
        yield from _set_at(value[names[0]], names[1:], f"{field}.{names[0]}")
