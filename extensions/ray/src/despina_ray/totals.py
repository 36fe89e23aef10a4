"""Joins the statistics and the metrics pages of several replicas."""

from collections.abc import Iterable, Mapping
from typing import Any

_IDENTITY = ("name", "version", "batch_size")


def add_statistics(rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """One row for each model and version, and inside it one for each batch size."""
    totals: dict[tuple[Any, ...], dict[str, Any]] = {}
    for row in rows:
        key = (row.get("name", ""), int(row.get("version", 0)), row.get("batch_size", 0))
        totals[key] = _add(totals[key], row) if key in totals else row
    return [totals[key] for key in sorted(totals)]


def _add(first: Any, second: Any, key: str = "") -> Any:
    if isinstance(first, dict):
        return first | second | {name: _add(first[name], second[name], name) for name in first.keys() & second}
    if isinstance(first, list):
        return add_statistics([*first, *second])
    if key in _IDENTITY:
        return first
    return max(first, second) if key == "last_inference" else first + second


def join_pages(pages: Mapping[str, bytes]) -> bytes:
    """Prometheus pages, by replica, as one whose series have the label `replica`."""
    families: dict[bytes, list[bytes]] = {}
    for replica, page in pages.items():
        label = b'replica="%b"' % replica.encode()
        for block in (b"\n" + page.rstrip(b"\n")).split(b"\n# HELP ")[1:]:
            help_line, type_line, *samples = block.split(b"\n")
            lines = families.setdefault(help_line.partition(b" ")[0], [b"# HELP " + help_line, type_line])
            for sample in samples:
                name, brace, rest = sample.partition(b"{")
                if brace:
                    lines.append(b"%b{%b,%b" % (name, label, rest))
                else:
                    lines.append(sample.replace(b" ", b"{%b} " % label, 1))
    return b"".join(line + b"\n" for lines in families.values() for line in lines)
