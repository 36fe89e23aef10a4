"""Reads a request that was sent as multipart/form-data."""

import io
import logging
import math
from typing import Any

from python_multipart import FormParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from despina_openai.errors import Refusal
from despina_openai.schema import Object

_MAX_PARTS = 32

# It logs every fault that it also raises, so any client could fill the log.
logging.getLogger("python_multipart").setLevel(logging.CRITICAL)


def read_form(body: bytes, content_type: str) -> Object:
    """A file is bytes, and any other part is text. The parts named `NAME[]` make a list. Empty text is left out."""
    kind, options = parse_options_header(content_type)
    if kind != b"multipart/form-data" or not options.get(b"boundary"):
        raise Refusal("the request must be multipart/form-data, as from: curl -F model=NAME -F file=@FILE", None)
    parts: list[tuple[str, str | bytes]] = []
    ended: list[bool] = []

    def add(name: bytes, value: str | bytes) -> None:
        if len(parts) == _MAX_PARTS:
            raise ValueError(f"it has more than {_MAX_PARTS} parts")
        parts.append((name.decode(), value))

    def on_field(field: Any) -> None:
        add(field.field_name, (field.value or b"").decode())

    def on_file(file: Any) -> None:
        content: io.BytesIO = file.file_object
        add(file.field_name, content.getvalue())

    # The body is in memory already, so nothing is gained by a temporary file.
    config: Any = {"MAX_MEMORY_FILE_SIZE": math.inf}
    try:
        boundary = options[b"boundary"]
        parser = FormParser(kind.decode(), on_field, on_file, lambda: ended.append(True), boundary, config=config)
        parser.write(body)
        if not ended:
            raise ValueError("it ends before its last boundary")
    except UnicodeDecodeError:
        raise Refusal("a part of the form is not UTF-8 text; send a file with a filename", None) from None
    except (FormParserError, ValueError) as error:
        raise Refusal(f"the body is not valid multipart/form-data: {error}", None) from None
    fields: Object = {}
    for name, value in parts:
        if name.removesuffix("[]") in fields and not (name.endswith("[]") and isinstance(fields[name[:-2]], list)):
            raise Refusal("a field of the form is given twice", name[:80])
        if name.endswith("[]"):
            fields.setdefault(name[:-2], []).append(value)
        elif value != "":
            fields[name] = value
    return fields
