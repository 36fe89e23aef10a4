"""Shared-memory regions that clients have registered."""

import asyncio
import math
import mmap
import os
import stat
import sys
import weakref
from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

import numpy as np

from despina.backend import CudaTensor, DeviceTensor, on_host
from despina.builtin.shared_memory.cuda_region import CudaRegion
from despina.plugins.errors import Code, Error, InvalidArgument, NotFound, Unsupported, explained, quote, refusal
from despina.plugins.gateway import Request, Response
from despina.plugins.tensors import BY_NAME, from_raw, show_shape, to_raw

_MAX_REGIONS = 4096
_RESERVED = "triton_python_backend_shm_region_"
_KINDS = {"system": "system", "cuda": "CUDA"}


class _Memory(Protocol):
    def read(self, offset: int, size: int) -> bytearray | memoryview: ...

    def write(self, offset: int, data: bytes | memoryview) -> None: ...

    def close(self) -> None: ...


class _SystemMemory:
    """On Linux a client can shrink its object, and touching a mapping past the end would kill the server.

    So there the object is read and written like a file. Other systems allow neither that nor shrinking.
    """

    def __init__(self, key: str, start: int, size: int) -> None:
        import _posixshmem

        if not key.lstrip("/") or "/" in key.lstrip("/") or "\0" in key or key.lstrip("/").startswith(_RESERVED):
            raise InvalidArgument(f"{quote(key)} is not a valid shared memory key; one looks like '/input0'")
        try:
            self._descriptor = _posixshmem.shm_open("/" + key.lstrip("/"), os.O_RDWR | os.O_NONBLOCK, 0)
        except (OSError, ValueError) as error:
            raise InvalidArgument(
                f"Unable to open shared memory region: {quote(key)}: {getattr(error, 'strerror', error)}"
            ) from None
        status = os.fstat(self._descriptor)
        if start + size > status.st_size or (sys.platform == "linux" and not stat.S_ISREG(status.st_mode)):
            os.close(self._descriptor)
            raise InvalidArgument(
                f"failed to register shared memory region: invalid args: offset {start} plus byte_size {size} "
                f"is past the {status.st_size} bytes of {quote(key)}"
            )
        self._key, self._start = key, start
        self._mapping = None if sys.platform == "linux" else mmap.mmap(self._descriptor, start + size)

    def read(self, offset: int, size: int) -> bytearray | memoryview:
        position = self._start + offset
        if self._mapping is not None:
            return bytearray(self._mapping[position : position + size])
        data = np.empty(size, np.uint8).data  # A bytearray would be zeroed first, with the GIL held.
        done = 0
        while done < size:
            if not (count := os.preadv(self._descriptor, [data[done:]], position + done)):
                raise InvalidArgument(f"shared memory {quote(self._key)} has shrunk since it was registered")
            done += count
        return data

    def write(self, offset: int, data: bytes | memoryview) -> None:
        position, rest = self._start + offset, memoryview(data)
        if self._mapping is not None:
            self._mapping[position : position + len(rest)] = rest
            return
        if position + len(rest) > os.fstat(self._descriptor).st_size:
            raise InvalidArgument(f"shared memory {quote(self._key)} has shrunk since it was registered")
        try:
            while rest:
                count = os.pwrite(self._descriptor, rest, position)
                position, rest = position + count, rest[count:]
        except OSError as error:
            raise Error(f"cannot write to shared memory {quote(self._key)}: {error.strerror}") from None

    def close(self) -> None:
        os.close(self._descriptor)


class Region:
    """Stays open until it is unregistered and the last request that writes to it has ended."""

    def __init__(self, kind: str, status: dict[str, Any], memory: _Memory) -> None:
        self.kind = kind
        self.status = status
        self.size: int = status["byte_size"]
        self.cuda = memory if isinstance(memory, CudaRegion) else None
        self.read, self.write = memory.read, memory.write
        weakref.finalize(self, memory.close)


class Place(NamedTuple):
    region: Region
    offset: int
    size: int


class Transfer(NamedTuple):
    """Where one request's tensors lie. Any thread may do the copying."""

    request: Request
    inputs: dict[str, tuple[str, tuple[int, ...], Place]]
    """Each with its datatype and shape."""
    outputs: dict[str, Place]

    def read(self, on_device: Collection[str] = ()) -> None:
        """Give the request its inputs. Those in `on_device` stay on their GPU."""
        for name, (datatype, shape, (region, offset, size)) in self.inputs.items():
            dtype = BY_NAME[datatype].dtype
            needed = size if dtype.hasobject else math.prod(shape) * dtype.itemsize
            try:
                if needed != size:
                    raise InvalidArgument(f"shape {show_shape(shape)} of {datatype} needs {needed} bytes, got {size}")
                stays = name in on_device and not dtype.hasobject
                tensor = region.cuda.read_tensor(offset, shape, dtype) if stays and region.cuda else None
                self.request.inputs[name] = tensor or from_raw(region.read(offset, size), dtype, shape)
            except InvalidArgument as error:
                fault = f"input byte size mismatch for input {quote(name)}: {error.message}"
                raise refusal(self.request, fault) from None

    def placed(self, response: Response) -> dict[str, Any]:
        return {name: tensor for name, tensor in response.outputs.items() if name in self.outputs}

    def write(self, response: Response) -> None:
        """A failure becomes the response's."""
        try:
            for name, tensor in self.placed(response).items():
                region, offset, size = self.outputs[name]
                lent = None
                if isinstance(tensor, DeviceTensor):
                    # The response tells only its type and shape.
                    response.outputs[name] = np.broadcast_to(np.zeros((), tensor.dtype), tensor.shape)
                    lent = CudaTensor.view(tensor) if region.cuda else None
                raw = b"" if lent else to_raw(on_host(tensor))
                # A caller that has gone may be using the memory for something else.
                if self.request.cancelled:
                    continue
                if (needed := lent.nbytes if lent else len(raw)) > size:
                    raise InvalidArgument(
                        f"shared memory size specified with the request for output '{name}' ({size} bytes) "
                        f"should be at least {needed} bytes to hold the results"
                    )
                if lent and region.cuda:
                    region.cuda.write_tensor(offset, lent)
                else:
                    region.write(offset, raw)
        except Exception as error:
            # The traceback would refer to the response, and that cycle would keep the regions open.
            response.outputs, response.error = {}, explained(error).with_traceback(None)


class Regions:
    """Owns the registered regions, and finds tensors in them. `kind` is `system` or `cuda`, which share names."""

    def __init__(self, allowed: bool) -> None:
        self._allowed = allowed
        self._regions: dict[str, Region] = {}

    def find(self, name: str) -> Region:
        if name not in self._regions:
            raise NotFound(f"Unable to find shared memory region: {quote(name)}")
        return self._regions[name]

    def locate(self, request: Request) -> Transfer:
        """Find the places that a request names, and take them off it."""
        inputs, outputs = request.shared_memory
        request.shared_memory = None
        return Transfer(
            request,
            {
                name: (datatype, shape, self._locate(f"input {quote(name)}", span))
                for name, (datatype, shape, span) in inputs.items()
            },
            {name: self._locate(f"output {quote(name)}", span) for name, span in outputs.items()},
        )

    def _locate(self, tensor: str, span: tuple[str, int, int]) -> Place:
        name, offset, size = span
        region = self.find(name)
        if offset + size > region.size:
            raise InvalidArgument(
                f"Invalid offset + byte size for shared memory region {quote(name)}: {tensor} would end at byte "
                f"{offset + size}, but the region has {region.size}"
            )
        return Place(region, offset, size)

    def register_system(self, name: str, key: str, offset: int, size: int) -> None:
        self._check_new(name, offset, size)
        status = {"name": name, "key": key, "offset": offset, "byte_size": size}
        self._regions[name] = Region("system", status, _SystemMemory(key, offset, size))

    async def register_cuda(self, name: str, handle: bytes, device: int, size: int) -> None:
        self._check_new(name, device, size)
        status = {"name": name, "device_id": device, "byte_size": size}
        # The first on a GPU makes a context there, which takes up to a second.
        region = await asyncio.to_thread(lambda: Region("cuda", status, CudaRegion(handle, device, size)))
        self._check_new(name, device, size)
        self._regions[name] = region

    async def unregister(self, kind: str, name: str = "") -> None:
        self._check_allowed()
        gone = [self._regions.pop(status["name"]) for status in self.status(kind) if name in ("", status["name"])]
        if kind == "cuda":
            await asyncio.to_thread(gone.clear)  # Closing one can wait for its GPU.

    def status(self, kind: str, name: str = "") -> list[dict[str, Any]]:
        found = [region.status for key, region in self._regions.items() if region.kind == kind and name in ("", key)]
        if name and not found:
            raise NotFound(f"Unable to find {_KINDS[kind]} shared memory region: {quote(name)}")
        return found

    def _check_allowed(self) -> None:
        if not self._allowed:
            raise Unsupported("Client shared memory is disabled; start the server with --allow-client-shm=true")

    def _check_new(self, name: str, position: int, size: int) -> None:
        self._check_allowed()
        if name in self._regions:
            raise Error(f"shared memory region {quote(name)} already in manager", Code.ALREADY_EXISTS)
        if not name or position < 0 or size <= 0:
            raise InvalidArgument("a shared memory region needs a name, a byte_size above 0, and no negative number")
        if len(self._regions) >= _MAX_REGIONS:
            raise InvalidArgument(f"{_MAX_REGIONS} shared memory regions are registered already; unregister some")
