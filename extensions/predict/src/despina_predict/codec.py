"""A model's codec, which is compiled once from its description, and the codecs that one process remembers."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from despina.plugins.errors import Cancelled, InvalidArgument
from despina.plugins.json_values import TOO_DEEP
from despina.plugins.tasks import expect_work
from despina_predict.answers import AnswerWriter, Style, to_json
from despina_predict.bodies import Envelope, read_body, read_v1_body
from despina_predict.images import PixelBudget
from despina_predict.model import Model, Tensors
from despina_predict.rows import ARRAY_OVERHEAD, Decoding, RowReader, batches, size_of

_MOST_CODECS = 1024
_ANY_NUMBER_OF_ROWS = 2**62

CodecKey = tuple[str, str, Style]
"""A model's name, the version in the URL, and the style."""


class Decoded(NamedTuple):
    envelope: Envelope
    batches: list[tuple[int, Tensors]]
    """Each with its number of rows."""
    size: int
    """In bytes."""


class Codec:
    """Turns bodies into tensors and tensors into bodies. It never changes, so any thread may use it."""

    def __init__(self, name: str, description: dict[str, Any], style: Style) -> None:
        self.signature: str = description["signature"]
        model = Model.of(name, "", description["metadata"], description["config"]).in_full_precision()
        # For TensorFlow Serving's clients, rows are the first axis of a tensor whether or not the server batches.
        self.model = model.with_rows(_ANY_NUMBER_OF_ROWS) if style.v1 else model
        self.streams = model.decoupled
        self.reader = RowReader(self.model)
        self.writer = AnswerWriter(self.model, style)
        self._v1 = style.v1

    def decode(
        self, body: bytes, content_type: str, decoding: Decoding, *, one_by_one: bool, hung_up: Callable[[], bool]
    ) -> Decoded:
        """It asks `hung_up` before each row, and gives up once that is true."""
        envelope, rows = read_v1_body(body, self.reader) if self._v1 else read_body(body, content_type, self.reader)
        if self.streams and envelope is not Envelope.OBJECT:
            path = f"/v2/models/{self.model.name}/predict"
            raise InvalidArgument(f"model '{self.model.name}' streams its answers, so send one object to {path}")
        if self.reader.takes_images:
            decoding = replace(decoding, budget=PixelBudget())
        expect_work(len(rows) * ARRAY_OVERHEAD)
        size = 0

        def tensors() -> Iterator[Tensors]:
            nonlocal size
            for number, row in enumerate(rows):
                if hung_up():
                    raise Cancelled("the client has hung up")
                rows[number] = None  # The parsed values take more memory than the tensors.
                try:
                    inputs = self.reader.read(row, decoding)
                except (InvalidArgument, RecursionError) as error:
                    cause = error.message if isinstance(error, InvalidArgument) else TOO_DEEP
                    alone = envelope in (Envelope.OBJECT, Envelope.TENSORS)
                    raise InvalidArgument(cause if alone else f"row {number}: {cause}") from None
                size += size_of(inputs) or ARRAY_OVERHEAD  # A row with no inputs takes memory too.
                if size > decoding.limit:
                    raise InvalidArgument(
                        f"decoded, the request exceeds the maximum of {decoding.limit} bytes at row {number}; "
                        "send fewer rows, or raise --http-max-input-size"
                    )
                yield inputs

        made = []
        for count, batch in batches(tensors(), 1 if one_by_one else max(self.model.max_batch_size, 1)):
            size -= (count - 1) * len(batch) * ARRAY_OVERHEAD  # Its rows now share one array for each input.
            made.append((count, batch))
        return Decoded(envelope, made, size)

    def encode(self, envelope: Envelope, results: list[tuple[int, Tensors]]) -> bytes:
        """`results` has the number of rows and the outputs of each batch."""
        write = self.writer.write
        if envelope is Envelope.OBJECT:
            return to_json(write(results[0][1], 1)[0])
        if envelope is Envelope.TENSORS:
            return to_json({"outputs": write(results[0][1], 1)[0]})
        if envelope is Envelope.COLUMNS and not self.writer.bare:
            answers = [answer for rows, outputs in results for answer in write(outputs, rows)]
            return to_json({"outputs": {name: [answer[name] for answer in answers] for name in self.writer.names}})
        # A batch at a time, so that other threads get their turns.
        listed = b"[%b]" % b",".join(to_json(write(outputs, rows))[1:-1] for rows, outputs in results)
        if envelope is Envelope.LIST:
            return listed
        return (b'{"predictions":%b}' if envelope is Envelope.INSTANCES else b'{"outputs":%b}') % listed


class Codecs(dict[CodecKey, Codec]):
    """The codec that last suited each URL.

    One may be out of date at any moment, and nothing tries to prevent that. Instead each request carries its codec's
    signature, and the engine runs it only on a version that has the same.
    """

    def learn(self, key: CodecKey, description: dict[str, Any]) -> Codec:
        codec = self.pop(key, None)
        if codec is None or codec.signature != description["signature"]:
            codec = Codec(key[0], description, key[2])
        if len(self) >= _MOST_CODECS:
            del self[next(iter(self))]
        self[key] = codec
        return codec
