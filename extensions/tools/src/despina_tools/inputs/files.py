"""Reads a file of inputs by its kind."""

import io
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from despina.backend import Array, read_text
from despina.plugins.errors import InvalidArgument
from despina.plugins.repository import EncodingError
from despina.plugins.tensors import bytes_array
from despina_predict import images
from despina_predict.model import Model, Slot, Tensors
from despina_predict.values import typed
from despina_tools.inputs.documents import from_bytes, only_slot, read_json
from despina_tools.inputs.values import Reading, dims_of, one_row, shaped
from despina_tools.terminal import note

MIB = 1 << 20
TEXT_LIMIT = 64 * MIB
BINARY_LIMIT = 1024 * MIB

_TABLES, _JSON, _ARRAYS = (".csv", ".tsv"), (".json", ".jsonl", ".ndjson"), (".npy", ".npz")
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
SUFFIXES = (*_TABLES, *_JSON, *_ARRAYS, *_WORKBOOKS, *images.SUFFIXES, ".txt")


def read_file(path: Path, model: Model, slots: Sequence[Slot], reading: Reading) -> list[list[Tensors]]:
    """Streams of requests for these inputs. `-` is standard input, and a folder has a file named after each input."""
    if str(path) == "-" or path.is_fifo():
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, f"input{path.suffix}")
            copy.write_bytes(sys.stdin.buffer.read(BINARY_LIMIT + 1) if str(path) == "-" else _bytes(path))
            try:
                return read_file(copy, model, slots, reading)
            except InvalidArgument as error:
                name = "standard input" if str(path) == "-" else str(path)
                raise InvalidArgument(error.message.replace(str(copy), name)) from None
    try:
        return _read(path, model, slots, reading)
    except InvalidArgument as error:
        raise InvalidArgument(error.message if str(path) in error.message else f"{path}: {error.message}") from None


def _read(path: Path, model: Model, slots: Sequence[Slot], reading: Reading) -> list[list[Tensors]]:
    suffix = path.suffix.lower()
    if path.is_dir():
        present = [slot for slot in slots if not slot.optional or (path / slot.name).exists()]
        return [[{slot.name: _raw(_bytes(path / slot.name), slot, reading) for slot in present}]]
    if suffix in _WORKBOOKS:
        raise InvalidArgument("it is a workbook; save the sheet as CSV")
    if suffix in _ARRAYS:
        return [[_arrays(path, model, slots, reading)]]
    if suffix in _JSON:
        return read_json(_text(path, reading), model, slots, reading)
    if suffix in _TABLES:
        return [_table(_text(path, reading), slots, reading)]
    takes_files = [slot for slot in slots if slot.datatype == "BYTES" or (slot.datatype, slot.dims) == ("UINT8", (-1,))]
    if suffix in images.SUFFIXES or (takes_files and sum(not slot.optional for slot in slots) <= 1):
        slot = only_slot(slots)
        if slot not in takes_files and suffix in images.SUFFIXES:
            return [[{slot.name: _image(_bytes(path), slot, reading)}]]
        if slot in takes_files:
            data = _text(path, reading).removesuffix("\n").encode() if suffix == ".txt" else _bytes(path)
            return [[{slot.name: _raw(data, slot, reading)}]]
    text = _text(path, reading)
    if text.lstrip().startswith(("{", "[")):
        return read_json(text, model, slots, reading)
    return [_table(text, slots, reading)]


def _image(data: bytes, slot: Slot, reading: Reading) -> Array:
    dims = dims_of(slot, reading)
    if images.layout(dims) is None:
        raise InvalidArgument(
            f"input {slot} does not show where an image's channels go; give its sizes, as --shape {slot.name}:3,224,224"
        )
    array = images.read_image(data, slot, dims, reading.pixels, BINARY_LIMIT)
    if not reading.pixels and (scale := images.default_scale(slot, dims)) != "0..255":
        note(f"Pixels are scaled as --pixels={scale}. That must be how the model was trained.")
    return array


def _text(path: Path, reading: Reading) -> str:
    try:
        return read_text(path, limit=TEXT_LIMIT, encoding=reading.encoding)
    except EncodingError as error:
        raise InvalidArgument(f"{error.message}, or name its encoding, as in --encoding=cp1252") from None


def _table(text: str, slots: Sequence[Slot], reading: Reading) -> list[Tensors]:
    # pandas takes half a second to import, which other kinds of input need not wait for.
    from despina_tools.inputs.tables import read_table

    return read_table(text, slots, reading)


def _bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size <= BINARY_LIMIT:
            with path.open("rb") as file:
                if len(data := file.read() if path.is_file() else file.read(BINARY_LIMIT + 1)) <= BINARY_LIMIT:
                    return data
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
    raise InvalidArgument(f"{path} is larger than the limit of {BINARY_LIMIT // MIB} MiB")


def _raw(data: bytes, slot: Slot, reading: Reading) -> Array:
    return one_row(bytes_array([data], [1]) if slot.datatype == "BYTES" else from_bytes(data, slot), slot, reading)


def _arrays(path: Path, model: Model, slots: Sequence[Slot], reading: Reading) -> Tensors:
    data = _bytes(path)
    try:
        loaded = np.load(io.BytesIO(data), allow_pickle=False)
        if not isinstance(loaded, np.ndarray) and sum(each.file_size for each in loaded.zip.filelist) > BINARY_LIMIT:
            raise InvalidArgument(f"it unpacks to more than the limit of {BINARY_LIMIT // MIB} MiB")
        arrays = {only_slot(slots).name: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        cause = "it is not a numpy file of numbers or strings" if "pickle" in str(error) else str(error)
        raise InvalidArgument(f"numpy cannot read it: {cause}") from None
    return {name: shaped(typed(array, model.input(name)), model.input(name), reading) for name, array in arrays.items()}
