"""Finds the rows in a request's body, whatever its content type."""

import encodings.aliases
import enum
import logging
import re
from typing import Any
from urllib.parse import parse_qsl

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from despina.plugins.errors import InvalidArgument, quote
from despina.plugins.inference import LIGHT, TooMany
from despina.plugins.json_values import parse
from despina.plugins.tasks import reserve
from despina_predict.features import some
from despina_predict.rows import Cell, RowReader, check_escapes

MAX_PARTS = 1000
MAX_ROWS = 1 << 19  # Of columns. As many as a list of objects may have.
_ROW_COST = 192  # The bytes of a small dict.
_FORM = "application/x-www-form-urlencoded"
_STARTS_AS_JSON = re.compile(rb"(\xef\xbb\xbf)?\s*[{\[]")
# Not every codec of Python: punycode takes quadratic time, and each unknown name that is looked up stays in memory.
_CHARSETS = frozenset({*encodings.aliases.aliases, *encodings.aliases.aliases.values()})

# It logs every fault that it also raises, so any client could fill the log.
logging.getLogger("python_multipart").setLevel(logging.CRITICAL)


class Envelope(enum.Enum):
    """How the rows came, and so how their answers go."""

    OBJECT = enum.auto()
    LIST = enum.auto()
    INSTANCES = enum.auto()
    COLUMNS = enum.auto()
    """v1's `inputs`, with a batch axis."""
    TENSORS = enum.auto()
    """v1's `inputs`, for a model that has no batch axis."""


def read_body(body: bytes, content_type: str, reader: RowReader) -> tuple[Envelope, list[Any]]:
    kind = content_type.partition(";")[0].strip().lower()
    if kind == "multipart/form-data":
        return Envelope.OBJECT, [_row(_parts(body, content_type))]
    # `curl -d` calls any body a form.
    if kind == _FORM and not _STARTS_AS_JSON.match(body, 0, LIGHT):
        return Envelope.OBJECT, [_row(_form_fields(body))]
    only = reader.only_input
    # A browser calls any string text/plain.
    takes_text = only is not None and only.slot.datatype == "BYTES"
    if kind in ("", "application/json", _FORM) or kind.endswith("+json") or (kind == "text/plain" and not takes_text):
        document = parse(body)
        return (Envelope.LIST, document) if type(document) is list else (Envelope.OBJECT, [document])
    if only is None or not only.takes_files:
        raise InvalidArgument(
            f"a body of type {quote(kind)} needs a model with one required input, which takes a file; send the fields "
            f"{some(reader.fields)} as application/json or multipart/form-data"
        )
    if kind == "text/plain" and (charset := parse_options_header(content_type)[1].get(b"charset")):
        body = _as_utf8(body, charset.decode("latin-1"))
    return Envelope.OBJECT, [{only.name: body}]


def _as_utf8(body: bytes, charset: str) -> bytes:
    name = charset.lower().replace("-", "_")
    if name not in _CHARSETS:
        raise InvalidArgument(f"the charset {quote(charset)} is not known; send UTF-8")
    try:
        return body.decode(name).encode()
    except (LookupError, ValueError):
        raise InvalidArgument(f"the body is not text in the charset {quote(charset)}") from None


def read_v1_body(body: bytes, reader: RowReader) -> tuple[Envelope, list[Any]]:
    document = parse(body)
    if type(document) is not dict or ("instances" in document) == ("inputs" in document):
        raise InvalidArgument("the body must be an object with either 'instances' or 'inputs'")
    if unknown := document.keys() - {"instances", "inputs", "signature_name"}:
        raise InvalidArgument(f"unknown key {quote(min(unknown))} beside the rows")
    if document.get("signature_name") not in (None, "", "serving_default"):
        raise InvalidArgument("a model has one signature, so leave out 'signature_name'")
    if "instances" in document:
        if type(document["instances"]) is not list:
            raise InvalidArgument("'instances' must be a list of rows")
        return Envelope.INSTANCES, document["instances"]
    inputs = document["inputs"]
    if not reader.model.max_batch_size:
        return Envelope.TENSORS, [inputs]
    if type(inputs) is list:
        return Envelope.COLUMNS, inputs
    if type(inputs) is not dict or not inputs or any(type(column) is not list for column in inputs.values()):
        raise InvalidArgument("'inputs' must be a list of rows, or an object with such a list for each field")
    if len(set(map(len, inputs.values()))) > 1:
        sizes = some(f"{name}: {len(column)}" for name, column in inputs.items())
        raise InvalidArgument(f"the fields of 'inputs' have different numbers of rows: {sizes}")
    if len(next(iter(inputs.values()))) > MAX_ROWS:
        raise TooMany(MAX_ROWS, "rows in 'inputs'")
    reserve(len(next(iter(inputs.values()))) * _ROW_COST)
    return Envelope.COLUMNS, [dict(zip(inputs, row, strict=True)) for row in zip(*inputs.values(), strict=True)]


def _row(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """A name that is repeated gives a list."""
    values: dict[str, list[Any]] = {}
    for name, value in fields:
        values.setdefault(name, []).append(value)
    return {name: each[0] if len(each) == 1 else each for name, each in values.items()}


def _form_fields(body: bytes) -> list[tuple[str, Any]]:
    try:
        check_escapes(text := body.decode())
        pairs = parse_qsl(text, True, strict_parsing=True, errors="strict", max_num_fields=MAX_PARTS)
    except ValueError:
        raise InvalidArgument("the body is neither JSON nor a form; a file needs its own Content-Type") from None
    return [(name, Cell(value)) for name, value in pairs]


class _Parts:
    """Collects what `MultipartParser` finds."""

    def __init__(self) -> None:
        self.fields: list[tuple[str, Any]] = []
        self.ended = False
        self._headers = bytearray()
        self._content = bytearray()

    def on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._headers += data[start:end].lower()

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._headers += b":" + data[start:end]

    def on_header_end(self) -> None:
        self._headers += b"\n"

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        self._content += data[start:end]

    def on_part_end(self) -> None:
        header = re.search(rb"^content-disposition:(.*)", self._headers, re.MULTILINE)
        options = parse_options_header(bytes(header[1]) if header else b"")[1]
        if b"name" not in options:
            raise ValueError("a part has no name")
        if len(self.fields) == MAX_PARTS:
            raise ValueError(f"it has more than {MAX_PARTS} parts")
        name, content = options[b"name"].decode(), bytes(self._content)
        self._headers, self._content = bytearray(), bytearray()
        if b"filename" not in options:
            self.fields.append((name, Cell(content.decode())))
        elif content or options[b"filename"]:  # A browser sends a part even if no file was chosen.
            self.fields.append((name, content))

    def on_end(self) -> None:
        self.ended = True


def _parts(body: bytes, content_type: str) -> list[tuple[str, Any]]:
    parts = _Parts()
    callbacks: Any = {name: getattr(parts, name) for name in vars(_Parts) if name.startswith("on_")}
    try:
        if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
            raise ValueError("its Content-Type has no boundary")
        MultipartParser(boundary, callbacks).write(body)
        if not parts.ended:
            raise ValueError("it ends before its last boundary")
    except UnicodeDecodeError:
        raise InvalidArgument("a part of the form is not UTF-8 text; send a file with a filename") from None
    except (FormParserError, ValueError) as error:
        raise InvalidArgument(f"the body is not valid multipart/form-data: {error}") from None
    return parts.fields
