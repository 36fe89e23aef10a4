"""Scores a Ray Data set with a model of a repository."""

import collections
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from despina import Call
from despina.plugins.errors import InvalidArgument, Unsupported, quote, suggest
from despina.plugins.tensors import Array
from despina_ray.columns import InputColumn, column_of
from despina_ray.hosting import start_server

_IN_FLIGHT = 64  # Requests at once: enough to keep every instance and every step busy.


class Scorer:
    """A callable for `Dataset.map_batches` that adds a model's outputs to each row.

    `path` is a repository, a model's folder or a model file. `inputs` and `outputs` map tensors' names to columns'
    names; by default they are the same, and every output is kept. The other options are those of `despina.Server`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: str,
        *,
        version: int | str = "",
        inputs: Mapping[str, str] | None = None,
        outputs: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        self._model, self._version = model, version
        self._server = start_server([os.fspath(path)], [model], options)
        try:
            self._prepare(self._server.config(model, version), inputs or {}, outputs)
        except BaseException:
            self._server.close()
            raise

    def _prepare(self, config: dict[str, Any], inputs: Mapping[str, str], outputs: Mapping[str, str] | None) -> None:
        if "sequence_batching" in config and not config["sequence_batching"]["iterative_sequence"]:
            raise Unsupported(f"model '{self._model}' runs sequences, and a data set's rows have no order to give it")
        if config.get("model_transaction_policy", {}).get("decoupled"):
            raise Unsupported(f"model '{self._model}' is decoupled, but scoring needs one response for each row")
        entries = {side: {entry["name"]: entry for entry in config[side]} for side in ("input", "output")}
        for side, given in (("input", inputs), ("output", outputs or {})):
            for name in given:
                if name not in entries[side]:
                    hint = suggest(name, entries[side]) or f"; it has {', '.join(entries[side])}"
                    raise InvalidArgument(f"model '{self._model}' has no {side} {quote(name)}{hint}")
        self._batch_size: int = config["max_batch_size"]
        self._inputs = [InputColumn(entry, inputs.get(name, name)) for name, entry in entries["input"].items()]
        self._optional = {name for name, entry in entries["input"].items() if entry["optional"] and name not in inputs}
        self._outputs = dict(outputs or {name: name for name in entries["output"]})
        self._scalars = {name for name, entry in entries["output"].items() if entry["dims"] == [1]}

    def __call__(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        inputs = [each for each in self._inputs if each.column in batch or each.name not in self._optional]
        self._check_columns(inputs, batch)
        columns = [np.asarray(batch[each.column]) for each in inputs]
        if not (groups := list(self._groups(inputs, columns))):
            return {**batch, **{column: np.empty(0) for column in self._outputs.values()}}
        parts = list(self._run(inputs, columns, groups))
        order = np.concatenate(groups)
        return dict(batch) | {
            column: column_of([part[name] for part in parts], order, name in self._scalars)
            for name, column in self._outputs.items()
        }

    def _check_columns(self, inputs: Sequence[InputColumn], batch: Mapping[str, Array]) -> None:
        for each in inputs:
            if each.column not in batch:
                hint = suggest(each.column, batch) or f"; it has {', '.join(map(quote, batch))}"
                raise InvalidArgument(f"the data set has no column {quote(each.column)} for input '{each.name}'{hint}")
        for column in self._outputs.values():
            if column in batch:
                raise InvalidArgument(
                    f"the data set has a column {quote(column)} already; rename the output with `outputs`"
                )
        if not inputs:
            raise InvalidArgument(f"the data set has no column for any input of model '{self._model}'")

    def _groups(self, inputs: Sequence[InputColumn], columns: Sequence[Array]) -> Iterator[list[int]]:
        """The rows of each request: of one shape, and no more than the model takes."""
        alike = collections.defaultdict(list)
        for row, shapes in enumerate(zip(*map(InputColumn.shapes, inputs, columns), strict=True)):
            alike[shapes].append(row)
        size = self._batch_size or 1
        for rows in alike.values():
            yield from (rows[start : start + size] for start in range(0, len(rows), size))

    def _run(
        self, inputs: Sequence[InputColumn], columns: Sequence[Array], groups: Sequence[list[int]]
    ) -> Iterator[dict[str, Array]]:
        calls: collections.deque[tuple[Call, int]] = collections.deque()
        try:
            for rows in groups:
                tensors = {each.name: each.tensor(column[rows]) for each, column in zip(inputs, columns, strict=True)}
                if not self._batch_size:
                    tensors = {name: tensor[0, ...] for name, tensor in tensors.items()}
                call = self._server.submit(self._model, tensors, version=self._version, outputs=self._outputs)
                calls.append((call, len(rows)))
                if len(calls) >= _IN_FLIGHT:
                    yield self._rows_of(*calls.popleft())
            while calls:
                yield self._rows_of(*calls.popleft())
        finally:
            for call, _ in calls:
                call.cancel()

    def _rows_of(self, call: Call, count: int) -> dict[str, Array]:
        outputs = call.result().outputs
        parts = {name: tensor if self._batch_size else tensor[np.newaxis] for name, tensor in outputs.items()}
        for name in self._outputs:
            if (found := len(parts.get(name, ()))) != count:
                raise InvalidArgument(f"model '{self._model}' gave {found} rows of '{name}' for {count} rows of input")
        return parts

    def __del__(self) -> None:
        # Ray Data calls this when it ends an actor, which lets the model finalize.
        if hasattr(self, "_server"):
            self._server.close()
