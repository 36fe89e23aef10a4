"""ModelInfer and ModelStreamInfer."""

import asyncio
import collections
import functools
from time import monotonic_ns

from despina.builtin.grpc.calls import Caller, status_of
from despina.builtin.grpc.codec import TakesLong, decode, encode, encode_for_stream, encode_stream_error, identify
from despina.builtin.grpc.interface import Buffer, Message, Refusal, Status, Stream
from despina.builtin.grpc.offloading import TINY, decode_if_quick, decode_in_thread, encode_in_thread
from despina.plugins.errors import Unavailable
from despina.plugins.gateway import Request, Response
from despina.plugins.inference import DECOUPLED, Decoded, ResponsePlan, add_parameters, decoding_fault
from despina.plugins.ports import SMALL_ANSWER, Claim, Holder
from despina.plugins.tasks import Tasks, call_or_defer, defer, turn_is_spent

NO_MESSAGE = "the call ended without a request message"

_MAX_OPEN = 1024  # Requests of one stream, past which its client is made to wait.
_tasks = Tasks()


class Infer(Holder):
    """One ModelInfer call, from its message to its reply, by callbacks alone."""

    __slots__ = ("_caller", "_forwarded", "_gone", "_plan", "_request", "_routine", "_size", "_started", "_stream")

    def __init__(self, caller: Caller, stream: Stream) -> None:
        self._caller = caller
        self._stream = stream
        self._forwarded = caller.forwarded(stream) if caller.forwards else None
        self._started = 0
        self._gone = False
        self._request: Request | None = None

    def message(self, data: Buffer) -> None:
        if self._started:
            self._stream.finish(Status.UNIMPLEMENTED, "ModelInfer takes one message; use ModelStreamInfer")
            self.cancelled()
            return
        self._started = monotonic_ns()
        self._size = size = len(data)
        if overload := self._caller.admission.admit("grpc", self, size):
            self._stream.finish(Status.UNAVAILABLE, overload)
            self._caller.record(self._stream, self._started, "", Status.UNAVAILABLE)
            return
        try:
            decoded = decode(data) if size <= TINY else decode_if_quick(data, self._caller.admission, self)
        except Exception as error:
            _tasks.spawn(self._slowly(data, error))
        else:
            if decoded is None:
                _tasks.spawn(self._slowly(data, None))
            else:
                self._submit(*decoded)

    async def _slowly(self, data: Buffer, error: Exception | None) -> None:
        """Decode in a thread, unless that has failed already, and explain a failure."""
        admission = self._caller.admission
        if error is None:
            try:
                decoded = await decode_in_thread(data, admission, self)
            except Exception as fault:
                error = fault
            else:
                return self._fail(Refusal(Status.CANCELLED, "")) if self._gone else self._submit(*decoded)
        model, version, _ = identify(data)
        return self._fail(await decoding_fault(admission.gateway, model, version, error))

    def _submit(self, request: Request, plan: ResponsePlan) -> None:
        request.wire, request.received, request.read_header = "GRPC", self._started, self._stream.header
        if self._forwarded:
            add_parameters(request, self._forwarded)
        self._request, self._plan = request, plan
        admission = self._caller.admission
        self._routine = routine = request.model in admission.routine and request.shared_memory is None
        try:
            if not routine and (overload := admission.expect("grpc", self, request)):
                raise Unavailable(overload)
            admission.gateway.submit(request, self._answer)
        except Exception as error:
            self._fail(error)

    def _answer(self, response: Response, encoded: asyncio.Future[Message] | None = None) -> None:
        if response.error is not None:
            return self._fail(response.error)
        try:
            message = encode(response, self._plan) if encoded is None else encoded.result()
        except TakesLong:
            job = encode_in_thread(encode, response, self._plan)
            return job.add_done_callback(functools.partial(self._answer, response))
        except Exception as error:
            return self._fail(error)
        admission = self._caller.admission
        if (not self._routine or type(message) is not bytes or len(message) > SMALL_ANSWER) and self._request:
            admission.answered(self, self._request.model, response, self._size)
        admission.release(self)
        self._stream.reply(message)
        if admission.log_access:
            self._caller.record(self._stream, self._started, response.id, Status.OK, model=response.model)
        self._request = None
        return None

    def _fail(self, error: BaseException) -> None:
        status, message = status_of(error)
        self._stream.finish(status, message)
        self._caller.admission.release(self)
        request, self._request = self._request, None
        request_id, model = ("", "") if request is None else (request.id, request.model)
        self._caller.record(self._stream, self._started, request_id, status, model=model)

    def half_closed(self) -> None:
        if not self._started:
            self._stream.finish(Status.UNIMPLEMENTED, NO_MESSAGE)

    def congested(self, congested: bool) -> None:
        pass

    def cancelled(self) -> None:
        self._gone = True
        if self._request is not None:
            call_or_defer(self._caller.admission.gateway.cancel, self._request)

    def claim(self) -> Claim:
        claim = self._stream.claim()
        return claim if self._request is None else Claim(*claim[:3], self._request.model)

    def drop(self, message: str) -> None:
        self._stream.finish(Status.UNAVAILABLE, message)
        self.cancelled()


class _StreamRequest(Holder):
    """One request of a stream. It holds its bytes, and then those of its answer while that waits for its turn."""

    def __init__(self, call: "StreamInfer", stream: Stream, size: int) -> None:
        self._call = call
        self._stream = stream
        self.size = size
        self.routine = self.waits = False
        self.dropped: Unavailable | None = None
        self.started = monotonic_ns()
        self.id = self.model = ""
        self.status = Status.OK
        self.in_order = True
        self.answer: Message | Refusal | None = None
        self.behind: list[Response] | None = None
        """While one of its responses is being encoded in a thread, those that have come since."""

    def claim(self) -> Claim:
        return Claim(*self._stream.claim()[:3], self.model)

    def drop(self, message: str) -> None:
        self.dropped = Unavailable(message)
        self._call.drop_request(self)


class StreamInfer(Holder):
    """One ModelStreamInfer call. It owns the requests that are open on it.

    As on Triton, answers leave in the order of their requests, except for those of decoupled models.
    """

    def __init__(self, caller: Caller, stream: Stream) -> None:
        self._caller = caller
        self._admission = caller.admission
        self._stream = stream
        self._strict = stream.header(b"triton_grpc_error").lower() == b"true"
        self._trace = stream.header(b"traceparent").decode("latin-1")
        self._forwarded = caller.forwarded(stream) if caller.forwards else None
        self._in_order: collections.deque[_StreamRequest] = collections.deque()
        self._open: dict[_StreamRequest, Request] = {}
        self._unread: collections.deque[Buffer] = collections.deque()
        self._half_closed = self._congested = self._paused = self._held = self._decoding = self._ended = False

    def message(self, data: Buffer) -> None:
        if self._decoding:
            self._unread.append(data)
            return
        try:
            self._caller.check(self._stream)
        except Refusal as refusal:
            self._end(refusal)
            return
        self._in_order.append(entry := _StreamRequest(self, self._stream, len(data)))
        if overload := self._admission.admit("grpc", entry, len(data)):
            self._refuse(entry, data, Unavailable(overload))
        else:
            self._submit(entry, data, None)
        self._advance()

    def _decoded(self, entry: _StreamRequest, data: Buffer, done: asyncio.Future[Decoded]) -> None:
        self._decoding = False
        if self._ended:
            done.exception()  # Or asyncio would log that nobody looked at it.
            self._release(entry)
            return
        self._submit(entry, data, done)
        while self._unread and not self._decoding and not self._ended:
            self.message(self._unread.popleft())
        self._advance()

    def _submit(self, entry: _StreamRequest, data: Buffer, done: asyncio.Future[Decoded] | None) -> None:
        try:
            if done is not None:
                request, plan = done.result()
            elif decoded := decode(data) if len(data) <= TINY else decode_if_quick(data, self._admission, entry):
                request, plan = decoded
            else:
                self._decoding = True
                job = decode_in_thread(data, self._admission, entry)
                job.add_done_callback(functools.partial(self._decoded, entry, data))
                return
            entry.id, entry.model = request.id, request.model
            request.streaming = request.announce = True
            request.paused = self._paused
            request.wire, request.received, request.trace = "GRPC", entry.started, self._trace
            if self._forwarded:
                add_parameters(request, self._forwarded)
            entry.routine = request.model in self._admission.routine and request.shared_memory is None
            if not entry.routine and (overload := self._admission.expect("grpc", entry, request)):
                raise Unavailable(overload)
            if entry.dropped is not None:
                raise entry.dropped
            self._open[entry] = request
            self._admission.gateway.submit(request, functools.partial(self._answer, entry, plan))
        except Exception as error:
            self._refuse(entry, data, error)

    def _refuse(self, entry: _StreamRequest, data: Buffer, error: Exception) -> None:
        if not entry.model:
            entry.model, _, entry.id = identify(data)
        entry.answer = self._failure(entry, error, True)
        self._release(entry)

    def _failure(self, entry: _StreamRequest, error: BaseException, final: bool, model: str = "") -> Message | Refusal:
        entry.status, message = status_of(error)
        if self._strict:
            return Refusal(entry.status, message)
        return encode_stream_error(getattr(error, "message", message), entry.id, final, model)

    def _answer(
        self,
        entry: _StreamRequest,
        plan: ResponsePlan,
        response: Response,
        encoded: asyncio.Future[Message] | None = None,
    ) -> None:
        if entry.behind is not None:
            entry.behind.append(response)
            return
        if entry.dropped is not None and response.final:
            # A model may end a cancelled stream as if it were whole.
            response.error = entry.dropped
        if response is DECOUPLED:
            entry.in_order = False
        elif not self._ended and (entry.in_order or plan.empty_final or not response.empty):
            try:
                if response.error is not None:
                    answer = self._failure(entry, response.error, response.final, response.model)
                else:
                    answer = encode_for_stream(response, plan) if encoded is None else encoded.result()
            except TakesLong:
                self._encode_slowly(entry, plan, response)
                return
            except Exception as error:
                answer = self._failure(entry, error, response.final)
            if entry.in_order:
                entry.answer = answer
            else:
                self._send(answer)
        if response.final:
            self._finish(entry, response)
        self._advance()

    def _encode_slowly(self, entry: _StreamRequest, plan: ResponsePlan, response: Response) -> None:
        """The request's later responses wait for this one, and its model is paused so that they stay few."""
        behind: list[Response] = []
        entry.behind = behind
        request, gateway = self._open[entry], self._admission.gateway
        gateway.pause(request, True)

        def go_on(encoded: asyncio.Future[Message]) -> None:
            entry.behind = None
            self._answer(entry, plan, response, encoded)
            for later in behind:
                self._answer(entry, plan, later)
            if entry.behind is None:
                gateway.pause(request, self._paused and not self._ended)

        encode_in_thread(encode_for_stream, response, plan).add_done_callback(go_on)

    def _finish(self, entry: _StreamRequest, response: Response) -> None:
        answer = entry.answer
        size = len(answer) if isinstance(answer, bytes) else sum(map(len, answer)) if isinstance(answer, list) else 0
        if size and response.error is None and (not entry.routine or size > SMALL_ANSWER):
            self._admission.answered(entry, entry.model, response, entry.size)
        self._release(entry)
        if size and self._in_order and self._in_order[0] is not entry:
            entry.waits = True
            self._admission.hold(entry, size, force=True)

    def claim(self) -> Claim:
        return Claim(*self._stream.claim()[:3], next((entry.model for entry in self._open), ""))

    def drop(self, message: str) -> None:
        self._end(Refusal(Status.UNAVAILABLE, message))

    def drop_request(self, entry: _StreamRequest) -> None:
        """Fail one request with its `dropped`. The others go on."""
        if entry in self._open:
            self._admission.gateway.pause(self._open[entry], False)
            self._admission.gateway.cancel(self._open[entry])
        elif entry.waits and entry.dropped is not None:
            entry.answer = self._failure(entry, entry.dropped, True)
            self._admission.release(entry)

    def _release(self, entry: _StreamRequest) -> None:
        self._open.pop(entry, None)
        self._admission.release(entry)
        if self._admission.log_access:
            self._caller.record(self._stream, entry.started, entry.id, entry.status, model=entry.model)

    def _send(self, answer: Message | Refusal) -> None:
        if isinstance(answer, Refusal):
            self._end(answer)
        else:
            self._stream.send(answer)
            if self._congested and not self._paused and self._stream.unsent() > self._admission.stream_share():
                self._stream.pauses_model()
                self._pause(True)

    def _advance(self) -> None:
        """Send the answers whose turn has come, then end the stream or regulate its client."""
        line = self._in_order
        while line and (line[0].answer is not None or not line[0].in_order):
            if (entry := line.popleft()).waits:
                self._admission.release(entry)
            if entry.answer is not None:
                self._send(entry.answer)
        if self._ended:
            return
        if self._half_closed and not (line or self._open or self._unread):
            self._ended = True
            self._stream.finish(Status.OK)
            return
        full = len(line) >= _MAX_OPEN or len(self._open) >= _MAX_OPEN
        if self._held != (full or self._congested or self._decoding):
            self._held = not self._held
            self._stream.hold(self._held)

    def _end(self, refusal: Refusal) -> None:
        self._stream.finish(refusal.status, refusal.message)
        self.cancelled()

    def half_closed(self) -> None:
        self._half_closed = True
        self._advance()

    def congested(self, congested: bool) -> None:
        """No more requests are read meanwhile. Models go on until the stream has left its whole share unread."""
        self._congested = congested
        if self._paused and not congested:
            self._pause(False)
        self._advance()

    def _pause(self, paused: bool) -> None:
        self._paused = paused
        for request in list(self._open.values()):
            self._admission.gateway.pause(request, paused)

    def cancelled(self) -> None:
        self._ended = True
        while self._in_order:
            if (entry := self._in_order.pop()).waits:
                self._admission.release(entry)
        self._unread.clear()
        self._cancel(collections.deque(self._open.values()))

    def _cancel(self, requests: collections.deque[Request]) -> None:
        while requests and not turn_is_spent():
            self._admission.gateway.pause(request := requests.popleft(), False)
            self._admission.gateway.cancel(request)
        if requests:
            defer(functools.partial(self._cancel, requests))
