"""The flags of `despina score`, and its loop: read a chunk, score it, write it."""

import argparse
import collections
import contextlib
import csv
import dataclasses
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from despina import Server
from despina.plugins.errors import InvalidArgument, quote, suggest
from despina_predict.features import fold, some
from despina_predict.images import SCALES
from despina_predict.model import Model
from despina_predict.rows import RowReader
from despina_tools.files import check_writable, whole_file
from despina_tools.inputs.flags import encoding_name
from despina_tools.inputs.layout import Expected
from despina_tools.score import readers
from despina_tools.score.chunks import Chunk, Source, rows_in_chunk
from despina_tools.score.columns import Batch, TableInputs, folder_inputs
from despina_tools.score.results import OutputColumns
from despina_tools.score.scoring import Scorer
from despina_tools.score.writers import CsvWriter, JsonLinesWriter, ParquetWriter, Writer
from despina_tools.terminal import bounded, counted, note, progress

SOME_ROWS_FAILED = 3
"""The exit status when the output was written, but not every row has a result."""

_FORMATS = {
    ".csv": "csv",
    ".tsv": "csv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
}
_REPORTED = 20


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "despina score",
        description="Run a model on every row of a table, or every file of a folder. It needs no server.",
        epilog=f"The exit status is {SOME_ROWS_FAILED} if the output was written but some rows have no result.",
    )
    add = parser.add_argument
    add("model", type=Path, help="a model's file or folder, or with --name a repository")
    add("input", type=Path, help="a .csv, .tsv, .jsonl or .parquet file, or a folder of files")
    add("-o", "--output", type=Path, required=True, help="a .csv, .tsv, .jsonl or .parquet file")
    add("--name", default="", help="the model to run, if MODEL holds several")
    add("--model-version", default="", metavar="N", help="default: the live one")
    add("--backend-config", action="append", default=[], metavar="[BACKEND,]KEY=VALUE", help="as for serve")
    add("--batch-size", type=bounded(int, 1), default=1, metavar="N", help="rows a request, if max_batch_size is 0")
    add("--whole-outputs", action="store_true", help="if max_batch_size is 0: an output's first axis is not the rows")
    add("--columns", type=_names, default=[], metavar="A,B", help="the columns to send, by name or from 1")
    add("--keep", type=_names, metavar="A,B", help="the columns to pass through (default: all)")
    add("--outputs", type=_names, default=[], metavar="A,B", help="the model's outputs to write (default: all)")
    add("--prefix", default="", metavar="TEXT", help="put this before the name of each new column")
    add("--csv-header", choices=("auto", "yes", "no"), default="auto", help="whether a CSV file has one")
    add("--decimal", choices=(".", ","), default="", metavar="MARK", help="a CSV file's decimal mark, if in doubt")
    add("--encoding", type=encoding_name, default="UTF-8", metavar="NAME", help="of the input, such as cp1252 or gbk")
    add("--empty-rows", choices=("skip", "missing"), default="", help="what a CSV row of empty cells is")
    add("--pixels", choices=list(SCALES), default="", help="how to scale an image's values")
    add("--keep-formulas", action="store_true", help="put no apostrophe before CSV text that starts with = + - or @")
    return parser


def main(arguments: list[str]) -> int:
    flags = _parser().parse_args(arguments)
    check_writable(flags.output, sources=[flags.input, flags.model])
    _format_of(flags.output)
    if not (flags.input.is_dir() or flags.input.is_file()):
        raise InvalidArgument(f"cannot read {flags.input}: it is not a file or a folder")
    if not flags.input.is_dir():
        _format_of(flags.input)
    chosen = {"model_control_mode": "explicit", "load_model": [flags.name]} if flags.name else {}
    with (
        _interrupted_by_sigterm(),
        Server(flags.model, backend_config=flags.backend_config, **chosen) as server,
    ):
        rows, failed = _score(server, _model(server, flags), flags)
    note(f"Wrote {counted(rows, 'row')} to {flags.output}" + (f"; {failed:,} could not be scored." if failed else "."))
    return SOME_ROWS_FAILED if failed else 0


@contextlib.contextmanager
def _interrupted_by_sigterm() -> Iterator[None]:
    """So that a job which is told to stop leaves no draft behind."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _format_of(path: Path) -> str:
    if path.suffix.lower() not in _FORMATS:
        raise InvalidArgument(f"the name of {path} must end in one of {', '.join(_FORMATS)}")
    return _FORMATS[path.suffix.lower()]


def _model(server: Server, flags: argparse.Namespace) -> Model:
    names = [flags.name] if flags.name else sorted({row["name"] for row in server.index(ready=True)})
    if len(names) != 1:
        raise InvalidArgument(f"{flags.model} holds {counted(len(names), 'model')} ({some(names)}); choose with --name")
    description = server.describe(names[0], flags.model_version)
    model = Model.of(names[0], flags.model_version, description["metadata"], description["config"]).in_full_precision()
    if model.decoupled or "sequence_batching" in server.config(model.name, model.version):
        raise InvalidArgument(f"model {quote(model.name)} streams or keeps state, so it has no one answer for a row")
    for name in flags.outputs:
        if name not in model.outputs:
            raise InvalidArgument(f"the model has no output {quote(name)}; it has {some(model.outputs)}")
    # One axis alone may be a row's values, unless it holds texts.
    has_rows = all(len(slot.dims) > 1 or slot.datatype == "BYTES" for slot in model.inputs.values())
    with_rows = model.with_rows(flags.batch_size) if has_rows else model
    if flags.batch_size > 1 and with_rows is model:
        raise InvalidArgument("--batch-size is for a model with max_batch_size 0 whose tensors all start with -1")
    if flags.whole_outputs:
        if flags.batch_size > 1 or model.max_batch_size:
            raise InvalidArgument("--whole-outputs is for a model with max_batch_size 0, and one row a request")
        return dataclasses.replace(with_rows, outputs=model.outputs)
    return with_rows


def _open(model: Model, flags: argparse.Namespace) -> Source:
    if flags.input.is_dir():
        return readers.read_folder(flags.input, flags.output)
    kind, most_rows = _format_of(flags.input), rows_in_chunk(model)
    if kind == "parquet":
        return readers.read_parquet(flags.input, most_rows)
    if kind == "jsonl":
        return readers.read_json_lines(flags.input, flags.encoding, most_rows)
    needed = model.required or list(model.inputs.values())
    named = [name for name in flags.columns if not name.isdecimal()]
    numeric = all(slot.datatype != "BYTES" for slot in needed)
    # Above text, only a number shows that a line is not the header.
    presumed = "yes" if named else "auto" if numeric else "likely"
    header = presumed if flags.csv_header == "auto" else flags.csv_header
    single = len(needed) == 1 and needed[0].is_scalar and len(flags.columns) < 2
    names = set(map(fold, [*named, *RowReader(model).fields]))
    source = readers.read_csv(
        flags.input, Expected(names, header, numeric, single), flags.encoding, most_rows, flags.empty_rows
    )
    if flags.csv_header == "auto" and not numeric and names.isdisjoint(map(fold, source.schema.names)):
        taken, other = ("the header", "no") if source.has_header else ("data", "yes")
        note(f"The first row is read as {taken}. If it is not, add --csv-header={other}.")
    return source


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Gives each fault of the input the file's name."""
    try:
        yield
    except UnicodeError as error:
        encoding = getattr(error, "encoding", "valid").upper()
        raise InvalidArgument(f"{path} is not {encoding} text; name its encoding, as in --encoding=cp1252") from None
    except (InvalidArgument, OSError, csv.Error, pa.ArrowException) as error:
        raise InvalidArgument(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def _kept(source: Source, names: list[str] | None) -> list[int]:
    titles: list[str] = source.schema.names
    for name in names or ():
        if name not in titles:
            raise InvalidArgument(
                f"it has no column {quote(name)}{suggest(name, titles) or f'; it has {some(titles)}'}"
            )
    return [place for place, title in enumerate(titles) if names is None or title in names]


def _check_names(kept: list[str], added: list[str], output: Path) -> None:
    for name, count in collections.Counter([*kept, *added]).items():
        if count > 1 and name in added:
            raise InvalidArgument(f"the output would have two columns named {quote(name)}; add --prefix or --keep")
        if count > 1 and _format_of(output) != "csv":
            raise InvalidArgument(f"the input has {count} columns named {quote(name)}; choose others with --keep")


def _check_types(kept: list[pa.Field], output: Path) -> None:
    """A period is stored as a count that only pandas can turn into a date."""
    for field in kept:
        kind = getattr(field.type, "extension_name", "") or (field.metadata or {}).get(b"ARROW:extension:name", b"")
        if kind in ("pandas.period", b"pandas.period") and _format_of(output) != "parquet":
            fix = "write Parquet, leave it out with --keep, or save it as text"
            raise InvalidArgument(f"column {quote(field.name)} holds pandas' periods, which text cannot show; {fix}")


def _writer(
    file: BinaryIO, schema: pa.Schema, kept: int, source: Source, decimal: str, flags: argparse.Namespace
) -> Writer:
    kind = _format_of(flags.output)
    if kind == "parquet":
        return ParquetWriter(file, schema)
    if kind == "jsonl":
        return JsonLinesWriter(file, kept)
    # Whatever wrote the input can read a result of the same kind.
    delimiter = ";" if source.delimiter == ";" else ","
    if flags.output.suffix.lower() == ".tsv":
        delimiter = "\t"
    return CsvWriter(
        file, schema, delimiter=delimiter, decimal=decimal, bom=source.needs_bom, keep_formulas=flags.keep_formulas
    )


def _score(server: Server, model: Model, flags: argparse.Namespace) -> tuple[int, int]:
    """Returns the number of rows, and of those that failed."""
    outputs = [
        OutputColumns(model.outputs[name], flags.prefix) for name in dict.fromkeys(flags.outputs or model.outputs)
    ]
    scorer = Scorer(server, model, outputs)
    table = None
    make_batches: Callable[[Chunk], list[Batch]]
    with _reading(flags.input):
        source = _open(model, flags)
        kept = _kept(source, flags.keep)
        if flags.input.is_dir():
            make_batches = folder_inputs(model, flags.input, flags.pixels)
        else:
            table = TableInputs(model, source, flags.columns, flags.decimal, flags.pixels)
            make_batches = table.batches
    added = [*scorer.fields, pa.field(f"{flags.prefix}error", pa.string())]
    _check_names([source.schema.names[place] for place in kept], [field.name for field in added], flags.output)
    _check_types([source.schema.field(place) for place in kept], flags.output)
    # The metadata has pandas' index and column types, which hold only while all columns stay.
    metadata = source.schema.metadata if flags.keep is None else None
    schema = pa.schema([*(source.schema.field(place) for place in kept), *added], metadata)

    def read() -> tuple[Chunk, list[Batch]] | None:
        with _reading(flags.input):
            chunk = next(source.chunks, None)
            return None if chunk is None else (chunk, make_batches(chunk))

    rows = failed = 0
    work = read()  # The first rows show the decimal mark.
    decimal = "." if table is None else table.decimal
    with (
        whole_file(flags.output) as file,
        contextlib.closing(_writer(file, schema, len(kept), source, decimal, flags)) as writer,
        progress(source.total, model.name, unit=source.unit, unit_scale=True) as bar,
    ):
        while work is not None:
            chunk, batches = work
            count = len(chunk.rows)
            results = scorer.score(chunk, batches)
            errors = pa.nulls(count, pa.string())
            if chunk.faults:
                errors = pa.array([_printable(chunk.faults.get(row)) for row in range(count)], pa.string())
            columns = [*(chunk.rows.column(place) for place in kept), *results, errors]
            writer.write(pa.record_batch(columns, schema=schema), chunk.lines if flags.keep is None else None)
            for row in sorted(chunk.faults):
                if failed < _REPORTED:
                    note(f"{flags.input}: {source.place} {chunk.places[row]}: {chunk.faults[row]}")
                elif failed == _REPORTED:
                    note(f"More rows have failed. Column {quote(added[-1].name)} of the output has every cause.")
                failed += 1
            rows += count
            bar.update(chunk.progress - bar.n)
            work = read()
    return rows, failed


def _printable(message: str | None) -> str | None:
    """A model's message may hold half a surrogate pair."""
    return message and message.encode(errors="replace").decode()
