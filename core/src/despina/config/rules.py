"""Checks a completed config. Rules that need another model or a file are checked later, as the model loads."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import PurePosixPath

from despina.base.errors import ConfigError, quote
from despina.config.check_schedulers import check_schedulers
from despina.config.check_tensors import Faults, check_tensors
from despina.config.convert import Config
from despina.config.ignored import unclaimed

# These change what a tensor's bytes mean, so a backend that does not know them would give wrong answers.
_NEED_A_BACKEND = tuple(
    f"{side}.{name}" for side in ("input", "output") for name in ("is_shape_tensor", "is_non_linear_format_io")
)


def validate(config: Config, *, gpus: Sequence[int], acted_on: Collection[str] = ()) -> list[ConfigError]:
    """Every fault of a config in the full JSON form. `gpus` are the usable ids; `acted_on` is as for `warnings`."""
    return [
        *_check_model(config),
        *check_tensors(config),
        *_check_groups(config, gpus),
        *check_schedulers(config),
        *check_file_names(config),
        *(
            ConfigError(f"'{path}' is not supported by this model's backend", field)
            for path, field in unclaimed(config, _NEED_A_BACKEND, acted_on)
        ),
    ]


def _check_model(config: Config) -> Faults:
    if not config["name"]:
        yield ConfigError("the model has no 'name'", "name")
    if config["max_batch_size"] < 0:
        yield ConfigError(f"max_batch_size is {config['max_batch_size']} but must be 0 or more", "max_batch_size")
    policy = config.get("version_policy", {})
    if policy.get("latest") == {"num_versions": 0}:
        yield ConfigError("version_policy 'latest' needs num_versions of 1 or more", "version_policy.latest")
    if policy.get("specific") == {"versions": []}:
        yield ConfigError("version_policy 'specific' lists no versions", "version_policy.specific")
    if config.get("response_cache", {}).get("enable"):
        if config.get("model_transaction_policy", {}).get("decoupled"):
            yield ConfigError("the response cache cannot be used with a decoupled model", "response_cache")
        if "sequence_batching" in config:
            message = "the response cache cannot be used with sequence_batching, whose answers depend on earlier steps"
            yield ConfigError(message, "response_cache")
    for key in config["metric_tags"]:
        # The label is the key after an underscore, and Prometheus reserves labels that start with two.
        if not re.fullmatch(r"(?!_)\w*", key, re.ASCII):
            message = f"metric tag {quote(key)} may hold only letters, digits and '_', and may not start with '_'"
            yield ConfigError(message, f"metric_tags[{key}]")


def _check_groups(config: Config, gpus: Sequence[int]) -> Faults:
    visible = f"the visible GPUs are {', '.join(map(str, gpus))}" if gpus else "no GPUs are available"
    # An engine of TensorRT's has no way to run on a CPU.
    movable = not gpus and not (config["backend"] or config["platform"]).startswith("tensorrt")
    advice = "; --device=cpu serves it on the CPU, with no edit" if movable else ""
    for index, group in enumerate(config["instance_group"]):
        field, title, kind = f"instance_group[{index}]", f"instance group {quote(group['name'])}", group["kind"]
        if kind == "KIND_GPU" and not gpus:
            yield ConfigError(f"{title} has kind KIND_GPU but {visible}{advice}", f"{field}.kind")
        elif kind != "KIND_MODEL" and (unknown := [gpu for gpu in group["gpus"] if gpu not in gpus]):
            yield ConfigError(f"{title} asks for GPU {unknown[0]} but {visible}{advice}", f"{field}.gpus")
        elif kind in ("KIND_CPU", "KIND_MODEL") and group["gpus"]:
            yield ConfigError(f"{title} has kind {kind} but lists 'gpus', which only KIND_GPU takes", f"{field}.gpus")


def check_file_names(config: Config) -> Faults:
    """A config can arrive over the network, so it may name only files under the model's own folder."""
    for field, name in _file_names(config):
        yield from check_file_name(name, field)


def check_file_name(name: str, field: str) -> Faults:
    if name.startswith("/") or ".." in PurePosixPath(name).parts or "\0" in name:
        message = f"file name {quote(name)} must be relative and without '..'; use a symbolic link to share a file"
        yield ConfigError(message, field)


def _file_names(config: Config) -> Iterator[tuple[str, str]]:
    yield "default_model_filename", config["default_model_filename"]
    yield "runtime", config["runtime"]
    for capability, name in config["cc_model_filenames"].items():
        yield f"cc_model_filenames[{capability}]", name
    for index, output in enumerate(config["output"]):
        yield f"output[{index}].label_filename", output["label_filename"]
    for index, sample in enumerate(config["model_warmup"]):
        for name, given in sample["inputs"].items():
            yield f"model_warmup[{index}].inputs[{name}].input_data_file", given.get("input_data_file", "")
    for index, state in enumerate(config.get("sequence_batching", {}).get("state", ())):
        for position, initial in enumerate(state["initial_state"]):
            field = f"sequence_batching.state[{index}].initial_state[{position}].data_file"
            yield field, initial.get("data_file", "")
