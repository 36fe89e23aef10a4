"""A model as its server describes it."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from despina.backend import Array, Feature, Names, numpy_dtype
from despina.plugins.engine import from_properties
from despina.plugins.errors import InvalidArgument, quote, suggest
from despina.plugins.tensors import show_shape

Tensors = dict[str, Array]


@dataclass(frozen=True)
class Slot:
    """An input or an output."""

    name: str
    datatype: str
    dims: tuple[int, ...]
    """Without the batch dimension."""
    batched: bool = False
    optional: bool = False
    features: Sequence[Feature] = field(default=(), compare=False)
    """An input's columns, if the server shows them."""
    labels: Sequence[str] = field(default=(), compare=False)
    """The class of each of an output's scores, if the server shows them."""
    plain: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """Its entry in `properties.plain`, where a backend says how a tensor looks as plain JSON."""
    prefers_fp64: bool = field(default=False, compare=False)
    """Whether this FP32 input also takes FP64 values, and uses their whole precision."""

    @functools.cached_property
    def is_scalar(self) -> bool:
        return self.dims in ((), (1,))

    @property
    def encoding(self) -> str:
        """For BYTES: `text`, `json`, `file`, or nothing if the backend does not say."""
        return str(self.plain.get("encoding", "")) if self.datatype == "BYTES" else ""

    @functools.cached_property
    def feature_names(self) -> list[str]:
        """Empty unless every feature has a name. A DataFrame's column numbers are none."""
        names = [feature.name for feature in self.features]
        return names if all(names) and names != [str(index) for index in range(len(names))] else []

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.datatype)

    @property
    def shape(self) -> tuple[int, ...]:
        return (-1, *self.dims) if self.batched else self.dims

    def __str__(self) -> str:
        return f"{quote(self.name)} ({self.datatype} {show_shape(self.shape)})"


@dataclass(frozen=True)
class Model:
    """A served model's tensors and config. `Remote.model` makes it, and every command builds its requests from it."""

    name: str
    version: str
    inputs: dict[str, Slot]
    outputs: dict[str, Slot]
    config: Mapping[str, Any] = field(default_factory=dict)
    """Empty if the server does not show it: the config is Triton's addition to the protocol."""
    plain: Mapping[str, Any] = field(default_factory=dict)
    """`properties.plain`."""

    @classmethod
    def of(cls, name: str, version: str, metadata: Mapping[str, Any], config: Mapping[str, Any]) -> "Model":
        batched = config.get("max_batch_size", 0) > 0
        optional = {entry["name"] for entry in config.get("input", ()) if entry.get("optional")}
        properties = metadata.get("properties")
        names = _names(properties)
        plain = properties.get("plain") if isinstance(properties, dict) else None
        if not isinstance(plain, dict):
            plain = {}

        def slots(side: str) -> dict[str, Slot]:
            return {
                each["name"]: Slot(
                    each["name"],
                    each["datatype"],
                    tuple(map(int, each["shape"][1:] if batched else each["shape"])),
                    batched,
                    side == "inputs" and each["name"] in optional,
                    features=names.features.get(each["name"], ()) if side == "inputs" else (),
                    labels=names.labels.get(each["name"], ()) if side == "outputs" else (),
                    plain=plain.get(side, {}).get(each["name"], {}),
                    prefers_fp64=side == "inputs" and names.fp64_inputs.get(each["name"]) == "exact",
                )
                for each in metadata.get(side) or ()
            }

        return cls(name, version, slots("inputs"), slots("outputs"), config, plain)

    @property
    def max_batch_size(self) -> int:
        return int(self.config.get("max_batch_size", 0))

    @property
    def decoupled(self) -> bool:
        return bool(self.config.get("model_transaction_policy", {}).get("decoupled"))

    @property
    def text_sequence_ids(self) -> bool:
        inputs = self.config.get("sequence_batching", {}).get("control_input", ())
        return any(control.get("data_type") == "TYPE_STRING" for entry in inputs for control in entry["control"])

    @property
    def steps(self) -> list[dict[str, Any]]:
        return list(self.config.get("ensemble_scheduling", {}).get("step", ()))

    @property
    def required(self) -> list[Slot]:
        return [slot for slot in self.inputs.values() if not slot.optional]

    def in_full_precision(self) -> "Model":
        """The same, with FP64 for each FP32 input whose answers would be changed by rounding decimal text to FP32."""
        wide = {name: replace(slot, datatype="FP64") for name, slot in self.inputs.items() if slot.prefers_fp64}
        return replace(self, inputs=self.inputs | wide)

    def with_rows(self, limit: int) -> "Model":
        """For a model that does not batch but whose every tensor starts with -1: the same, with that axis as rows."""
        slots = [*self.inputs.values(), *self.outputs.values()]
        if self.max_batch_size or self.decoupled or not all(slot.dims[:1] == (-1,) for slot in slots):
            return self

        def rows(side: dict[str, Slot]) -> dict[str, Slot]:
            return {name: replace(slot, dims=slot.dims[1:], batched=True) for name, slot in side.items()}

        config = {**self.config, "max_batch_size": limit}
        return replace(self, inputs=rows(self.inputs), outputs=rows(self.outputs), config=config)

    def input(self, name: str) -> Slot:
        if name not in self.inputs:
            hint = suggest(name, self.inputs) or f"; it has {', '.join(map(str, self.inputs.values())) or 'none'}"
            raise InvalidArgument(f"model {quote(self.name)} has no input {quote(name)}{hint}")
        return self.inputs[name]


def _names(properties: Any) -> Names:
    """Over gRPC the values are JSON text. Another server may mean something else by the same keys."""
    try:
        values = {key: properties[key] for key in ("features", "labels", "fp64_inputs") if key in properties}
        return from_properties(
            {key: json.loads(each) if isinstance(each, str) else each for key, each in values.items()}
        )
    except (AttributeError, KeyError, TypeError, ValueError):
        return Names()
