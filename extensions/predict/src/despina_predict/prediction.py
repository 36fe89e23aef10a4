"""One request to a predict route, from its body to its answer, by callbacks."""

import asyncio
import functools
from collections.abc import Callable
from typing import Any

import orjson

from despina.plugins.errors import Cancelled, Code, Error, InvalidArgument, Unavailable, error_for, explained
from despina.plugins.gateway import DESCRIPTION, TIMING, ModelDescription, Request, Response
from despina.plugins.http import (
    WORTHWHILE,
    Buffer,
    Connection,
    Head,
    Refusal,
    StreamedReply,
    compress,
    decompress,
    error_body,
    prepare,
)
from despina.plugins.json_values import apply_parameters
from despina.plugins.ports import SMALL_ANSWER
from despina.plugins.tasks import offload
from despina_predict.bodies import Envelope
from despina_predict.codec import Codec, Codecs, Decoded
from despina_predict.model import Tensors
from despina_predict.query import Query
from despina_predict.rows import Decoding, size_of

IN_FLIGHT = 8
"""The most batches of one list that are in the engine together."""

_LIGHT = 8 << 10  # Bytes of one row, or of outputs, that take well under a millisecond.
_LIGHT_LIST = 1 << 10  # The same for a body that may have a row in every other byte.
_ATTEMPTS = 8
_JSON = b"Content-Type: application/json\r\n"
_JSON_LINE, _LOWER_JSON_LINE = b"\n" + _JSON, b"\n" + _JSON.lower()
_EVENTS = b"Content-Type: text/event-stream\r\nCache-Control: no-cache\r\nX-Accel-Buffering: no\r\n"
_OBJECT = Envelope.OBJECT


class Target:
    """What a URL and its routing headers ask for. Many requests share one, and `predict` is their action."""

    def __init__(self, codecs: Codecs, model: str, version: str, query: Query, content_coding: str) -> None:
        self.codecs = codecs
        self.model, self.version = model, version
        self.query = query
        self.key = (model, version, query.style)
        self.content_coding = "" if content_coding == "identity" else content_coding
        self.is_sequence = bool(query.parameters.get("sequence_id"))
        self.is_ordinary = not (self.content_coding or query.style.v1)
        self.decoding: Decoding | None = None

    def predict(self, connection: Connection, head: Head, body: Buffer) -> None:
        prediction = Prediction(self, connection, head, bytes(body))
        if (codec := self.codecs.get(self.key)) is None:
            connection.port.tasks.spawn(prediction.describe())
        else:
            prediction.decode(codec)


class Prediction:
    """Decodes a body, runs its batches, and answers exactly once.

    It starts with the codec that was last right. If the engine refuses that one's signature, or the body does not suit
    it and the model has changed, it starts again with the new codec.
    """

    _attempts = 0
    _pinned = ""
    """The version that refused a signature. The next attempt goes there, or a canary could refuse every one."""
    _timing: list[int] | None = None
    _stream: StreamedReply | None = None
    _error: Error | None = None
    _outdated: Response | None = None
    _pumping = False
    _is_routine = True

    # Of the current attempt.
    _codec: Codec
    _envelope: Envelope
    _batches: list[tuple[int, Tensors]]
    """Each with its number of rows. Its outputs replace its inputs."""
    _open: dict[int, Request]
    _sent: int
    _size: int
    """The bytes of the body, the inputs and the outputs."""
    _output_size: int

    def __init__(self, target: Target, connection: Connection, head: Head, body: bytes) -> None:
        self._target = target
        self._connection = connection
        self._head = head
        self._body = body

    async def describe(self, suspect: Codec | None = None, fault: BaseException | None = None) -> None:
        """Start with a fresh description. `fault` is the answer if that shows that `suspect` was right after all."""
        target = self._target
        try:
            description = await self._connection.admission.gateway.call(ModelDescription(target.model, target.version))
            codec = target.codecs.learn(target.key, description)
        except Exception as error:
            target.codecs.pop(target.key, None)
            self._refuse(error)
            return
        self._attempts += 1
        if fault is not None and suspect and (codec.signature == suspect.signature or self._attempts > _ATTEMPTS):
            self._refuse(fault)
        else:
            self._pinned = ""
            self.decode(codec)

    # From the body to batches.

    def decode(self, codec: Codec) -> None:
        self._codec = codec
        target, body, raw = self._target, self._body, self._head.raw
        if target.decoding is None:
            target.decoding = Decoding(self._connection.port.max_body, target.query.pixels)
        is_json = _JSON_LINE in raw or _LOWER_JSON_LINE in raw
        try:
            is_one_row = is_json and target.is_ordinary and body[:1] == b"{"
            if is_one_row and len(body) <= _LIGHT and not codec.reader.takes_images:
                try:
                    row = orjson.loads(body)
                except orjson.JSONDecodeError:
                    pass  # The general path takes more, and says what is wrong with the rest.
                else:
                    self._run_one(codec.reader.read(row, target.decoding))
                    return
            content_type = "application/json" if is_json else self._head.fields.text(b"content-type")
            if len(body) > _LIGHT_LIST or target.content_coding or codec.reader.takes_images:
                self._in_thread(len(body), self._run, self._undecodable, self._decode, content_type, target.decoding)
                return
            decoded = self._decode(content_type, target.decoding)
        except Exception as error:
            self._undecodable(error)
        else:
            self._run(decoded)

    def _decode(self, content_type: str, decoding: Decoding) -> Decoded:
        body = self._body
        if self._target.content_coding:
            body = bytes(decompress(body, self._target.content_coding, decoding.limit))
        hung_up = self._connection.transport.is_closing
        return self._codec.decode(body, content_type, decoding, one_by_one=self._target.is_sequence, hung_up=hung_up)

    def _undecodable(self, error: BaseException) -> None:
        if self._connection.transport.is_closing():
            self._connection.finished(400)
            return
        if isinstance(error, RecursionError):
            error = InvalidArgument("the body is nested too deeply")
        self._connection.port.tasks.spawn(self.describe(self._codec, error))

    def _run_one(self, inputs: Tensors) -> None:
        """One row needs none of a list's bookkeeping. The connection cancels its request at a hang-up."""
        self._envelope = _OBJECT
        connection = self._connection
        if self._attempts and connection.transport.is_closing():
            connection.finished(400)
            return
        try:
            connection.request = request = self._request(inputs)
            if request.model not in connection.admission.routine:
                self._expect(request)
            if self._codec.streams:
                request.streaming = True
                connection.admission.gateway.submit(request, self._event)
            else:
                connection.admission.gateway.submit(request, self._answered_one)
        except Exception as error:
            self._failed(Response(error=explained(error)))

    def _run(self, decoded: Decoded) -> None:
        connection = self._connection
        self._envelope, self._batches, size = decoded
        self._size = len(self._body) + size
        if connection.transport.is_closing():
            connection.finished(400)
        elif not connection.admission.hold(connection, self._size):
            self._refuse(Unavailable(connection.admission.overloaded("http")))
        elif self._envelope is _OBJECT:
            self._run_one(self._batches.pop()[1])
        elif not self._batches:
            # No request will check the codec, or that the model is still there.
            if self._attempts:
                self._answer([], 0)
            else:
                connection.port.tasks.spawn(self.describe())
        else:
            self._open, self._sent, self._error, self._outdated, self._timing = {}, 0, None, None, None
            self._output_size = 0
            connection.on_event = self._on_list_event
            self._pump()

    def _request(self, inputs: Tensors) -> Request:
        target, connection = self._target, self._connection
        query = target.query
        request = Request(target.model, self._pinned or target.version, inputs)
        request.signature = self._codec.signature
        request.id, request.outputs = query.id, query.style.outputs
        if query.timing or connection.admission.log_access:
            request.timed = True
        if query.parameters:
            apply_parameters(request, query.parameters)
        prepare(request, self._head, connection.started)
        return request

    def _expect(self, request: Request) -> None:
        self._is_routine = False
        if overload := self._connection.admission.expect("http", self._connection, request, as_text=True):
            raise Unavailable(overload)

    def _learn(self, response: Response) -> None:
        connection = self._connection
        connection.admission.answered(connection, self._target.model, response, len(self._body), as_text=True)

    # One row.

    def _answered_one(self, response: Response) -> None:
        if response.error is not None:
            self._failed(response)
            return
        if response.parameters:
            self._timing = response.parameters.get(TIMING)
        outputs, size = response.outputs, 0
        if self._codec.writer.has_text:
            size = size_of(outputs)
        else:
            for array in outputs.values():
                size += array.nbytes
        if size > SMALL_ANSWER or not self._is_routine:
            self._learn(response)
        self._answer([(1, outputs)], size)

    def _failed(self, response: Response) -> None:
        """Start again if the failure says only that the model has changed. Nothing is in the engine."""
        target, error = self._target, response.error
        assert error is not None
        self._attempts += 1
        if self._attempts > _ATTEMPTS:
            self._refuse(error)
        elif DESCRIPTION in response.parameters:
            try:
                codec = target.codecs.learn(target.key, response.parameters[DESCRIPTION])
            except Exception as fault:
                self._refuse(fault)
                return
            # A sequence's steps find their version by themselves.
            self._pinned = "" if target.is_sequence else response.version
            self.decode(codec)
        elif self._pinned and error.code is Code.NOT_FOUND and not response.model:
            self._connection.port.tasks.spawn(self.describe())
        else:
            self._refuse(error)

    # A list.

    def _pump(self) -> None:
        """Keep the engine supplied, and end once nothing is left there."""
        if self._pumping:
            return
        self._pumping = True
        window = 1 if self._target.is_sequence else IN_FLIGHT
        while self._error is None and self._sent < len(self._batches) and len(self._open) < window:
            self._send(self._sent)
        self._pumping = False
        if self._open:
            return
        self._connection.on_event = None
        if self._error is None:
            self._answer(self._batches, self._size)
        else:
            self._failed(self._outdated or Response(error=self._error))

    def _send(self, index: int) -> None:
        self._sent += 1
        try:
            request = self._request(self._batches[index][1])
            if request.model not in self._connection.admission.routine:
                self._expect(request)
        except Error as error:
            self._abandon(error)
            return
        request.sequence_start = request.sequence_start and index == 0
        request.sequence_end = request.sequence_end and self._sent == len(self._batches)
        self._open[index] = self._connection.request = request
        self._connection.admission.gateway.submit_or_refuse(request, functools.partial(self._answered_batch, index))

    def _answered_batch(self, index: int, response: Response) -> None:
        del self._open[index]
        if self._error is not None:
            pass  # It was only waited for.
        elif response.error is None:
            self._keep(index, response)
        elif DESCRIPTION in response.parameters and not (self._target.is_sequence and index):
            self._outdated = response
            self._abandon(response.error)
        elif not response.model:
            self._abandon(response.error)
        else:
            first = sum(rows for rows, _ in self._batches[:index])
            last = first + self._batches[index][0] - 1
            where = f"row {first}" if first == last else f"rows {first} to {last}"
            self._abandon(error_for(response.error.code, f"{where}: {response.error.message}"))
        self._pump()

    def _keep(self, index: int, response: Response) -> None:
        connection = self._connection
        self._batches[index] = self._batches[index][0], response.outputs
        size, limit = size_of(response.outputs), connection.port.max_body
        if size > SMALL_ANSWER or not self._is_routine:
            self._learn(response)
        self._size += size
        self._output_size += size
        # The budget of bytes never refuses a request that is alone, and a short row may have a large answer.
        if self._output_size > limit and self._sent < len(self._batches):
            advice = "send fewer rows, or raise --http-max-input-size"
            self._abandon(InvalidArgument(f"the list's outputs exceed the maximum of {limit} bytes; {advice}"))
        elif not connection.admission.hold(connection, self._size):
            self._abandon(Unavailable(connection.admission.overloaded("http")))
        if timing := response.parameters.get(TIMING):
            queue, compute, rows = self._timing or (0, 0, 0)
            self._timing = [max(queue, timing[0]), compute + timing[1], max(rows, timing[2])]

    def _abandon(self, error: Error) -> None:
        self._error = self._error or error
        # Cancelling may answer a request at once, and the list must not end inside this loop.
        pumping, self._pumping = self._pumping, True
        for request in list(self._open.values()):
            self._connection.admission.gateway.cancel(request)
        self._pumping = pumping

    def _on_list_event(self, event: str) -> None:
        if event == "lost":
            self._abandon(Cancelled("the client has hung up"))
            self._pump()

    # A stream.

    def _event(self, response: Response) -> None:
        connection, error = self._connection, response.error
        if self._stream is None:
            if error is not None and response.final:
                self._failed(response)
                return
            self._stream = StreamedReply(connection, 200, _EVENTS)
            connection.on_event = self._on_stream_event
        event = b""
        if error is None and response.outputs:
            try:
                event = b"data: %b\n\n" % self._codec.encode(_OBJECT, [(1, response.outputs)])
            except Exception as fault:
                error = explained(fault)
        if error is not None:
            event = b"event: error\ndata: %b\n\n" % error_body(error.message)
        self._note_timing(response.parameters.get(TIMING))
        self._stream.write(event, last=response.final)

    def _on_stream_event(self, event: str) -> None:
        if self._connection.request is not None:
            self._connection.admission.gateway.pause(self._connection.request, event == "congested")

    # The answer.

    def _answer(self, results: list[tuple[int, Tensors]], size: int) -> None:
        if size > _LIGHT:
            self._in_thread(size, self._reply, self._refuse, self._encode, results)
            return
        try:
            reply = self._encode(results)
        except Exception as error:
            self._refuse(error)
        else:
            self._reply(reply)

    def _encode(self, results: list[tuple[int, Tensors]]) -> tuple[bytes, bytes]:
        text, coding = self._codec.encode(self._envelope, results), self._head.route.coding
        if coding and len(text) >= WORTHWHILE:
            return b"%bContent-Encoding: %b\r\n" % (_JSON, coding.encode()), compress((text,), coding)
        return _JSON, text

    def _reply(self, reply: tuple[bytes, bytes]) -> None:
        headers, text = reply
        if self._timing:
            self._note_timing(self._timing)
            if self._target.query.timing:
                queue, compute, size = self._timing
                values = queue / 1e6, compute / 1e6, size
                headers += b'Server-Timing: queue;dur=%.3f, compute;dur=%.3f, batch;desc="%d"\r\n' % values
        self._connection.reply(200, headers, text)

    def _note_timing(self, timing: list[int] | None) -> None:
        if timing and self._connection.admission.log_access:
            queue_ms, compute_ms = round(timing[0] / 1e6, 3), round(timing[1] / 1e6, 3)
            self._connection.log_fields = {"queue_ms": queue_ms, "compute_ms": compute_ms, "batch_size": timing[2]}

    def _refuse(self, error: BaseException) -> None:
        self._connection.refuse(Refusal.of(explained(error)))

    def _in_thread(
        self, size: int, then: Callable[[Any], None], otherwise: Callable[[BaseException], None], *work: Any
    ) -> None:
        def finish(done: asyncio.Future[Any]) -> None:
            if (error := done.exception()) is None:
                then(done.result())
            else:
                otherwise(error)

        charge = self._connection.admission.charge("http", self._connection)
        offload(size, *work, charge=charge, owner=self._connection.claim().model).add_done_callback(finish)
