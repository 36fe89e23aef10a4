"""Moves a request's tensors from and to its client's regions: in threads if they are large or on a GPU."""

import asyncio
import collections
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from despina.builtin.shared_memory.placement import keep_on_gpu
from despina.builtin.shared_memory.regions import Regions, Transfer
from despina.plugins.engine import ModelRegistry
from despina.plugins.errors import Cancelled, explained
from despina.plugins.gateway import Callback, Request, Response, Submit

_ON_LOOP = 256 << 10  # Bytes that take less time to copy than a thread takes to wake.


class _Waiting(NamedTuple):
    transfer: Transfer | None
    callback: Callback
    on_device: frozenset[str]


class Copier:
    """Stands before the engine's `submit`, and owns each request until its inputs have been read.

    A model's requests keep their order, which sequences need: those behind a large one wait for it.
    """

    def __init__(self, regions: Regions, models: ModelRegistry, next: Submit) -> None:
        self._models = models
        self._regions = regions
        self._next = next
        self._threads = ThreadPoolExecutor(4, "shared-memory")
        self._lines: dict[str, collections.OrderedDict[Request, _Waiting]] = {}
        """By model. A thread is reading the inputs of the first in each line."""

    def submit(self, request: Request, callback: Callback) -> None:
        if request.shared_memory is None and not self._lines:
            return self._next(request, callback)
        transfer = None if request.shared_memory is None else self._regions.locate(request)
        on_device = frozenset() if transfer is None else keep_on_gpu(self._models, transfer)
        if transfer is not None and transfer.outputs:
            callback = functools.partial(self._write, transfer, callback, collections.deque())
        if request.model not in self._lines and not _is_slow_to_read(transfer):
            if transfer is not None:
                transfer.read()
            return self._next(request, callback)
        request.owner = self
        line = self._lines.setdefault(request.model, collections.OrderedDict())
        line[request] = _Waiting(transfer, callback, on_device)
        if len(line) == 1:
            self._advance(request.model)
        return None

    def cancel(self, request: Request) -> None:
        line = self._lines[request.model]
        if request is not next(iter(line)):
            _refuse(request, line.pop(request).callback, Cancelled("the request was cancelled"))

    def resume(self, request: Request) -> None:
        """Nothing has been sent yet, so there is nothing to resume."""

    def _advance(self, model: str) -> None:
        line = self._lines[model]
        while line:
            transfer, _, on_device = next(iter(line.values()))
            if transfer is not None and transfer.inputs:
                reading = self._in_thread(functools.partial(transfer.read, on_device))
                reading.add_done_callback(functools.partial(self._was_read, model))
                return
            self._pass_first_on(model, None)
        del self._lines[model]

    def _in_thread(self, job: Callable[[], None]) -> asyncio.Future[None]:
        """The thread lets go of the job before its end is known, so a client that then unregisters may free at once."""
        jobs = [job]
        return asyncio.get_running_loop().run_in_executor(self._threads, lambda: jobs.pop()())

    def _was_read(self, model: str, reading: asyncio.Future[None]) -> None:
        self._pass_first_on(model, reading.exception())
        self._advance(model)

    def _pass_first_on(self, model: str, failure: BaseException | None) -> None:
        """It stays in line meanwhile, so that a request which its callback submits goes behind it."""
        line = self._lines[model]
        request, (_, callback, _) = next(iter(line.items()))
        request.owner = None
        if request.cancelled:
            failure = Cancelled("the request was cancelled")
        if failure is None:
            try:
                self._next(request, callback)
            except Exception as error:
                failure = error
        if failure is not None:
            _refuse(request, callback, failure)
        del line[request]

    def _write(
        self, transfer: Transfer, callback: Callback, unwritten: collections.deque[Response], response: Response
    ) -> None:
        """`unwritten` keeps a stream's responses in order. A thread is writing the first of them."""
        if unwritten or _is_slow_to_write(transfer, response):
            unwritten.append(response)
            if len(unwritten) == 1:
                self._write_first(transfer, callback, unwritten)
        else:
            transfer.write(response)
            callback(response)

    def _write_first(self, transfer: Transfer, callback: Callback, unwritten: collections.deque[Response]) -> None:
        def written(_: object) -> None:
            response = unwritten.popleft()
            if unwritten:
                self._write_first(transfer, callback, unwritten)
            callback(response)

        writing = self._in_thread(functools.partial(transfer.write, unwritten[0]))
        writing.add_done_callback(written)


def _is_slow_to_read(transfer: Transfer | None) -> bool:
    places = [] if transfer is None else [place for _, _, place in transfer.inputs.values()]
    return any(place.region.cuda for place in places) or sum(place.size for place in places) > _ON_LOOP


def _is_slow_to_write(transfer: Transfer, response: Response) -> bool:
    placed = transfer.placed(response)
    if any(transfer.outputs[name].region.cuda for name in placed):
        return True
    return response.final and sum(tensor.nbytes for tensor in placed.values()) > _ON_LOOP


def _refuse(request: Request, callback: Callback, error: BaseException) -> None:
    request.owner = None
    response = Response(error=explained(error))
    response.id = request.id
    callback(response)
