"""Reads the cells of a table with pandas. Only titles, repeats of the header and blank lines are left out unasked."""

import csv
import io
import re
from dataclasses import dataclass

import pandas

from despina.plugins.errors import InvalidArgument, quote
from despina_predict.numbers import is_number
from despina_tools.inputs.layout import ONE_COLUMN, Expected, Layout, find_layout
from despina_tools.terminal import note


@dataclass
class Sheet:
    delimiter: str
    header: list[str]
    """A title for each column, or nothing."""
    rows: dict[int, list[str]]
    """By line number."""
    used: list[int]
    """The columns from the first to the last that has a title or a value."""

    @property
    def width(self) -> int:
        return len(next(iter(self.rows.values())))


def read_sheet(text: str, expected: Expected, empty_rows: str) -> Sheet:
    layout = find_layout(text, expected)
    for row in layout.titles:
        note(f"Skipped line {row.line} as a title: {quote(' '.join(row.filled))}")
    cells = _cells(text, layout)
    filled = cells.fillna("").map(str.strip).ne("")
    cells = cells.drop(index=_blank_rows(text, cells, filled, empty_rows))
    if cells.empty:
        raise InvalidArgument(f"no row follows the header on line {layout.first_line - 1}")

    header = layout.header
    titled = [column for column, title in enumerate(header) if title]
    used = sorted({*titled, *(column for column, any_value in enumerate(filled.any()) if any_value)}) or [0]
    length = _common_length(cells[filled.any(axis=1)[cells.index]], used[-1] + 1, layout.delimiter)
    if header and layout.delimiter in " \t" and len(header) == length - 1:
        header = ["", *header]  # R gives its row names no title.
    if header and min(len(header), used[-1] + 1) != length:
        hint = "; numbers with decimal commas need quotes, or semicolons between the columns"
        hint = hint if layout.delimiter == "," and len(header) < length else ""
        raise InvalidArgument(f"the header has {len(header)} columns but line {cells.index[0]} has {length}{hint}")

    rows = dict(zip(cells.index.tolist(), cells.fillna("").to_numpy().tolist(), strict=True))
    # A row that equals a header of numbers, or of one word above text, may well be data.
    if (expected.numeric or length > 1) and not all(map(is_number, filter(None, header))):
        for line in [line for line, row in rows.items() if row[:length] == header[:length]]:
            note(f"Skipped line {line}, which repeats the header.")
            del rows[line]
    if not rows:
        raise InvalidArgument("it has a header and no rows")
    header = (header + [""] * layout.columns)[: layout.columns] if header else []
    return Sheet(layout.delimiter, header, rows, list(range(used[0], used[-1] + 1)))


def _cells(text: str, layout: Layout) -> pandas.DataFrame:
    """The rows as text, by line number. Where a row ends early, its cells are missing."""
    skipped = layout.first_line - 1
    body = "".join(text.split("\n", skipped)[skipped:])
    try:
        cells = pandas.read_csv(
            # The first row has every column, or pandas would count them in a row that may be blank.
            io.StringIO("\n" * skipped + layout.delimiter.join("x" * layout.columns) + "\n" + body),
            sep=layout.delimiter,
            skiprows=skipped,
            header=None,
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            engine="python",  # The other one cannot tell a short row from one with empty cells.
        ).iloc[1:]
    except (pandas.errors.ParserError, csv.Error) as error:
        if long := re.search(r"Expected (\d+) fields in line (\d+), saw (\d+)", str(error)):
            line = int(long[2]) - 1
            raise InvalidArgument(f"line {line} has {long[3]} columns where the rest have {long[1]}") from None
        odd = (number for number, line in enumerate(body.split("\n"), layout.first_line) if line.count('"') % 2)
        where = f"line {number}" if (number := next(odd, 0)) else "it"
        raise InvalidArgument(f"{where} has a quote that is not closed where its cell ends ({error})") from None
    heights = 1 + cells.fillna("").map(lambda cell: cell.count("\n")).sum(axis=1)
    return cells.set_axis((layout.first_line + heights.cumsum() - heights).tolist())


def _blank_rows(text: str, cells: pandas.DataFrame, filled: pandas.DataFrame, empty_rows: str) -> list[int]:
    """The lines to leave out. pandas writes a row of missing values just as a spreadsheet writes a gap."""
    has_values = filled.any(axis=1)
    last = max(cells.index[has_values], default=0)
    lines, blank = text.split("\n"), []
    for line in cells.index[~has_values].tolist():
        written = lines[line - 1].strip(" ")
        if not written and (len(cells.columns) > 1 or line > last):
            blank.append(line)
        elif empty_rows == "missing" or written == '""':
            continue
        elif empty_rows == "skip":
            blank.append(line)
        else:
            raise InvalidArgument(
                f"line {line} is empty, and could be a gap or a row of missing values; "
                "say --empty-rows=skip or --empty-rows=missing"
            )
    return blank


def _common_length(cells: pandas.DataFrame, most: int, delimiter: str) -> int:
    """How many cells each row has, counting no further than `most`."""
    lengths = cells.notna().sum(axis=1).clip(upper=most)
    if lengths.empty:
        return most
    usual = int(lengths.mode().max())
    if len(odd := lengths[lengths != usual]):
        shown = quote(delimiter.replace(ONE_COLUMN, "").join(cells.loc[odd.index[0]].dropna()))
        raise InvalidArgument(f"line {odd.index[0]} has {odd.iloc[0]} columns where the rest have {usual}: {shown}")
    return usual
