"""The program's own metrics. They belong to the process, so this module is a plugin of every server in it."""

import re
import threading
import weakref
from collections.abc import Mapping

from despina.plugins import hookimpl
from despina.plugins.engine import Sample
from despina_embed.enums import MetricKind
from tritonserver._errors import InvalidArgumentError, UnsupportedError

_NAME = re.compile(r"[a-zA-Z_:][a-zA-Z0-9_:]*")
_LABEL = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*")
_SERVERS_OWN = ("nv_inference_", "nv_cache_", "nv_cpu_", "nv_gpu_", "nv_energy_", "nv_pinned_", "despina_")


class MetricFamily:
    """A name for metrics that differ in their labels. It stays taken while the family lives."""

    def __init__(self, kind: MetricKind, name: str, description: str) -> None:
        if not _NAME.fullmatch(name):
            raise InvalidArgumentError(f"metric name {name!r} may hold only letters, digits, '_' and ':'")
        if name.startswith(_SERVERS_OWN):
            raise InvalidArgumentError(f"metric name '{name}' starts like the server's own; choose another prefix")
        self._kind, self._name, self._description = MetricKind(kind), name, description
        with _lock:
            self._first = None if (first := _families.setdefault(name, self)) is self else first
            """A later family of the same name keeps the first alive, and with it the name."""
        if first._kind != self._kind:
            raise InvalidArgumentError(f"metric '{name}' already exists as a {first._kind.name.lower()}")


class _Series:
    def __init__(self, family: MetricFamily, labels: dict[str, str]) -> None:
        self.family = family
        self.labels = labels
        self.value = 0.0


_lock = threading.Lock()
_families: weakref.WeakValueDictionary[str, MetricFamily] = weakref.WeakValueDictionary()
_series: weakref.WeakValueDictionary[object, _Series] = weakref.WeakValueDictionary()


class Metric:
    """One series, which is exported while it lives. Metrics with the same name and labels share their value."""

    def __init__(self, family: MetricFamily, labels: Mapping[str, str] | None = None) -> None:
        texts = dict(sorted((str(key), str(value)) for key, value in (labels or {}).items()))
        for label in texts:
            if not _LABEL.fullmatch(label):
                raise InvalidArgumentError(f"{label!r} is not a valid label name for metric '{family._name}'")
        with _lock:
            self._series = _series.setdefault((family._name, *texts.items()), _Series(family, texts))

    @property
    def kind(self) -> MetricKind:
        return self._series.family._kind

    @property
    def value(self) -> float:
        return self._series.value

    def increment(self, value: float) -> None:
        if self.kind is MetricKind.COUNTER and not value >= 0:
            raise InvalidArgumentError(f"a counter cannot be increased by {value}")
        with _lock:
            self._series.value += float(value)

    def set_value(self, value: float) -> None:
        if self.kind is not MetricKind.GAUGE:
            raise UnsupportedError("a counter cannot be set; use increment, or a gauge")
        with _lock:
            self._series.value = float(value)


@hookimpl
def despina_metrics() -> list[Sample]:
    with _lock:
        return [
            Sample(each.family._name, each.family._kind.name.lower(), each.family._description, each.value, each.labels)
            for each in _series.values()
        ]
