"""JSON objects whose keys are features, as pandas and most services write rows."""

from collections.abc import Mapping, Sequence
from typing import Any

from despina.plugins.errors import InvalidArgument, quote, suggest
from despina_predict.features import find_names, match_features, some, with_codes
from despina_predict.model import Model, Slot
from despina_predict.numbers import read_number
from despina_tools.inputs.values import Reading, order_chosen, takes
from despina_tools.terminal import note


def as_records(document: Any, model: Model) -> Any:
    """A list of objects, if the document is a table in another of pandas' layouts, or such a list under one key."""
    if not isinstance(document, dict):
        return document
    columns, data = document.get("columns"), document.get("data")
    if isinstance(columns, list) and isinstance(data, list) and "columns" not in model.inputs:
        if not all(isinstance(row, list) and len(row) == len(columns) for row in data):
            raise InvalidArgument(f"each row of its 'data' must be a list of {len(columns)} values, as 'columns' is")
        if len(set(map(str, columns))) < len(columns):
            raise InvalidArgument("a name appears twice in its 'columns'")
        return [dict(zip(map(str, columns), row, strict=True)) for row in data]
    if not document or document.keys() & {*model.inputs, "inputs", "data"}:
        return document
    values = list(document.values())
    if len(values) == 1 and isinstance(values[0], list) and values[0] and isinstance(values[0][0], dict):
        return values[0]
    features = {name for slot in model.inputs.values() for name in slot.feature_names}
    if features and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if features and all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
        if features & values[0].keys():
            return values  # Records by their index.
        return [{name: column[index] for name, column in document.items()} for index in values[0]]
    return document


class Records:
    """Reads the records of one file as rows of an input."""

    def __init__(self, slot: Slot, reading: Reading) -> None:
        self._slot = slot
        self._reading = reading
        self._keys = list(reading.columns)

    def fits(self, record: Mapping[str, Any]) -> bool:
        """Whether an object that names no input is a record, and not a request with a mistyped name."""
        if self._keys or self._slot.feature_names:
            return True
        flat = not any(isinstance(value, (list, dict)) for value in record.values())
        return flat and len(record) > 1 and takes(self._slot, len(record), self._reading)

    def row(self, record: Mapping[str, Any]) -> Any:
        keys, values = list(record), list(record.values())
        if self._slot.feature_names and not self._keys:
            places = match_features(self._slot, keys, "key")
        else:
            if not self._keys:
                self._keys = keys
                note(
                    f"The model has no feature names, so the keys are sent in this order (see --columns): {some(keys)}"
                )
            found = _find(self._keys, keys)
            places = [found[index] for index in order_chosen(self._slot, self._keys)]
        row = with_codes([values[place] for place in places], self._slot)
        return row if self._slot.datatype == "BYTES" else list(map(_unquoted, row))


def _unquoted(value: Any) -> Any:
    """Records that were made from a CSV file hold its cells as text. With a comma, a number is ambiguous."""
    return read_number(value) if isinstance(value, str) and "," not in value else value


def _find(wanted: Sequence[str], keys: Sequence[str]) -> list[int]:
    places = []
    for name, place in zip(wanted, find_names(wanted, keys, "key"), strict=True):
        if place is None:
            raise InvalidArgument(f"it has no key {quote(name)}{suggest(name, keys)}")
        places.append(place)
    return places
