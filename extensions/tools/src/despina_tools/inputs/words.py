"""Inputs as they are typed on a command line: a file, text or numbers, each perhaps after NAME=."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from despina.plugins.errors import InvalidArgument, quote, suggest
from despina_predict.features import with_codes
from despina_predict.model import Model, Slot, Tensors
from despina_predict.numbers import read_number
from despina_predict.values import typed
from despina_tools.inputs.batches import check_complete, rows_of
from despina_tools.inputs.documents import only_slot, read_json
from despina_tools.inputs.files import SUFFIXES, read_file
from despina_tools.inputs.values import Reading, one_row, shaped


def read_words(words: Sequence[str], model: Model, reading: Reading) -> list[Tensors]:
    """Requests of one row. Words for the same input add rows, and an input with one row goes with every other row."""
    groups: dict[str, list[str]] = {}
    for word in words:
        name = max((name for name in model.inputs if word.startswith(f"{name}=")), key=len, default="")
        groups.setdefault(name, []).append(word[len(name) + 1 :] if name else word)
    unnamed = [slot for slot in model.inputs.values() if slot.name not in groups]
    columns = []
    for name, values in groups.items():
        slots = [model.inputs[name]] if name else unnamed
        if not name:
            for value in values:
                _refuse_unknown_name(value, model, slots)
        if not slots:
            raise InvalidArgument(f"{quote(values[0])} is left over: every input already has a value")
        columns.append(rows_of(model, [each for value in values for each in _read(value, model, slots, reading)]))
    if len(counts := {len(column) for column in columns} - {1}) > 1:
        raise InvalidArgument(f"the inputs have different numbers of rows: {' and '.join(map(str, sorted(counts)))}")
    rows = [
        {name: array for column in columns for name, array in column[row % len(column)].items()}
        for row in range(max(counts, default=1))
    ]
    check_complete(model, rows)
    return rows


def _refuse_unknown_name(word: str, model: Model, slots: Sequence[Slot]) -> None:
    named = None if os.path.exists(word) else re.match(r"([\w.:/-]+)=", word)
    # Text may hold an equals sign, so only a near miss counts as a mistyped name there.
    if named and (suggest(named[1], model.inputs) or not any(slot.datatype == "BYTES" for slot in slots)):
        model.input(named[1])


def _read(word: str, model: Model, slots: Sequence[Slot], reading: Reading) -> list[Tensors]:
    path = Path(word)
    # A lone word such as `test` is text, even beside a file of that name.
    like_a_path = bool(path.suffix) or "/" in word or not any(slot.datatype == "BYTES" for slot in slots)
    is_file = like_a_path and os.path.exists(word) and not os.path.isdir(word)
    if word == "-" or is_file or (path.suffix.lower() in SUFFIXES and not re.search(r"\s|://", word)):
        return [request for stream in read_file(path, model, slots, reading) for request in stream]
    if re.match(r'\s*\{\s*"', word) and sum(not slot.optional for slot in slots) > 1:
        return read_json(word, model, slots, reading)[0]
    slot = only_slot(slots)
    if slot.datatype == "BYTES":
        return [{slot.name: one_row(typed([word], slot), slot, reading)}]
    try:
        if word.lstrip().startswith(("[", "{")):
            return read_json(word, model, slots, reading)[0]
        numbers = _numbers(word.strip(), slot)
    except InvalidArgument as error:
        raise InvalidArgument(f"{quote(word)} is neither a file nor values for input {slot}: {error}") from None
    return [{slot.name: shaped(typed(numbers, slot), slot, reading)}]


def _numbers(word: str, slot: Slot) -> list[object]:
    if not word:
        raise InvalidArgument("it is empty")
    if not any(feature.categories for feature in slot.features):
        return [read_number(part) for part in re.split(r"\s*,\s*|\s+", word)]
    # A category may hold a space.
    values = with_codes(word.split(",") if "," in word or len(slot.features) == 1 else word.split(), slot)
    return [read_number(value) if isinstance(value, str) else value for value in values]
