"""Inside a worker process. An instance's main thread executes; a second one takes what cannot wait for it."""

import dataclasses
import faulthandler
import logging
import os
import pkgutil
import signal
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NoReturn

from despina.backend.context import SharedObjects
from despina.base.cuda.device import fatal_error
from despina.base.errors import Cancelled, Error, as_error
from despina.base.records import Request, Response
from despina.base.tensors import DeviceTensor, on_host
from despina.hosting.overlap import Overlap
from despina.hosting.runner import InstanceSpec, Runner, Times, guarded, may_overlap
from despina.ipc import columns
from despina.ipc.channel import BlockingChannel
from despina.ipc.devices import DeviceImporter
from despina.ipc.frames import Codec, json_data
from despina.ipc.gateway import RemoteGateway
from despina.ipc.logs import LogForwarder
from despina.ipc.previews import Offers

FATAL_CUDA_ERROR = 213
"""The exit status of a worker whose GPU no longer works for it."""


class Worker:
    """Owns one instance's `Runner`, and the requests that it holds. The server's `ProcessHost` sends it their batches.

    Everything leaves on one socket, so that a model's responses, calls and log lines stay in order.
    """

    def __init__(
        self, channel: BlockingChannel, importer: DeviceImporter | None, shared: SharedObjects | None = None
    ) -> None:
        """`shared` is its version's, in a process that runs other instances too."""
        self._channel = channel
        self._codec = channel.codec
        self._codec.devices = self._importer = importer
        gateway = RemoteGateway(channel, importer)
        self._runner = Runner(self, gateway, shared or SharedObjects(), isolated=shared is None)
        self._overlap: Overlap | None = None
        self._offers = Offers()
        self._on_gpu = False
        self._open: dict[int, Request] = {}
        self._newest = 0
        """The highest ticket so far. Tickets rise, so a lower one that is not open has ended."""
        self._cancelled_early: set[int] = set()
        """The tickets whose cancellation has overtaken their batch."""
        channel.on_packed("batch", self._on_batch)
        channel.on("batch_in_columns", self._on_batch_in_columns)
        channel.on("describe", self._on_describe)
        channel.on("start", self._on_start)
        channel.on("probe_rows", self._on_probe_rows)
        channel.on("close", self._on_close)
        channel.on("log_level", logging.getLogger("despina").setLevel)
        channel.on("withdraw", self._on_withdraw)
        channel.on("confirm", self._on_confirm)
        channel.on("ready", self._on_ready)
        channel.on("release_previews", self._offers.release)

    # On the main thread.

    def _on_describe(self, number: int, spec: dict[str, Any]) -> None:
        self._answer(number, self._runner.describe, InstanceSpec(**spec))

    def _on_start(self, number: int, fields: dict[str, Any]) -> None:
        spec = InstanceSpec(**fields)
        self._on_gpu = spec.kind != "CPU"
        if may_overlap(spec):
            self._overlap = overlap = Overlap(self._runner, self._announce, self._finish, _exit_on_fault)
            self._channel.on_close.append(lambda _: overlap.close())
            self._channel.on_close.append(lambda _: self._offers.close())
        started, error = self._call(self._runner.start, spec)
        if self._overlap is not None and self._runner.overlapping is not None:
            started = started._replace(overlaps=True)
        self._reply(number, started, error)

    def _on_probe_rows(self, number: int) -> None:
        finding, error = self._call(self._runner.probe_rows)
        if self._on_gpu:
            _exit_if_cuda_is_lost(error or Error("a model failed on the made-up rows of its probe"))
        self._channel.reply(number, None if finding is None else dataclasses.asdict(finding), error)

    def _on_close(self, number: int) -> None:
        self._reply(number, *self._call(self._runner.close))
        sys.exit(0)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> tuple[Any, Error | None]:
        """Call the backend on the thread that its model belongs to."""
        if self._overlap is None:
            return guarded(function, *arguments)
        outcome: tuple[Any, Error | None] = self._overlap.call(guarded, function, *arguments)
        return outcome

    def _answer(self, number: int, function: Callable[..., Any], *arguments: Any) -> None:
        self._reply(number, *guarded(function, *arguments))

    def _reply(self, number: int, result: Any, error: Error | None) -> None:
        if error is not None:
            _exit_if_cuda_is_lost(error)
        try:
            result = json_data(result)
        except TypeError as fault:
            result, error = None, Error(f"the backend must return plain data that JSON can hold: {fault}")
        self._channel.reply(number, result, error)

    def _on_batch(self, body: bytearray, packed: list[Any], one_by_one: bool) -> None:
        batch = []
        with self._channel.lock:
            for ticket, item in packed:
                batch.append(self._admit(ticket, self._codec.unpack_request(item, body)))
        if not one_by_one:
            self._execute(batch)
            return
        # Each is reported before the next begins, so that the server knows which one a crash belongs to.
        for request in batch:
            if request.cancelled:
                self._report([request], [Response(error=Cancelled("the request was cancelled"))], (0, 0, 0))
            else:
                self._execute([request])

    def _on_batch_in_columns(self, tickets: list[int], packed: list[Any]) -> None:
        requests = columns.unpack_requests(packed)
        with self._channel.lock:
            batch = list(map(self._admit, tickets, requests))
        self._execute(batch)

    def _execute(self, batch: list[Request]) -> None:
        if self._importer is not None and self._importer.active:
            try:
                self._importer.open(request.inputs for request in batch)
            except Error as error:
                failures = [Response(error=error) for _ in batch]
                if self._overlap is None:
                    self._report(batch, failures, (0, 0, 0))
                else:
                    self._overlap.refuse(batch, failures)
                return
        if self._overlap is None:
            responses, times = self._runner.run(batch)
        elif self._runner.overlapping is None:
            responses, times = self._overlap.call(self._runner.run, batch)
        else:
            self._overlap.execute(self._runner.overlapping, batch)
            return
        if DeviceTensor._ever or self._on_gpu:
            self._finish(batch, responses, times)
            return
        # A model that is placed on the CPU may use a GPU all the same. If that fails, the whole batch does.
        if responses[0] is not None and responses[0].error is not None:
            _exit_if_cuda_is_lost(responses[0].error)
        self._report(batch, responses, times)

    def _announce(self, unfinished: dict[Request, Response]) -> None:
        add = self._offers.add
        forms = [(each.ticket, each.preview_key, add(each.preview_key, it.outputs)) for each, it in unfinished.items()]
        self._channel.send("previews", forms)

    def _finish(self, batch: list[Request], responses: Sequence[Response | None], times: Times) -> None:
        """Report a batch that may have used a GPU."""
        self.stage(responses)
        if (failure := next((each.error for each in responses if each and each.error), None)) is not None:
            _exit_if_cuda_is_lost(failure)
        self._report(batch, responses, times)

    def _report(self, batch: list[Request], responses: Sequence[Response | None], times: Times) -> None:
        if len(batch) > 1 and (in_columns := columns.pack_responses(responses)) is not None:
            with self._channel.lock:
                for request in batch:
                    self._open.pop(request.ticket, None)
                self._channel.write([("done_in_columns", in_columns, times)])
            return
        body = bytearray()
        answers: list[Any] = []
        with self._channel.lock:
            for response in responses:
                if response is not None:
                    self._open.pop(batch[len(answers)].ticket, None)
                answers.append(response and self._codec.pack_response(response, body))
            self._channel.write([("done", answers, times)], body)

    def _admit(self, ticket: int, request: Request) -> Request:
        """Register a request of a new batch, and return the record that the model is to get."""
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

    # On the second thread.

    def _on_withdraw(self, ticket: int, ended: bool) -> None:
        """The request was cancelled. `ended` means that the server has forgotten it, and wants no final response."""
        with self._channel.lock:
            request = self._open.pop(ticket, None) if ended else self._open.get(ticket)
            if ticket > self._newest:
                self._cancelled_early.add(ticket)
        if request is not None:
            request.cancelled = True
            self._runner.confirm(request, 0)

    def _on_confirm(self, ticket: int, cost: int) -> None:
        if (request := self._open.get(ticket)) is not None:
            self._runner.confirm(request, cost)

    def _on_ready(self, number: int) -> None:
        threading.Thread(target=self._answer, args=(number, self._runner.ready), daemon=True).start()

    # The runner's `Responder`, on any thread.

    def respond(self, request: Request, response: Response) -> None:
        if response.error is not None:
            _exit_if_cuda_is_lost(response.error)
        body = bytearray()
        with self._channel.lock:
            self._channel.write([("streamed", request.ticket, self._codec.pack_response(response, body))], body)
            if response.final:
                self._open.pop(request.ticket, None)

    def stage(self, responses: Sequence[Response | None]) -> None:
        holding = [each for each in responses if each and _any_on_device(each.outputs)]
        try:
            if self._importer is not None:
                self._importer.stage(each.outputs for each in holding)
            else:
                for each in holding:
                    each.outputs = {name: on_host(tensor) for name, tensor in each.outputs.items()}
        except Exception as error:
            for each in holding:
                each.outputs, each.error = {}, Error(f"an output cannot leave its GPU: {as_error(error).message}")

    def reschedule(self, request: Request) -> None:
        self._channel.send("reschedule", request.ticket)


def _exit_if_cuda_is_lost(failure: Error) -> None:
    """Only a new process can use the GPU again. The failure is not reported: another model may be its cause."""
    if fault := fatal_error():
        logging.getLogger("despina").error("%s; CUDA is now unusable in its worker: %s", failure.message, fault)
        os._exit(FATAL_CUDA_ERROR)


def _exit_on_fault(report: Future[None]) -> None:
    """A batch that cannot be reported would leave the server waiting, and the next report would be taken for it."""
    if isinstance(fault := report.exception(), Exception):
        logging.getLogger("despina").error("a batch could not be reported", exc_info=fault)
        os._exit(1)


def _any_on_device(tensors: dict[str, Any]) -> bool:
    return any(isinstance(tensor, DeviceTensor) for tensor in tensors.values())


def _no_debugger(*arguments: object, **options: object) -> NoReturn:
    raise RuntimeError("a worker process has no terminal for breakpoint(); start the server with --hosting=thread")


def _abandon() -> NoReturn:
    """The server has gone. Take the model's own child processes along."""
    if os.getpgid(0) == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def prepare_process(
    send: Callable[[str, Any], object], disown: Callable[[Error], None], log_level: int, *, all_threads: bool = True
) -> None:
    """Set up logging and signals. `send` reaches the server, and `disown` cuts a forked child off from it.

    `all_threads` is whether a crash prints the stack of every thread, or only of its own.
    """
    faulthandler.enable(all_threads=all_threads)
    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = _no_debugger
    logger = logging.getLogger("despina")
    forwarder = LogForwarder(send)
    logger.addHandler(forwarder)
    logger.setLevel(log_level)
    logger.propagate = False
    # A service manager signals every process of the service, and the server still needs this one to drain.
    signal.signal(signal.SIGTERM, lambda *_: None)

    def forked() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        logger.removeHandler(forwarder)
        disown(Error("a process that a model has forked cannot reach the server"))

    os.register_at_fork(after_in_child=forked)


def main(work: int, control: int, outgoing: int, incoming: int, log_level: int, importer: str) -> None:
    """Run a worker that has one instance, on its main thread."""
    for descriptor in (work, control, outgoing, incoming):
        if descriptor >= 0:
            os.set_inheritable(descriptor, False)
    work_socket, control_socket = socket.socket(fileno=work), socket.socket(fileno=control)
    channel = BlockingChannel(Codec(outgoing, incoming), work_socket, _abandon)
    prepare_process(channel.send, channel.disown, log_level)
    os.register_at_fork(after_in_child=control_socket.close)
    Worker(channel, pkgutil.resolve_name(importer)(channel) if importer else None)
    threading.Thread(target=channel.serve, args=(control_socket,), name="control", daemon=True).start()
    channel.serve(work_socket)
