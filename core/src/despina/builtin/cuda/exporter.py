"""Device tensors between processes: the server's end.

They lie in the server's pool, which a worker maps through CUDA IPC. So no process opens a handle of its own, a worker's
death takes no tensor with it, and a worker that hands on what it was given copies nothing. A tensor is finished before
a frame names it, so the reader has no stream to wait for. An interprocess event could not take the place of that wait:
it carries no fault, and CUDA leaves it undefined once the process that made it has gone.
"""

import asyncio
import contextlib
import itertools
import logging
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from despina.backend import CudaTensor, DeviceTensor, Error, cuda
from despina.backend.cuda import CudaDevice, DriverError, Lease, Segment, owner_of
from despina.builtin.cuda.fallback import FALLBACKS, Fallback, reach
from despina.plugins.ipc import Channel

log = logging.getLogger("despina")

DEFAULT_POOL_BYTES = 1 << 30

IPC = "ipc"
"""What is counted for a tensor that has crossed without a copy to the host."""


class CudaIpcExporter:
    """A `DeviceExporter`. It owns the pieces of the pool that one worker has on loan, and answers its importer."""

    importer = "despina.builtin.cuda.importer:CudaIpcImporter"

    def __init__(self, name: str, limits: Mapping[int, int], count: Callable[[str], None]) -> None:
        """`limits` has the size of each GPU's pool. `count` hears of each tensor: `IPC`, or a key of `FALLBACKS`."""
        self._name = name
        self._limits = limits
        self._count = count
        self._loans: dict[int, Lease] = {}
        self._numbers = itertools.count()
        self._segments: set[Segment] = set()
        self._unreachable: dict[str, str] = {}
        """The GPUs whose memory the worker has failed to open, and why."""
        self._explained: set[str] = set()
        self._closed = False

    def attach(self, channel: Channel) -> None:
        channel.on_call("cuda.borrow", self.grant)
        channel.on_call("cuda.fetch", self.fetch)
        channel.on("cuda.returned", self.take_back)
        channel.on("cuda.opened", self.opened)
        channel.on("cuda.unreachable", self.unreachable)
        channel.on("cuda.fell_back", self.fell_back)

    def pack(self, tensor: DeviceTensor) -> list[Any] | None:
        """Its place for the worker, or None if it has to go through the host."""
        try:
            return self._share(tensor)
        except Fallback as fallback:
            self.fell_back(*fallback.args)
        except Error as error:
            self.fell_back("driver", str(error))
        return None

    def unpack(self, place: list[Any], dtype: np.dtype[Any], shape: Sequence[int]) -> CudaTensor:
        tensor = self.find(place, dtype, shape)
        self._count(IPC)
        return tensor

    def find(self, place: list[Any], dtype: np.dtype[Any], shape: Sequence[int]) -> CudaTensor:
        number, offset = place
        lease = self._loans[number]
        size = math.prod(shape) * dtype.itemsize
        if dtype.hasobject or min(shape, default=0) < 0 or not 0 <= offset <= lease.size - size:
            raise ValueError("a device tensor lies outside the memory that was lent for it")
        return CudaTensor(lease.address + offset, shape, dtype, lease.segment.gpu.index, lease)

    async def grant(self, uuid: str, sizes: Sequence[int]) -> list[Any]:
        """Memory for the worker to fill: for each size a place, or the reason why there is none."""
        gpu = next((each for each in cuda.in_use() if each.uuid == uuid), None)
        places: list[Any] = []
        for size in sizes:
            try:
                # A first context takes up to a second, and a new segment milliseconds.
                lease = gpu and self._limit(gpu.index) and gpu.pool.take_free(size)
                places.append(self._lend(lease or await asyncio.to_thread(self._take_on, uuid, size), 0))
            except Fallback as fallback:
                places.append({"fallback": fallback.args})
        return places

    async def fetch(self, number: int, offset: int, size: int) -> bytes:
        """Bytes of a loan that the worker cannot open."""
        tensor = self.find([number, offset], np.dtype(np.uint8), (size,))
        return (await asyncio.to_thread(tensor.to_host)).tobytes()

    def take_back(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            del self._loans[number]

    def unreachable(self, number: int, reason: str, detail: str) -> None:
        self._unreachable[self._loans[number].segment.gpu.uuid] = reason
        self.fell_back(reason, detail)

    def opened(self, count: int) -> None:
        for _ in range(count):
            self._count(IPC)

    def fell_back(self, reason: str, detail: str) -> None:
        if reason not in self._explained:
            why = f"{FALLBACKS[reason]} ({detail})" if detail else FALLBACKS[reason]
            self._explained.add(reason)
            log.warning("instance '%s': a device tensor goes through host memory, because %s", self._name, why)
        self._count(reason)

    def close(self) -> None:
        """The instance has closed or its worker has ended, and with it its mappings and the work on its streams."""
        self._closed = True
        self._loans.clear()
        for segment in self._segments:
            segment.importers.discard(self)
        if self._segments:
            self._segments.clear()
            threading.Thread(target=cuda.trim, name="trim", daemon=True).start()

    def _share(self, tensor: DeviceTensor) -> list[Any]:
        if (source := CudaTensor.view(tensor)) is None:
            raise Fallback("layout")
        gpu = cuda.gpu(source.gpu)
        if gpu.uuid in self._unreachable:
            raise Fallback(self._unreachable[gpu.uuid])
        if isinstance(lease := owner_of(source), Lease) and self._limit(gpu.index):
            return self._lend(lease, source.address - lease.address)
        lease = self._take(gpu, source.nbytes)
        gpu.copy([(lease.address, source.address, source.nbytes)])
        return self._lend(lease, 0)

    def _limit(self, index: int) -> int:
        return self._limits.get(index, DEFAULT_POOL_BYTES)

    def _take_on(self, uuid: str, size: int) -> Lease:
        with contextlib.suppress(Error, ValueError):
            if not self._limit(cuda.uuids().index(uuid)):
                raise Fallback("pool")  # Before a context is made for nothing.
        return self._take(reach(uuid), size)

    def _take(self, gpu: CudaDevice, size: int) -> Lease:
        limit = self._limit(gpu.index)
        try:
            lease = gpu.pool.take_within(size, limit) if limit else None
        except DriverError as error:
            raise Fallback("pool", error) from None
        if lease is None:
            raise Fallback("pool")
        return lease

    def _lend(self, lease: Lease, offset: int) -> list[Any]:
        segment = lease.segment
        if self._closed:
            raise Fallback("driver", "the worker has ended")
        try:
            handle = segment.handle.hex()
        except DriverError as error:
            raise Fallback("driver", error) from None
        segment.importers.add(self)
        self._segments.add(segment)
        self._loans[number := next(self._numbers)] = lease
        return [number, offset, segment.gpu.uuid, segment.serial, handle, lease.offset]
