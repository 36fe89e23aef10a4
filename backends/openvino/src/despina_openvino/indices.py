"""Refuses an index that is out of range for a Gather layer, for which OpenVINO would give zeros without a word.

An index may be computed inside the model, as a position is. So each becomes a further output, read after a run.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from despina.backend import InvalidArgument
from despina_openvino.bodies import BodyWatch
from despina_openvino.runtime import expose, ov

# Up to this many entries, OpenVINO takes a fast path that does not check the bounds of an index.
_SHORT_TABLE = 64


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
        for gather in _gathers_to_check(model):
            self._lookups.append(_expose_lookup(model, gather))
            _keep_within_table(gather)
        self._in_bodies = BodyWatch(model, _to_watch)

    def check(self, request: Any) -> None:
        """`request` is the infer request that has just run."""
        for lookup in self._lookups:
            indices = request.get_output_tensor(lookup.indices).data
            size = lookup.size or request.get_output_tensor(lookup.indices + 1).data.item()
            if indices.size and not -size <= int(indices.min()) <= int(indices.max()) < size:
                raise InvalidArgument(
                    f"an index is out of range for the model's Gather layer '{lookup.layer}', which has {size} entries"
                )
        for layer, overshoots in self._in_bodies.largest(request):
            if any(overshoots):
                raise InvalidArgument(f"an index is out of range for the model's Gather layer '{layer}'")


def _to_watch(body: Any) -> list[tuple[str, list[Any]]]:
    watched = []
    for gather in _gathers_to_check(body):
        watched.append((gather.get_friendly_name(), _overshoot(gather)))
        _keep_within_table(gather)
    return watched


def _keep_within_table(gather: Any) -> None:
    """In a short vector of integers, OpenVINO reads wherever an index points, and may crash. So a bad one becomes 0."""
    ops = ov.opset13
    table, indices, axis = gather.input_values()
    is_vector = table.get_partial_shape().rank.compatible(ov.Dimension(1))
    is_short = (_fixed_size(table, axis) or 0) <= _SHORT_TABLE
    if is_vector and is_short and table.get_element_type().is_integral_number():
        in_range = ops.less_equal(ops.maximum(*_overshoot(gather)), np.float32(0))
        gather.input(1).replace_source_output(ops.multiply(indices, ops.convert_like(in_range, indices)).output(0))


def _gathers_to_check(model: Any) -> list[Any]:
    gathers = []
    variable: set[int] = set()
    for node in model.get_ordered_ops():
        sources = [value.get_node().get_instance_id() for value in node.input_values()]
        kind = node.get_type_name()
        if kind in ("Parameter", "ReadValue") or not variable.isdisjoint(sources):
            variable.add(node.get_instance_id())
        if kind == "Gather" and (sources[1] in variable or _may_be_too_short(node)):
            gathers.append(node)
    return gathers


def _may_be_too_short(gather: Any) -> bool:
    """Even a constant index, as in `x[:, 3]`, can be out of range for an axis whose size varies."""
    table, _, axis = gather.input_values()
    return _fixed_size(table, axis) is None


def _expose_lookup(model: Any, gather: Any) -> _Lookup:
    table, indices, axis = gather.input_values()
    place, size = expose(model, indices), _fixed_size(table, axis)
    if not size:
        expose(model, _size_at_run_time(table, axis))
    return _Lookup(gather.get_friendly_name(), place, size)


def _overshoot(gather: Any) -> list[Any]:
    """How far each index is past the last entry, and before the first. FP32 keeps the sign of any such difference."""
    ops = ov.opset13
    table, indices, axis = gather.input_values()
    fixed = _fixed_size(table, axis)
    size = ops.constant(np.int64(fixed)) if fixed else _size_at_run_time(table, axis)
    indices = ops.convert(indices, "i64")
    past = ops.subtract(indices, ops.subtract(size, np.int64(1)))
    before = ops.subtract(ops.subtract(np.int64(0), size), indices)
    return [ops.convert(difference, "f32") for difference in (past, before)]


def _size_at_run_time(table: Any, axis: Any) -> Any:
    return ov.opset13.gather(ov.opset13.shape_of(table), axis, np.int64(0)).output(0)


def _fixed_size(table: Any, axis: Any) -> int | None:
    """Asking a table for its shape at run time would keep OpenVINO from fusing a lookup in compressed weights."""
    shape = table.get_partial_shape()
    if shape.rank.is_dynamic or axis.get_node().get_type_name() != "Constant":
        return None
    size = shape[axis.get_node().get_data().item()]
    return int(size.get_length()) if size.is_static else None
