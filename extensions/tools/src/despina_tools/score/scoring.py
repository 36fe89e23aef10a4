"""Runs a chunk's batches. When the model refuses one, it is halved until the rows at fault are alone."""

import collections
from collections.abc import Iterator, Sequence

import pyarrow as pa

from despina import Call, Client, Code, Error
from despina.backend import Array
from despina_predict.answers import with_row_axis
from despina_predict.model import Model
from despina_tools.score.chunks import Chunk
from despina_tools.score.columns import Batch
from despina_tools.score.results import OutputColumns, spread

IN_FLIGHT = 16

_Part = tuple[Array, list[pa.Array]]
"""Some rows' indices, and their results."""


class Scorer:
    def __init__(self, client: Client, model: Model, outputs: Sequence[OutputColumns]) -> None:
        self._client = client
        self._model = model
        self._outputs = outputs
        self._names = [each.slot.name for each in outputs]
        self.fields = [field for each in outputs for field in each.fields]

    def score(self, chunk: Chunk, batches: list[Batch]) -> list[pa.Array]:
        """A column for each of `fields`. Rows that fail are added to the chunk's faults."""
        parts: list[_Part] = []
        running: collections.deque[tuple[Batch, Call]] = collections.deque()
        for batch in batches:
            if len(running) == IN_FLIGHT:
                parts += self._finish(*running.popleft(), chunk)
            running.append((batch, self._start(batch)))
        for batch, call in running:
            parts += self._finish(batch, call, chunk)
        return spread(self.fields, parts, len(chunk.rows))

    def _start(self, batch: Batch) -> Call:
        return self._client.submit(self._model.name, batch.inputs, version=self._model.version, outputs=self._names)

    def _finish(self, batch: Batch, call: Call, chunk: Chunk, *, retried: bool = False) -> Iterator[_Part]:
        count = len(batch.rows)
        try:
            outputs, columns = call.result().outputs, []
            for each in self._outputs:
                if each.slot.name in outputs:
                    columns += each.columns(with_row_axis(outputs[each.slot.name], each.slot, count))
                else:
                    columns += [pa.nulls(count, field.type) for field in each.fields]
        except Error as error:
            if error.code is Code.UNAVAILABLE and not self._client.ready(self._model.name) and retried:
                raise  # No other row would fare better.
            if count > 1:
                for cut in (slice(count // 2), slice(count // 2, None)):
                    half = Batch(batch.rows[cut], {name: array[cut] for name, array in batch.inputs.items()})
                    yield from self._finish(half, self._start(half), chunk, retried=True)
            elif not retried:
                # It may have failed only because the server joined it with a bad row.
                yield from self._finish(batch, self._start(batch), chunk, retried=True)
            else:
                chunk.faults[int(batch.rows[0])] = error.message
        else:
            yield batch.rows, columns
