"""`despina infer`: send something to a model, and print its answer for a person or as JSON."""

import argparse
import contextlib
import json
import secrets
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from despina.backend import Array
from despina.plugins.errors import Error, InvalidArgument, quote, suggest
from despina.plugins.tensors import show_shape
from despina_predict.features import some
from despina_predict.model import Model, Tensors
from despina_tools.client.endpoint import Endpoint
from despina_tools.client.flags import add_server_flags
from despina_tools.client.remote import Remote, connect
from despina_tools.client.wire import Query, as_list, sequence_step, widened
from despina_tools.inputs.batches import batches_up_to
from despina_tools.inputs.flags import add_input_flags, parameters_of, reading_of
from despina_tools.inputs.words import read_words
from despina_tools.terminal import bounded, plain, progress, table

_TOP = 5
_SHOWN = 12


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("despina infer", description="Send inputs to a model and print its answer.")
    parser.add_argument("model")
    parser.add_argument(
        "inputs",
        nargs="*",
        metavar="[NAME=]VALUE",
        help="text, numbers such as 1,2,3, a file (image, .csv, .json, .npy, .npz, .txt) or - for standard input; "
        "with none, the model's inputs and outputs are listed",
    )
    parser.add_argument("-o", "--output", action="append", default=[], metavar="NAME", help="ask only for this output")
    parser.add_argument(
        "--top",
        type=bounded(int, 0, 10**6),
        metavar="K",
        help=f"show the K highest classes, or with 0 the values (default: {_TOP} if the output has labels)",
    )
    parser.add_argument(
        "--json", action="store_true", help="print a line of JSON for each row, with no tensor cut short"
    )
    add_input_flags(parser)
    add_server_flags(parser)
    return parser


def main(arguments: list[str]) -> int:
    flags = _parser().parse_intermixed_args(arguments)
    with connect(Endpoint.from_flags(flags)) as remote:
        model = remote.model(flags.model, flags.model_version).in_full_precision()
        if not flags.inputs and model.required:
            print("\n".join(_signature(model)))
            return 0
        rows = read_words(flags.inputs, model, reading_of(flags, model))
        tops = _outputs(remote, model, flags.output, flags.top)
        queries = _queries(remote, model, rows, tops, flags)
        if model.decoupled:
            for query in queries:
                _print_stream(remote.stream(model, query), flags.json)
            return 0
        with progress(len(rows), model.name, unit="row", delay=1) as bar:
            answers = (row for query in queries for row in _rows(model, query, remote.infer(model, query)))
            for number, answer in enumerate(answers, 1):
                if flags.json:
                    lines = [
                        json.dumps({name: _plain_data(array, tops.get(name, 0)) for name, array in answer.items()})
                    ]
                else:
                    lines = [line for name, array in answer.items() for line in _show(name, array, tops.get(name, 0))]
                    lines = _numbered(lines, number, len(rows))
                bar.write("\n".join(lines))
                bar.update()
    return 0


def _signature(model: Model) -> list[str]:
    lines = table(
        (
            (side, slot.name, slot.datatype, show_shape(slot.shape), "optional" if slot.optional else "")
            for side, slots in (("input", model.inputs), ("output", model.outputs))
            for slot in slots.values()
        ),
        left=5,
    )
    for slot in model.inputs.values():
        if slot.features:
            rows = [(str(number), each.name, some(each.categories)) for number, each in enumerate(slot.features, 1)]
            lines += ["", f"The features of {plain(slot.name)}:", *(f"  {line}" for line in table(rows, left=3))]
    return lines


def _outputs(remote: Remote, model: Model, asked: Sequence[str], top: int | None) -> dict[str, int]:
    for name in asked:
        if name not in model.outputs:
            hint = suggest(name, model.outputs) or f"; it has {', '.join(model.outputs)}"
            raise InvalidArgument(f"model {quote(model.name)} has no output {quote(name)}{hint}")
    if top and model.decoupled:
        raise InvalidArgument(f"--top does not apply to model {quote(model.name)}, which streams its responses")
    labelled = _labelled(remote, model)
    ranked = labelled or {name for name, slot in model.outputs.items() if top and slot.datatype != "BYTES"}
    count = _TOP if top is None else top
    return {name: count if name in ranked and not model.decoupled else 0 for name in asked or model.outputs}


def _labelled(remote: Remote, model: Model) -> set[str]:
    """The outputs with labels, which an ensemble's get from the steps that make them."""
    names = {entry["name"] for entry in model.config.get("output", ()) if entry.get("label_filename")}
    names |= {name for name, slot in model.outputs.items() if slot.labels}
    with contextlib.suppress(Error):
        for step, member in zip(model.steps, remote.members(model), strict=True):
            names |= {step["output_map"].get(name) for name in _labelled(remote, member)} & model.outputs.keys()
    return names


def _queries(
    remote: Remote, model: Model, rows: list[Tensors], tops: Mapping[str, int], flags: argparse.Namespace
) -> Iterator[Query]:
    parameters = parameters_of(flags)
    if remote.keeps_state(model) and "sequence_id" not in parameters:
        number = 1 + secrets.randbelow(2**31 - 1)
        for index, row in enumerate(rows):
            step = sequence_step(str(number) if model.text_sequence_ids else number, index == 0, index == len(rows) - 1)
            yield Query(row, tops, {**parameters, **step})
        return
    largest = max((sum(array.nbytes for array in row.values()) for row in rows), default=0)
    size = 1 if model.decoupled or "sequence_id" in parameters else min(model.max_batch_size, 2**24 // (largest + 1))
    yield from (Query(batch, tops, parameters) for batch in batches_up_to(rows, max(size, 1)))


def _rows(model: Model, query: Query, answer: Tensors) -> list[Tensors]:
    answer = {name: answer[name] for name in (*query.outputs, *answer) if name in answer}
    count = len(next(iter(query.inputs.values()))) if model.max_batch_size and query.inputs else 0
    if not count or any(array.shape[:1] != (count,) for array in answer.values()):
        return [answer]
    return [{name: array[row, ...] for name, array in answer.items()} for row in range(count)]


def _classes(array: Array) -> list[dict[str, Any]]:
    parts = (item.decode(errors="replace").split(":", 2) for item in array.ravel())
    return [{"score": float(part[0]), "index": int(part[1]), "label": "".join(part[2:])} for part in parts]


def _plain_data(array: Array, top: int = 0) -> Any:
    if top and array.dtype.hasobject:
        return _classes(array)
    if array.dtype.kind == "f" and array.dtype.itemsize < 8:
        # The shortest digits that give the same value: 0.1, not 0.10000000149011612.
        array = array.astype(str).astype(np.float64)
    return as_list(array, "backslashreplace")


def _show(name: str, array: Array, top: int) -> list[str]:
    name = plain(name)
    if top and array.dtype.hasobject:
        classes = [(each["label"] or f"class {each['index']}", f"{each['score']:.4f}") for each in _classes(array)]
        return [f"{name}:", *(f"  {line}" for line in table(classes, left=1))]
    if array.dtype.hasobject and array.size == 1:
        return f"{name}: {_text(array.item())}".split("\n")
    values = [_value(item) for item in widened(array).ravel()[:_SHOWN].tolist()]
    if array.size > _SHOWN:
        values.append(f"... ({array.size - _SHOWN:,} more; --json prints all)")
    is_short_row = array.size <= _SHOWN and array.size == max(array.shape, default=1)
    shape = "" if is_short_row else f" {show_shape(array.shape)}"
    return [f"{name}{shape}: {', '.join(values)}"]


def _value(item: object) -> str:
    if isinstance(item, bytes):
        return plain(json.dumps(item.decode(errors="backslashreplace"), ensure_ascii=False))
    return f"{item:.6g}" if isinstance(item, float) else str(item).lower()


def _text(data: bytes) -> str:
    try:
        return plain(data.decode(), "\n\t")
    except UnicodeDecodeError:
        return f"({len(data):,} bytes that are not text)"


def _numbered(lines: list[str], number: int, total: int) -> list[str]:
    if total == 1:
        return lines
    label = f"row {number:<{len(str(total))}}  "
    return [(" " * len(label) if index else label) + line for index, line in enumerate(lines)]


def _print_stream(answers: Iterator[Tensors], as_json: bool) -> None:
    """Pieces of text run together, as a language model's should."""
    unfinished = False
    try:
        for answer in answers:
            arrays = list(answer.values())
            if as_json:
                print(json.dumps({name: _plain_data(array) for name, array in answer.items()}))
            elif len(arrays) == 1 and arrays[0].dtype.hasobject and arrays[0].size == 1:
                print(_text(arrays[0].item()), end="")
                unfinished = True
            else:
                print("\n".join(line for name, array in answer.items() for line in _show(name, array, 0)))
            sys.stdout.flush()
    finally:
        if unfinished:
            print()
