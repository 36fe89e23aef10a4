"""Triton's trace file, written by a thread. It is a whole JSON array after each trace, not only at exit."""

import itertools
import json
import logging
import os
import queue
import threading
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from despina.builtin.tracing.trace import Trace
from despina.plugins.errors import InvalidArgument, quote
from despina.plugins.tensors import NAME_OF, from_bfloat16

log = logging.getLogger("despina")

_BACKLOG = 256 << 20  # Bytes of traces that may wait for the disk.
_TRACE_BYTES = 4096  # What a trace counts as towards that, without its tensors.
_CHUNK = 2048  # Elements to format before other threads get a turn.
_CLOSING = 30  # Seconds.


class TraceFile:
    """The `Sink` of the `triton` trace mode. It owns the file, and the thread that writes to it."""

    def __init__(self, path: str) -> None:
        self._name, self._path = os.path.abspath(path), os.path.realpath(path)
        exists = os.path.exists(self._path)
        folder = os.path.dirname(self._path)
        if exists and not os.path.isfile(self._path):
            raise InvalidArgument(f"the trace file {quote(path, 260)} is not a plain file")
        if not os.path.isdir(folder) or not os.access(self._path if exists else folder, os.W_OK):
            raise InvalidArgument(f"the trace file {quote(path, 260)} cannot be written: is its folder there and ours?")
        self._prefix = os.urandom(8).hex()
        self._jobs: queue.SimpleQueue[Trace | str] = queue.SimpleQueue()
        self._queued = self._written = 0  # Each is added to by one thread only.
        self._numbers = itertools.count()
        self._file: BinaryIO | None = None
        self._dropping = self._failing = False
        self._thread = threading.Thread(target=self._work, name="despina-trace", daemon=True)
        self._thread.start()

    def start(self, trace: Trace, traceparent: str) -> str:
        root = trace
        while root.parent is not None:
            root = root.parent
        return f"00-{self._prefix}{root.id:016x}-{trace.id:016x}-01"

    def finish(self, trace: Trace) -> None:
        if self._queued - self._written < _BACKLOG:
            self._queued += _weight(trace)
            self._jobs.put(trace)
        elif not self._dropping:
            self._dropping = True
            log.warning("traces are being dropped, because they come faster than they are written; raise trace_rate")

    def rotate(self) -> None:
        self._jobs.put("rotate")

    def close(self, rotate: bool) -> None:
        if rotate:
            self.rotate()
        self._jobs.put("stop")
        self._thread.join(_CLOSING)

    def _work(self) -> None:
        while (job := self._jobs.get()) != "stop":
            try:
                if isinstance(job, Trace):
                    self._written += _weight(job)
                    self._append(json.dumps(list(_records(job)), separators=(",", ":")).encode())
                elif self._file is not None:
                    # If it cannot be renamed, as when it is mounted by itself, it stays open and grows.
                    os.replace(self._path, f"{self._name}.{next(self._numbers)}")
                    self._file.close()
                    self._file = None
                self._failing = False
            except OSError as error:
                if not self._failing:
                    log.error("the trace file %s cannot be written: %s", quote(self._name, 260), error.strerror)
                self._failing = True
        if self._file is not None:
            self._file.close()

    def _append(self, array: bytes) -> None:
        if self._file is None or not os.fstat(self._file.fileno()).st_nlink:
            self._file = open(self._path, "wb", buffering=0)  # noqa: SIM115 - it stays open
        descriptor = self._file.fileno()
        size = os.fstat(descriptor).st_size
        data, offset = (b"," + array[1:], size - 1) if size else (array, 0)
        try:
            while data:
                written = os.pwrite(descriptor, data, offset)
                data, offset = data[written:], offset + written
        except OSError:
            # A full disk costs this trace, and not those before it.
            os.ftruncate(descriptor, size)
            if size:
                os.pwrite(descriptor, b"]", size - 1)
            raise


def _weight(trace: Trace) -> int:
    return _TRACE_BYTES + sum(
        sum(map(len, tensor.flat)) if tensor.dtype == object else tensor.nbytes for _, _, tensor in trace.tensors
    )


def _records(trace: Trace) -> Iterator[dict[str, Any]]:
    optional = {"request_id": trace.request_id, "parent_id": trace.parent and trace.parent.id}
    head = {"id": trace.id, "model_name": trace.model, "model_version": int(trace.version)}
    yield head | {key: value for key, value in optional.items() if value}
    if "TIMESTAMPS" in trace.levels:
        stamps = sorted([*trace.outer, *trace.stamps, *trace.compute], key=lambda stamp: stamp[1])
        yield {"id": trace.id, "timestamps": [{"name": name, "ns": ns} for name, ns in stamps]}
    for activity, name, tensor in trace.tensors:
        flat, datatype = tensor.reshape(-1), NAME_OF[tensor.dtype]
        data = ",".join(_text(flat[start : start + _CHUNK], datatype) for start in range(0, flat.size, _CHUNK))
        described = {"name": name, "data": data, "shape": ",".join(map(str, tensor.shape)), "dtype": datatype}
        yield {"id": trace.id, "activity": activity, "tensor": described}


def _text(values: Any, datatype: str) -> str:
    if datatype == "BYTES":
        return ",".join(json.dumps(value.decode(errors="backslashreplace"), ensure_ascii=False) for value in values)
    if datatype == "BF16":
        values = from_bfloat16(values)
    elif datatype == "BOOL":
        values = values.astype(np.uint8)
    return ",".join(word.removesuffix(".0") for word in values.astype(str).tolist())
