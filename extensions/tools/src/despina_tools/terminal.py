"""What the commands share in reading flags and in printing."""

import argparse
import math
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tqdm import tqdm

from despina.plugins.errors import quote

# Control characters, and those that reverse the direction of text.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNITS = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600}


def plain(text: str, keep: str = "") -> str:
    """Text from a server or a file, made unable to steer the terminal. The characters in `keep` stay."""
    return _UNSAFE.sub(lambda match: match[0] if match[0] in keep else repr(match[0])[1:-1], text)


def note(text: str) -> None:
    """A remark for the person, apart from the result."""
    tqdm.write(plain(text, "\n"), file=sys.stderr)


def progress(total: float | None, description: str, **options: Any) -> "tqdm[Any]":
    """A bar on standard error, if that is a terminal."""
    return tqdm(total=total, desc=plain(description), disable=None, leave=False, **options)


def number(value: float) -> str:
    if abs(value) >= 100 or value == round(value):
        return f"{value:,.0f}"
    return f"{value:.3g}" if abs(value) >= 0.001 else f"{value:.6f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def table(rows: Iterable[Sequence[str]], left: int = 0) -> list[str]:
    """Lines of aligned columns: the first `left` to the left, and the others to the right."""
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(row)).rstrip()
        for row in cells
    ]


def duration(text: str) -> float:
    """A flag's value in seconds. It needs a unit, since 20 could be a latency or a time limit."""
    match = re.fullmatch(r"(\d*\.?\d+) ?([a-zµ]+)", text.strip())
    if text.strip() == "0":
        return 0.0
    if match is None or match[2] not in _UNITS:
        raise argparse.ArgumentTypeError(f"{quote(text)} is not a duration such as 500us, 20ms, 30s or 5m")
    return float(match[1]) * _UNITS[match[2]]


def bounded(kind: type[int] | type[float], least: float, most: float = math.inf) -> Callable[[str], Any]:
    """The `type` of a flag that takes a number in a range."""

    def read(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not (least <= value <= most and math.isfinite(value)):
            span = f"of at least {least:,}" if most == math.inf else f"from {least:,} to {most:,}"
            noun = "whole number" if kind is int else "number"
            raise argparse.ArgumentTypeError(f"{quote(text)} is not a {noun} {span}")
        return value

    return read
