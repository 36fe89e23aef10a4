"""Sees into the bodies of a model: the branches of an If layer, and what a Loop or a TensorIterator repeats.

A layer in a body cannot be made an output of the model, since it may run many times or not at all. So each body gains
one output, a vector with the largest value of each watched tensor, which the layers around it pass on outwards.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from despina_openvino.runtime import expose, ov

Key = TypeVar("Key")
Chooser = Callable[[Any], Sequence[tuple[Key, Sequence[Any]]]]
"""Given a body, returns the groups of FP32 tensors to watch in it, each with a key of the caller's."""

_ops = ov.opset13


def bodies_of(node: Any) -> list[Any]:
    kind = node.get_type_name()
    if kind == "If":
        return [node.get_then_body(), node.get_else_body()]
    return [node.get_function()] if kind in ("Loop", "TensorIterator") else []


def all_layers(model: Any) -> Iterator[Any]:
    """Those of its bodies too, at any depth."""
    for node in model.get_ordered_ops():
        yield node
        for body in bodies_of(node):
            yield from all_layers(body)


def empty_unrun_loops(model: Any) -> None:
    """A Loop gathers a row from each iteration. If it makes none, OpenVINO gives the rows of an earlier request."""
    for loop in [node for node in all_layers(model) if node.get_type_name() == "Loop"]:
        trips, condition = loop.input_values()[:2]
        if all(_is_nonzero_constant(value.get_node()) for value in (trips, condition)):
            continue
        runs = _ops.logical_and(_ops.convert(trips, "boolean"), condition)
        end = _ops.multiply(_ops.reshape(_ops.convert(runs, "i32"), np.array([1]), False), np.int32(2**31 - 1))
        for gathered in loop.get_output_descriptions():
            if hasattr(gathered, "axis"):
                rows = loop.output(gathered.output_index)
                readers = rows.get_target_inputs()
                start, step, axis = (np.array([number], np.int32) for number in (0, 1, gathered.axis))
                kept = _ops.slice(rows, start, end, step, axis).output(0)
                for reader in readers:
                    reader.replace_source_output(kept)


def _is_nonzero_constant(node: Any) -> bool:
    return bool(node.get_type_name() == "Constant" and node.get_data().all())


class BodyWatch(Generic[Key]):
    """Adds an output to the model if there is anything to watch, and so is made before that is compiled."""

    def __init__(self, model: Any, choose: Chooser[Key]) -> None:
        self._choose = choose
        self._groups: list[tuple[Key, int]] = []
        """Each key and the number of its tensors, in the order of the vector."""
        vectors = self._from_bodies(model)
        self._place = expose(model, _ops.concat(vectors, 0).output(0)) if vectors else None

    def largest(self, request: Any) -> Iterator[tuple[Key, list[float]]]:
        """Each tensor's largest value in the run that has just ended. It is 0 if none was positive, or none made."""
        if self._place is None:
            return
        values = iter(request.get_output_tensor(self._place).data.tolist())
        for key, count in self._groups:
            yield key, [next(values) for _ in range(count)]

    def _from_bodies(self, model: Any) -> list[Any]:
        """A vector from each of its layers whose bodies have something to watch."""
        vectors = []
        for node in model.get_ordered_ops():
            inner = [self._from_body(body) for body in bodies_of(node)]
            if any(inner):
                pass_on = _out_of_branches if node.get_type_name() == "If" else _out_of_loop
                vectors.append(pass_on(node, *inner))
        return vectors

    def _from_body(self, body: Any) -> list[Any]:
        groups = self._choose(body)
        vectors = self._from_bodies(body)
        for key, tensors in groups:
            self._groups.append((key, len(tensors)))
            vectors += map(_largest, tensors)
        return vectors


def _largest(tensor: Any) -> Any:
    # With a zero among them, an empty tensor has a largest value too.
    values = _ops.concat([_ops.reshape(tensor, np.array([-1]), special_zero=False), _zeros(1)], 0)
    return _ops.reduce_max(values, np.array([0]), keep_dims=True).output(0)


def _out_of_branches(node: Any, then_vectors: list[Any], else_vectors: list[Any]) -> Any:
    """Each branch gives zeros in the other's places."""
    then_result = _add_result(node.get_then_body(), [*then_vectors, _zeros(_length(else_vectors))])
    else_result = _add_result(node.get_else_body(), [_zeros(_length(then_vectors)), *else_vectors])
    output = node.set_output(then_result, else_result)
    node.validate_and_infer_types()
    return output


def _out_of_loop(node: Any, vectors: list[Any]) -> Any:
    """Each iteration hands the largest values so far to the next."""
    body, length = node.get_function(), _length(vectors)
    so_far = _ops.parameter([length], np.float32)
    body.add_parameters([so_far])
    result = _add_result(body, [_ops.maximum(so_far, _ops.concat(vectors, 0))])
    node.set_merged_input(so_far, _zeros(length), result.output(0))
    output = node.get_iter_value(result.output(0), -1)
    node.validate_and_infer_types()
    return output


def _add_result(body: Any, vectors: list[Any]) -> Any:
    result = _ops.result(_ops.concat(vectors, 0))
    body.add_results([result])
    return result


def _length(vectors: list[Any]) -> int:
    return sum(vector.get_partial_shape()[0].get_length() for vector in vectors)


def _zeros(length: int) -> Any:
    return _ops.constant(np.zeros(length, np.float32)).output(0)
