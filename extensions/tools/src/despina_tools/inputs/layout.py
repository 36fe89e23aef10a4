"""Finds the table in a text file, from its first rows: its delimiter, its header, and the line where its rows begin."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from despina.plugins.errors import InvalidArgument
from despina_predict.features import fold
from despina_predict.numbers import is_missing, is_number

ONE_COLUMN = "\0"
"""The delimiter of a file that has none. No text holds this character."""

# What else stands where a number should: a dash, a formula's error, a percentage or a price.
_FOR_A_NUMBER = re.compile(r"[-?.]|#[\w/]+[!?]|[-+(]?[$€£¥]? ?\d[\d.,\s]*[%$€£¥)]?")


class Row(NamedTuple):
    line: int
    next_line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]


@dataclass(frozen=True)
class Expected:
    """What the model and the flags say about a table."""

    names: Collection[str]
    """A row with one of these is the header. They are folded."""
    header: str
    """`yes`, `no`, `auto`, or `likely` for one unless the first row holds a number or is a lone cell."""
    numeric: bool
    """Whether every row has numbers, so that a row of words is a header."""
    single: bool
    """Whether one column would do."""


@dataclass(frozen=True)
class Layout:
    delimiter: str
    titles: list[Row]
    header: list[str]
    """Empty if there is none."""
    first_line: int
    columns: int
    """Of the widest row, empty ones included."""
    usual_columns: int
    """Of most rows."""


def find_layout(text: str, expected: Expected) -> Layout:
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    if declared := re.match(r'"?sep=(.)"?[^\w\n]*\n', text, re.IGNORECASE):
        text = "\n" + text[declared.end() :]
    delimiter = declared[1] if declared else _delimiter(text, expected)
    rows = _first_rows(text, delimiter)
    if not rows:
        raise InvalidArgument("it has no rows")
    lead = list(itertools.takewhile(lambda row: _may_be_title(row, rows, expected), rows[:-1]))
    at = _header_index(rows, len(lead), expected)
    if at is None:
        titles = _titles_without_header(lead, rows)
        header, body = [], rows[len(titles) :]
    else:
        titles, header, body = rows[:at], [cell.strip() for cell in rows[at].cells], rows[at + 1 :]
    first_line = body[0].line if at is None else rows[at].next_line
    if at is None and not titles and not declared and delimiter != ONE_COLUMN:
        first_line = 1  # A row of empty cells may come first.
    columns = max((len(row.cells) for row in body), default=len(header))
    return Layout(delimiter, titles, header, first_line, columns, _usual_length(body)[0])


def _titles_without_header(lead: list[Row], rows: list[Row]) -> list[Row]:
    """With no header to end them, titles have no numbers, and are shorter than the table or have a gap below them."""
    length = _usual_length(rows)[0]
    lead = list(itertools.takewhile(lambda row: not _has_numbers(row), lead))
    if lead and all(len(row.filled) == 1 for row in lead) and lead[-1].next_line != rows[len(lead)].line:
        return lead
    return list(itertools.takewhile(lambda row: len(row.cells) < length, lead))


def _first_rows(text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows, line = list[Row](), 1
    for cells in reader:
        if delimiter == " " and cells[:1] == ["#"]:  # As numpy starts a header.
            cells = [" ".join(cells[:2]), *cells[2:]]
        if (row := Row(line, reader.line_num + 1, cells)).filled:
            rows.append(row)
        if len(rows) == 50:
            break
        line = row.next_line
    return rows


def _usual_length(rows: list[Row]) -> tuple[int, int]:
    """The most common number of cells, and how many rows have it. Titles come first, so a tie goes to the later."""
    return collections.Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0] if rows else (1, 0)


def _delimiter(text: str, expected: Expected) -> str:
    """The one that gives most rows the same number of cells."""
    best, most = ONE_COLUMN, 0
    for delimiter in "\t;|,":
        rows = _first_rows(text, delimiter)
        length, count = _usual_length(rows)
        if length > 1 and count > most and (not expected.single or _has_columns(rows, delimiter, expected)):
            best, most = delimiter, count
    if best == ONE_COLUMN and expected.numeric and not expected.single:
        return " " if _usual_length(_first_rows(text, " "))[0] > 1 else best
    return best


def _has_columns(rows: list[Row], delimiter: str, expected: Expected) -> bool:
    """One column of sentences, or of numbers with decimal commas, holds commas too."""
    wide = [row for row in rows if len(row.cells) > 1]
    if any(fold(cell) in expected.names for row in wide[:5] for cell in row.cells):
        return True
    if not expected.numeric:
        return len(rows) == _usual_length(rows)[1] > 1
    return delimiter != "," or len(rows[0].cells) > 1 or not all(is_number(",".join(row.cells)) for row in wide)


def _is_value(cell: str) -> bool:
    return is_number(cell) or is_missing(cell) or _FOR_A_NUMBER.fullmatch(cell) is not None


def _has_numbers(row: Row) -> bool:
    return any(map(is_number, row.filled))


def _may_be_title(row: Row, rows: list[Row], expected: Expected) -> bool:
    """Such as `Readings`, `Year, 2024` or a comment, above a wider table."""
    length = _usual_length(rows)[0]
    table = [each for each in rows if len(each.cells) == length]
    if _is_value(row.filled[0]):
        return False
    if length == 1:
        # Only a blank line tells it from the header.
        return expected.numeric and all(each.line != row.next_line for each in rows)
    if len(row.cells) != length:
        return row.filled[0].startswith("#") or len(row.filled) <= min(2, length - 1)
    # pandas leaves the first cell of its header empty.
    margin = min(len(list(itertools.takewhile(lambda cell: not cell.strip(), each.cells))) for each in table)
    width = max(len(each.filled) for each in table)
    return bool(row.cells[margin].strip()) and len(row.filled) <= min(2, width - 1)


def _header_index(rows: list[Row], titles: int, expected: Expected) -> int | None:
    """`titles` is how many of the first rows may be titles. The header is one of those, or the next."""
    if expected.header == "no":
        return None
    matches = [sum(fold(cell) in expected.names for cell in row.filled) for row in rows[: titles + 1]]
    best = max(range(titles + 1), key=lambda index: (matches[index], index))
    row = rows[best]
    # One name among numbers may be a slip in a row of data.
    certain = expected.header in ("yes", "likely") or not _has_numbers(row) or matches[best] * 2 > len(row.filled)
    if matches[best] and certain and (best == titles or len(row.cells) == _usual_length(rows)[0]):
        return best
    row = rows[titles]
    if expected.header == "yes" or (expected.header == "likely" and len(row.cells) > 1 and not _has_numbers(row)):
        return titles
    if not expected.numeric:
        return None
    if len(rows) > 1 and len(row.filled) > 1 and row.filled == [str(number) for number in range(len(row.filled))]:
        raise InvalidArgument(
            f"line {row.line} could be data or numbered columns; say --csv-header=yes or --csv-header=no"
        )
    # A row with one mistyped number is a faulty row, and one of missing values is a row too.
    words = [cell for cell in row.filled if not _is_value(cell)]
    is_header = not _has_numbers(row) and len(words) >= max(len(row.filled) - 1, min(2, len(row.filled)))
    if is_header:
        return titles
    # Above one column, what follows the last title may be a missing value.
    return titles - 1 if titles and len(row.cells) == 1 else None
