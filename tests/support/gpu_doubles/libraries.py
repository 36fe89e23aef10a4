"""Doubles of libnvidia-ml, libcuda and libnccl, as C functions: the real pynvml and ctypes code runs on them."""

import ctypes
import functools
import threading
import uuid
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

from support.gpu_doubles.machine import Event, Refusal, Stream

CUDA_STATUSES = {
    "INVALID_VALUE": 1,
    "OUT_OF_MEMORY": 2,
    "NOT_INITIALIZED": 3,
    "NO_DEVICE": 100,
    "INVALID_DEVICE": 101,
    "INVALID_CONTEXT": 201,
    "PEER_ACCESS_UNSUPPORTED": 217,
    "INVALID_HANDLE": 400,
    "ILLEGAL_ADDRESS": 700,
    "NOT_SUPPORTED": 801,
    "STREAM_CAPTURE_UNSUPPORTED": 900,
}
_CUDA_NAMES = {code: ctypes.create_string_buffer(f"CUDA_ERROR_{name}".encode()) for name, code in CUDA_STATUSES.items()}
CONTEXT_BASE = 0xC000


def exported(*argument_types):
    """Turn a method into a C function that returns a status. Callers can set `argtypes` without changing it."""

    def decorate(method):
        @functools.cache
        def function(self):
            def guarded(*arguments):
                try:
                    if method.__name__ in self.machine.refusals:
                        raise Refusal(self.machine.refusals[method.__name__])
                    if method.__name__ == "cuEventSynchronize":
                        self.machine.stall()
                    with self.machine.lock:
                        method(self, *arguments)
                except Refusal as refusal:
                    return self.status(str(refusal))
                except Exception as error:
                    return self.status(str(self.machine.misuse(f"{method.__name__}: {error!r}")))
                return 0

            callback = ctypes.CFUNCTYPE(c_int, *argument_types)(guarded)
            pointer = _Function(ctypes.cast(callback, c_void_p).value)
            pointer.callback = callback
            return pointer

        return property(function)

    return decorate


class _Function(ctypes._CFuncPtr):
    _flags_ = ctypes._FUNCFLAG_CDECL
    _restype_ = c_int


class _Library:
    def __init__(self, machine):
        self.machine = machine

    def status(self, name):
        return CUDA_STATUSES[name]


class Nvml(_Library):
    started = False

    def status(self, name):
        import pynvml

        return getattr(pynvml, f"NVML_ERROR_{name.replace('INVALID_VALUE', 'INVALID_ARGUMENT')}")

    def _all(self):
        if not self.started:
            raise self.machine.misuse("NVML is used before nvmlInit", "UNINITIALIZED")
        return [device for board in self.machine.boards for device in (board, *(board.slices or ()))]

    def _handle(self, device):
        if device.lost:
            raise Refusal("GPU_IS_LOST")
        return self._all().index(device) + 1

    def _device(self, handle, feature=""):
        device = self._all()[handle - 1]
        self._handle(device)
        if feature in device.unsupported or (device.prefix == "MIG" and feature not in ("", "memory")):
            raise Refusal("NOT_SUPPORTED")
        return device

    @exported(c_uint)
    def nvmlInitWithFlags(self, flags):
        if not self.machine.boards:
            raise Refusal("DRIVER_NOT_LOADED")
        self.started = True

    @exported(POINTER(c_uint))
    def nvmlDeviceGetCount_v2(self, count):
        count[0] = len(self.machine.boards)

    @exported(c_uint, POINTER(c_void_p))
    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        handle[0] = self._handle(self.machine.boards[index])

    @exported(c_char_p, POINTER(c_void_p))
    def nvmlDeviceGetHandleByUUID(self, name, handle):
        handle[0] = self._handle({device.uuid: device for device in self._all()}[name.decode()])

    @exported(c_void_p, c_void_p, c_uint)
    def nvmlDeviceGetUUID(self, handle, buffer, size):
        (ctypes.c_char * size).from_address(buffer).value = self._device(handle).uuid.encode()

    @exported(c_void_p, c_void_p, c_uint)
    def nvmlDeviceGetName(self, handle, buffer, size):
        (ctypes.c_char * size).from_address(buffer).value = self._device(handle).name.encode()

    @exported(c_void_p, c_void_p)
    def nvmlDeviceGetPciInfo_v3(self, handle, address):
        _struct("nvmlPciInfo_t", address).busId = f"00000000:{self._device(handle, 'pci').number:02X}:00.0".encode()

    @exported(c_void_p, POINTER(c_int), POINTER(c_int))
    def nvmlDeviceGetCudaComputeCapability(self, handle, major, minor):
        major[0], minor[0] = self._device(handle, "capability").capability

    @exported(c_void_p, POINTER(c_uint), POINTER(c_uint))
    def nvmlDeviceGetMigMode(self, handle, current, pending):
        current[0] = pending[0] = self._device(handle, "mig").slices is not None

    @exported(c_void_p, POINTER(c_uint))
    def nvmlDeviceGetMaxMigDeviceCount(self, handle, count):
        count[0] = 7

    @exported(c_void_p, c_uint, POINTER(c_void_p))
    def nvmlDeviceGetMigDeviceHandleByIndex(self, handle, index, result):
        # Slices need not take the first places.
        slices = dict(enumerate(self._device(handle).slices, 1))
        if index not in slices:
            raise Refusal("NOT_FOUND")
        result[0] = self._handle(slices[index])

    @exported(c_void_p, c_void_p)
    def nvmlDeviceGetUtilizationRates(self, handle, address):
        self._device(handle, "utilization")
        rates = _struct("c_nvmlUtilization_t", address)
        rates.gpu, rates.memory = 25, 60

    @exported(c_void_p, c_void_p)
    def nvmlDeviceGetMemoryInfo(self, handle, address):
        device, memory = self._device(handle, "memory"), _struct("c_nvmlMemory_t", address)
        ordinal = self.machine.shown.index(device) if device in self.machine.shown else -1
        memory.total, memory.used = device.memory, 4096 + self.machine.used(ordinal)
        memory.free = memory.total - memory.used

    @exported(c_void_p, POINTER(c_uint))
    def nvmlDeviceGetPowerUsage(self, handle, milliwatts):
        self._device(handle, "power")
        milliwatts[0] = 71_500

    @exported(c_void_p, POINTER(c_uint))
    def nvmlDeviceGetEnforcedPowerLimit(self, handle, milliwatts):
        self._device(handle, "power")
        milliwatts[0] = 700_000

    @exported(c_void_p, POINTER(c_uint64))
    def nvmlDeviceGetTotalEnergyConsumption(self, handle, millijoules):
        millijoules[0] = self._device(handle, "energy").millijoules


def _struct(name, address):
    import pynvml

    return getattr(pynvml, name).from_address(address)


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class Cuda(_Library):
    @exported(c_uint)
    def cuInit(self, flags):
        self.machine.initialise()

    @exported(c_int, POINTER(c_void_p))
    def cuGetErrorName(self, status, text):
        text[0] = ctypes.addressof(_CUDA_NAMES[status])

    @exported(POINTER(c_int))
    def cuDeviceGetCount(self, count):
        self.machine.ordinal(0)
        count[0] = len(self.machine.shown)

    @exported(POINTER(c_int), c_int)
    def cuDeviceGet(self, device, ordinal):
        device[0] = self.machine.ordinal(ordinal)

    @exported(c_void_p, c_int)
    def cuDeviceGetUuid_v2(self, address, device):
        ctypes.memmove(address, uuid.UUID(self.machine.shown[device].uuid[4:]).bytes, 16)

    @exported(POINTER(c_void_p), c_int)
    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = CONTEXT_BASE + self.machine.ordinal(device)
        self.machine.active.add(device)

    @exported(c_int, POINTER(c_uint), POINTER(c_int))
    def cuDevicePrimaryCtxGetState(self, device, flags, active):
        flags[0], active[0] = 0, self.machine.ordinal(device) in self.machine.active

    @exported(POINTER(c_void_p))
    def cuCtxGetCurrent(self, context):
        if not self.machine.initialised:
            raise Refusal("NOT_INITIALIZED")
        context[0] = CONTEXT_BASE + self.machine.contexts[-1] if self.machine.contexts else None

    @exported(POINTER(c_int), POINTER(c_int))
    def cuCtxGetStreamPriorityRange(self, least, greatest):
        self.machine.device()
        least[0], greatest[0] = 0, -5

    @exported(c_void_p)
    def cuCtxPushCurrent_v2(self, context):
        self.machine.contexts.append(self.machine.ordinal(context - CONTEXT_BASE))

    @exported(POINTER(c_void_p))
    def cuCtxPopCurrent_v2(self, context):
        context[0] = CONTEXT_BASE + self.machine.contexts.pop()

    @exported()
    def cuCtxSynchronize(self):
        self.machine.synchronize_context()

    @exported(POINTER(c_uint64), c_size_t)
    def cuMemAlloc_v2(self, address, size):
        address[0] = self.machine.allocate(size)

    @exported(c_uint64)
    def cuMemFree_v2(self, address):
        self.machine.free(address)

    @exported(POINTER(c_void_p), c_size_t, c_uint)
    def cuMemHostAlloc(self, address, size, flags):
        address[0] = self.machine.allocate(size, pinned=True)

    @exported(c_void_p)
    def cuMemFreeHost(self, address):
        self.machine.free(address, pinned=True)

    @exported(c_uint64, ctypes.c_ubyte, c_size_t, c_void_p)
    def cuMemsetD8Async(self, target, value, size, stream):
        device = self.machine.device()
        self.machine.enqueue(stream, lambda: self.machine.view(target, size, device).fill(value))

    @exported(c_void_p, c_uint64)
    def cuIpcGetMemHandle(self, handle, address):
        ctypes.memmove(handle, self.machine.share(address), 64)

    @exported(POINTER(c_uint64), _IpcHandle, c_uint)
    def cuIpcOpenMemHandle_v2(self, address, handle, flags):
        assert flags == 1, "CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS is the only flag, and is required"
        address[0] = self.machine.open_shared(bytes(handle))

    @exported(c_uint64)
    def cuIpcCloseMemHandle(self, address):
        self.machine.close_shared(address)

    @exported(POINTER(c_uint64), POINTER(c_size_t), c_uint64)
    def cuMemGetAddressRange_v2(self, base, size, address):
        self.machine.device()
        block = self.machine.block(address)
        base[0], size[0] = block.address, block.data.size

    @exported(c_uint64, c_uint64, c_size_t, c_void_p)
    def cuMemcpyAsync(self, target, source, size, stream):
        self.machine.copy(target, source, size, stream)

    @exported(c_void_p, c_uint64, c_size_t, c_void_p)
    def cuMemcpyDtoHAsync_v2(self, target, source, size, stream):
        assert self.machine.block(source) and not self.machine.block(target)
        self.machine.copy(target, source, size, stream)

    @exported(c_uint64, c_void_p, c_size_t, c_void_p)
    def cuMemcpyHtoDAsync_v2(self, target, source, size, stream):
        assert self.machine.block(target) and not self.machine.block(source)
        self.machine.copy(target, source, size, stream)

    @exported(POINTER(c_void_p), c_uint)
    def cuStreamCreate(self, stream, flags):
        assert flags == 1, "a stream that is not CU_STREAM_NON_BLOCKING waits for the default one"
        stream[0] = self.machine.register(Stream(self.machine.device()))

    @exported(POINTER(c_void_p), c_uint, c_int)
    def cuStreamCreateWithPriority(self, stream, flags, priority):
        assert flags == 1, "a blocking stream waits for the default one, and breaks others' captures"
        stream[0] = self.machine.register(Stream(self.machine.device(), priority))

    @exported(c_void_p, c_void_p, c_uint)
    def cuStreamWaitEvent(self, stream, event, flags):
        self.machine.follow(stream, event)

    @exported(POINTER(c_void_p), c_uint)
    def cuEventCreate(self, event, flags):
        self.machine.device()
        event[0] = self.machine.register(Event(sleeps=bool(flags & 1)))

    @exported(c_void_p, c_void_p)
    def cuEventRecord(self, event, stream):
        self.machine.record(event, stream)

    @exported(c_void_p)
    def cuEventSynchronize(self, event):
        self.machine.wait_for_event(event)

    @exported(c_void_p)
    def cuEventDestroy_v2(self, event):
        self.machine.release(event)

    @exported(c_void_p)
    def cuStreamSynchronize(self, stream):
        self.machine.synchronize(stream)

    @exported(c_void_p)
    def cuStreamDestroy_v2(self, stream):
        self.machine.destroy_stream(stream)


class Nccl(_Library):
    @exported(POINTER(c_void_p), c_int, POINTER(c_int))
    def ncclCommInitAll(self, communicators, count, devices):
        meeting = threading.Barrier(count, timeout=20)
        for rank in range(count):
            communicators[rank] = self.machine.register((self.machine.ordinal(devices[rank]), meeting))

    @exported(c_void_p)
    def ncclCommDestroy(self, communicator):
        self.machine.release(communicator)
