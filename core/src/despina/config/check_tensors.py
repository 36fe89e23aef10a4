"""Rules for the tensors that a config declares: inputs, outputs, batch inputs and outputs, and warm-up samples."""

import math
from collections.abc import Iterator, Sequence

from despina.base.errors import ConfigError, quote, suggest
from despina.base.shapes import fits
from despina.base.tensors import show_shape
from despina.config.convert import Config

Faults = Iterator[ConfigError]


def check_tensors(config: Config) -> Faults:
    for side in ("input", "output"):
        first: dict[str, Config] = {}
        for index, entry in enumerate(config[side]):
            field, name = f"{side}[{index}]", entry["name"]
            title = f"{side} {quote(name)}" if name else field
            if not name:
                yield ConfigError(f"{field} has no 'name'", field)
            elif first.setdefault(name, entry) != entry:
                yield ConfigError(f"{title} is listed twice, with different settings", f"{field}.name")
            if entry["data_type"] == "TYPE_INVALID":
                yield ConfigError(f"{title} has no 'data_type'", f"{field}.data_type")
            yield from _check_shape(entry, title, field)
    yield from _check_batch_rules(config)
    for index, sample in enumerate(config["model_warmup"]):
        # Triton skips a sample of no rows.
        if sample["batch_size"] > 0:
            yield from _check_sample(config, sample, f"model_warmup[{index}]")


def _check_shape(entry: Config, title: str, field: str) -> Faults:
    dims, shape = entry["dims"], entry.get("reshape", {}).get("shape")
    rule = "each size must be at least 1, or -1 for any size"
    if not dims:
        yield ConfigError(f"{title} has no 'dims'; for a scalar write dims: [1] reshape {{ }}", f"{field}.dims")
    elif not _valid(dims):
        yield ConfigError(f"{title} has dims {show_shape(dims)}; {rule}", f"{field}.dims")
    elif shape is not None and not _valid(shape):
        yield ConfigError(f"{title} has reshape {show_shape(shape)}; {rule}", f"{field}.reshape")
    elif shape is not None and _fixed_counts(dims) != _fixed_counts(shape):
        if dims.count(-1) != shape.count(-1):
            reason = "they have different numbers of variable dimensions"
        else:
            reason = "they hold different numbers of elements"
            if -1 in dims:
                reason += " around the variable dimensions"
        yield ConfigError(
            f"{title} cannot be reshaped from {show_shape(dims)} to {show_shape(shape)}: {reason}", f"{field}.reshape"
        )
    if entry.get("format", "FORMAT_NONE") != "FORMAT_NONE" and dims and len(dims) != 3:
        yield ConfigError(
            f"{title} has {entry['format']}, which needs 3 dims, but has {show_shape(dims)}", f"{field}.format"
        )


def _valid(dims: Sequence[int]) -> bool:
    return all(size > 0 or size == -1 for size in dims)


def _fixed_counts(dims: Sequence[int]) -> list[int]:
    """The element counts before, between and after the variable dimensions."""
    edges = [-1, *(index for index, size in enumerate(dims) if size == -1)]
    return [math.prod(dims[start + 1 : end]) for start, end in zip(edges, [*edges[1:], len(dims)], strict=True)]


def _check_batch_rules(config: Config) -> Faults:
    inputs, outputs = ([entry["name"] for entry in config[side]] for side in ("input", "output"))
    for kind in ("batch_input", "batch_output"):
        for index, rule in enumerate(config[kind]):
            field, sources, targets = f"{kind}[{index}]", rule["source_input"], rule["target_name"]
            if len(sources) != 1:
                yield ConfigError(f"{field} needs one 'source_input' but has {len(sources)}", f"{field}.source_input")
            elif sources[0] not in inputs:
                message = f"{field} has source_input {quote(sources[0])}, which is not an input"
                yield ConfigError(message + suggest(sources[0], inputs), f"{field}.source_input")
            if kind == "batch_input":
                if rule["data_type"] not in ("TYPE_INT32", "TYPE_FP32"):
                    yield ConfigError(f"{field} needs data_type TYPE_INT32 or TYPE_FP32", f"{field}.data_type")
                continue
            if not targets or len(set(targets)) < len(targets):
                yield ConfigError(f"{field} needs a 'target_name', and each only once", f"{field}.target_name")
            for target in targets:
                if target not in outputs:
                    message = f"{field} has target_name {quote(target)}, which is not an output"
                    yield ConfigError(message + suggest(target, outputs), f"{field}.target_name")


def _check_sample(config: Config, sample: Config, field: str) -> Faults:
    title = f"warm-up sample {quote(sample['name'])}" if sample["name"] else field
    if sample["batch_size"] > max(config["max_batch_size"], 1):
        message = f"{title} has batch_size {sample['batch_size']} but max_batch_size is {config['max_batch_size']}"
        yield ConfigError(message, f"{field}.batch_size")
    declared = {entry["name"]: entry for entry in config["input"]}
    for name, entry in declared.items():
        if name not in sample["inputs"] and not entry["optional"]:
            extra = sample["inputs"].keys() - declared.keys()
            hint = f"; it gives {', '.join(map(quote, sorted(extra)))}" if extra else ""
            yield ConfigError(f"{title} lacks input {quote(name)}{hint}", field)
    for name, given in sample["inputs"].items():
        about, where = f"input {quote(name)} of {title}", f"{field}.inputs[{name}]"
        wanted = declared.get(name, given)
        if not given.keys() & {"zero_data", "random_data", "input_data_file"}:
            yield ConfigError(f"{about} needs one of zero_data, random_data and input_data_file", where)
        if given["data_type"] == "TYPE_INVALID":
            yield ConfigError(f"{about} has no 'data_type'", where)
        elif given["data_type"] != wanted["data_type"]:
            message = f"{about} is {given['data_type']} but the model takes {wanted['data_type']}"
            yield ConfigError(message, f"{where}.data_type")
        shown = show_shape(given["dims"])
        if any(size < 0 for size in given["dims"]):
            yield ConfigError(f"{about} has dims {shown}, but a sample needs fixed sizes", f"{where}.dims")
        elif not fits(given["dims"], wanted["dims"]):
            yield ConfigError(f"{about} has dims {shown} but needs {show_shape(wanted['dims'])}", f"{where}.dims")
