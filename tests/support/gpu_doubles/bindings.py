"""Doubles of the functions of `cuda.bindings`. They are set on the real modules, whose enums and types they use."""

import ctypes
import functools

from cuda.bindings import driver, runtime
from support.gpu_doubles.libraries import CONTEXT_BASE
from support.gpu_doubles.machine import Event, Refusal, Stream


class Driver:
    """What the TensorRT backend calls. A function returns its results, to which `patches` adds the status."""

    module = driver

    def __init__(self, machine):
        self.machine = machine

    def cuInit(self, Flags):
        self.machine.initialise()

    def cuDeviceGetCount(self):
        self.machine.ordinal(0)
        return (len(self.machine.shown),)

    def cuDeviceGet(self, ordinal):
        return (driver.CUdevice(self.machine.ordinal(ordinal)),)

    def cuDeviceGetName(self, length, dev):
        return ((self.machine.shown[int(dev)].name.encode() + b"\0").ljust(length),)

    def cuDeviceGetAttribute(self, attrib, dev):
        part = attrib.name.removeprefix("CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_")
        return (self.machine.shown[int(dev)].capability[("MAJOR", "MINOR").index(part)],)

    def cuDevicePrimaryCtxRetain(self, dev):
        self.machine.active.add(int(dev))
        return (driver.CUcontext(CONTEXT_BASE + self.machine.ordinal(dev)),)

    def cuDevicePrimaryCtxGetState(self, dev):
        return 0, 1

    def cuCtxPushCurrent(self, ctx):
        self.machine.contexts.append(self.machine.ordinal(int(ctx) - CONTEXT_BASE))

    def cuCtxPopCurrent(self):
        return (driver.CUcontext(CONTEXT_BASE + self.machine.contexts.pop()),)

    def cuCtxGetStreamPriorityRange(self):
        self.machine.device()
        return 0, -5

    def cuMemAlloc(self, bytesize):
        return (driver.CUdeviceptr(self.machine.allocate(bytesize)),)

    def cuMemFree(self, dptr):
        self.machine.free(dptr)

    def cuMemHostAlloc(self, bytesize, Flags):
        return (self.machine.allocate(bytesize, pinned=True),)

    def cuMemFreeHost(self, p):
        self.machine.free(p, pinned=True)

    def cuMemcpyAsync(self, dst, src, ByteCount, hStream):
        self.machine.copy(int(dst), int(src), ByteCount, hStream)

    def cuMemsetD8Async(self, dstDevice, uc, N, hStream):
        device = self.machine.device()
        self.machine.enqueue(hStream, lambda: self.machine.view(int(dstDevice), N, device).fill(uc))

    def cuStreamCreateWithPriority(self, flags, priority):
        if flags != driver.CUstream_flags.CU_STREAM_NON_BLOCKING:
            raise self.machine.misuse("a blocking stream waits for the default one, and breaks others' captures")
        return (driver.CUstream(self.machine.register(Stream(self.machine.device(), priority))),)

    def cuStreamSynchronize(self, hStream):
        self.machine.synchronize(hStream)

    def cuStreamDestroy(self, hStream):
        self.machine.destroy_stream(hStream)

    def cuEventCreate(self, Flags):
        self.machine.device()
        sleeps = bool(Flags & driver.CUevent_flags.CU_EVENT_BLOCKING_SYNC)
        return (driver.CUevent(self.machine.register(Event(sleeps))),)

    def cuEventRecord(self, hEvent, hStream):
        self.machine.record(hEvent, hStream)

    def cuEventSynchronize(self, hEvent):
        self.machine.wait_for_event(hEvent)

    def cuEventDestroy(self, hEvent):
        self.machine.release(hEvent)

    def cuStreamBeginCapture(self, hStream, mode):
        if mode is not driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL:
            raise self.machine.misuse("this capture mode restricts other threads, or checks nothing")
        stream = self.machine.stream(hStream)
        stream.capture, stream.capture_failed = [], False

    def cuStreamEndCapture(self, hStream):
        stream = self.machine.stream(hStream)
        work, stream.capture = stream.capture, None
        if stream.capture_failed:
            raise Refusal("STREAM_CAPTURE_INVALIDATED")
        return (driver.CUgraph(self.machine.register(work)),)

    def cuGraphInstantiate(self, hGraph, flags):
        return (driver.CUgraphExec(self.machine.register(tuple(self.machine.find(hGraph)))),)

    def cuGraphLaunch(self, hGraphExec, hStream):
        self.machine.note("graph launch")
        for work in self.machine.find(hGraphExec):
            self.machine.enqueue(hStream, work)

    def cuGraphDestroy(self, hGraph):
        self.machine.release(hGraph)

    def cuGraphExecDestroy(self, hGraphExec):
        self.machine.release(hGraphExec)

    @staticmethod
    def status(name):
        return getattr(driver.CUresult, f"CUDA_ERROR_{name}" if name else "CUDA_SUCCESS")


class Runtime:
    """What `tritonclient.utils.cuda_shared_memory` calls."""

    module = runtime

    def __init__(self, machine):
        self.machine = machine

    def cudaGetDevice(self):
        return (self.machine.contexts[-1] if self.machine.contexts else 0,)

    def cudaSetDevice(self, device):
        self.machine.initialised = True
        self.machine.contexts[-1:] = [self.machine.ordinal(device)]

    def cudaDeviceGetAttribute(self, attr, device):
        return ({"cudaDevAttrUnifiedAddressing": 1}[attr.name],)

    def cudaMalloc(self, size):
        return (self.machine.allocate(size),)

    def cudaFree(self, devPtr):
        self.machine.free(devPtr)

    def cudaIpcGetMemHandle(self, devPtr):
        handle = runtime.cudaIpcMemHandle_t()
        ctypes.memmove(handle.getPtr(), self.machine.share(devPtr), 64)
        return (handle,)

    def cudaStreamCreate(self):
        return (runtime.cudaStream_t(self.machine.register(Stream(self.machine.device()))),)

    def cudaStreamDestroy(self, stream):
        self.machine.destroy_stream(stream)

    def cudaMemcpyAsync(self, dst, src, count, kind, stream):
        self.machine.copy(_address(dst), _address(src), count, stream)
        # The real call is done with pageable host memory when it returns.
        self.machine.synchronize(stream)

    def cudaStreamSynchronize(self, stream):
        self.machine.synchronize(stream)

    @staticmethod
    def status(name):
        return runtime.cudaError_t.cudaErrorUnknown if name else runtime.cudaError_t.cudaSuccess


def _address(pointer):
    return pointer if isinstance(pointer, int) else ctypes.addressof(pointer)


def patches(machine):
    """(real module, name, double) for every function."""

    def wrap(double, method):
        @functools.wraps(method)
        def function(*arguments):
            try:
                with machine.lock:
                    return double.status(""), *(method(*arguments) or ())
            except Refusal as refusal:
                return (double.status(str(refusal)),)

        return function

    for double in (Driver(machine), Runtime(machine)):
        for name in dir(double):
            if name.startswith("cu"):
                yield double.module, name, wrap(double, getattr(double, name))
