"""Inside a worker process. The main thread executes; a second one takes what cannot wait for it."""

import contextlib
import faulthandler
import functools
import itertools
import json
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

from despina.backend.context import SharedObjects
from despina.base.control import ControlCall, pack_call
from despina.base.errors import Cancelled, Error, InvalidArgument, as_error
from despina.base.gateway import Gateway, Reply
from despina.base.records import Callback, Request, Response
from despina.base.tensors import DeviceTensor
from despina.hosting.borrower import CudaIpcImporter
from despina.hosting.runner import InstanceSpec, Runner, Times, guarded
from despina.ipc.frames import Codec, Splitter, pack_error, unpack_error

R = TypeVar("R")

_LOGGED = (
    *("name", "levelno", "levelname", "pathname", "filename", "module", "lineno", "funcName"),
    *("process", "exc_text", "request_id", "fields", "block"),
)


class Worker(Gateway):
    """Batches arrive on `work`, and all else on `control`. Everything leaves on `work`, so it stays in order."""

    def __init__(self, work: socket.socket, control: socket.socket, codec: Codec) -> None:
        self._work = work
        self._control = control
        self._codec = codec
        codec.devices = self._borrower = CudaIpcImporter(self)
        # Reentrant, because a finalizer can send in the middle of another frame's encoding.
        self._lock = threading.RLock()
        self._runner = Runner(self, self, SharedObjects(), isolated=True)
        self._open: dict[int, Request] = {}
        self._newest = 0
        self._forked = False
        self._cancelled_early: set[int] = set()
        self._numbers = itertools.count(1)
        self._inner: dict[int, Callback] = {}
        self._calls: dict[int, Reply[Any]] = {}

    def serve(self) -> None:
        threading.Thread(target=self._listen, name="control", daemon=True).start()
        for frame, body in self._frames(self._work):
            kind = frame[1]
            if kind == "batch":
                self._execute(self._receive(frame[2], body))
            elif kind == "ahead":
                self._execute_each(self._receive(frame[2], body))
            elif kind == "level":
                logging.getLogger("despina").setLevel(frame[2])
            elif kind == "rows":
                self._reply(frame[2], self._runner.probe_rows)
            elif kind == "close":
                self._reply(frame[2], self._runner.close)
                return
            else:
                step = self._runner.describe if kind == "describe" else self._runner.start
                self._reply(frame[2], step, InstanceSpec(**frame[3]))

    def _frames(self, source: socket.socket) -> Iterator[tuple[list[Any], bytearray]]:
        feed = Splitter().feed
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                for frame in feed(data):
                    if released := frame[0][0]:
                        with self._lock:
                            self._codec.release(released)
                    yield frame
        _abandon()

    def send(self, kind: str, *fields: Any) -> None:
        with self._lock:
            self._transmit(self._codec.frame(kind, *fields))

    def _transmit(self, frame: bytes) -> None:
        try:
            self._work.sendall(frame)
        except OSError:
            if self._forked:
                raise Error("a process that a model has forked cannot reach the server") from None
            _abandon()

    def disown(self) -> None:
        """In a forked child, whose frames would land in the middle of ours."""
        self._forked, self._lock = True, threading.RLock()
        self._work.close()
        self._control.close()

    def _reply(self, number: int, function: Callable[..., Any], *arguments: Any) -> None:
        result, error = guarded(function, *arguments)
        try:
            self.send("reply", number, result, pack_error(error))
        except TypeError as fault:
            self.send("reply", number, None, pack_error(Error(f"the backend must return plain data: {fault}")))

    def _receive(self, packed: list[Any], body: bytearray) -> list[Request]:
        batch = []
        with self._lock:
            for ticket, item in packed:
                batch.append(self._admit(ticket, self._codec.unpack_request(item, body)))
        return batch

    def _execute(self, batch: list[Request]) -> None:
        if self._borrower.active:
            try:
                self._borrower.open(request.inputs for request in batch)
            except Error as error:
                self._report(batch, [Response(error=error) for _ in batch], (0, 0, 0))
                return
        responses, times = self._runner.run(batch)
        if DeviceTensor._ever:
            self.stage(responses)
        self._report(batch, responses, times)

    def _execute_each(self, requests: list[Request]) -> None:
        """Each is reported before the next begins, so that the server knows which one a crash belongs to."""
        for request in requests:
            if request.cancelled:
                self._report([request], [Response(error=Cancelled("the request was cancelled"))], (0, 0, 0))
            else:
                self._execute([request])

    def _report(self, batch: list[Request], responses: Sequence[Response | None], times: Times) -> None:
        body = bytearray()
        answers: list[Any] = []
        with self._lock:
            for response in responses:
                if response is not None:
                    self._open.pop(batch[len(answers)].ticket, None)
                answers.append(response and self._codec.pack_response(response, body))
            self._transmit(self._codec.quick_frame("done", answers, times, body=body))

    def _admit(self, ticket: int, request: Request) -> Request:
        if (known := self._open.get(ticket)) is not None:
            # Rescheduled: the model may still be sending through the record of the first pass.
            known.inputs, known.sequence_start, known.sequence_end = request.inputs, False, False
            return known
        request.ticket = ticket
        if ticket <= self._newest:
            request.answered = True  # It ended here while the server was dispatching its next pass.
            return request
        if ticket in self._cancelled_early:
            self._cancelled_early.remove(ticket)
            request.cancelled = True
        self._newest = ticket
        self._open[ticket] = request
        return request

    def _listen(self) -> None:
        for (_, kind, *fields), body in self._frames(self._control):
            getattr(self, f"_on_{kind}")(*fields, body)

    def _on_cancel(self, ticket: int, ended: bool, _: bytearray) -> None:
        with self._lock:
            request = self._open.pop(ticket, None) if ended else self._open.get(ticket)
            if ticket > self._newest:
                self._cancelled_early.add(ticket)
        if request is not None:
            request.cancelled = True
            self._runner.confirm(request, 0)

    def _on_confirm(self, ticket: int, cost: int, _: bytearray) -> None:
        if (request := self._open.get(ticket)) is not None:
            self._runner.confirm(request, cost)

    def _on_ready(self, number: int, _: bytearray) -> None:
        threading.Thread(target=self._reply, args=(number, self._runner.ready), daemon=True).start()

    def _on_reply(self, number: int, result: Any, error: list[Any] | None, _: bytearray) -> None:
        self._calls.pop(number).resolve(result, unpack_error(error))

    def _on_response(self, ticket: int, packed: list[Any], origin: list[str], body: bytearray) -> None:
        response = self._codec.unpack_response(packed, body)
        response.model, response.version, response.id = origin
        callback = self._inner.pop(ticket) if response.final else self._inner[ticket]
        if self._borrower.active:
            # All of them, so that they stay in order.
            self._borrower.later(functools.partial(self._deliver, callback, response))
        else:
            callback(response)

    def _deliver(self, callback: Callback, response: Response) -> None:
        try:
            self._borrower.open([response.outputs])
        except Error as error:
            response.outputs, response.error = {}, error
        callback(response)

    def _on_fetched(self, number: int, packed: list[Any], body: bytearray) -> None:
        response = self._codec.unpack_response(packed, body)
        self._on_reply(number, response.outputs.get(""), pack_error(response.error), body)

    # The runner's link.

    def respond(self, request: Request, response: Response) -> None:
        body = bytearray()
        with self._lock:
            packed = self._codec.pack_response(response, body)
            self._transmit(self._codec.quick_frame("response", request.ticket, packed, body=body))
            if response.final:
                self._open.pop(request.ticket, None)

    def stage(self, responses: Sequence[Response | None]) -> None:
        holding = [each for each in responses if each and _any_on_device(each.outputs)]
        try:
            self._borrower.stage(each.outputs for each in holding)
        except Exception as error:
            for each in holding:
                each.outputs, each.error = {}, Error(f"an output cannot leave its GPU: {as_error(error).message}")

    def reschedule(self, request: Request) -> None:
        self.send("reschedule", request.ticket)

    # The model's gateway. Any thread may use it.

    def submit(self, request: Request, callback: Callback) -> None:
        if DeviceTensor._ever:
            try:
                self._borrower.stage([request.inputs])
            except Exception as error:
                callback(Response(error=Error(f"an input cannot leave its GPU: {as_error(error).message}")))
                return
        request.ticket = next(self._numbers)
        self._inner[request.ticket] = callback
        parents = [parent.ticket for parent in request.parents]
        body = bytearray()
        try:
            with self._lock:
                packed = self._codec.pack_request(request, body)
                self._transmit(self._codec.quick_frame("submit", request.ticket, packed, parents, body=body))
        except TypeError as error:
            refusal = InvalidArgument(f"a request's parameters must be plain data: {error}")
            self._inner.pop(request.ticket)(Response(error=refusal))

    def cancel(self, request: Request) -> None:
        self.send("cancel", request.ticket)

    def pause(self, request: Request, paused: bool) -> None:
        self.send("pause", request.ticket, paused)

    def call(self, call: ControlCall[R]) -> Reply[R]:
        return self._start_call("call", pack_call(call))

    def notify(self, call: ControlCall[None]) -> None:
        self.send("notify", pack_call(call))

    def ask(self, kind: str, *fields: Any) -> Any:
        return self._start_call(kind, *fields).result()

    def _start_call(self, kind: str, *fields: Any) -> Reply[Any]:
        number = next(self._numbers)
        reply = self._calls[number] = Reply()
        self.send(kind, number, *fields)
        return reply


class _Forwarder(logging.Handler):
    """Sends log lines to the server, which owns their format and their file."""

    def __init__(self, worker: Worker) -> None:
        super().__init__()
        self._worker = worker

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # Sets `message` and `exc_text`.
            fields = {name: value for name in _LOGGED if (value := getattr(record, name, None)) is not None}
            self._worker.send("log", json.loads(json.dumps({**fields, "msg": record.message}, default=str)))
        except Exception:
            self.handleError(record)


def _any_on_device(tensors: dict[str, Any]) -> bool:
    return any(isinstance(tensor, DeviceTensor) for tensor in tensors.values())


def _no_debugger(*arguments: object, **options: object) -> NoReturn:
    raise RuntimeError("a worker process has no terminal for breakpoint(); start the server with --hosting=thread")


def _abandon() -> NoReturn:
    """The server has gone. Take the model's own child processes along."""
    if os.getpgid(0) == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def main(work: int, control: int, outgoing: int, incoming: int, log_level: int) -> None:
    faulthandler.enable()
    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = _no_debugger
    for descriptor in (work, control, outgoing, incoming):
        if descriptor >= 0:
            os.set_inheritable(descriptor, False)
    worker = Worker(socket.socket(fileno=work), socket.socket(fileno=control), Codec(outgoing, incoming))
    logger = logging.getLogger("despina")
    forwarder = _Forwarder(worker)
    logger.addHandler(forwarder)
    logger.setLevel(log_level)
    logger.propagate = False
    # A service manager signals every process of the service, and the server still needs this one to drain.
    signal.signal(signal.SIGTERM, lambda *_: None)

    def forked() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        logger.removeHandler(forwarder)
        worker.disown()

    os.register_at_fork(after_in_child=forked)
    worker.serve()
    sys.exit(0)
