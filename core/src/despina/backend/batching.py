"""Joins requests into one set of tensors, and checks and splits the results."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from despina.base.cuda.tensor import join
from despina.base.datatypes import BY_CONFIG_NAME, NAME_OF, Array
from despina.base.errors import Error
from despina.base.records import Request, Response
from despina.base.shapes import Shape, fits, model_shape
from despina.base.tensors import DeviceTensor, Tensor, as_tensor, on_host, show_shape


class BatchLayout:
    """How one config's requests are joined and its outputs split. `TensorModel` calls it around each `run`."""

    def __init__(self, config: Mapping[str, Any], unenforced_shapes: Mapping[str, Sequence[int]] | None = None) -> None:
        self._batched = config["max_batch_size"] > 0
        self._ragged = {entry["name"] for entry in config["input"] if entry.get("allow_ragged_batch")}
        self._shape_tensors = {entry["name"] for entry in config["input"] if entry.get("is_shape_tensor")}
        self._batch_inputs = config.get("batch_input", [])
        self._scattered = {
            name: rule["source_input"][0] for rule in config.get("batch_output", ()) for name in rule["target_name"]
        }
        states = config.get("sequence_batching", {}).get("state", ())
        declared = [(state["output_name"], state) for state in states] + [(o["name"], o) for o in config["output"]]
        self._outputs = {
            name: (BY_CONFIG_NAME[entry["data_type"]].dtype, model_shape(entry, self._batched))
            for name, entry in declared
        }
        # Where the config only repeats a shape that the runtime does not hold to, any shape with the right rows passes.
        first = 1 if self._batched else 0
        self._any_shape = {
            name
            for name, shape in (unenforced_shapes or {}).items()
            if name in self._outputs and self._outputs[name][1][first:] == tuple(shape[first:])
        }
        self.states_on_device: frozenset[str] = frozenset()
        """The outputs that come back as inputs, and so stay on the device whoever the caller is."""

    def join(self, requests: Sequence[Request]) -> tuple[dict[str, Any], Sequence[str]]:
        """The batch's inputs, and every output that one of its requests wants."""
        first = requests[0]
        wanted = first.outputs
        if len(requests) == 1 and not self._ragged:
            inputs = dict(first.inputs)
        else:
            inputs = {name: self._join(name, [request.inputs[name] for request in requests]) for name in first.inputs}
            if len(choices := {request.outputs for request in requests}) > 1:
                wanted = tuple(name for name in self._outputs if any(name in choice for choice in choices))
        for rule in self._batch_inputs:
            inputs.update(dict.fromkeys(rule["target_name"], _batch_input(rule, requests)))
        return inputs, wanted

    def group(self, requests: Sequence[Request]) -> tuple[dict[str, list[Any]], Sequence[str]]:
        """Like `join`, but each input is left as the list of its parts, for a `GpuPipeline` to gather."""
        parts = {name: [request.inputs[name] for request in requests] for name in requests[0].inputs}
        for name in self._ragged.intersection(parts):
            parts[name] = [tensor.reshape((-1,)) for tensor in parts[name]]
        for name in self._shape_tensors.intersection(parts):
            del parts[name][1:]
        for rule in self._batch_inputs:
            parts.update(dict.fromkeys(rule["target_name"], [_batch_input(rule, requests)]))  # noqa: RUF024
        if len(choices := {request.outputs for request in requests}) == 1:
            return parts, requests[0].outputs
        return parts, tuple(name for name in self._outputs if any(name in choice for choice in choices))

    def _join(self, name: str, tensors: list[Any]) -> Tensor:
        if name in self._ragged:
            return np.concatenate([on_host(tensor).reshape(-1) for tensor in tensors])
        if name in self._shape_tensors:
            return on_host(tensors[0])  # Equal throughout the batch, and without a batch dimension.
        if (kinds := set(map(type, tensors))) != {np.ndarray}:
            if len(kinds) == 1 and isinstance(tensors[0], DeviceTensor):
                return tensors[0].concatenate(tensors[1:])
            # Such as a new sequence's first state beside the states of others.
            return join(tensors)
        return np.concatenate(tensors)

    def split(self, requests: Sequence[Request], results: Mapping[str, Any], wanted: Sequence[str]) -> list[Response]:
        if len(requests) == 1 and not self._scattered:
            outputs = {}
            for name in wanted:
                outputs[name] = self._checked(name, results, requests[0].rows, requests)
            return [Response(outputs)]
        responses = [Response({}) for _ in requests]
        rows = sum([request.rows for request in requests])
        for name in wanted:
            parts = self._parts(name, self._checked(name, results, rows, requests), requests)
            for response, part in zip(responses, parts, strict=True):
                response.outputs[name] = part
        for request, response in zip(requests, responses, strict=True):
            if request.outputs != wanted:
                response.outputs = {name: response.outputs[name] for name in request.outputs}
        return responses

    def preview(self, requests: Sequence[Request], results: Mapping[str, Any]) -> dict[Request, Response]:
        """`split` for the requests that have a `preview_key`. It reads no values, and gives nothing if it must."""
        if self._scattered:
            return {}
        rows = sum([request.rows for request in requests])
        try:
            whole = {name: self._checked(name, results, rows, requests) for name in results}
        except Error:
            return {}  # `split` reports it.
        previews, start = {}, 0
        for request in requests:
            if request.preview_key and whole.keys() >= set(request.outputs):
                own = slice(start, start + request.rows)
                outputs = {name: whole[name][own] if self._batched else whole[name] for name in request.outputs}
                previews[request] = Response(outputs)
            start += request.rows
        return previews

    def _parts(self, name: str, tensor: Tensor, requests: Sequence[Request]) -> Sequence[Tensor]:
        if name in self._scattered:
            return _scatter(name, on_host(tensor), self._scattered[name], requests, self._outputs[name][1])
        parts = []
        start = 0
        for request in requests:
            parts.append(tensor[start : (start := start + request.rows)])
        if type(tensor) is np.ndarray:
            return parts
        if name in self.states_on_device:
            # As a view, an idle sequence's state would keep its whole batch alive.
            return [part.concatenate(()) if isinstance(part, DeviceTensor) else part for part in parts]
        return [part if each.keep_on_device else on_host(part) for each, part in zip(requests, parts, strict=True)]

    def _checked(self, name: str, results: Mapping[str, Any], rows: int, requests: Sequence[Request]) -> Tensor:
        if name not in results:
            raise Error(f"it returned no output '{name}'")
        tensor: Tensor = results[name]
        dtype, pattern = self._outputs[name]
        usual = type(tensor) is np.ndarray and tensor.dtype == dtype and not dtype.hasobject
        if not usual and (tensor := as_tensor(tensor)).dtype != dtype:
            raise Error(f"output '{name}' is {NAME_OF[tensor.dtype]} but the config says {NAME_OF[dtype]}")
        if name not in self._scattered:
            if self._batched:
                pattern = (rows, *pattern[1:])
            if tensor.shape != pattern and not fits(tensor.shape, pattern):
                self._check_misfit(name, tensor.shape, pattern)
        if type(tensor) is np.ndarray or name in self.states_on_device or any(each.keep_on_device for each in requests):
            return tensor
        # One copy for the batch, here, rather than one for each request on the event loop.
        return on_host(tensor)

    def _check_misfit(self, name: str, shape: Shape, pattern: Shape) -> None:
        if name not in self._any_shape or (self._batched and shape[:1] != pattern[:1]):
            raise Error(f"output '{name}' has shape {show_shape(shape)} but the config says {show_shape(pattern)}")


def _batch_input(rule: Mapping[str, Any], requests: Sequence[Request]) -> Array:
    """The tensor for one `batch_input` of a config, by which a model tells the requests of a ragged batch apart."""
    dtype = BY_CONFIG_NAME[rule["data_type"]].dtype
    shapes = [request.inputs[rule["source_input"][0]].shape for request in requests]
    counts = [math.prod(shape) for shape in shapes]
    kind = rule["kind"]
    if kind == "BATCH_ELEMENT_COUNT":
        return np.array(counts, dtype)
    if kind == "BATCH_ACCUMULATED_ELEMENT_COUNT":
        return np.cumsum(counts).astype(dtype)
    if kind == "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO":
        return np.cumsum([0, *counts]).astype(dtype)
    if kind == "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE":
        return np.zeros(max(counts), dtype)
    items = np.array([shape[1:] for shape in shapes for _ in range(shape[0])], dtype)
    return items.reshape(-1) if kind == "BATCH_ITEM_SHAPE_FLATTEN" else items


def _scatter(name: str, output: Array, source: str, requests: Sequence[Request], pattern: Shape) -> list[Array]:
    """Split `output` among the requests. Each variable dimension of `pattern` takes its size from input `source`."""
    shapes = [request.inputs[source].shape for request in requests]
    if any(size < 0 for size in pattern[len(shapes[0]) :]):
        raise Error(f"output '{name}' has a variable dimension where input '{source}', which splits it, has none")
    shapes = [tuple(shape[axis] if size < 0 else size for axis, size in enumerate(pattern)) for shape in shapes]
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    if output.size != ends[-1]:
        raise Error(
            f"output '{name}' has {output.size} elements, but splitting it by input '{source}' needs {ends[-1]}"
        )
    return [part.reshape(shape) for part, shape in zip(np.split(output.reshape(-1), ends[:-1]), shapes, strict=True)]
