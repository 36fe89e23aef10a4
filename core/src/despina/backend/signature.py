"""Completes a config from the tensors that a model file declares, and checks it against them."""

import copy
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from despina.backend.context import Context
from despina.base.datatypes import BY_NAME
from despina.base.errors import ConfigError, InvalidArgument, quote, suggest
from despina.base.shapes import compatible, model_shape
from despina.base.tensors import show_shape

Config = dict[str, Any]

_SCHEDULERS = ("dynamic_batching", "sequence_batching", "ensemble_scheduling")


@dataclass(frozen=True)
class TensorSpec:
    """A tensor as the model file declares it, batch dimension included."""

    name: str
    datatype: str | None
    """A protocol name such as `FP32` or `BYTES`, or None if the file does not say."""
    shape: tuple[int, ...] | None
    """With -1 for any size, or None if the file does not say."""
    _: KW_ONLY
    optional: bool = False
    """Whether the model runs without this input. Such inputs are served only if the config lists them."""


def complete_config(
    context: Context, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], *, batch_limit: int | None = None
) -> Config:
    """Return `context.config` completed, or raise `ConfigError` where it contradicts the file.

    As on Triton, a config that lists both inputs and outputs keeps its batching settings. Otherwise a model whose
    first dimensions are all variable gets dynamic batching, up to `batch_limit` or `default-max-batch-size`. The server
    takes that back from a `TensorModel` unless its rows prove to be independent.
    """
    config = copy.deepcopy(context.config)
    specs = {"input": {spec.name: spec for spec in inputs}, "output": {spec.name: spec for spec in outputs}}
    for side, known in specs.items():
        for index, entry in enumerate(config[side]):
            if entry["name"] not in known:
                hint = suggest(entry["name"], known) or f"; it has {', '.join(known) or 'none'}"
                raise ConfigError(f"the model file has no {side} '{entry['name']}'{hint}", f"{side}[{index}].name")
    if context.auto_complete:
        if not (config["input"] and config["output"]):
            _choose_batching(config, specs, batch_limit or _default_batch_size(context))
            _add_tensors(config, inputs, outputs)
        for side, known in specs.items():
            for entry in config[side]:
                _fill(entry, known[entry["name"]], config["max_batch_size"] > 0)
    if batch_limit is not None and config["max_batch_size"] > batch_limit:
        raise ConfigError(
            f"max_batch_size is {config['max_batch_size']} but the model file takes at most {batch_limit} rows",
            "max_batch_size",
        )
    for side, known in specs.items():
        for index, entry in enumerate(config[side]):
            _check(config, side, index, known[entry["name"]])
    _check_nothing_missing(config, inputs)
    return config


def _default_batch_size(context: Context) -> int:
    text = context.settings.get("default-max-batch-size", "4")
    if not text.isdecimal():
        raise InvalidArgument(f"--backend-config default-max-batch-size is {quote(text)} but must be a whole number")
    return int(text)


def _supplied_by_server(config: Config) -> set[str]:
    sequence = config.get("sequence_batching", {})
    return (
        {control["name"] for control in sequence.get("control_input", ())}
        | {state["input_name"] for state in sequence.get("state", ())}
        | {name for entry in config.get("batch_input", ()) for name in entry["target_name"]}
    )


def _choose_batching(config: Config, specs: dict[str, dict[str, TensorSpec]], limit: int) -> None:
    needed = [spec for known in specs.values() for spec in known.values() if not spec.optional]
    batchable = all(spec.shape is not None and spec.shape[:1] == (-1,) for spec in needed)
    # Dims that spell out the first axis say that their author wants no batch dimension.
    spelt_out = any(
        entry["dims"] and len(model_shape(entry, False)) == len(known[entry["name"]].shape or ())
        for side, known in specs.items()
        for entry in config[side]
    )
    if batchable and not spelt_out and config["max_batch_size"] == 0:
        config["max_batch_size"] = limit
    if batchable and config["max_batch_size"] > 1 and not any(name in config for name in _SCHEDULERS):
        config["dynamic_batching"] = {}


def _add_tensors(config: Config, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> None:
    def blank(spec: TensorSpec) -> Config:
        return {"name": spec.name, "data_type": "TYPE_INVALID", "dims": []}

    covered = {entry["name"] for entry in config["input"]} | _supplied_by_server(config)
    config["input"] += [blank(spec) for spec in inputs if spec.name not in covered and not spec.optional]
    if not config["output"]:
        states = {state["output_name"] for state in config.get("sequence_batching", {}).get("state", ())}
        config["output"] = [blank(spec) for spec in outputs if spec.name not in states]


def _fill(entry: Config, spec: TensorSpec, batched: bool) -> None:
    if entry["data_type"] == "TYPE_INVALID" and spec.datatype is not None:
        entry["data_type"] = BY_NAME[spec.datatype].config_name
    if not entry["dims"] and spec.shape is not None:
        entry["dims"] = list(spec.shape[1:] if batched else spec.shape)
        if not entry["dims"]:
            # The protocol has no scalars.
            entry.update(dims=[1], reshape={"shape": []})


def _check(config: Config, side: str, index: int, spec: TensorSpec) -> None:
    entry = config[side][index]
    name = f"{side} '{spec.name}'"
    wanted = None if spec.datatype is None else BY_NAME[spec.datatype].config_name
    if wanted is not None and entry["data_type"] not in (wanted, "TYPE_INVALID"):
        message = f"{name} is {entry['data_type']} in the config but {wanted} in the model file"
        raise ConfigError(message, f"{side}[{index}].data_type")
    scattered = any(spec.name in rule["target_name"] for rule in config.get("batch_output", ()))
    if spec.shape is None or not entry["dims"] or entry.get("allow_ragged_batch") or scattered:
        return
    limit = config["max_batch_size"]
    configured = model_shape(entry, limit > 0)
    if not compatible(configured, spec.shape):
        hint = ""
        if limit > 0 and compatible(configured[1:], spec.shape):
            hint = "; with max_batch_size above 0, dims leave out the batch dimension"
        elif limit == 0 and compatible(configured, spec.shape[1:]):
            hint = "; with max_batch_size 0, dims include every dimension"
        raise ConfigError(
            f"{name} has shape {show_shape(configured)} by the config "
            f"but {show_shape(spec.shape)} in the model file{hint}",
            f"{side}[{index}].dims",
        )
    if limit > 0 and spec.shape[0] != -1 and not spec.shape[0] == limit == 1:
        raise ConfigError(
            f"max_batch_size is {limit} but the first dimension of {name} is fixed at {spec.shape[0]} in the model "
            "file; set max_batch_size to 0, or export the model with a variable batch dimension",
            "max_batch_size",
        )


def _check_nothing_missing(config: Config, inputs: Sequence[TensorSpec]) -> None:
    listed = {entry["name"]: index for index, entry in enumerate(config["input"])}
    supplied = _supplied_by_server(config)
    for spec in inputs:
        if spec.optional or spec.name in supplied:
            continue
        if spec.name not in listed:
            raise ConfigError(f"the model file needs input '{spec.name}', which the config does not list", "input")
        if config["input"][listed[spec.name]].get("optional"):
            field = f"input[{listed[spec.name]}].optional"
            raise ConfigError(f"input '{spec.name}' is optional in the config but the model file needs it", field)
