"""Whether another runtime, or int8, gives the answers that the current config gives to the user's samples."""

import contextlib
import json
import math
import random
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from despina.backend import Array
from despina.plugins.errors import Error
from despina_predict.model import Model, Tensors
from despina_tools.client.remote import Remote
from despina_tools.client.wire import Query, widened
from despina_tools.terminal import counted, number

_MOST_SAMPLES = 2000
_FEWEST_SAMPLES = 32
_ROUNDING = 1e-4
"""With no tolerance, a value may move by this share of the largest in its output."""


class Agreement:
    """Keeps the current config's answers. `tolerance` is how far a value may move, in all but `outliers` percent."""

    def __init__(self, tolerance: float | None, outliers: float) -> None:
        self._tolerance, self._outliers = tolerance, outliers
        self._expected: list[tuple[Query, Tensors]] = []
        self._given = 0

    def record(self, remote: Remote, model: Model, queries: Sequence[Query], seconds: float) -> None:
        """As many as fit in the time. They are drawn from all over the file, which may be sorted."""
        self._given, deadline = len(queries), time.monotonic() + seconds
        for query in random.Random(0).sample(queries, min(len(queries), _MOST_SAMPLES)):
            self._expected.append((query, remote.infer(model, query)))
            if len(self._expected) >= _FEWEST_SAMPLES and time.monotonic() > deadline:
                break

    def check(self, remote: Remote, model: Model) -> str:
        """How well the model agrees, in words. Raises if that is not well enough."""
        distances, outside = [], 0
        for query, expected in self._expected:
            answer = remote.infer(model, query)
            found = [(distance(it, answer.get(name)), self._allowed(it)) for name, it in expected.items()]
            distances += [each for each, _ in found]
            outside += any(each > allowed for each, allowed in found)
        count, largest = len(self._expected), max(filter(math.isfinite, distances), default=0)
        samples = counted(count, "sample") if count == self._given else f"{count:,} of the {self._given:,} samples"
        words = f"on {samples}, values moved by at most {largest:.2g}"
        if math.inf in distances:
            words += ", and some labels, texts or shapes changed"
        if outside:
            limit = "rounding" if self._tolerance is None else f"the tolerance of {self._tolerance:g}"
            words += f"; {outside:,} ({number(100 * outside / count)}%) went beyond {limit}"
        if 100 * outside > self._outliers * count:
            raise Error(f"its answers differ: {words}")
        return words

    def _allowed(self, expected: Array) -> float:
        if self._tolerance is not None:
            return self._tolerance
        values = widened(expected)
        if values.dtype.kind != "f":
            return _ROUNDING  # For the scores in JSON text.
        return _ROUNDING * float(np.abs(values).max(initial=0, where=np.isfinite(values)))


def distance(a: Array, b: Array | None) -> float:
    """The most that a floating-point value has moved. It is infinite if anything else differs."""
    if b is None or (a.dtype, a.shape) != (b.dtype, b.shape):
        return math.inf
    if a.dtype.hasobject:
        return max(map(_text_distance, a.flat, b.flat), default=0)
    a, b = np.atleast_1d(widened(a), widened(b))
    if a.dtype.kind != "f":
        return 0 if np.array_equal(a, b) else math.inf
    differing = (a != b) & ~(np.isnan(a) & np.isnan(b))
    moves = np.abs(a[differing].astype(np.float64) - b[differing])
    return float(np.nan_to_num(moves, nan=math.inf, posinf=math.inf).max(initial=0))


def _text_distance(a: bytes, b: bytes) -> float:
    """Entities and other structured answers are JSON, with scores in it."""
    if a == b:
        return 0
    with contextlib.suppress(ValueError, RecursionError):
        if a[:1] in (b"[", b"{"):
            return _json_distance(json.loads(a), json.loads(b))
    return math.inf


def _json_distance(a: Any, b: Any) -> float:
    if isinstance(a, float) and isinstance(b, float):
        return distance(np.array(a), np.array(b))
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        return max((_json_distance(a[key], b[key]) for key in a), default=0)
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        return max(map(_json_distance, a, b), default=0)
    return 0 if a == b else math.inf
