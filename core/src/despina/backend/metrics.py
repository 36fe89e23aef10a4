"""A model's own metrics. The values live in the engine, so instances in several processes share each series."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Literal

from despina.base.control import CloseMetric, DeclareMetric, OpenMetric, ReadMetric, UpdateMetric
from despina.base.errors import InvalidArgument
from despina.base.gateway import Gateway, ask

Kind = Literal["counter", "gauge", "histogram"]


class Metric:
    """A handle on one series, which is exported until its last handle is closed or its last instance ends."""

    def __init__(self, gateway: Gateway, handle: int, kind: Kind) -> None:
        self._gateway = gateway
        self._handle = handle
        self._kind = kind

    def add(self, amount: float = 1) -> None:
        if self._kind == "counter" and not amount >= 0:
            raise InvalidArgument(f"a counter cannot be increased by {amount}")
        self._update("add", amount, ("counter", "gauge"))

    def set(self, value: float) -> None:
        self._update("set", value, ("gauge",))

    def observe(self, value: float) -> None:
        self._update("observe", value, ("histogram",))

    def value(self) -> float:
        self._allow("value", ("counter", "gauge"))
        return ask(self._gateway, ReadMetric(self._handle))

    def close(self) -> None:
        """Safe to call twice, and from a finalizer."""
        self._gateway.notify(CloseMetric(self._handle))

    def _update(self, action: str, value: float, kinds: tuple[Kind, ...]) -> None:
        self._allow(action, kinds)
        self._gateway.notify(UpdateMetric(self._handle, action, float(value)))

    def _allow(self, action: str, kinds: tuple[Kind, ...]) -> None:
        if self._kind not in kinds:
            raise InvalidArgument(f"a {self._kind} does not support '{action}'")


class Metrics:
    """An instance's `context.metrics`. It opens series, which the engine holds and the metrics port shows."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._handles = itertools.count()

    def declare(self, kind: Kind, name: str, description: str = "") -> None:
        """Reserve a name for this kind of metric until the instance ends. Opening a series needs no such call."""
        ask(self._gateway, DeclareMetric(kind, name, description))

    def series(
        self,
        kind: Kind,
        name: str,
        description: str = "",
        *,
        labels: Mapping[str, str] | None = None,
        buckets: Sequence[float] = (),
    ) -> Metric:
        """Open the series with this name and these labels. A histogram needs ascending `buckets`."""
        handle = next(self._handles)
        texts = {str(key): str(value) for key, value in (labels or {}).items()}
        edges = [float(edge) for edge in buckets]
        ask(self._gateway, OpenMetric(handle, kind, name, str(description or ""), texts, edges))
        return Metric(self._gateway, handle, kind)
