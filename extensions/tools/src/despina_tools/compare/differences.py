"""How two answers, or two configs, differ."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from despina.backend import Array
from despina.plugins.config import normalise
from despina.plugins.errors import Error, quote
from despina.plugins.tensors import NAME_OF, show_shape
from despina_predict.model import Tensors
from despina_tools.client.wire import widened

_TENSOR_CONTRACT = ("name", "data_type", "dims", "optional")


@dataclass
class OutputDifference:
    """One output, over every request."""

    values: int = 0
    differing: int = 0
    largest: float = 0
    """Among finite numbers."""
    example: str = ""


class Outputs:
    """Floating-point values agree within `atol + rtol * |A|`. All others must be equal."""

    def __init__(self, rtol: float, atol: float) -> None:
        self._rtol, self._atol = rtol, atol
        self.by_name: dict[str, OutputDifference] = {}

    @property
    def agree(self) -> bool:
        return not any(each.example for each in self.by_name.values())

    def add(self, where: str, a: Sequence[Tensors], b: Sequence[Tensors]) -> None:
        """Each side's responses to one request."""
        if len(a) != len(b):
            found = self.by_name.setdefault("(responses)", OutputDifference())
            found.example = found.example or f"{where}: A sends {len(a)} responses and B {len(b)}"
        for first, second in zip(a, b, strict=False):
            for name in {**first, **second}:
                found = self.by_name.setdefault(name, OutputDifference())
                if example := self._compare(found, first.get(name), second.get(name)):
                    found.example = found.example or f"{where}: {example}"

    def _compare(self, found: OutputDifference, a: Array | None, b: Array | None) -> str:
        if a is None or b is None:
            return f"only {'B' if a is None else 'A'} returns it"
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return f"A gives {NAME_OF[a.dtype]} {show_shape(a.shape)} and B {NAME_OF[b.dtype]} {show_shape(b.shape)}"
        a, b = np.atleast_1d(widened(a), widened(b))
        wrong = a != b
        if a.dtype.kind in "fiu":
            x, y = a.astype(np.float64), b.astype(np.float64)
            with np.errstate(all="ignore"):
                distance = np.abs(x - y)
                if a.dtype.kind == "f":
                    wrong = ~np.isclose(y, x, self._rtol, self._atol, equal_nan=True)
            found.largest = max(found.largest, float(distance.max(initial=0, where=np.isfinite(distance))))
        found.values += a.size
        found.differing += int(wrong.sum())
        if not wrong.any():
            return ""
        at = np.unravel_index(wrong.argmax(), wrong.shape)
        shown = [quote(side[at]) if side.dtype.hasobject else str(side[at]) for side in (a, b)]
        return f"at {show_shape([int(index) for index in at])} A gives {shown[0]} and B {shown[1]}"


class ConfigDifference(NamedTuple):
    field: str
    a: Any
    b: Any
    breaking: bool
    """Whether a request that A accepts could be refused by B, or be answered in another form."""


def config_differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[ConfigDifference]:
    first, second = dict(_leaves(_usual(a), ())), dict(_leaves(_usual(b), ()))
    differences: list[ConfigDifference] = []
    lone: list[tuple[str, ...]] = []
    for path in {**first, **second}:
        x, y = first.get(path), second.get(path)
        # A field that only one release of the schema has is unset on the other side.
        if x != y and (x or y) and not any(path[: len(block)] == block for block in lone):
            if x is None or y is None:
                lone.append(path)
            differences.append(ConfigDifference(".".join(path).replace(".[", "["), x, y, _breaks(path, x, y)))
    return differences


def _usual(config: Mapping[str, Any]) -> Mapping[str, Any]:
    with contextlib.suppress(Error):
        config = normalise(config)
    # Leaving these blocks out says the same.
    if (sequence := config.get("sequence_batching")) is not None and "oldest" not in sequence:
        default = {"max_queue_delay_microseconds": 0, "minimum_slot_utilization": 0}
        config = {**config, "sequence_batching": {"direct": default, **sequence}}
    return {"model_transaction_policy": {"decoupled": False}, **config}


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """A block yields "set" before its fields, since an empty one can mean something."""
    if isinstance(value, Mapping):
        yield path, "set"
        for key, inner in value.items():
            yield from _leaves(inner, (*path, key))
    elif isinstance(value, list) and value and isinstance(value[0], Mapping):
        by_name = path in (("input",), ("output",))
        for index, item in enumerate(value):
            yield from _leaves(item, (*path, f"[{item['name'] if by_name else index}]"))
    else:
        yield path, value


def _breaks(path: tuple[str, ...], a: Any, b: Any) -> bool:
    if path[0] in ("input", "output"):
        return len(path) == 2 or (path[2] in _TENSOR_CONTRACT and not (path[2] == "optional" and b))
    if path == ("max_batch_size",):
        return not 0 < (a or 0) <= (b or 0)
    return path in (("sequence_batching",), ("model_transaction_policy", "decoupled"))
