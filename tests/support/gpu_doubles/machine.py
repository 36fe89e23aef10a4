"""A machine with GPUs, simulated strictly enough that misuse shows.

Work on a stream happens only when something waits for it, device addresses cannot be read from the host, and new
memory holds noise. What a real driver would leave undefined is recorded in `misuses`.
"""

import collections
import contextlib
import ctypes
import fcntl
import itertools
import mmap
import os
import sys
import threading
import time
from dataclasses import dataclass, field

import numpy as np

MISUSE = "GPU double: misuse"
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2


class Refusal(Exception):
    """A call fails with this status, such as INVALID_VALUE or NOT_SUPPORTED."""


@dataclass
class Board:
    """A GPU, or one of its MIG devices."""

    number: int
    name: str = "NVIDIA H100"
    capability: tuple = (9, 0)
    slices: list | None = None
    prefix: str = "GPU"
    unsupported: set = field(default_factory=set)
    lost: bool = False
    memory: int = 1 << 30
    millijoules: int = 7_000_000

    @property
    def uuid(self):
        return f"{self.prefix}-{self.number:02x}3c5a7e-0000-4000-8000-{self.number:012x}"


@dataclass
class Block:
    address: int
    data: np.ndarray
    device: int | None
    """None for pinned host memory."""
    file: int | None = None
    """The descriptor through which it is shared. An importer holds a lock on it."""
    imported: bytes = b""
    """Its handle, if it is another process's."""
    opened: int = 0


@dataclass(eq=False)
class Stream:
    device: int
    priority: int = 0
    queue: collections.deque = field(default_factory=collections.deque)
    capture: list | None = None
    capture_failed: bool = False


@dataclass
class Event:
    sleeps: bool
    stream: Stream | None = None
    mark: object = None
    """What stands for it in that stream's queue, until the work before it is done."""


class Machine:
    def __init__(self, boards, shown=None):
        self.boards = boards
        self.shown = boards if shown is None else shown
        """The devices that CUDA enumerates, in its order."""
        self.refusals = {}
        """The status with which each of these functions of libcuda fails."""
        self.blocks = {}
        self._default_streams = {}
        self.objects = {}
        """Streams, events and graphs, by handle."""
        self.calls = collections.Counter()
        self.misuses = []
        self.initialised = False
        self.faulted = False
        self.active = set()
        """The devices whose primary context this process has retained."""
        self.lock = threading.RLock()
        self._thread = threading.local()
        self._handles = itertools.count(0x1000, 0x10)
        self._next_address = 1 << 60
        self._retired = []

    def misuse(self, what, status="INVALID_VALUE"):
        self.misuses.append(what)
        print(f"{MISUSE}: {what}", file=sys.stderr, flush=True)
        return Refusal(status)

    def note(self, event):
        """Count an event. Tests read a server's events from its log."""
        self.calls[event] += 1
        if os.environ.get("GPU_DOUBLES_TRACE"):
            os.write(2, f"GPU double: {event}\n".encode())

    def hold(self):
        """A launch does not return while the file that `GPU_DOUBLES_HOLD` names exists, as if it were computing."""
        if os.path.exists(path := os.environ.get("GPU_DOUBLES_HOLD", "")):
            self.note("held")
            while os.path.exists(path):
                time.sleep(0.005)

    def stall(self):
        """No wait for an event ends while the file that `GPU_DOUBLES_STALL` names exists, as if the GPU were slow."""
        if os.path.exists(path := os.environ.get("GPU_DOUBLES_STALL", "")):
            self.note("stalled")
            while os.path.exists(path):
                time.sleep(0.005)

    @property
    def contexts(self):
        return self._thread.__dict__.setdefault("contexts", [])

    def device(self):
        if not self.contexts:
            raise self.misuse("a call with no current context", "INVALID_CONTEXT")
        if self.faulted:
            raise Refusal("ILLEGAL_ADDRESS")
        return self.contexts[-1]

    def initialise(self):
        """Like the driver, this reads the environment once."""
        if not self.initialised and "GPU_DOUBLES_TRACE" in os.environ:
            numbers = os.environ["CUDA_VISIBLE_DEVICES"]
            self.shown = [self.boards[int(number)] for number in numbers.split(",") if number]
        if not self.shown:
            raise Refusal("NO_DEVICE")
        self.initialised = True

    def ordinal(self, device):
        if not self.initialised:
            raise self.misuse("a call before cuInit", "NOT_INITIALIZED")
        if not 0 <= int(device) < len(self.shown):
            raise Refusal("INVALID_DEVICE")
        return int(device)

    def register(self, value):
        self.objects[handle := next(self._handles)] = value
        return handle

    def find(self, handle):
        if int(handle) not in self.objects:
            raise self.misuse(f"handle {int(handle):#x} is not live", "INVALID_HANDLE")
        return self.objects[int(handle)]

    def release(self, handle):
        self.find(handle)
        del self.objects[int(handle)]

    # Memory.

    def used(self, device):
        return sum(block.data.size for block in list(self.blocks.values()) if block.device == device)

    def allocate(self, size, pinned=False, data=None):
        device = self.device()
        if size <= 0:
            raise self.misuse("an allocation of no bytes")
        if not pinned and self.used(device) + size > self.shown[device].memory:
            raise Refusal("OUT_OF_MEMORY")
        block = Block(self._next_address, np.full(size, 0xA5, np.uint8) if data is None else data, device)
        if pinned:
            block.address, block.device = block.data.ctypes.data, None
        self._next_address += -(-size // 256) * 256 + 256
        self.blocks[block.address] = block
        if data is None:
            self.note("allocate")
        return block.address

    def free(self, address, pinned=False):
        with contextlib.suppress(Refusal):
            self.device()
        block = self.blocks.get(int(address))
        if block is None or (block.device is None) != pinned:
            raise self.misuse(f"{int(address):#x} is freed but is not such an allocation")
        if block.imported:
            raise self.misuse("another process's memory is freed, not closed")
        if block.file is not None:
            try:
                fcntl.flock(block.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise self.misuse("exported memory is freed while another process has it open") from None
            os.close(block.file)
        del self.blocks[block.address]
        self.note("free")
        if pinned:
            # Kept, so that its address is never anyone else's and a late reader sees noise.
            block.data[:] = 0x5A
            self._retired.append(block)

    def block(self, address):
        return next((b for b in list(self.blocks.values()) if 0 <= address - b.address < b.data.size), None)

    def view(self, address, size, device=None):
        """The bytes at an address. A kernel, which names its `device`, can reach only that device's memory."""
        block = self.block(address)
        retired = any(0 <= address - old.address < old.data.size for old in self._retired)
        if block is None and device is None and 0 < address < 1 << 60 and not retired:
            return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
        if block is None or address + size > block.address + block.data.size:
            raise self.misuse(f"{size} bytes at {address:#x} are not allocated", "ILLEGAL_ADDRESS")
        if device is not None and block.device != device:
            raise self.misuse(f"a kernel on GPU {device} uses memory of {block.device}", "ILLEGAL_ADDRESS")
        return block.data[address - block.address :][:size]

    def share(self, address):
        """Move an allocation into a file that another process can map, and return its 64-byte handle."""
        block = self.blocks.get(address)
        if block is None or block.imported or block.device != self.device():
            raise self.misuse("only the start of this context's own allocation can be exported")
        if block.file is None:
            block.file = os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR)  # Not every Python has memfd_create.
            os.write(block.file, block.data)
            block.data = np.frombuffer(mmap.mmap(block.file, 0), np.uint8)
        board = self.shown[block.device].number
        return f"double {os.getpid()} {block.file} {os.fstat(block.file).st_ino} {board}".encode().ljust(64)

    def open_shared(self, handle):
        parts = handle.split()
        if len(parts) != 5 or parts[0] != b"double":
            raise Refusal("INVALID_VALUE")
        if int(parts[1]) == os.getpid():
            raise Refusal("INVALID_CONTEXT")
        if int(parts[4]) != self.shown[self.device()].number:
            raise Refusal("PEER_ACCESS_UNSUPPORTED")
        block = next((block for block in self.blocks.values() if block.imported == handle), None)
        if block is None:
            try:
                file = os.open(f"/proc/{int(parts[1])}/fd/{int(parts[2])}", os.O_RDWR)
            except OSError:
                raise Refusal("INVALID_HANDLE") from None
            if os.fstat(file).st_ino != int(parts[3]):
                os.close(file)
                raise Refusal("INVALID_HANDLE")
            fcntl.flock(file, fcntl.LOCK_SH)
            data = np.frombuffer(mmap.mmap(file, 0), np.uint8)
            block = self.blocks[self.allocate(data.size, data=data)]
            block.imported, block.file = handle, file
        block.opened += 1
        self.note("open")
        return block.address

    def close_shared(self, address):
        block = self.blocks[address]
        assert block.imported
        block.opened -= 1
        if not block.opened:
            fcntl.flock(block.file, fcntl.LOCK_UN)
            os.close(block.file)
            del self.blocks[address]

    # Streams.

    def stream(self, handle):
        device = self.device()
        if int(handle or LEGACY_STREAM) == LEGACY_STREAM:
            return self._default_streams.setdefault(device, Stream(device))
        if int(handle) == PER_THREAD_STREAM:
            return self._thread.__dict__.setdefault(f"stream {device}", Stream(device))
        stream = self.find(handle)
        if stream.device != device:
            raise self.misuse(f"a stream of GPU {stream.device} is used on GPU {device}", "INVALID_HANDLE")
        return stream

    def enqueue(self, handle, work):
        stream = self.stream(handle)
        (stream.queue if stream.capture is None else stream.capture).append(work)

    def copy(self, target, source, size, stream):
        def work():
            self.view(target, size)[:] = self.view(source, size)

        for address in (target, source):
            self.view(address, size)
        self.enqueue(stream, work)
        ends = ["device" if address >= 1 << 60 else "host" for address in (source, target)]
        self.note(f"copy {ends[0]} to {ends[1]}")
        if any(address < 1 << 60 and self.block(address) is None for address in (target, source)):
            self.note("pageable copy")

    def record(self, event, handle):
        event, stream = self.find(event), self.stream(handle)
        event.stream, event.mark = stream, lambda: None
        if stream.queue:
            stream.queue.append(event.mark)

    def follow(self, handle, event):
        event = self.find(event)
        stream, mark = event.stream, event.mark
        if stream is not None and mark in stream.queue:
            self.enqueue(handle, lambda: self._run(stream, mark))

    def wait_for_event(self, event):
        self.device()
        event = self.find(event)
        self.note("sleep" if event.sleeps else "spin")
        if event.stream is not None:
            self._run(event.stream, event.mark)

    def wait_for(self, handle, other):
        """What an event does: later work on the stream comes after that which `other` has now."""
        source = self.stream(other)
        if source.queue and source is not self.stream(handle):
            source.queue.append(mark := lambda: None)
            self.enqueue(handle, lambda: self._run(source, mark))

    def synchronize_context(self):
        self.note("synchronize context")
        if any(isinstance(each, Stream) and each.capture is not None for each in self.objects.values()):
            raise self.misuse("a wait for the whole GPU during a capture", "STREAM_CAPTURE_UNSUPPORTED")
        for stream in [*self._default_streams.values(), *self.objects.values()]:
            if isinstance(stream, Stream) and stream.device == self.device():
                self._run(stream)

    def synchronize(self, handle):
        self.note("synchronize stream")
        self._run(self.stream(handle))

    def _run(self, stream, until=None):
        if stream.capture is not None:
            stream.capture_failed = True
            raise Refusal("STREAM_CAPTURE_UNSUPPORTED")
        while stream.queue and (until is None or until in stream.queue):
            try:
                stream.queue.popleft()()
            except Refusal:
                self.faulted = True
                stream.queue.clear()
                raise

    def destroy_stream(self, handle):
        if self.find(handle).queue and not self.faulted:
            raise self.misuse("a stream is destroyed with work that nothing waited for")
        self.release(handle)
