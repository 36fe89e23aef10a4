"""Cuts requests into rows, and joins rows into batches."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from despina.plugins.errors import InvalidArgument, quote
from despina_predict.model import Model, Tensors


def rows_of(model: Model, requests: Iterable[Tensors]) -> list[Tensors]:
    """Requests of one row each. A model that does not batch has no rows to take apart."""
    if not model.max_batch_size:
        return list(requests)
    rows = []
    for request in requests:
        if len(counts := {len(array) for array in request.values()} or {1}) > 1:
            sizes = " and ".join(f"{quote(name)} has {len(array)}" for name, array in request.items())
            raise InvalidArgument(f"the inputs have different numbers of rows: {sizes}")
        rows += [{name: array[row : row + 1] for name, array in request.items()} for row in range(counts.pop())]
    return rows


def check_complete(model: Model, requests: Iterable[Tensors]) -> None:
    for request in requests:
        if missing := [slot for slot in model.required if slot.name not in request]:
            raise InvalidArgument(f"model {quote(model.name)} also needs input {', '.join(map(str, missing))}")


def _form(row: Tensors) -> object:
    return {name: array.shape for name, array in row.items()}


def _join(rows: Sequence[Tensors]) -> Tensors:
    return rows[0] if len(rows) == 1 else {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


def batches_up_to(rows: Iterable[Tensors], size: int) -> Iterator[Tensors]:
    """Every row once, in order."""
    for _, alike in itertools.groupby(rows, _form):
        while batch := list(itertools.islice(alike, size)):
            yield _join(batch)


def fullest_batch(rows: Sequence[Tensors], size: int) -> Tensors:
    """Up to `size` rows of the commonest shape. If no two have one shape, a row is repeated."""
    alike = max(_by_form(rows), key=len)
    return _join((alike if len(alike) > 1 else alike * 2)[:size])


def _by_form(rows: Sequence[Tensors]) -> Iterable[list[Tensors]]:
    groups: dict[str, list[Tensors]] = {}
    for row in rows:
        groups.setdefault(repr(_form(row)), []).append(row)
    return groups.values()


def batches_of(model: Model, rows: Sequence[Tensors], size: int) -> list[Tensors]:
    """Batches of exactly that size, each of rows with one shape. Rows repeat to fill them."""
    if size > max(model.max_batch_size, 1):
        raise InvalidArgument(f"-b is {size}, but model {quote(model.name)} has max_batch_size {model.max_batch_size}")
    if size == 1:
        return list(rows)
    return [
        _join([alike[(start + offset) % len(alike)] for offset in range(size)])
        for alike in _by_form(rows)
        for start in range(0, len(alike), size)
    ]
