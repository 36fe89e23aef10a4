"""The flags that say what to send."""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path

from despina.plugins.errors import InvalidArgument, quote
from despina.plugins.tensors import fits, show_shape
from despina_predict.images import SCALES
from despina_predict.model import Model, Tensors
from despina_tools.client.wire import Parameters
from despina_tools.inputs.batches import check_complete, rows_of
from despina_tools.inputs.files import read_file
from despina_tools.inputs.generated import generate
from despina_tools.inputs.values import Reading

GENERATED = ("random", "zero")


def add_input_flags(parser: argparse.ArgumentParser, data_help: str = "") -> None:
    group = parser.add_argument_group("the inputs")
    if data_help:
        group.add_argument("--input-data", action="append", default=[], metavar="SOURCE", help=data_help)
    group.add_argument(
        "--shape",
        type=_shape,
        action="append",
        default=[],
        metavar="NAME:A,B",
        help="an input's sizes, without the batch dimension",
    )
    group.add_argument(
        "--request-parameter",
        type=_parameter,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a number, true, false or text; perf_analyzer's NAME:VALUE:TYPE works too",
    )
    group.add_argument("--columns", default="", metavar="A,B", help="the columns to use, by name or from 1")
    group.add_argument("--csv-header", choices=("auto", "yes", "no"), default="auto", help="whether a CSV file has one")
    group.add_argument("--decimal", choices=(".", ","), metavar="MARK", help="a CSV file's decimal mark, if in doubt")
    group.add_argument(
        "--encoding", type=encoding_name, default="UTF-8", metavar="NAME", help="of text files, such as cp1252 or gbk"
    )
    group.add_argument(
        "--empty-rows", choices=("skip", "missing"), help="whether a row of empty cells is a gap or missing values"
    )
    group.add_argument("--totals", choices=("skip", "send"), help="what to do with a row that looks like totals")
    group.add_argument("--pixels", choices=list(SCALES), help="how to scale an image's values")


def encoding_name(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(f"{quote(name)} is not an encoding, such as cp1252 or gbk") from None
    return name


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition(":")
    if not name or not re.fullmatch(r"\[?\d{1,9}([,x] ?\d{1,9})*\]?", sizes, re.ASCII):
        raise argparse.ArgumentTypeError(f"{quote(text)} is not like pixels:3,224,224")
    return name, tuple(map(int, re.findall(r"\d+", sizes)))


def _parameter(text: str) -> tuple[str, bool | int | float | str]:
    match = re.fullmatch(r"([^=:]+):(.*):(bool|int|string)|([^=]+)=(.*)", text, re.DOTALL)
    if match is None:
        raise argparse.ArgumentTypeError(f"{quote(text)} is not NAME=VALUE")
    name, value = (match[1], match[2]) if match[3] else (match[4], match[5])
    try:
        parsed = value if match[3] == "string" else json.loads(value)
    except (ValueError, RecursionError):
        parsed = value
    if match[3] in ("bool", "int") and type(parsed).__name__ != match[3]:
        raise argparse.ArgumentTypeError(f"{quote(value)} is not {'an int' if match[3] == 'int' else 'true or false'}")
    if type(parsed) is int and not -(2**63) <= parsed < 2**63:
        raise argparse.ArgumentTypeError(f"{quote(value)} does not fit 64 bits")
    return name, parsed if isinstance(parsed, (bool, int, float, str)) else value


def parameters_of(flags: argparse.Namespace) -> Parameters:
    return dict(flags.request_parameter)


def reading_of(flags: argparse.Namespace, model: Model, *, shared: bool = False) -> Reading:
    """If the flags are `shared` by several models, a shape for another model's input is passed over."""
    shapes = {name: dims for name, dims in flags.shape if not shared or name in model.inputs}
    for name, dims in shapes.items():
        if not fits(dims, (slot := model.input(name)).dims):
            hint = "; leave out the batch dimension" if slot.batched and fits(dims[1:], slot.dims) else ""
            raise InvalidArgument(f"--shape {show_shape(dims)} does not fit input {slot}{hint}")
    columns = [name.strip() for name in flags.columns.split(",") if name.strip()]
    return Reading(
        shapes,
        columns,
        header=flags.csv_header,
        decimal=flags.decimal or "",
        pixels=flags.pixels or "",
        encoding=flags.encoding,
        empty_rows=flags.empty_rows or "",
        totals=flags.totals or "",
    )


def load_rows(
    sources: Sequence[str], model: Model, reading: Reading, count: int = 1, free_size: int = 0
) -> list[list[Tensors]]:
    """The values of `--input-data`, as streams of requests of one row. `count` is how many to make up."""
    streams = []
    for source in sources or ["random"]:
        if source in GENERATED:
            streams.append(generate(model, reading, count, zero=source == "zero", free_size=free_size))
        else:
            streams += read_file(Path(source), model, list(model.inputs.values()), reading)
    for stream in streams:
        check_complete(model, stream)
    return [rows_of(model, stream) for stream in streams]
