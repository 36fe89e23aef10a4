"""Puts the doubles in place of NVML, CUDA, NCCL and TensorRT, in this process or in a child."""

import contextlib
import ctypes
import gc
import importlib.machinery
import os
import sys
import types
from pathlib import Path
from unittest import mock

from support.gpu_doubles import libraries, tensorrt_builder, tensorrt_runtime
from support.gpu_doubles.machine import Board, Machine

VERSIONS = ("10.16.1.11", "11.4.0.106")
# What the product remembers about the machine.
_CACHES = (
    ("despina.builtin.cuda.nvml", "discover_gpus"),
    ("despina.base.cuda.libcuda", "driver"),
    ("despina.base.cuda.device", "uuids"),
    ("despina_tensorrt.cuda", "driver"),
    ("despina_tensorrt.cuda", "gpu"),
    ("despina_tensorrt.library", "_library"),
)


def two_gpus():
    return Machine([Board(1), Board(2)])


def environment():
    """Gives a Python child, and its children, two GPUs. They print what they do, and any misuse."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "GPU_DOUBLES_TRACE": "1", "CUDA_VISIBLE_DEVICES": "0,1"}


def tensorrt_module(version):
    module = types.ModuleType("tensorrt")
    module.__version__, module.__spec__ = version, importlib.machinery.ModuleSpec("tensorrt", None)
    for source in (tensorrt_runtime, tensorrt_builder):
        for name, value in vars(source).items():
            is_enum = isinstance(value, type) and issubclass(value, tensorrt_runtime.Enum)
            own = is_enum or getattr(value, "__module__", "") == source.__name__
            if own and name not in ("State", "Enum", "fail") and not name.startswith("_"):
                setattr(module, name, value)
    module.BuilderFlag = tensorrt_builder.BUILDER_FLAGS.get(version.partition(".")[0])
    return module


def release_what_the_core_keeps():
    """Its idle memory, and the streams that it keeps on each GPU for as long as the process lives."""
    gc.collect()
    if (device := sys.modules.get("despina.base.cuda.device")) is not None:
        device.trim()
        device.fault = ""
        while device._gpus:
            _, gpu = device._gpus.popitem()
            if "_stream" in vars(gpu):
                gpu.cuda.call("cuStreamDestroy_v2", gpu._stream)
    if (streams := sys.modules.get("despina.base.cuda.streams")) is not None:
        while streams.spare_streams:
            for handle in streams.spare_streams.popitem()[1]:
                streams.driver().call("cuStreamDestroy_v2", handle)


def _forget():
    release_what_the_core_keeps()
    for module, name in _CACHES:
        if module in sys.modules:
            getattr(sys.modules[module], name).cache_clear()


@contextlib.contextmanager
def installed(machine, version=VERSIONS[-1]):
    import pynvml
    from support.gpu_doubles import bindings

    state = tensorrt_runtime.State
    state.machine, state.version, state.libraries = machine, version, set()
    doubles = {
        "libnvidia-ml.so.1": libraries.Nvml(machine),
        "libcuda.so.1": libraries.Cuda(machine),
        "libnccl.so.2": libraries.Nccl(machine),
    }

    class Loader(ctypes.CDLL):
        def __new__(cls, name, *arguments, **options):
            return doubles.get(name) or super().__new__(cls)

        def __init__(self, name, *arguments, **options):
            super().__init__(name, *arguments, **options)
            state.libraries.add(str(name))

    replacements = [
        (ctypes, "CDLL", Loader),
        (pynvml, "CDLL", Loader),
        (pynvml, "nvmlLib", None),
        (pynvml, "_nvmlGetFunctionPointer_cache", {}),
        *bindings.patches(machine),
    ]
    with contextlib.ExitStack() as stack:
        _forget()
        for owner, name, double in replacements:
            stack.enter_context(mock.patch.object(owner, name, double))
        real = sys.modules.get("tensorrt")
        sys.modules["tensorrt"] = tensorrt_module(version)
        stack.callback(lambda: sys.modules.update(tensorrt=real) if real else sys.modules.pop("tensorrt", None))
        stack.callback(_forget)
        yield machine
    assert not machine.misuses
