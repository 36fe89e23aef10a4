"""Pads the inputs of a batch to one length, and trims each request's outputs back to its own."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from despina.plugins.errors import ConfigError, Error, quote, suggest
from despina.plugins.gateway import Request, Response
from despina.plugins.scheduling import BatchPolicy
from despina.plugins.tensors import (
    BFLOAT16,
    BY_CONFIG_NAME,
    Array,
    Shape,
    bytes_array,
    client_shape,
    model_shape,
    on_host,
    show_shape,
    to_bfloat16,
)

PAD = "despina.pad"
TRIM = "despina.trim"


@dataclass(frozen=True)
class Padding(BatchPolicy):
    """Lets requests of different lengths share a batch of one `DynamicBatcher`, which calls it.

    Each padded or trimmed tensor has one variable dimension, its length.
    """

    values: dict[str, Array]
    """What each padded input is filled with."""
    input_axes: dict[str, int]
    key_positions: dict[str, int]
    """Which item of a request's batching key stands for each padded input."""
    trimmed: dict[str, tuple[int, str]]
    """For an output, its variable axis and the input whose length it follows."""
    _lengths: dict[Request, dict[str, tuple[int, int]]] = field(default_factory=dict)
    """For each running request, the length of each padded input: as it was sent, and as the model sees it."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Padding | None":
        pads, trims = _pairs(config, PAD, "input"), _pairs(config, TRIM, "output")
        if not pads and not trims:
            return None
        if not pads or "dynamic_batching" not in config or config["max_batch_size"] < 1:
            message = f"padded batching needs '{PAD}', dynamic_batching and a max_batch_size above 0"
            raise ConfigError(message, f"parameters[{PAD if pads else TRIM}]")
        trimmed = {}
        for name, (entry, source) in trims.items():
            if not source:
                continue
            if source not in pads:
                message = f"'{TRIM}' trims '{name}' to the length of '{source}', which '{PAD}' does not pad"
                raise ConfigError(message + suggest(source, pads), f"parameters[{TRIM}]")
            trimmed[name] = (_axis(entry, client_shape(entry, False), TRIM), source)
        for entry in config["output"]:
            if entry["name"] not in trims and -1 in entry["dims"]:
                name = entry["name"]
                raise ConfigError(
                    f"output '{name}' has a variable dimension, so padding could show in it; in '{TRIM}', write "
                    f"'{name}={next(iter(pads))}' to cut it to that input's length, or '{name}=' to leave it whole",
                    f"parameters[{PAD}]",
                )
        inputs = list(dict.fromkeys(entry["name"] for entry in config["input"]))
        return cls(
            {name: _value(entry, text) for name, (entry, text) in pads.items()},
            {name: _axis(entry, model_shape(entry, False), PAD) for name, (entry, _) in pads.items()},
            {name: inputs.index(name) for name in pads},
            trimmed,
        )

    def admit(self, request: Request, now: int) -> None:
        """Take the lengths out of the request's batching key, so that it can join requests of other lengths."""
        assert isinstance(request.key, tuple)
        key, lengths = list(request.key), []
        for name, axis in self.input_axes.items():
            shape = request.inputs[name].shape
            lengths.append(shape[axis])
            # An empty input is not padded: alone, the model might refuse it.
            key[self.key_positions[name]] = (shape[1:axis], shape[axis] > 0, shape[axis + 1 :])
        # Inputs whose lengths disagree must fail as they would alone, so padding may not even them out.
        request.key = (*key, *map(lengths.index, lengths))
        request.length = max(lengths)

    def batch_started(self, instance: int, batch: list[Request], now: int) -> None:
        """Bring each input to its greatest length in the batch, so that every kind of model sees equal shapes."""
        for name, axis in self.input_axes.items():
            longest = max(request.inputs[name].shape[axis] for request in batch)
            for request in batch:
                shape = request.inputs[name].shape
                self._lengths.setdefault(request, {})[name] = (shape[axis], longest)
                if shape[axis] < longest:
                    value = self.values[name]
                    padded = np.full((*shape[:axis], longest, *shape[axis + 1 :]), value, value.dtype)
                    padded[_up_to(axis, shape[axis])] = on_host(request.inputs[name])
                    request.inputs = {**request.inputs, name: padded}

    def responded(self, request: Request, response: Response) -> None:
        lengths = self._lengths.pop(request, None) if response.final else self._lengths.get(request)
        for name, (axis, source) in self.trimmed.items():
            if lengths is None or (tensor := response.outputs.get(name)) is None:
                continue
            own, longest = lengths[source]
            # Checked for a lone request too, so that a wrong config does not wait for load to show.
            if tensor.shape[axis : axis + 1] != (longest,):
                response.outputs = {}
                response.error = Error(
                    f"'{TRIM}' cuts output '{name}' to the length of '{source}', but model '{request.model}' "
                    f"gave shape {show_shape(tensor.shape)} for a length of {longest}"
                )
            elif own < longest:
                response.outputs[name] = on_host(tensor)[_up_to(axis, own)]


def _up_to(axis: int, length: int) -> tuple[slice, ...]:
    return (slice(None),) * axis + (slice(length),)


def _pairs(config: Mapping[str, Any], key: str, side: str) -> dict[str, tuple[Mapping[str, Any], str]]:
    """Read `name=value, ...`, where each name is a tensor of the config."""
    entries = {entry["name"]: entry for entry in config[side]}
    text = config.get("parameters", {}).get(key, {}).get("string_value", "")
    pairs = {}
    for item in filter(str.strip, text.split(",")):
        name, equals, value = (part.strip() for part in item.partition("="))
        if not equals:
            raise ConfigError(f"'{key}' holds {quote(item.strip())} but takes name=value pairs", f"parameters[{key}]")
        if name not in entries:
            raise ConfigError(f"'{key}' names no {side} {quote(name)}{suggest(name, entries)}", f"parameters[{key}]")
        pairs[name] = (entries[name], value)
    return pairs


def _axis(entry: Mapping[str, Any], dims: Shape, key: str) -> int:
    """Where its variable dimension is, counting the batch dimension."""
    if entry.get("is_shape_tensor"):
        raise ConfigError(f"'{key}' cannot take '{entry['name']}', which is a shape tensor", f"parameters[{key}]")
    if dims.count(-1) != 1 or entry.get("allow_ragged_batch") or entry.get("optional"):
        message = (
            f"'{key}' needs '{entry['name']}' to have exactly one variable dimension and be neither ragged nor optional"
        )
        raise ConfigError(message, f"parameters[{key}]")
    return dims.index(-1) + 1


def _value(entry: Mapping[str, Any], text: str) -> Array:
    dtype = BY_CONFIG_NAME[entry["data_type"]].dtype
    try:
        if dtype.hasobject:
            return bytes_array([text.encode()], ())
        if dtype == BFLOAT16:
            return to_bfloat16(float(text))
        if dtype.kind == "f":
            with np.errstate(over="raise"):
                return np.array(float(text)).astype(dtype)
        if dtype.kind == "b":
            return np.array({"0": False, "false": False, "1": True, "true": True}[text.lower()])
        if np.iinfo(dtype).min <= int(text) <= np.iinfo(dtype).max:
            return np.array(int(text), dtype)
    except (FloatingPointError, KeyError, ValueError):
        pass
    message = f"'{PAD}' pads '{entry['name']}' with {quote(text)}, which is no {entry['data_type']} value"
    raise ConfigError(message, f"parameters[{PAD}]")
