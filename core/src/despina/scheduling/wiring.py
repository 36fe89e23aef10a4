"""An ensemble's graph, checked against the configs of its members."""

import graphlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from despina.base.errors import ConfigError, suggest
from despina.base.shapes import Shape, client_shape, compatible
from despina.base.tensors import show_shape

Config = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Step:
    """One step of an ensemble, with what its member's config says of it."""

    index: int
    model: str
    version: str
    inputs: Mapping[str, str]
    """The member's input names, each with the ensemble's name for the tensor; `outputs` likewise."""
    outputs: Mapping[str, str]
    decoupled: bool
    batched: bool
    dims: Mapping[str, Shape]

    def __str__(self) -> str:
        return f"step {self.index + 1} ('{self.model}')"

    def field(self, rest: str) -> str:
        return f"ensemble_scheduling.step[{self.index}].{rest}"


class _End(NamedTuple):
    """Where a tensor comes from or goes to."""

    label: str
    entry: Config
    batched: bool
    step: Step | None = None


def step_version(step: Config) -> str:
    return "" if step["model_version"] < 0 else str(step["model_version"])


class Wiring:
    """An ensemble's steps in dependency order, and the source of each tensor. It is made once for each load."""

    def __init__(self, config: Config, members: Sequence[Config]) -> None:
        """`members` has the config of each step's model. Raises `ConfigError` at the first fault."""
        self.batched = config["max_batch_size"] > 0
        self.dims = {entry["name"]: tuple(entry["dims"]) for entry in config["output"]}
        self.steps = [
            _step(index, entry, member, config)
            for index, (entry, member) in enumerate(zip(config["ensemble_scheduling"]["step"], members, strict=True))
        ]
        self._sources = {
            entry["name"]: _End(f"the ensemble's input '{entry['name']}'", entry, self.batched)
            for entry in config["input"]
        }
        for step, member in zip(self.steps, members, strict=True):
            self._add_sources(step, member)
        for step, member in zip(self.steps, members, strict=True):
            for entry in member["input"]:
                if (name := entry["name"]) in step.inputs:
                    sink = _End(f"input '{name}' of {step}", entry, step.batched)
                    self._connect(step.inputs[name], sink, step.field(f"input_map[{name}]"))
        for index, entry in enumerate(config["output"]):
            sink = _End(f"the ensemble's output '{entry['name']}'", entry, self.batched)
            self._connect(entry["name"], sink, f"output[{index}].name")
        self.steps = self._sorted()
        self._check_streams()
        self.decoupled = any(step.decoupled for step in self.steps)

    def producer(self, tensor: str) -> Step | None:
        return self._sources[tensor].step

    def batched_at_source(self, tensor: str) -> bool:
        return self._sources[tensor].batched

    def output_fits(self, output: Config, step: Step, member: Config) -> bool:
        """Whether an output of the ensemble would be as declared, if its step's model had the config `member`."""
        sink = _End("", output, self.batched)
        return all(
            entry["data_type"] == output["data_type"]
            and _shapes_fit(_End("", entry, member["max_batch_size"] > 0), sink)
            for entry in member["output"]
            if step.outputs.get(entry["name"]) == output["name"]
        )

    def _add_sources(self, step: Step, member: Config) -> None:
        for entry in member["output"]:
            if (tensor := step.outputs.get(entry["name"])) is None:
                continue
            label = f"output '{entry['name']}' of {step}"
            if tensor in self._sources:
                message = f"tensor '{tensor}' is both {self._sources[tensor].label} and {label}"
                raise ConfigError(message, step.field(f"output_map[{entry['name']}]"))
            self._sources[tensor] = _End(label, entry, step.batched, step)

    def _connect(self, tensor: str, sink: _End, field: str) -> None:
        source = self._sources.get(tensor)
        if source is None:
            message = f"{sink.label} needs tensor '{tensor}', which is no input of the ensemble and no step's output"
            raise ConfigError(message + suggest(tensor, self._sources), field)
        if source.entry["data_type"] != sink.entry["data_type"]:
            raise ConfigError(
                f"tensor '{tensor}' is {source.entry['data_type']} as {source.label} "
                f"but {sink.entry['data_type']} as {sink.label}",
                field,
            )
        if not _shapes_fit(source, sink):
            given, needed = client_shape(source.entry, source.batched), client_shape(sink.entry, sink.batched)
            message = f"tensor '{tensor}' has shape {show_shape(given)} as {source.label} but {show_shape(needed)} as "
            raise ConfigError(message + sink.label, field)

    def _sorted(self) -> list[Step]:
        graph = {step: {self.producer(tensor) for tensor in step.inputs.values()} for step in self.steps}
        try:
            return [step for step in graphlib.TopologicalSorter(graph).static_order() if step is not None]
        except graphlib.CycleError as error:
            cycle = error.args[1]
            message = f"its steps wait for each other: {' -> '.join(map(str, cycle))}"
            raise ConfigError(message, cycle[0].field("input_map")) from None

    def _check_streams(self) -> None:
        origin: dict[Step | None, Step | None] = {None: None}
        for step in self.steps:
            origins = {origin[self.producer(tensor)]: tensor for tensor in step.inputs.values()}
            if len(origins) > 1:
                parts = [f"'{tensor}' {f'streams from {it}' if it else 'comes once'}" for it, tensor in origins.items()]
                message = f"{step} mixes inputs that do not come in equal numbers: {' but '.join(parts)}"
                raise ConfigError(message, step.field("input_map"))
            origin[step] = step if step.decoupled else next(iter(origins), None)


def _shapes_fit(source: _End, sink: _End) -> bool:
    given, needed = client_shape(source.entry, source.batched), client_shape(sink.entry, sink.batched)
    # Between a model that batches and one that does not, a leading 1 is added or dropped as needed.
    return compatible(given, needed) or compatible(source.entry["dims"], sink.entry["dims"])


def _step(index: int, entry: Config, member: Config, ensemble: Config) -> Step:
    step = Step(
        index,
        entry["model_name"],
        step_version(entry),
        entry["input_map"],
        entry["output_map"],
        decoupled=member.get("model_transaction_policy", {}).get("decoupled", False),
        batched=member["max_batch_size"] > 0,
        dims={tensor["name"]: tuple(tensor["dims"]) for tensor in member["input"]},
    )
    for side, mapping in (("input", step.inputs), ("output", step.outputs)):
        known = [tensor["name"] for tensor in member[side]]
        for name, tensor in mapping.items():
            if name not in known:
                hint = suggest(name, known) or f"; it has {', '.join(known)}"
                if tensor in known and tensor.lower() != name.lower():
                    hint = "; the key is the model's name for it, and the value the ensemble's"
                raise ConfigError(
                    f"the model of {step} has no {side} '{name}'{hint}", step.field(f"{side}_map[{name}]")
                )
    for tensor in member["input"]:
        if tensor["name"] not in step.inputs and not tensor.get("optional"):
            raise ConfigError(f"{step} does not map its model's input '{tensor['name']}'", step.field("model_name"))
    if 0 < member["max_batch_size"] < ensemble["max_batch_size"]:
        message = f"max_batch_size is {ensemble['max_batch_size']} but {step} takes at most {member['max_batch_size']}"
        raise ConfigError(message, "max_batch_size")
    return step
