"""The options in a URL's query. A body holds only fields, so that no name is reserved there."""

import contextlib
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl

from despina.plugins.errors import InvalidArgument, quote, suggest
from despina.plugins.gateway import Request
from despina.plugins.json_values import apply_parameters, parse
from despina_predict.answers import Style
from despina_predict.images import SCALES

_FOR_MODEL = "parameters."
_FOR_ENGINE = ("priority", "timeout", "sequence_id", "sequence_start", "sequence_end")

OPTIONS: dict[str, tuple[dict[str, Any], str]] = {
    "outputs": ({"type": "string"}, "Only these outputs, with commas between them."),
    "top": ({"type": "integer", "minimum": 0}, "Only so many of the best labels. 0 gives the scores alone."),
    "files": ({"type": "string"}, "Give these BYTES outputs as files."),
    "nan": ({"enum": ["null", "text"]}, "Write NaN and the infinities as null, or as strings."),
    "pixels": ({"enum": list(SCALES)}, "How to scale an image's values."),
    "timing": ({"type": "boolean"}, "Add the header Server-Timing."),
    "id": ({"type": "string"}, "The request's id, for the model, logs and traces."),
    "priority": ({"type": "integer", "minimum": 0}, "The priority level."),
    "timeout": ({"type": "integer", "minimum": 0}, "The most microseconds to wait in the queue."),
    "sequence_id": ({"type": "string"}, "The sequence that the rows are steps of."),
    "sequence_start": ({"type": "boolean"}, "The first row starts the sequence."),
    "sequence_end": ({"type": "boolean"}, "The last row ends the sequence."),
}
"""The schema and the meaning of each."""


@dataclass(frozen=True)
class Query:
    style: Style
    pixels: str
    timing: bool
    id: str
    parameters: dict[str, Any]
    """As the `parameters` of a request to `infer`."""


def read_query(query: bytes, *, v1: bool) -> Query:
    given: dict[str, str] = {}
    for key, text in parse_qsl(query.decode(errors="replace"), keep_blank_values=True):
        if key not in OPTIONS and not key.startswith(_FOR_MODEL):
            hint = suggest(key, OPTIONS) or f"; a parameter for the model is written {_FOR_MODEL}NAME"
            raise InvalidArgument(f"unknown option {quote(key)} in the URL{hint}")
        if key in given:
            raise InvalidArgument(f"the URL has option {quote(key)} twice")
        given[key] = text
    top, timing, pixels = given.get("top"), given.get("timing", "false"), given.get("pixels", "")
    if top is not None and not (top.isascii() and top.isdecimal() and len(top) < 10):
        raise InvalidArgument(f"option 'top' is {quote(top)} but must be a whole number, 0 or more")
    if timing not in ("true", "false"):
        raise InvalidArgument(f"option 'timing' is {quote(timing)} but must be true or false")
    if (nan := given.get("nan", "null")) not in ("null", "text"):
        raise InvalidArgument(f"option 'nan' is {quote(nan)} but must be null or text")
    if pixels and pixels not in SCALES:
        raise InvalidArgument(f"option 'pixels' is {quote(pixels)} but must be one of {', '.join(SCALES)}")
    parameters = {
        key.removeprefix(_FOR_MODEL): _scalar(text)
        for key, text in given.items()
        if key in _FOR_ENGINE or key.startswith(_FOR_MODEL)
    }
    if "sequence_id" in given and type(parameters["sequence_id"]) not in (int, str):
        parameters["sequence_id"] = given["sequence_id"]
    apply_parameters(Request("", "", {}), parameters)  # It raises if one is not valid.
    files, outputs = (tuple(filter(None, given.get(key, "").split(","))) for key in ("files", "outputs"))
    style = Style(v1, None if top is None else int(top), files, outputs, nan == "text")
    return Query(style, pixels, timing == "true", given.get("id", ""), parameters)


def _scalar(text: str) -> Any:
    """A number, a boolean or a quoted string if it is one in JSON, and otherwise the text."""
    with contextlib.suppress(InvalidArgument):
        if isinstance(value := parse(text.encode()), (int, float, str)):
            return value
    return text
