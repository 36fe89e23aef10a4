"""Writes the kept columns and the results as CSV, JSON Lines or Parquet."""

import csv
import io
from collections.abc import Sequence
from typing import Any, BinaryIO, Protocol

import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from despina_tools.score.chunks import is_json
from despina_tools.score.results import as_plain

# What a spreadsheet would run, and those of them that it would only read as numbers.
_FORMULA = r"^( *[=+\-@]|[\t\r])"
_NUMBER = r"^ *([+-]?([0-9][0-9.,' ]*|[.,][0-9]+)([eE][+-]?[0-9]+)?|-) *$"


class Writer(Protocol):
    def write(self, rows: pa.RecordBatch, lines: Sequence[bytes | None] | None) -> None:
        """`lines` has each row's own JSON object, if all of that is kept."""

    def close(self) -> None: ...


def _json(value: Any) -> bytes:
    return orjson.dumps(value, default=as_plain, option=orjson.OPT_NON_STR_KEYS)


def _with_short_floats(column: pa.Array) -> pa.Array:
    """FP32 as the FP64 of its shortest digits: 0.1, not 0.10000000149011612."""
    inner, depth = column.type, 0
    while pa.types.is_list(inner):
        inner, depth = inner.value_type, depth + 1
    if inner != pa.float32():
        return column
    for element in (pa.string(), pa.float64()):
        for _ in range(depth):
            element = pa.list_(element)
        column = column.cast(element)
    return column


class ParquetWriter:
    def __init__(self, file: BinaryIO, schema: pa.Schema) -> None:
        # Floats seldom repeat, and looking for repeats is most of the cost of writing them.
        repeating = [field.name for field in schema if not pa.types.is_floating(field.type)]
        self._writer = pq.ParquetWriter(file, schema, use_dictionary=repeating)

    def write(self, rows: pa.RecordBatch, lines: Sequence[bytes | None] | None) -> None:
        self._writer.write_batch(rows)

    def close(self) -> None:
        self._writer.close()


class JsonLinesWriter:
    def __init__(self, file: BinaryIO, kept: int) -> None:
        """The first `kept` columns are the input's."""
        self._file = file
        self._kept = kept

    def write(self, rows: pa.RecordBatch, lines: Sequence[bytes | None] | None) -> None:
        if lines is not None:
            rows = rows.select(range(self._kept, rows.num_columns))
        columns, names = [], rows.schema.names
        for field, column in zip(rows.schema, rows.columns, strict=True):
            values = _with_short_floats(column).to_pylist()
            columns.append([value and orjson.Fragment(value) for value in values] if is_json(field) else values)
        texts = [_json(dict(zip(names, row, strict=True))) for row in zip(*columns, strict=True)]
        if lines is not None:
            texts = [
                b"%b,%b" % (line[:-1], text[1:]) if line and line[1:-1].strip() else text
                for line, text in zip(lines, texts, strict=True)
            ]
        self._file.write(b"\n".join(texts) + b"\n")

    def close(self) -> None:
        pass


class CsvWriter:
    def __init__(
        self, file: BinaryIO, schema: pa.Schema, *, delimiter: str, decimal: str, bom: bool, keep_formulas: bool
    ) -> None:
        self._text = io.TextIOWrapper(file, "utf-8-sig" if bom else "utf-8", newline="")
        self._writer = csv.writer(self._text, delimiter=delimiter)
        self._decimal = decimal
        self._keep_formulas = keep_formulas
        self._writer.writerow(self._as_text(pa.array(schema.names, pa.string())).to_pylist())

    def write(self, rows: pa.RecordBatch, lines: Sequence[bytes | None] | None) -> None:
        columns = (self._cells(field, column) for field, column in zip(rows.schema, rows.columns, strict=True))
        self._writer.writerows(zip(*(column.to_pylist() for column in columns), strict=True))

    def _cells(self, field: pa.Field, column: pa.Array) -> pa.Array:
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        kind = column.type
        if pa.types.is_floating(kind):
            text = column.cast(pa.float32() if kind == pa.float16() else kind).cast(pa.string())
            return pc.replace_substring(text, ".", self._decimal)
        if is_json(field):
            column = pa.array(list(map(_unquoted, column.to_pylist())), pa.string())
        elif (pa.types.is_primitive(kind) and not pa.types.is_duration(kind)) or pa.types.is_decimal(kind):
            return column.cast(pa.string())
        elif kind not in (pa.string(), pa.large_string()):
            values = _with_short_floats(column).to_pylist()
            column = pa.array([_unquoted(_json(value).decode()) for value in values], pa.string())
        return self._as_text(column.cast(pa.string()))

    def _as_text(self, column: pa.Array) -> pa.Array:
        """With an apostrophe before each cell that a spreadsheet would take for a formula."""
        if self._keep_formulas:
            return column
        runs = pc.and_not(pc.match_substring_regex(column, _FORMULA), pc.match_substring_regex(column, _NUMBER))
        return pc.if_else(runs, pc.binary_join_element_wise("'", column, ""), column)

    def close(self) -> None:
        self._text.detach()


def _unquoted(text: str | None) -> str | None:
    """JSON as a cell: a string is its own text, and null is empty."""
    if text is None or text == "null":
        return None
    return str(orjson.loads(text)) if text.startswith('"') else text
