"""Figures with their targets, as Markdown and as JSON."""

import importlib.metadata
import os
import platform
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import psutil

from benchmarks import baseline

Details = Mapping[str, float | str]

_PACKAGES = ("despina", "numpy", "onnxruntime", "torch", "openvino", "xgboost", "xgboost-cpu")


@dataclass(frozen=True)
class Figure:
    """The median of `samples`, and the bounds that it should keep."""

    label: str
    samples: Sequence[float]
    unit: str
    at_least: float | None = None
    at_most: float | None = None
    details: Details = field(default_factory=dict)
    also: "Figure | None" = None
    """A second result of the same rounds, with bounds of its own. It is shown as one column."""

    @property
    def value(self) -> float:
        return statistics.median(self.samples)

    @property
    def met(self) -> bool | None:
        if self.at_least is None and self.at_most is None:
            return None
        too_low = self.at_least is not None and not self.value >= self.at_least
        too_high = self.at_most is not None and not self.value <= self.at_most
        return not too_low and not too_high

    def verdicts(self) -> list[bool]:
        return [figure.met for figure in (self, self.also) if figure and figure.met is not None]

    def cells(self) -> dict[str, str]:
        bounds = [
            f"{sign} {bound:g}{self.unit}"
            for sign, bound in (("≥", self.at_least), ("≤", self.at_most))
            if bound is not None
        ]
        cells = {
            "Measure": self.label,
            "Result": number(self.value) + self.unit,
            "Range": f"{number(min(self.samples))} to {number(max(self.samples))}" if len(self.samples) > 1 else "",
            "Target": ", ".join(bounds),
            "Met": {True: "yes", False: "**no**", None: ""}[self.met],
        }
        if self.also:
            other = self.also.cells()
            verdict = f" ({other['Target']}: {other['Met']})" if other["Target"] else ""
            cells[self.also.label] = other["Result"] + verdict
        return cells | {name: cell if isinstance(cell, str) else number(cell) for name, cell in self.details.items()}

    def plain(self) -> dict[str, Any]:
        return {**asdict(self), "value": self.value, "met": self.met, "also": self.also and self.also.plain()}


@dataclass(frozen=True)
class Table:
    note: str
    figures: Sequence[Figure]

    def markdown(self) -> str:
        rows = [figure.cells() for figure in self.figures]
        # The fullest row knows the order of the columns best.
        names = dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)
        columns = [name for name in names if any(row.get(name) for row in rows)]
        lines = [columns, ["---"] * len(columns), *([row.get(name, "") for name in columns] for row in rows)]
        return f"{self.note}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)

    def plain(self) -> dict[str, Any]:
        return {"note": self.note, "figures": [figure.plain() for figure in self.figures]}


def number(value: float) -> str:
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 100 else f"{value:.3g}"


def machine() -> dict[str, str]:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    installed = {package.name.lower(): package.version for package in importlib.metadata.distributions()}
    return {
        "Hardware": f"{processor[1] if processor else platform.machine()}, {os.cpu_count()} logical cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "System": f"{platform.system()} {platform.release()}, Python {platform.python_version()}",
        "Packages": ", ".join(f"{name} {installed[name]}" for name in _PACKAGES if name in installed),
        "Baseline": f"Triton 2.51 from {baseline.WHEEL}",
    }
