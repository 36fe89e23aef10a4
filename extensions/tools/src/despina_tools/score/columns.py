"""From a chunk's columns to a model's inputs. Numbers are converted a column at a time, and other values once each."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from despina.backend import BFLOAT16, Array, Feature
from despina.plugins.errors import InvalidArgument, quote, suggest
from despina.plugins.json_values import parse
from despina_predict.features import category_code, find_names, fold, match_features, some
from despina_predict.model import Model, Slot, Tensors
from despina_predict.numbers import decimal_mark, is_number, read_number
from despina_predict.rows import Cell, Decoding, InputReader, RowReader, batches, form_of
from despina_predict.values import typed
from despina_tools.inputs.values import order_chosen
from despina_tools.score.chunks import Chunk, Source, is_json
from despina_tools.terminal import note

LARGEST_FILE = 256 << 20

# The usual ways to write a missing number. Rarer ones are read one value at a time.
_MISSING = pa.array(["", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null"])


class Batch(NamedTuple):
    rows: Array
    """Their indices in the chunk."""
    inputs: Tensors


class _Binding(NamedTuple):
    """The columns of one input."""

    reader: InputReader
    places: list[int]
    is_whole: bool
    """Whether one cell holds the input's whole value, such as a list, and not one of its elements."""


def bind(model: Model, source: Source, chosen: Sequence[str]) -> list[_Binding]:
    """Columns go to the features or the inputs that they are named after, or else in order."""
    titles: list[str] = source.schema.names
    reader = RowReader(model)
    only = reader.only_input
    if chosen or not source.has_header:
        if only is None:
            raise InvalidArgument(f"the model has several inputs, so name the columns {some(reader.fields)}")
        places = [_find(name, titles) for name in chosen] or list(range(len(titles)))
        if only.slot.feature_names and source.has_header:
            places = [places[index] for index in order_chosen(only.slot, [titles[place] for place in places])]
        elif not chosen:
            note("The file has no header, so every line is a row and the columns are sent in order.")
        return [_in_order(only, places, titles)]
    bindings = []
    # All at once, so that input `X` does not take the column of a feature or an input named `x`.
    named = dict(zip(reader.fields, find_names(reader.fields, titles, "column"), strict=True))
    for each in reader.inputs:
        slot = each.slot
        place = named[slot.name]
        if place is not None and slot.name not in slot.feature_names:
            bindings.append(_Binding(each, [place], not slot.is_scalar))
        elif slot.optional and all(named[name] is None for name in slot.feature_names):
            continue
        elif slot.feature_names:
            bindings.append(_in_order(each, match_features(slot, titles, "column"), titles))
        elif each is only and not slot.is_scalar:
            # pandas and R write their row numbers under no name, and an index is no feature either.
            skipped = {"", "unnamed: 0", "index level 0", *map(fold, _pandas_index(source))}
            places = [at for at, title in enumerate(titles) if fold(title) not in skipped]
            bindings.append(_in_order(each, places, titles))
            listed = some(titles[at] for at in places)
            note(f"The model has no feature names, so the columns are sent in this order (see --columns): {listed}")
        else:
            hint = suggest(slot.name, titles) or f"; it has {some(titles)}"
            raise InvalidArgument(f"it has no column for input {slot}{hint}" + (" (see --columns)" if only else ""))
    if reader.inputs and not bindings:
        raise InvalidArgument(f"it has no column for any of the inputs {some(reader.fields)}; it has {some(titles)}")
    return bindings


def _pandas_index(source: Source) -> list[str]:
    columns = (source.schema.pandas_metadata or {}).get("index_columns", ())
    return [column for column in columns if isinstance(column, str)]


def _find(name: str, titles: list[str]) -> int:
    (place,) = find_names([name], titles, "column")
    if place is not None:
        return place
    if name.isdecimal() and len(name) < 9 and 1 <= int(name) <= len(titles):
        return int(name) - 1
    raise InvalidArgument(f"it has no column {quote(name)}{suggest(name, titles) or f'; it has {some(titles)}'}")


def _in_order(reader: InputReader, places: list[int], titles: list[str]) -> _Binding:
    slot = reader.slot
    if len(places) == 1 and not slot.is_scalar and len(slot.features) != 1:
        return _Binding(reader, places, True)
    if _row_shape(slot, len(places)) is None:
        listed = some(titles[place] for place in places)
        raise InvalidArgument(
            f"its {len(places)} columns ({listed}) do not make a row of input {slot}; choose columns with --columns"
        )
    return _Binding(reader, places, False)


def _row_shape(slot: Slot, count: int) -> tuple[int, ...] | None:
    shape = [abs(size) for size in slot.dims]
    if slot.dims[-1:] == (-1,):
        shape[-1] = count // math.prod(shape)
    return tuple(shape) if math.prod(shape) == count else None


class TableInputs:
    """Makes the batches of each chunk of one table, and notes in the chunk which rows cannot be read."""

    def __init__(self, model: Model, source: Source, chosen: Sequence[str], decimal: str, pixels: str) -> None:
        self._source = source
        self._bindings = bind(model, source, chosen)
        self._limit = max(model.max_batch_size, 1)
        self._decoding = Decoding(LARGEST_FILE, pixels)
        self._knows_decimal = bool(decimal) or not source.delimiter
        self.decimal = decimal if decimal and source.delimiter else "."
        """The decimal mark. Unless it was given, the first numbers that have one decide it."""

    def batches(self, chunk: Chunk) -> list[Batch]:
        if not self._knows_decimal and (cells := self._numbers_with_marks(chunk)):
            self.decimal, self._knows_decimal = decimal_mark(cells, self._source.delimiter), True
        self._check_absent(chunk)
        count = len(chunk.rows)
        dense: Tensors = {}
        ragged: dict[str, list[Array | None]] = {}
        for binding in self._bindings:
            slot = binding.reader.slot
            if (array := self._dense(binding, chunk)) is not None:
                dense[slot.name] = array if slot.batched else array[:, np.newaxis]
            else:
                ragged[slot.name] = self._ragged(binding, chunk)
        good = np.delete(np.arange(count), list(chunk.faults))
        unbatched = not any(binding.reader.slot.batched for binding in self._bindings)
        if ragged or unbatched:

            def row(index: int) -> Tensors:
                inputs = {name: it[index, 0, ...] if unbatched else it[index : index + 1] for name, it in dense.items()}
                return inputs | {name: array for name, it in ragged.items() if (array := it[index]) is not None}

            return numbered(good, list(map(row, good.tolist())), self._limit)
        if chunk.faults:
            dense = {name: array[good] for name, array in dense.items()}
        cuts = [slice(start, start + self._limit) for start in range(0, len(good), self._limit)]
        return [Batch(good[cut], {name: array[cut] for name, array in dense.items()}) for cut in cuts]

    def _numbers_with_marks(self, chunk: Chunk) -> list[tuple[int, str]]:
        """The first few in each column of numbers that have a point or a comma, with their lines."""
        numeric = [each for each in self._bindings if each.reader.slot.datatype != "BYTES" and not each.is_whole]
        cells = []
        for column in (chunk.rows.column(place) for each in numeric for place in each.places):
            rows = pc.indices_nonzero(pc.match_substring_regex(column, "[.,][0-9]"))[:1000]
            for row, cell in zip(rows.to_pylist(), column.take(rows).to_pylist(), strict=True):
                if row not in chunk.faults and is_number(cell):
                    cells.append((int(chunk.places[row]), cell))
        return cells

    def _check_absent(self, chunk: Chunk) -> None:
        required = [each for each in self._bindings if not each.reader.slot.optional]
        needed = (
            {self._source.schema.names[place] for each in required for place in each.places} if chunk.absent else ()
        )
        for row, keys in chunk.absent.items():
            if lacking := keys.intersection(needed):
                chunk.faults.setdefault(row, f"it has no key {quote(min(lacking))}; write null for a missing value")

    def _dense(self, binding: _Binding, chunk: Chunk) -> Array | None:
        """All rows in one array, unless they may differ in shape or lack the input."""
        slot, count = binding.reader.slot, len(chunk.rows)
        first = chunk.rows.column(binding.places[0])
        if slot.optional and len(binding.places) == 1:
            return None
        if binding.is_whole:
            is_list = pa.types.is_list(first.type) or pa.types.is_fixed_size_list(first.type)
            if not is_list or first.null_count or slot.features or len(slot.dims) != 1:
                return None
            lengths = pc.unique(pc.list_value_length(first)).to_pylist()
            if len(lengths) != 1 or slot.dims[0] not in (-1, lengths[0]):
                return None
            flat = self._numbers(first.flatten(), slot) if pa.types.is_primitive(first.type.value_type) else None
            return None if flat is None else flat.reshape(count, lengths[0])
        # Filled a column at a time, which is several times quicker with the columns contiguous.
        table = np.empty((len(binding.places), count), slot.dtype)
        features = slot.features if len(slot.features) == len(table) else [Feature("")] * len(table)
        for index, (place, feature) in enumerate(zip(binding.places, features, strict=True)):
            is_plain = not feature.categories and not is_json(chunk.rows.schema.field(place))
            if is_plain and (numbers := self._numbers(chunk.rows.column(place), slot)) is not None:
                table[index] = numbers
            else:
                table[index] = self._by_value(chunk, place, binding.reader, feature)
        return np.ascontiguousarray(table.T).reshape(count, *(_row_shape(slot, len(table)) or ()))

    def _numbers(self, column: pa.Array, slot: Slot) -> Array | None:
        """The column in the input's datatype, if all of it converts without any doubt."""
        kind = "f" if slot.dtype == BFLOAT16 else slot.dtype.kind
        try:
            if pa.types.is_string(column.type) and kind in "fiu":
                column = pc.if_else(pc.is_in(column, _MISSING), None, column)
                if self.decimal == ",":
                    if pc.any(pc.match_substring(column, ".")).as_py():
                        return None
                    column = pc.replace_substring(column, ",", ".")
                if pc.any(pc.match_substring_regex(column, r"[^-+.0-9eE]")).as_py():
                    return None  # Arrow would also take such things as hexadecimal.
                column = column.cast(pa.float64() if kind == "f" else pa.int64())
                if kind == "f" and pc.any(pc.is_inf(column)).as_py():
                    return None
            if kind == "f" and (pa.types.is_floating(column.type) or pa.types.is_integer(column.type)):
                values = column.to_numpy(zero_copy_only=False)
                return typed(values if values.dtype.kind == "f" else values.astype(np.float64), slot)
            is_whole = pa.types.is_integer(column.type) and kind in "iu"
            if (is_whole or (pa.types.is_boolean(column.type) and kind == "b")) and not column.null_count:
                array: Array = column.cast(pa.from_numpy_dtype(slot.dtype)).to_numpy(zero_copy_only=False)
                return array
        except (pa.ArrowInvalid, InvalidArgument):
            pass  # Reading each value finds the rows at fault.
        return None

    def _by_value(self, chunk: Chunk, place: int, reader: InputReader, feature: Feature) -> Array:
        """One element for each row. Each distinct value is read once."""
        column, field = chunk.rows.column(place), chunk.rows.schema.field(place)
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if pa.types.is_null(column.type):
            column = column.cast(pa.string())  # Arrow encodes no column that has no type.
        try:
            encoded = pc.dictionary_encode(column, null_encoding="encode")
            column, indices = encoded.dictionary, encoded.indices.to_numpy()
        except pa.ArrowNotImplementedError:
            indices = np.arange(len(column))
        slot = replace(reader.slot, name=feature.name or reader.name, dims=(), batched=False)
        results, faults = np.zeros(len(column), slot.dtype), {}
        for index, value in enumerate(column.to_pylist()):
            try:
                value = self._plain(value, field)
                if slot.dtype.hasobject:
                    if value == "" and type(value) is Cell and "missing" in slot.plain:
                        value = None  # An empty cell is how a table says that.
                    results[index] = reader.element(value)
                    continue
                if feature.categories:
                    value = category_code(value, feature, self.decimal)
                elif isinstance(value, str):
                    value = read_number(value, self.decimal)
                elif isinstance(value, list):
                    raise InvalidArgument("it takes one value, not a list")
                results[index] = value if type(value) is float and slot.datatype == "FP64" else typed(value, slot)
            except InvalidArgument as error:
                faults[index] = f"column {quote(field.name)}: {error.message}"
        if faults:
            for row in np.flatnonzero(np.isin(indices, list(faults))).tolist():
                chunk.faults.setdefault(row, faults[indices[row]])
        elements: Array = results[indices]
        return elements

    def _plain(self, value: Any, field: pa.Field) -> Any:
        """A cell as the predict route would get it."""
        if value is None:
            return None
        if is_json(field):
            return parse(value.encode())
        if self._source.delimiter:
            return Cell(value)
        if pa.types.is_decimal(field.type):
            return float(value) if field.type.scale > 0 else int(value)
        return value.isoformat() if hasattr(value, "isoformat") else value

    def _ragged(self, binding: _Binding, chunk: Chunk) -> list[Array | None]:
        reader, field = binding.reader, chunk.rows.schema.field(binding.places[0])
        arrays: list[Array | None] = []
        for row, value in enumerate(chunk.rows.column(binding.places[0]).to_pylist()):
            array = None
            try:
                if not (reader.slot.optional and (value is None or (value == "" and self._source.delimiter))):
                    value = self._plain(value, field)
                    if type(value) is Cell and reader.slot.is_scalar and reader.slot.datatype != "BYTES":
                        value = value if reader.slot.features else read_number(value, self.decimal)
                    array = reader.read(value, self._decoding)
            except InvalidArgument as error:
                chunk.faults.setdefault(row, error.message)
            arrays.append(array)
        return arrays


def numbered(indices: Array, rows: list[Tensors], limit: int) -> list[Batch]:
    """Rows with the same inputs and shapes share batches, even if they are not neighbours."""
    order = sorted(range(len(rows)), key=lambda at: form_of(rows[at]))
    indices = indices[order]
    result, start = [], 0
    for count, inputs in batches((rows[at] for at in order), limit):
        result.append(Batch(indices[start : start + count], inputs))
        start += count
    return result


def folder_inputs(model: Model, folder: Path, pixels: str) -> Callable[[Chunk], list[Batch]]:
    """Each file is the value of the model's one input."""
    reader = RowReader(model).only_input
    if reader is None or not reader.takes_files:
        raise InvalidArgument("a folder needs a model with one required input, which takes text, a file or an image")
    return functools.partial(
        _file_batches, reader, folder, Decoding(LARGEST_FILE, pixels), max(model.max_batch_size, 1)
    )


def _file_batches(reader: InputReader, folder: Path, decoding: Decoding, limit: int, chunk: Chunk) -> list[Batch]:
    rows = {}
    for row, name in enumerate(chunk.places):
        path = folder / str(name)
        try:
            if not path.is_file() or path.stat().st_size > LARGEST_FILE:
                raise InvalidArgument(f"it is not a regular file of at most {LARGEST_FILE >> 20} MiB")
            rows[row] = {reader.name: reader.read(path.read_bytes(), decoding)}
        except InvalidArgument as error:
            chunk.faults[row] = error.message
        except OSError as error:
            chunk.faults[row] = f"it cannot be read: {error.strerror}"
    return numbered(np.array(list(rows), np.intp), list(rows.values()), limit)
