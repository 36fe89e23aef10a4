"""Device tensors between processes: the worker's end. `exporter.py` has the other, and explains the scheme."""

import collections
import contextlib
import queue
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from despina.backend import Array, CudaTensor, DeviceTensor, Error, cuda
from despina.backend.cuda import CudaDevice, owner_of, view
from despina.builtin.cuda.fallback import Fallback, reach

if TYPE_CHECKING:  # A worker's environment may lack what `despina.plugins` imports.
    from despina.plugins.ipc import Channel

Tensors = dict[str, Any]

_FETCH_BYTES = 64 << 20


class _Loan:
    """A piece of the server's pool. It is given back when the last tensor in it has gone."""

    address = 0

    def __init__(self, place: list[Any], give_back: Callable[[int], None]) -> None:
        self.number, self.offset, self.uuid, self.segment, self.handle, self.start = place
        self._give_back = give_back

    def __del__(self) -> None:
        self._give_back(self.number)


class _Unopened:
    """Stands in for a tensor until a thread that may wait has opened it."""

    def __init__(self, loan: _Loan, dtype: np.dtype[Any], shape: Sequence[int]) -> None:
        self.loan, self.dtype, self.shape = loan, dtype, shape


class CudaIpcImporter:
    """A `DeviceImporter`. It owns one instance's mappings of the server's pool.

    `open` and `stage` wait for the server. So they must not run on the thread that reads its replies, or under the
    channel's lock.
    """

    active = False
    """Whether anything has been lent to this worker."""

    def __init__(self, channel: "Channel") -> None:
        self._channel = channel
        self._lock = threading.Lock()
        # The server frees no segment while an instance that it was shown to is open, so none is ever stale.
        self._mappings: dict[int, tuple[CudaDevice, int]] = {}
        self._returned: collections.deque[int] = collections.deque()
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._first = threading.Lock()
        """Taken for good by whoever starts the thread that runs the jobs."""
        channel.on_close.append(self._close)

    def unpack(self, place: list[Any], dtype: np.dtype[Any], shape: Sequence[int]) -> _Unopened:
        return _Unopened(self._loan(place), dtype, shape)

    def pack(self, tensor: DeviceTensor) -> list[Any] | None:
        if isinstance(tensor, CudaTensor) and isinstance(loan := owner_of(tensor), _Loan):
            return [loan.number, tensor.address - loan.address]
        return None

    def later(self, job: Callable[[], None]) -> None:
        """Run it on a thread that may wait, after those before it."""
        self._jobs.put(job)

    def open(self, groups: Iterable[Tensors]) -> None:
        """Replace what `unpack` made by tensors on the GPU or, failing that, on the host."""
        opened = 0
        for tensors in groups:
            for name, waiting in tensors.items():
                if isinstance(waiting, _Unopened):
                    try:
                        tensors[name] = self._tensor(waiting.loan, waiting.dtype, waiting.shape)
                        opened += 1
                    except Fallback as fallback:
                        tensors[name] = self._fetch(waiting, fallback)
        if opened:
            self._channel.send("cuda.opened", opened)

    def stage(self, groups: Iterable[Tensors]) -> None:
        """Replace each device tensor by a finished copy in the server's pool or, failing that, on the host."""
        by_gpu: dict[int, list[tuple[Tensors, str, CudaTensor]]] = collections.defaultdict(list)
        for tensors in groups:
            for name, tensor in tensors.items():
                if isinstance(tensor, DeviceTensor) and self.pack(tensor) is None:
                    try:
                        source = _source(tensor)
                    except Fallback as fallback:
                        self._fall_back(tensors, name, fallback)
                    else:
                        by_gpu[source.gpu].append((tensors, name, source))
        for index, entries in by_gpu.items():
            self._stage_on(cuda.gpu(index), entries)

    def _stage_on(self, gpu: CudaDevice, entries: list[tuple[Tensors, str, CudaTensor]]) -> None:
        places = self._channel.call("cuda.borrow", gpu.uuid, [source.nbytes for _, _, source in entries]).result()
        # All of them first, so that a failure below leaves none that is never given back.
        loans = [Fallback(*place["fallback"]) if isinstance(place, dict) else self._loan(place) for place in places]
        copies = []
        for (tensors, name, source), loan in zip(entries, loans, strict=True):
            try:
                if isinstance(loan, Fallback):
                    raise Fallback(*loan.args)
                target = tensors[name] = self._tensor(loan, source.dtype, source.shape)
                copies.append((target.address, source.address, source.nbytes))
            except Fallback as fallback:
                self._fall_back(tensors, name, fallback)
        gpu.copy(copies, after_default_stream=True)

    def _fall_back(self, tensors: Tensors, name: str, fallback: Fallback) -> None:
        tensors[name] = tensors[name].to_host()
        self._channel.send("cuda.fell_back", *fallback.args)

    def _fetch(self, waiting: _Unopened, fallback: Fallback) -> Array:
        """Have the server copy a tensor that this process cannot open."""
        loan = waiting.loan
        self._channel.send("cuda.unreachable", loan.number, *fallback.args)
        array = np.empty(waiting.shape, waiting.dtype)
        raw = array.reshape(-1).view(np.uint8)
        for start in range(0, raw.size, _FETCH_BYTES):
            piece = raw[start : start + _FETCH_BYTES]
            fetched = self._channel.call("cuda.fetch", loan.number, loan.offset + start, piece.size).result()
            piece[:] = np.frombuffer(fetched, np.uint8)
        return array

    def _tensor(self, loan: _Loan, dtype: np.dtype[Any], shape: Sequence[int]) -> CudaTensor:
        gpu = reach(loan.uuid)
        with self._lock:
            if loan.segment not in self._mappings:
                try:
                    self._mappings[loan.segment] = gpu, gpu.open(bytes.fromhex(loan.handle))
                except Error as error:
                    raise Fallback("driver", error) from None
        loan.address = self._mappings[loan.segment][1] + loan.start
        return CudaTensor(loan.address + loan.offset, shape, dtype, gpu.index, loan)

    def _loan(self, place: list[Any]) -> _Loan:
        if self._first.acquire(blocking=False):
            threading.Thread(target=self._work, name="cuda-importer", daemon=True).start()
        self.active = True
        return _Loan(place, self._give_back)

    def _give_back(self, number: int) -> None:
        """From a finalizer, which may interrupt anything. Both of these steps allow that."""
        self._returned.append(number)
        self._jobs.put(self._report)

    def _report(self) -> None:
        if numbers := [self._returned.popleft() for _ in range(len(self._returned))]:
            self._channel.send("cuda.returned", numbers)

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            job()

    def _close(self, reason: Error) -> None:
        """The instance has closed, in a worker that goes on. The server may now free what it had lent."""
        self._jobs.put(None)
        with self._lock:
            while self._mappings:
                gpu, address = self._mappings.popitem()[1]
                with contextlib.suppress(Error):
                    gpu.close(address)


def _source(tensor: DeviceTensor) -> CudaTensor:
    try:
        source = view(tensor, finished=False)
        if source is not None:
            cuda.gpu(source.gpu)
    except Error as error:
        raise Fallback("driver", error) from None
    if source is None:
        raise Fallback("layout")
    return source
