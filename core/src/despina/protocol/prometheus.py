"""Prometheus's text format. Its own client library would rename Triton's counters and print `1.0` for `1`."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Family(NamedTuple):
    name: str
    kind: str
    help: str


def number(value: float) -> str:
    if isinstance(value, int):
        return str(int(value))
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "+Inf" if value > 0 else "-Inf"
    return repr(float(value)).removesuffix(".0")


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace("\n", "\\n")


def label_text(labels: Mapping[str, str]) -> str:
    """What goes between a series' braces."""
    escaped = ((name, _escaped(value).replace('"', '\\"')) for name, value in sorted(labels.items()))
    return ",".join(f'{name}="{value}"' for name, value in escaped)


@functools.lru_cache(maxsize=256)
def _edges(bounds: tuple[float, ...]) -> list[str]:
    return [f'le="{number(bound)}"}} ' for bound in (*bounds, math.inf)]


class Page:
    """Takes series in any order, and keeps each family's together. `labels` come from `label_text`."""

    def __init__(self) -> None:
        self._families: dict[str, list[bytes]] = {}

    def _write(self, family: Family, text: str) -> None:
        if family.name not in self._families:
            self._families[family.name] = []
            text = f"# HELP {family.name} {_escaped(family.help)}\n# TYPE {family.name} {family.kind}\n{text}"
        # A folder's name need not be UTF-8, and the page must be.
        self._families[family.name].append(text.encode(errors="replace"))

    def sample(self, family: Family, labels: str, value: float) -> None:
        self._write(family, f"{family.name}{_braced(labels)} {number(value)}\n")

    def histogram(
        self, family: Family, labels: str, bounds: tuple[float, ...], cumulative: Sequence[int], total: float
    ) -> None:
        """`cumulative` ends with the count of all observations."""
        start = f"{family.name}_bucket{{{labels and labels + ','}"
        buckets = [f"{start}{edge}{count}\n" for edge, count in zip(_edges(bounds), cumulative, strict=True)]
        self._write(family, _totals(family, labels, cumulative[-1], total) + "".join(buckets))

    def summary(self, family: Family, labels: str, quantiles: Mapping[float, float], count: int, total: float) -> None:
        lines = [f'{family.name}{{{labels},quantile="{number(q)}"}} {number(v)}\n' for q, v in quantiles.items()]
        self._write(family, _totals(family, labels, count, total) + "".join(lines))

    def text(self) -> bytes:
        return b"".join([piece for pieces in self._families.values() for piece in pieces])


def _braced(labels: str) -> str:
    return labels and f"{{{labels}}}"


def _totals(family: Family, labels: str, count: int, total: float) -> str:
    braced = _braced(labels)
    return f"{family.name}_count{braced} {count}\n{family.name}_sum{braced} {number(total)}\n"
