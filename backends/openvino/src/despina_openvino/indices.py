"""Refuses an index that is out of range for a Gather layer, for which OpenVINO would give zeros without a word.

An index may be computed inside the model, as a position is. So each becomes a further output, read after a run.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from despina.backend import InvalidArgument
from despina_openvino.runtime import expose, ov


@dataclass(frozen=True)
class _Lookup:
    layer: str
    indices: int
    """The place of its indices among the model's outputs."""
    size: int | None
    """The size of the axis that they index. If that is variable, the next output holds it."""


class IndexGuard:
    """Adds outputs to the model, and so is made before that is compiled."""

    def __init__(self, model: Any) -> None:
        self._lookups: list[_Lookup] = []
        variable: set[int] = set()
        for node in model.get_ordered_ops():
            sources = [value.get_node().get_instance_id() for value in node.input_values()]
            kind = node.get_type_name()
            if kind in ("Parameter", "ReadValue") or not variable.isdisjoint(sources):
                variable.add(node.get_instance_id())
            if kind == "Gather" and (sources[1] in variable or _may_be_too_short(node)):
                self._lookups.append(_expose_lookup(model, node))

    def check(self, request: Any) -> None:
        """`request` is the infer request that has just run."""
        for lookup in self._lookups:
            indices = request.get_output_tensor(lookup.indices).data
            size = lookup.size or request.get_output_tensor(lookup.indices + 1).data.item()
            if indices.size and not -size <= int(indices.min()) <= int(indices.max()) < size:
                raise InvalidArgument(
                    f"an index is out of range for the model's Gather layer '{lookup.layer}', which has {size} entries"
                )


def _may_be_too_short(gather: Any) -> bool:
    """Even a constant index, as in `x[:, 3]`, can be out of range for an axis whose size varies."""
    table, _, axis = gather.input_values()
    return _fixed_size(table, axis) is None


def _expose_lookup(model: Any, gather: Any) -> _Lookup:
    table, indices, axis = gather.input_values()
    place, size = expose(model, indices), _fixed_size(table, axis)
    if not size:
        expose(model, ov.opset13.gather(ov.opset13.shape_of(table), axis, np.int64(0)).output(0))
    return _Lookup(gather.get_friendly_name(), place, size)


def _fixed_size(table: Any, axis: Any) -> int | None:
    """Asking a table for its shape at run time would keep OpenVINO from fusing a lookup in compressed weights."""
    shape = table.get_partial_shape()
    if shape.rank.is_dynamic or axis.get_node().get_type_name() != "Constant":
        return None
    size = shape[axis.get_node().get_data().item()]
    return int(size.get_length()) if size.is_static else None
