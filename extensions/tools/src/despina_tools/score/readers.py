"""Reads CSV, JSON Lines, Parquet or a folder as chunks of columns, in bounded memory."""

import codecs
import csv
import io
import itertools
import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from despina.plugins.errors import InvalidArgument, quote
from despina.plugins.json_values import parse
from despina_tools.inputs.layout import ONE_COLUMN, Expected, find_layout
from despina_tools.score.chunks import JSON_TEXT, MOST_BYTES, Chunk, Source
from despina_tools.terminal import note

FILE = "file"
"""The column in which a folder's rows have their paths."""

_SAMPLE = 1 << 20  # Characters in which a table's layout shows.
_LONGEST_LINE = 64 << 20
_MOST_KEYS = 10_000
_FILES = 32  # In one chunk. A small file may be a large tensor.


def _open_text(path: Path, encoding: str, newline: str) -> io.TextIOWrapper:
    """A byte-order mark overrides `encoding`."""
    file = path.open("rb")
    start = file.peek(3)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif start.startswith(codecs.BOM_UTF8):
        encoding = "utf-8-sig"
    return io.TextIOWrapper(file, encoding, newline=newline)


def _lines(file: io.TextIOWrapper) -> Iterator[str]:
    with file:
        while line := file.readline(_LONGEST_LINE):
            if len(line) == _LONGEST_LINE:
                raise InvalidArgument(f"it has a line of more than {_LONGEST_LINE:,} characters")
            yield line


def read_csv(path: Path, expected: Expected, encoding: str, most_rows: int, empty_rows: str) -> Source:
    with _open_text(path, encoding, "") as file:
        sample = file.read(_SAMPLE).replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in sample:
        raise InvalidArgument("it is not text, or its encoding needs naming, as in --encoding=utf-16-le")
    layout = find_layout(sample, expected)
    csv.field_size_limit(_LONGEST_LINE)
    for title in layout.titles:
        note(f"Skipped line {title.line} as a title: {quote(' '.join(title.filled))}")
    names = layout.header or [str(number + 1) for number in range(layout.usual_columns)]
    if layout.header and layout.delimiter in " \t" and len(names) == layout.usual_columns - 1:
        names = ["", *names]  # R gives its row names no title.
    schema, width = pa.schema([(name, pa.string()) for name in names]), len(names)
    # Spaces after a delimiter are part of a cell, unless the header has them too.
    top = sample.split("\n")[max(layout.first_line - 2, 0)]
    padded = layout.delimiter == " " or f"{layout.delimiter} " in re.sub(r'"[^"]*"', "_", top)
    file = _open_text(path, encoding, "")
    needs_bom = codecs.lookup(file.encoding).name != "utf-8"

    def records() -> Iterator[tuple[int, list[str], str]]:
        """Each row's line, its cells and its fault."""
        skipped, latest = layout.first_line - 1, ""

        def lines() -> Iterator[str]:
            nonlocal latest
            for text in itertools.islice(_lines(file), skipped, None):
                latest = text
                yield text

        reader = csv.reader(lines(), delimiter=layout.delimiter, skipinitialspace=padded, strict=True)
        blanks: list[int] = []
        while True:
            line = skipped + reader.line_num + 1
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if skipped + reader.line_num > line or "end of data" in str(error):
                    # It is not known where the rows that follow begin.
                    raise InvalidArgument(f"line {line} has a quote that is not closed where its cell ends") from None
                # The row is not scored, but it keeps what can be read of its cells, such as its id.
                cells = next(csv.reader([latest.rstrip("\r\n")], delimiter=layout.delimiter, skipinitialspace=padded))
                yield from ((blank, [""], "") for blank in blanks)
                blanks.clear()
                yield line, (cells + [""] * width)[:width], "it has a quote that is not closed where its cell ends"
                continue
            if len(cells) <= 1 and not (cells and (width == 1 or cells[0].strip())):
                if width == 1:
                    blanks.append(line)  # Between values, that is a missing one.
                continue
            yield from ((blank, [""], "") for blank in blanks)
            blanks.clear()
            fault, is_empty = "", not any(cells)
            if len(cells) != width:
                if any(cells[width:]) or any(names[len(cells) :]):
                    fault = f"it has {len(cells)} columns, not {width}"
                cells = (cells + [""] * width)[:width]
            if width > 1 and is_empty:
                if empty_rows == "skip":
                    continue
                if empty_rows != "missing":
                    fault = "it could be a gap or missing values; say --empty-rows=skip or --empty-rows=missing"
            yield line, cells, fault

    def chunks() -> Iterator[Chunk]:
        source, position = records(), 0
        while True:
            taken: list[tuple[int, list[str], str]] = []
            start = position
            while len(taken) < most_rows and position - start < MOST_BYTES // 8:
                if not (more := list(itertools.islice(source, min(64, most_rows - len(taken))))):
                    break
                taken += more
                position = path.stat().st_size if file.closed else os.lseek(file.fileno(), 0, os.SEEK_CUR)
            if not taken:
                return
            lines, cells, faults = zip(*taken, strict=True)
            rows = pa.record_batch([pa.array(column, pa.string()) for column in zip(*cells, strict=True)], schema)
            yield Chunk(rows, lines, position, {row: fault for row, fault in enumerate(faults) if fault})

    delimiter = "," if layout.delimiter == ONE_COLUMN else layout.delimiter
    return Source(schema, chunks(), path.stat().st_size, "B", "line", bool(layout.header), delimiter, needs_bom)


_OBJECT = msgspec.json.Decoder(dict[str, msgspec.Raw])


def _objects(path: Path, encoding: str) -> Iterator[tuple[int, bytes, dict[str, Any] | str]]:
    """Each line's number, its text, and its object or else its fault."""
    for number, line in enumerate(_lines(_open_text(path, encoding, "\n")), 1):
        if text := line.strip().encode():
            try:
                found = parse(text)
            except InvalidArgument as error:
                found = f"it is not JSON: {error.message.partition(': ')[2]}"
            else:
                if type(found) is not dict:
                    found = "it is not a JSON object"
            yield number, text, found


def _kind(value: Any) -> str:
    """Whole numbers that a float would round are apart, since they cannot share a column with fractions."""
    if type(value) is int and abs(value) > 2**53:
        return "long" if abs(value) < 2**63 else "other"
    if type(value) is float and 2**63 <= abs(value) < math.inf:
        return "other"  # It may be a whole number that the parser has rounded.
    return type(value).__name__


def _json_field(name: str, kinds: set[str]) -> pa.Field:
    kinds = kinds - {"NoneType"}
    for allowed, arrow_type in (
        ({"str"}, pa.string()),
        ({"bool"}, pa.bool_()),
        ({"int", "long"}, pa.int64()),
        ({"int", "float"}, pa.float64()),
    ):
        if kinds <= allowed:
            return pa.field(name, arrow_type)
    return pa.field(name, pa.string(), metadata=JSON_TEXT)


def _json_texts(text: bytes, found: dict[str, Any]) -> dict[str, str]:
    """Each value as it was written, or as near to that as can be if the line has a bare NaN."""
    try:
        return {key: bytes(raw).decode() for key, raw in _OBJECT.decode(text).items()}
    except (msgspec.DecodeError, RecursionError):
        return {key: json.dumps(value, ensure_ascii=False) for key, value in found.items()}


def read_json_lines(path: Path, encoding: str, most_rows: int) -> Source:
    """It reads the file twice, since the last line may bring a new key or another type."""
    kinds: dict[str, set[str]] = {}
    total, first_fault, file_size = 0, "it has no rows", path.stat().st_size
    for number, _, found in _objects(path, encoding):
        total += 1
        if isinstance(found, dict):
            for key, value in found.items():
                kinds.setdefault(key, set()).add(_kind(value))
            if len(kinds) > _MOST_KEYS:
                raise InvalidArgument(f"its lines have more than {_MOST_KEYS:,} different keys")
        elif total == 1:
            first_fault = f"line {number}: {found}; JSON Lines has one whole object on each line"
    if not kinds:
        raise InvalidArgument(first_fault)
    schema = pa.schema([_json_field(name, found) for name, found in kinds.items()])
    has_json = any(column.metadata for column in schema)

    def chunk(taken: list[tuple[int, bytes, dict[str, Any] | str]], done: int) -> Chunk:
        objects = [found if isinstance(found, dict) else {} for _, _, found in taken]
        texts = [
            _json_texts(it[1], found) if has_json and found else {} for it, found in zip(taken, objects, strict=True)
        ]
        columns = [
            pa.array([each.get(column.name) for each in (texts if column.metadata else objects)], column.type)
            for column in schema
        ]
        return Chunk(
            pa.record_batch(columns, schema),
            [number for number, _, _ in taken],
            done,
            faults={row: found for row, (_, _, found) in enumerate(taken) if isinstance(found, str)},
            absent={row: kinds.keys() - found.keys() for row, found in enumerate(objects) if len(found) < len(kinds)},
            lines=[text if isinstance(found, dict) else None for _, text, found in taken],
        )

    def chunks() -> Iterator[Chunk]:
        taken, size, done = [], 0, 0
        # Lines that have been added since the first reading may have other keys and types.
        for done, item in enumerate(itertools.islice(_objects(path, encoding), total), 1):
            taken.append(item)
            size += len(item[1]) + len(kinds)
            if len(taken) == most_rows or size > MOST_BYTES // 8 or done == total:
                yield chunk(taken, done)
                taken, size = [], 0
        if path.stat().st_size != file_size or done != total:
            raise InvalidArgument("it changed while it was being read")

    return Source(schema, chunks(), total, "row", "line")


def read_parquet(path: Path, most_rows: int) -> Source:
    file = pq.ParquetFile(path, pre_buffer=False, buffer_size=256 << 10)
    groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
    widest = max((group.total_byte_size // group.num_rows for group in groups if group.num_rows), default=0)
    size = max(1, min(most_rows, MOST_BYTES // (widest + 1)))

    schema, ids = file.schema_arrow, _range_index(file.schema_arrow, file.metadata.num_rows)
    if ids is not None:
        schema = _with_index_column(schema, ids[0])

    def chunks() -> Iterator[Chunk]:
        done = 0
        with file:
            for number in range(len(groups)):
                for rows in file.iter_batches(size, row_groups=[number], use_threads=False):
                    if ids is not None:
                        rows = rows.append_column(ids[0], pa.array(ids[1][done : done + len(rows)], pa.int64()))
                    done += len(rows)
                    yield Chunk(rows, range(done - len(rows) + 1, done + 1), done)

    return Source(schema, chunks(), file.metadata.num_rows, "row", "row")


def _range_index(schema: pa.Schema, rows: int) -> tuple[str, range] | None:
    """The name and values of an index of evenly spaced ids, which pandas saves only in the file's metadata."""
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and isinstance(index["name"], str) and index["name"] not in schema.names:
            ids = range(index["start"], index["stop"], index["step"])
            return (index["name"], ids) if len(ids) == rows else None
    return None


def _with_index_column(schema: pa.Schema, name: str) -> pa.Schema:
    """As pandas describes an index that it has saved as a column."""
    column = {"name": name, "field_name": name, "pandas_type": "int64", "numpy_type": "int64", "metadata": None}
    described = schema.pandas_metadata
    described |= {"index_columns": [name], "columns": [*described["columns"], column]}
    metadata = schema.metadata | {b"pandas": json.dumps(described).encode()}
    return schema.append(pa.field(name, pa.int64())).with_metadata(metadata)


def _files(folder: Path, skipped: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """By name, at any depth, without hidden ones. A link back to a folder `above` is not followed."""
    above |= {folder.resolve()}
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            if path.resolve() != skipped:
                yield path
        elif path.resolve() not in above:
            yield from _files(path, skipped, above)


def read_folder(folder: Path, output: Path) -> Source:
    """A row has only its file's path, and the model's input is read from there."""
    schema, skipped = pa.schema([(FILE, pa.string())]), output.resolve()

    def chunks() -> Iterator[Chunk]:
        paths, done = _files(folder, skipped), 0
        while taken := [str(path.relative_to(folder)) for path in itertools.islice(paths, _FILES)]:
            done += len(taken)
            names = [os.fsencode(name).decode(errors="backslashreplace") for name in taken]
            yield Chunk(pa.record_batch([pa.array(names)], schema), taken, done)

    return Source(schema, chunks(), sum(1 for _ in _files(folder, skipped)), "file", "file")
