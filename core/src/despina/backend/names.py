"""What a model's file calls the columns of its inputs and the classes of its outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Feature:
    """One column of an input."""

    name: str
    """Empty if the file gives the column categories but no name."""
    categories: Sequence[str | int | float | bool] = ()
    """The values that the model was trained on, if the tensor takes a value's index here in place of the value."""


@dataclass(frozen=True, kw_only=True)
class Names:
    """The names in one version's file. Tensors that the config does not serve are passed over."""

    features: Mapping[str, Sequence[Feature]] = field(default_factory=dict)
    """By input, in the order of its last dimension."""
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By output, the class of each score."""
    fp64_inputs: Mapping[str, Literal["exact", "rounded"]] = field(default_factory=dict)
    """The FP32 inputs that also take FP64 values, and whether the model uses their whole precision.

    A batch never mixes the two. Plain JSON and tables go to an `exact` one as FP64.
    """


def as_properties(names: Names) -> dict[str, Any]:
    """The names as plain data, in the form that a model's metadata shows."""

    def column(feature: Feature) -> dict[str, Any]:
        if feature.categories:
            return {"name": str(feature.name), "categories": list(feature.categories)}
        return {"name": str(feature.name)}

    properties: dict[str, Any] = {}
    if names.features:
        properties["features"] = {name: list(map(column, columns)) for name, columns in names.features.items()}
    if names.labels:
        properties["labels"] = {name: list(map(str, labels)) for name, labels in names.labels.items()}
    if names.fp64_inputs:
        properties["fp64_inputs"] = dict(names.fp64_inputs)
    return properties


def from_properties(properties: Mapping[str, Any]) -> Names:
    features = {
        name: tuple(Feature(column["name"], tuple(column.get("categories", ()))) for column in columns)
        for name, columns in properties.get("features", {}).items()
    }
    return Names(features=features, labels=properties.get("labels", {}), fp64_inputs=properties.get("fp64_inputs", {}))
