"""The metrics that models and plugins define themselves."""

import bisect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from despina.base.control import CloseMetric, DeclareMetric, OpenMetric, ReadMetric, UpdateMetric
from despina.base.errors import InvalidArgument, quote

Labels = tuple[tuple[str, str], ...]

_NAME = re.compile(r"[a-zA-Z_:][a-zA-Z0-9_:]*")
_LABEL = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*")
_OURS = (
    "nv_inference_",
    "nv_cache_",
    "nv_cpu_",
    "nv_gpu_",
    "nv_energy_",
    "nv_pinned_",
    "nv_model_load_duration_",
    "despina_",
)


class Sample(NamedTuple):
    """The present value of one of a plugin's series."""

    name: str
    kind: str
    """`counter` or `gauge`."""
    help: str
    value: float
    labels: Mapping[str, str] = {}


@dataclass
class Series:
    buckets: Sequence[float]
    counts: list[int]
    """Observations in each bucket, and above the last."""
    value: float = 0.0
    """For a histogram, the sum."""
    handles: int = 0


@dataclass
class Family:
    kind: str
    description: str
    series: dict[Labels, Series] = field(default_factory=dict)
    declarations: int = 0
    """How many instances have reserved the name. It stays taken while one has, even with no series."""


class InstanceMetrics:
    """One instance's open series. `families` is shared by the whole server."""

    def __init__(self, families: dict[str, Family]) -> None:
        self._families = families
        self._open: dict[int, tuple[str, Labels, Series]] = {}
        self._declared: set[str] = set()

    def handlers(self) -> dict[type, Callable[[Any], Any]]:
        return {
            DeclareMetric: lambda call: self.declare(call.kind, call.name, call.description),
            OpenMetric: lambda call: self.open(**vars(call)),
            UpdateMetric: lambda call: self.update(call.handle, call.action, call.value),
            ReadMetric: lambda call: self.value(call.handle),
            CloseMetric: lambda call: self.close(call.handle),
        }

    def declare(self, kind: str, name: str, description: str) -> None:
        _check(kind, name, {}, ())
        family = self._family(kind, name, description)
        if name not in self._declared:
            self._declared.add(name)
            family.declarations += 1

    def open(
        self, handle: int, kind: str, name: str, description: str, labels: Mapping[str, str], buckets: Sequence[float]
    ) -> None:
        _check(kind, name, labels, buckets)
        family = self._family(kind, name, description)
        key = tuple(sorted(labels.items()))
        series = family.series.setdefault(key, Series(buckets, [0] * (len(buckets) + 1)))
        if series.buckets != buckets:
            # A reloaded model opens its series while the old copy still holds it. The new buckets must win.
            series.buckets, series.counts, series.value = buckets, [0] * (len(buckets) + 1), 0.0
        series.handles += 1
        self._open[handle] = (name, key, series)

    def _family(self, kind: str, name: str, description: str) -> Family:
        self._check_no_clash(kind, name)
        family = self._families.setdefault(name, Family(kind, description))
        if family.kind != kind:
            raise InvalidArgument(f"metric '{name}' already exists as a {family.kind}, so it cannot be a {kind}")
        return family

    def _check_no_clash(self, kind: str, name: str) -> None:
        """A histogram's lines are named with suffixes, and Prometheus drops or refuses lines that come twice."""
        for suffix in ("_bucket", "_count", "_sum"):
            if kind == "histogram" and name + suffix in self._families:
                raise InvalidArgument(f"histogram '{name}' would write '{name}{suffix}', which is another metric")
            base = self._families.get(name.removesuffix(suffix)) if name.endswith(suffix) else None
            if base is not None and base.kind == "histogram":
                raise InvalidArgument(f"metric name '{name}' is taken by histogram '{name.removesuffix(suffix)}'")

    def update(self, handle: int, action: str, value: float) -> None:
        if handle in self._open:
            series = self._open[handle][2]
            series.value = value if action == "set" else series.value + value
            if action == "observe":
                series.counts[bisect.bisect_left(series.buckets, math.inf if math.isnan(value) else value)] += 1

    def value(self, handle: int) -> float:
        if handle not in self._open:
            raise InvalidArgument("the metric has been closed")
        return self._open[handle][2].value

    def close(self, handle: int) -> None:
        if handle in self._open:
            name, key, series = self._open.pop(handle)
            series.handles -= 1
            if not series.handles:
                del self._families[name].series[key]
                self._drop_if_unused(name)

    def close_all(self) -> None:
        for handle in list(self._open):
            self.close(handle)
        while self._declared:
            name = self._declared.pop()
            self._families[name].declarations -= 1
            self._drop_if_unused(name)

    def _drop_if_unused(self, name: str) -> None:
        family = self._families[name]
        if not family.series and not family.declarations:
            del self._families[name]


def _check(kind: str, name: str, labels: Mapping[str, str], buckets: Sequence[float]) -> None:
    if kind not in ("counter", "gauge", "histogram"):
        raise InvalidArgument(f"a metric is a counter, a gauge or a histogram, not {quote(kind)}")
    if not _NAME.fullmatch(name):
        raise InvalidArgument(f"metric name {quote(name)} may hold only letters, digits, '_' and ':'")
    if name.startswith(_OURS):
        raise InvalidArgument(f"metric name '{name}' starts like the server's own; choose another prefix")
    for label in labels:
        if not _LABEL.fullmatch(label) or (label == "le" and kind == "histogram"):
            raise InvalidArgument(f"{quote(label)} is not a valid label name for metric '{name}'")
    if list(buckets) != sorted(set(buckets)) or any(map(math.isnan, buckets)):
        raise InvalidArgument(f"the buckets of metric '{name}' must be in ascending order")
    if buckets and kind != "histogram":
        raise InvalidArgument(f"metric '{name}' is a {kind}, which has no buckets")
