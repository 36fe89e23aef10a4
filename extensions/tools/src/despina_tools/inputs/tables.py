"""The rows of a table as requests."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from despina.backend import Feature
from despina.plugins.errors import InvalidArgument, quote, suggest
from despina_predict.features import category_code, find_names, fold, match_features, some
from despina_predict.model import Slot, Tensors
from despina_predict.numbers import decimal_mark, read_number
from despina_predict.values import typed
from despina_tools.inputs import totals
from despina_tools.inputs.layout import Expected
from despina_tools.inputs.sheet import Sheet, read_sheet
from despina_tools.inputs.values import Reading, dims_of, one_row, order_chosen, takes
from despina_tools.terminal import note


class _Column(NamedTuple):
    """One that is sent."""

    place: int
    slot: Slot
    feature: Feature

    @property
    def is_text(self) -> bool:
        return self.slot.datatype == "BYTES" or any(isinstance(each, str) for each in self.feature.categories[:1])


def read_table(text: str, slots: Sequence[Slot], reading: Reading) -> list[Tensors]:
    """A request for each row. Columns go to the inputs or the features that they are named after, or else in order."""
    needed = [slot for slot in slots if not slot.optional] or list(slots[:1])
    expected = _expected(slots, needed, reading)
    sheet = read_sheet(text, expected, reading.empty_rows)
    columns = [
        _Column(place, slot, slot.features[index] if len(slot.features) == len(places) else Feature(""))
        for slot, places in _assign(sheet, slots, needed, reading).items()
        for index, place in enumerate(places)
    ]
    if expected.single and not sheet.header and needed[0].datatype == "BYTES" and reading.header == "auto":
        note(f"Line {min(sheet.rows)} is read as data. If it is a header, add --csv-header=yes.")
    if numbers := [column for column in columns if not column.is_text]:
        # A category such as Total is known to the model, and any other word in its column is not.
        as_text = [
            column.place
            for column in columns
            if column.slot.datatype == "BYTES" or any(map(totals.is_label, map(str, column.feature.categories)))
        ]
        for line in totals.leave_out(totals.labelled_totals(sheet.rows, as_text), reading.totals):
            del sheet.rows[line]
    cells = ((line, row[column.place]) for line, row in sheet.rows.items() for column in numbers)
    mark = reading.decimal or decimal_mark(cells, sheet.delimiter)
    values = {line: [_value(sheet, line, column, mark) for column in columns] for line in sheet.rows}
    if not values:
        raise InvalidArgument("it has no rows but totals")
    amounts = [index for index, column in enumerate(columns) if not column.is_text and not column.feature.categories]
    if totals.ends_in_sums([[row[index] for row in values.values()] for index in amounts]):
        for line in totals.leave_out([max(values)], reading.totals):
            del values[line]
    shares = {column.slot.name: list[int]() for column in columns}
    for index, column in enumerate(columns):
        shares[column.slot.name].append(index)

    def request(line: int, row: list[object]) -> Tensors:
        tensors = {}
        for name, indices in shares.items():
            slot = columns[indices[0]].slot
            try:
                tensors[name] = one_row(typed([row[index] for index in indices], slot), slot, reading)
            except InvalidArgument as error:
                raise InvalidArgument(f"line {line}, {error}") from None
        return tensors

    return [request(line, row) for line, row in values.items()]


def _expected(slots: Sequence[Slot], needed: Sequence[Slot], reading: Reading) -> Expected:
    dims = dims_of(needed[0], reading)
    single = len(needed) == 1 and math.prod(map(abs, dims)) == 1 and (-1 not in dims or needed[0].datatype == "BYTES")
    names = [name for name in reading.columns if not name.isdecimal()]
    # Columns that are chosen by name need a header.
    header = "yes" if names and reading.header == "auto" else reading.header
    numeric = all(slot.datatype != "BYTES" for slot in needed)
    names += [name for slot in slots for name in (slot.name, *slot.feature_names)]
    return Expected(set(map(fold, names)), header, numeric, single and len(reading.columns) < 2)


def _value(sheet: Sheet, line: int, column: _Column, mark: str) -> object:
    cell = sheet.rows[line][column.place]
    try:
        if column.slot.datatype == "BYTES":
            return cell
        return category_code(cell, column.feature, mark) if column.feature.categories else read_number(cell, mark)
    except InvalidArgument as error:
        title = quote(sheet.header[column.place]) if sheet.header else column.place + 1
        hint = (
            "; if that line is the header, add --csv-header=yes" if not sheet.header and line == min(sheet.rows) else ""
        )
        raise InvalidArgument(f"line {line}, column {title}: {error}{hint}") from None


def _assign(sheet: Sheet, slots: Sequence[Slot], needed: Sequence[Slot], reading: Reading) -> dict[Slot, list[int]]:
    """The columns of each input, in the order in which they are sent."""
    chosen = [_column(name, sheet) for name in reading.columns] or _every_column(sheet, needed[0], reading)
    titles = [sheet.header[index] for index in chosen] if sheet.header else []
    named = {slot: [chosen[i] for i, title in enumerate(titles) if fold(title) == fold(slot.name)] for slot in slots}
    if all(named[slot] and (len(needed) > 1 or takes(slot, len(named[slot]), reading)) for slot in needed):
        for slot, indices in named.items():
            if len(indices) > 1 and not takes(slot, len(indices), reading):
                raise InvalidArgument(f"{len(indices)} columns are named {quote(slot.name)}")
        return {slot: indices for slot, indices in named.items() if indices}
    have = f"{len(chosen)} columns" + (f" ({some(titles)})" if titles else "")
    if len(needed) > 1:
        missing = ", ".join(quote(slot.name) for slot in needed if not named[slot])
        raise InvalidArgument(
            f"it has {have} and none named {missing}; name the columns after the model's inputs, "
            "or give each input a file of its own, as NAME=FILE"
        )
    slot = needed[0]
    if titles and slot.feature_names:
        order = order_chosen(slot, titles) if reading.columns else match_features(slot, titles, "column")
        chosen = [chosen[index] for index in order]
    if not takes(slot, len(chosen), reading):
        hint = "choose columns with --columns"
        if sheet.delimiter == "," and all(re.fullmatch(r"-?\d+", cell) for cell in sheet.rows[min(sheet.rows)]):
            hint += ", or if those are decimal commas, put the numbers in quotes"
        raise InvalidArgument(f"it has {have}, which do not make a row of input {slot}; {hint}")
    if len(chosen) > 1 and not reading.columns:
        if titles and not slot.feature_names:
            note(
                f"The model has no feature names, so the columns are sent in this order (see --columns): {some(titles)}"
            )
        elif slot.feature_names and not titles:
            note(f"The file has no header, so its columns are taken to be {some(slot.feature_names)}")
    return {slot: chosen}


def _every_column(sheet: Sheet, slot: Slot, reading: Reading) -> list[int]:
    if not sheet.header:
        # Empty columns at either side are margins, unless the model needs them as missing values.
        exact = -1 not in dims_of(slot, reading)[-1:] and takes(slot, sheet.width, reading)
        return list(range(sheet.width)) if exact else sheet.used
    # pandas and R write their row numbers under no name.
    if len(sheet.used) > 1 and fold(sheet.header[sheet.used[0]]) in ("", "unnamed: 0"):
        return sheet.used[1:]
    return sheet.used


def _column(name: str, sheet: Sheet) -> int:
    (place,) = find_names([name], sheet.header, "column")
    if place is not None:
        return place
    if name.isdecimal() and len(name) < 9 and 1 <= int(name) <= sheet.width:
        return int(name) - 1
    known = (
        f"; it has {some(sheet.header)}" if sheet.header else f"; its first row is {some(sheet.rows[min(sheet.rows)])}"
    )
    raise InvalidArgument(f"it has no column {quote(name)}{suggest(name, sheet.header) or known}")
