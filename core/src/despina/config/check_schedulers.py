"""Rules for the three schedulers."""

from despina.base.errors import ConfigError, quote
from despina.base.shapes import fits
from despina.base.tensors import show_shape
from despina.config.check_tensors import Faults
from despina.config.convert import Config
from despina.config.defaults import ENSEMBLE, is_ensemble

_PAIRS = ("int32_false_true", "fp32_false_true", "bool_false_true")
_ID_TYPES = ("TYPE_UINT64", "TYPE_INT64", "TYPE_UINT32", "TYPE_INT32", "TYPE_STRING")


def check_schedulers(config: Config) -> Faults:
    if "dynamic_batching" in config:
        yield from _check_preferred(config["dynamic_batching"], config["max_batch_size"], "dynamic_batching")
        yield from _check_queues(config["dynamic_batching"])
    if "sequence_batching" in config:
        yield from _check_sequence(config["sequence_batching"], config["max_batch_size"])
    if is_ensemble(config):
        yield from _check_ensemble(config)


def _check_preferred(batcher: Config, limit: int, field: str) -> Faults:
    for index, size in enumerate(batcher["preferred_batch_size"]):
        if not 0 < size <= limit:
            rule = f"from 1 to max_batch_size ({limit})" if limit > 0 else f"left out when max_batch_size is {limit}"
            yield ConfigError(f"preferred_batch_size {size} must be {rule}", f"{field}.preferred_batch_size[{index}]")


def _check_queues(batcher: Config) -> Faults:
    levels, default = batcher["priority_levels"], batcher["default_priority_level"]
    span = f"from 1 to priority_levels ({levels})"
    policies = {"default_queue_policy": batcher.get("default_queue_policy")}
    if levels and not 1 <= default <= levels:
        message = f"default_priority_level is {default or 'not set'} but must be {span}"
        yield ConfigError(message, "dynamic_batching.default_priority_level")
    for level, policy in batcher["priority_queue_policy"].items():
        policies[f"priority_queue_policy[{level}]"] = policy
        if levels and not 1 <= int(level) <= levels:
            message = f"priority_queue_policy has key {level}, which must be {span}"
            yield ConfigError(message, f"dynamic_batching.priority_queue_policy[{level}]")
    if not batcher["preserve_ordering"]:
        return
    if levels > 1:
        message = f"preserve_ordering allows only one priority level, but priority_levels is {levels}"
        yield ConfigError(message, "dynamic_batching.preserve_ordering")
    for name, policy in policies.items():
        if policy and policy["timeout_action"] == "DELAY" and policy["default_timeout_microseconds"]:
            message = "preserve_ordering cannot be kept with timeout_action DELAY, which reorders requests"
            yield ConfigError(message, f"dynamic_batching.{name}.timeout_action")


def _check_sequence(sequence: Config, limit: int) -> Faults:
    if "oldest" in sequence:
        yield from _check_preferred(sequence["oldest"], limit, "sequence_batching.oldest")
    utilization = sequence.get("direct", {}).get("minimum_slot_utilization", 0)
    if not 0 <= utilization <= 1:
        message = f"minimum_slot_utilization is {utilization} but must be from 0 to 1"
        yield ConfigError(message, "sequence_batching.direct.minimum_slot_utilization")
    yield from _check_controls(sequence["control_input"])
    first: dict[str, Config] = {}
    for index, state in enumerate(sequence["state"]):
        field = f"sequence_batching.state[{index}]"
        for part in ("input_name", "output_name", "data_type"):
            if state[part] in ("", "TYPE_INVALID"):
                yield ConfigError(f"state[{index}] has no '{part}'", field)
        if first.setdefault(state["input_name"], state) != state:
            message = f"state {quote(state['input_name'])} is listed twice, with different settings"
            yield ConfigError(message, f"{field}.input_name")
        yield from _check_state(state, field)


def _check_controls(inputs: list[Config]) -> Faults:
    names: set[str] = set()
    kinds: set[str] = set()
    for index, entry in enumerate(inputs):
        field, title = f"sequence_batching.control_input[{index}]", f"control input {quote(entry['name'])}"
        if not entry["name"]:
            yield ConfigError(f"control_input[{index}] has no 'name'", field)
        elif entry["name"] in names:
            yield ConfigError(f"{title} is listed twice", f"{field}.name")
        names.add(entry["name"])
        for position, control in enumerate(entry["control"]):
            where, kind = f"{field}.control[{position}]", control["kind"]
            pairs = [name for name in _PAIRS if control[name]]
            if kind in kinds:
                yield ConfigError(f"{title} is the second of kind {kind}", f"{where}.kind")
            kinds.add(kind)
            if kind == "CONTROL_SEQUENCE_CORRID":
                if pairs:
                    yield ConfigError(f"{title} holds the sequence id, so it takes no {pairs[0]}", where)
                if control["data_type"] not in _ID_TYPES:
                    yield ConfigError(f"{title} needs a data_type of {', '.join(_ID_TYPES)}", f"{where}.data_type")
            elif len(pairs) != 1:
                yield ConfigError(f"{title} needs exactly one of {', '.join(_PAIRS)}", where)
            elif len(control[pairs[0]]) != 2:
                yield ConfigError(f"{title} needs two values in {pairs[0]}: false, then true", f"{where}.{pairs[0]}")


def _check_state(state: Config, field: str) -> Faults:
    title, dims = f"state {quote(state['input_name'])}", state["dims"]
    if any(size < -1 for size in dims):
        yield ConfigError(f"{title} has dims {show_shape(dims)}; only -1 stands for any size", f"{field}.dims")
    if len(state["initial_state"]) > 1:
        yield ConfigError(f"{title} has more than one initial_state", f"{field}.initial_state[1]")
    if state["initial_state"]:
        initial = state["initial_state"][0]
        about, where = f"the initial_state of {title}", f"{field}.initial_state[0]"
        if initial["data_type"] != state["data_type"]:
            yield ConfigError(f"{about} must have the state's data_type, {state['data_type']}", f"{where}.data_type")
        if any(size < 0 for size in initial["dims"]) or not fits(initial["dims"], dims):
            message = (
                f"{about} has dims {show_shape(initial['dims'])} but needs fixed sizes that fit {show_shape(dims)}"
            )
            yield ConfigError(message, f"{where}.dims")
        if "zero_data" not in initial and not initial.get("data_file"):
            yield ConfigError(f"{about} needs zero_data or data_file", where)


def _check_ensemble(config: Config) -> Faults:
    if "ensemble_scheduling" not in config:
        yield ConfigError("platform 'ensemble' needs an 'ensemble_scheduling' block with its steps", "platform")
        return
    if config["platform"] != ENSEMBLE:
        message = f"'ensemble_scheduling' needs platform 'ensemble', not {quote(config['platform'])}"
        yield ConfigError(message, "platform" if config["platform"] else "ensemble_scheduling")
    for name in ("instance_group", "model_warmup", "optimization"):
        if config.get(name):
            yield ConfigError(f"an ensemble runs nothing itself, so '{name}' belongs in its steps' models", name)
    steps = config["ensemble_scheduling"]["step"]
    if not steps:
        yield ConfigError("'ensemble_scheduling' has no 'step'", "ensemble_scheduling")
    for index, step in enumerate(steps):
        field = f"ensemble_scheduling.step[{index}]"
        for part in ("model_name", "output_map"):
            if not step[part]:
                yield ConfigError(f"step[{index}] of the ensemble has no '{part}'", field)
        for side in ("input_map", "output_map"):
            for key, value in step[side].items():
                if not key or not value:
                    message = (
                        f"each {side} of step[{index}] needs a 'key' (the step's tensor) and a 'value' (the ensemble's)"
                    )
                    yield ConfigError(message, f"{field}.{side}[{key}]")
