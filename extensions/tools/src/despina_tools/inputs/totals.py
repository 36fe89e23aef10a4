"""Finds the rows that sum up a table, which are no cases to score."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from despina.plugins.errors import InvalidArgument
from despina_tools.terminal import note

_LABEL = re.compile(
    r"((grand |sub-? ?)?tota(ls?|le|al)|sum|summe|gesamt|suma|somme|итого|合计|合計|average)\s*:?", re.IGNORECASE
)


def is_label(cell: str) -> bool:
    return _LABEL.fullmatch(cell.strip()) is not None


def labelled_totals(rows: Mapping[int, Sequence[str]], text_columns: Collection[int]) -> list[int]:
    """The lines that start with a word such as Total, in a column that the model does not take as text."""
    lines = []
    for line, cells in rows.items():
        first = next((index for index, cell in enumerate(cells) if cell.strip()), None)
        if first is not None and first not in text_columns and is_label(cells[first]):
            lines.append(line)
    return lines


def ends_in_sums(columns: Sequence[Sequence[Any]]) -> bool:
    """Whether each column's last number is the sum of those above, in a way that chance would hardly bring about."""
    telling = 0
    for *above, last in columns:
        terms = [value for value in above if value and math.isfinite(value)]
        if not math.isclose(sum(terms), last, rel_tol=1e-6):
            return False
        telling += len(terms) >= 3
    return telling >= 2


def leave_out(lines: Sequence[int], choice: str) -> Sequence[int]:
    """Of these rows of totals, those to leave out by the `--totals` flag."""
    if lines and not choice:
        raise InvalidArgument(
            f"line {lines[0]} is a row of totals; remove it, or say --totals=skip or, if it is a case, --totals=send"
        )
    if choice == "send":
        return []
    for line in lines:
        note(f"Skipped line {line} as a row of totals.")
    return lines
