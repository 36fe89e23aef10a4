"""A model as its server describes it."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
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
    labelled: bool = False
    """Whether the server shows labels for an output."""

    @functools.cached_property
    def feature_names(self) -> list[str]:
        """Empty unless every feature has a name. A DataFrame's column numbers are none."""
        names = [feature.name for feature in self.features]
        return names if all(names) and names != [str(index) for index in range(len(names))] else []

    @property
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

    @classmethod
    def of(cls, name: str, version: str, metadata: Mapping[str, Any], config: Mapping[str, Any]) -> "Model":
        batched = config.get("max_batch_size", 0) > 0
        optional = {entry["name"] for entry in config.get("input", ()) if entry.get("optional")}
        names = _names(metadata.get("properties"))

        def slots(side: str) -> dict[str, Slot]:
            return {
                each["name"]: Slot(
                    each["name"],
                    each["datatype"],
                    tuple(map(int, each["shape"][1:] if batched else each["shape"])),
                    batched,
                    side == "inputs" and each["name"] in optional,
                    features=names.features.get(each["name"], ()) if side == "inputs" else (),
                    labelled=side == "outputs" and each["name"] in names.labels,
                )
                for each in metadata.get(side) or ()
            }

        return cls(name, version, slots("inputs"), slots("outputs"), config)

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

    def input(self, name: str) -> Slot:
        if name not in self.inputs:
            hint = suggest(name, self.inputs) or f"; it has {', '.join(map(str, self.inputs.values())) or 'none'}"
            raise InvalidArgument(f"model {quote(self.name)} has no input {quote(name)}{hint}")
        return self.inputs[name]


def _names(properties: Any) -> Names:
    """Over gRPC the values are JSON text. Another server may mean something else by the same keys."""
    try:
        values = {key: properties[key] for key in ("features", "labels") if key in properties}
        return from_properties(
            {key: json.loads(each) if isinstance(each, str) else each for key, each in values.items()}
        )
    except (AttributeError, KeyError, TypeError, ValueError):
        return Names()
