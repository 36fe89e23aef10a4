"""Checks a request against a model's config. Nothing is remembered, so shapes that vary cost no more than one."""

import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

from despina.base.datatypes import BY_CONFIG_NAME, NAME_OF
from despina.base.errors import InvalidArgument, quote, suggest
from despina.base.records import Request
from despina.base.shapes import Shape, client_shape, convert, fits, model_shape
from despina.base.tensors import on_host, show_shape
from despina.protocol.plan import refusal


class _InputRule:
    """What the config says of one input, in the form that is quickest to check."""

    __slots__ = ("batched", "dtype", "fixed_sizes", "is_special", "name", "optional", "pick_fixed", "rank")

    def __init__(self, entry: Mapping[str, Any], *, batched: bool) -> None:
        pattern = client_shape(entry, batched)
        self.name: str = entry["name"]
        self.dtype = BY_CONFIG_NAME[entry["data_type"]].dtype
        self.optional = bool(entry.get("optional"))
        self.batched = batched
        self.rank = len(pattern)
        fixed = [axis for axis, size in enumerate(pattern) if size != -1]
        self.pick_fixed: Callable[[Shape], object] = operator.itemgetter(*fixed) if fixed else len
        self.fixed_sizes = self.pick_fixed(pattern)
        self.is_special = "reshape" in entry or entry.get("allow_ragged_batch") or entry.get("is_shape_tensor")
        """Whether more than its shape decides which requests can share a batch, or the model sees another shape."""


class RequestValidator:
    """Checks each request to one version against its config. `ModelVersion.submit` calls it."""

    def __init__(self, config: Mapping[str, Any], fp64_inputs: Collection[str] = ()) -> None:
        """`fp64_inputs` take FP64 as well as the config's FP32."""
        self._fp64_inputs = fp64_inputs
        self._model = config["name"]
        self._max_rows = config["max_batch_size"]
        self._inputs = {entry["name"]: entry for entry in config["input"]}
        self._outputs = tuple(dict.fromkeys(entry["name"] for entry in config["output"]))
        self._rules = [_InputRule(entry, batched=self._batched(name)) for name, entry in self._inputs.items()]

    def check(self, request: Request) -> None:
        """Raise, or complete the request with its rows, its batching key, its reshaped inputs and its outputs."""
        inputs = request.inputs
        rows = found = 0
        key: list[object] = []
        special = wide = False
        for rule in self._rules:
            tensor = inputs.get(rule.name)
            if tensor is None:
                if not rule.optional:
                    raise self._explain(request)
                key.append(None)
                continue
            found += 1
            shape = tensor.shape
            if tensor.dtype != rule.dtype:
                if not self._takes_fp64(rule.name, tensor):
                    raise self._explain(request)
                wide = True
            if len(shape) != rule.rank or rule.pick_fixed(shape) != rule.fixed_sizes:
                raise self._explain(request)
            if rule.batched:
                if shape[0] != rows:
                    if rows:
                        raise self._explain(request)
                    rows = shape[0]
                if not 0 < rows <= self._max_rows:
                    raise self._explain(request)
                shape = shape[1:]
            key.append(shape)
            if rule.is_special:
                special = True
        if found != len(inputs):
            raise self._explain(request)
        if special:
            self._adjust(request, key)
        if wide:
            key.append(tuple(name for name in self._inputs if name in inputs and self._takes_fp64(name, inputs[name])))
        request.rows = rows or 1
        request.key = tuple(key)
        if not request.outputs:
            request.outputs = self._outputs
        elif request.outputs != self._outputs:
            request.outputs = self._wanted(request.outputs)

    def _takes_fp64(self, name: str, tensor: Any) -> bool:
        return name in self._fp64_inputs and NAME_OF[tensor.dtype] == "FP64"

    def _adjust(self, request: Request, key: list[object]) -> None:
        """Reshape the special inputs, and replace their parts of the key."""
        inputs = dict(request.inputs)
        for index, rule in enumerate(self._rules):
            if not rule.is_special or rule.name not in inputs:
                continue
            name, entry = rule.name, self._inputs[rule.name]
            shape = inputs[name].shape
            if "reshape" in entry:
                shape = convert(shape, client_shape(entry, rule.batched), model_shape(entry, rule.batched))
                inputs[name] = inputs[name].reshape(shape)
            if entry.get("allow_ragged_batch"):
                key[index] = "ragged"
            if entry.get("is_shape_tensor"):
                key[index] = (shape, on_host(inputs[name]).tobytes())
        request.inputs = inputs

    def as_sent(self, request: Request) -> dict[str, Any]:
        """The inputs of a checked request, in the shapes that its caller sent."""
        inputs = dict(request.inputs)
        for rule in self._rules:
            entry = self._inputs[rule.name]
            if "reshape" in entry and rule.name in inputs:
                patterns = model_shape(entry, rule.batched), client_shape(entry, rule.batched)
                inputs[rule.name] = inputs[rule.name].reshape(convert(inputs[rule.name].shape, *patterns))
        return inputs

    def _wanted(self, names: tuple[str, ...]) -> tuple[str, ...]:
        wanted = tuple(dict.fromkeys(names))
        for name in wanted:
            if name not in self._outputs:
                hint = suggest(name, self._outputs) or f"; it has {', '.join(self._outputs)}"
                raise InvalidArgument(f"unexpected inference output {quote(name)} for model '{self._model}'{hint}")
        return wanted

    def _explain(self, request: Request) -> InvalidArgument:
        """The first fault of a request that has one, in the order in which Triton looks for them."""
        inputs = request.inputs
        if (error := self._wrong_names(request)) is not None:
            return error
        for name, tensor in inputs.items():
            if fault := self._fault(name, tensor):
                return refusal(request, fault)
        rows = {name: tensor.shape[0] for name, tensor in inputs.items() if self._batched(name)}
        sizes = ", ".join(f"'{name}' has {size}" for name, size in rows.items())
        first = next(iter(rows))
        return refusal(request, f"input '{first}' batch size does not match other inputs for '{self._model}': {sizes}")

    def _batched(self, name: str) -> bool:
        return self._max_rows > 0 and not self._inputs[name].get("is_shape_tensor")

    def _wrong_names(self, request: Request) -> InvalidArgument | None:
        """As on Triton, a wrong number of inputs is reported before a wrong name."""
        inputs, total = request.inputs, len(self._inputs)
        required = [name for name, entry in self._inputs.items() if not entry.get("optional")]
        if unknown := [name for name in inputs if name not in self._inputs]:
            hint = suggest(unknown[0], self._inputs) or f"; it takes {', '.join(self._inputs) or 'none'}"
            cause = f"unexpected inference input {quote(unknown[0])} for model '{self._model}'{hint}"
            if len(required) <= len(inputs) <= total:
                return InvalidArgument(cause)
        elif missing := [name for name in required if name not in inputs]:
            cause = f"input(s) {list(inputs)}, but missing required input(s) {missing}"
        else:
            return None
        expected = (
            f"{total} inputs" if len(required) == total else f"number of inputs between {len(required)} and {total}"
        )
        return refusal(
            request, f"expected {expected} but got {len(inputs)} inputs for model '{self._model}'. Got {cause}"
        )

    def _fault(self, name: str, tensor: Any) -> str:
        entry, model, shape = self._inputs[name], self._model, tensor.shape
        wanted = BY_CONFIG_NAME[entry["data_type"]]
        if tensor.dtype != wanted.dtype and not self._takes_fp64(name, tensor):
            given = NAME_OF[tensor.dtype]
            return f"inference input '{name}' data-type is '{given}', but model '{model}' expects '{wanted.name}'"
        batched = self._batched(name)
        pattern = client_shape(entry, batched)
        if not fits(shape, pattern):
            return (
                f"unexpected shape for input '{name}' for model '{model}'. "
                f"Expected {show_shape(pattern)}, got {show_shape(shape)}{_shape_hint(shape, pattern, batched)}"
            )
        if batched and shape[0] > self._max_rows:
            return (
                f"inference request batch-size must be <= {self._max_rows} for '{model}'; "
                f"input '{name}' has {shape[0]} rows"
            )
        if batched and shape[0] == 0:
            return f"inference request batch-size must be at least 1 for '{model}'; input '{name}' has no rows"
        return ""


def _shape_hint(shape: Shape, pattern: Shape, batched: bool) -> str:
    if batched and fits(shape, pattern[1:]):
        return "; is the batch dimension missing?"
    if shape[:1] == (1,) and fits(shape[1:], pattern):
        return "; is there a batch dimension too many?"
    dims = pattern[1:] if batched else pattern
    if len(dims) > 1 and sorted(shape[-len(dims) :]) == sorted(dims):
        missing = ", and is the batch dimension missing" if len(shape) < len(pattern) else ""
        return f"; are the axes in another order{missing}?"
    return ""
