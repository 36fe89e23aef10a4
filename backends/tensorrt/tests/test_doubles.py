"""Holds the doubles to the real packages, and shows that they catch what they are there to catch."""

import ctypes
import enum
import importlib
import inspect
import re

import numpy as np
import pytest
from support.gpu_doubles import bindings, libraries, tensorrt_builder
from support.gpu_doubles.install import installed, tensorrt_module, two_gpus
from support.tensorrt_models import DOUBLE, UP_TO_8, infer, rows

from despina.backend import Error
from despina.backend.cuda import Event
from despina_tensorrt import cuda, executor, lane

# The lean runtime has no builder, and leaves out the enum of formats.
NOT_LEAN = {*vars(tensorrt_builder), "TensorFormat"}


def overloads(function):
    """The parameter names of each signature in a pybind11 docstring."""
    lists = re.findall(rf"^(?:\d+\. )?{function.__name__}\((.*)\) ->", function.__doc__, re.MULTILINE)
    return [re.findall(r"(?:^|, )(\w+): ", text) for text in lists]


def differences(double, real, path):
    if isinstance(double, type) and issubclass(double, enum.Enum):
        yield from (f"{path}.{name}" for name in double.__members__ if name not in real.__members__)
    elif isinstance(double, type):
        for name in {*vars(double), *getattr(double, "__annotations__", ())}:
            if name.startswith("_"):
                continue
            if hasattr(real, name):
                yield from differences(getattr(double, name, None), getattr(real, name), f"{path}.{name}")
            else:
                yield f"{path}.{name}"
    elif inspect.isfunction(double) and list(inspect.signature(double).parameters) not in overloads(real):
        yield f"{path}{inspect.signature(double)}"


@pytest.mark.parametrize("package", ["tensorrt_lean", pytest.param("tensorrt", marks=pytest.mark.gpu)])
def test_the_tensorrt_double_has_only_what_tensorrt_has(package):
    real = importlib.import_module(package)
    double = tensorrt_module(real.__version__)
    names = {name for name in vars(double) if not name.startswith("_")} - (NOT_LEAN if "lean" in package else set())
    assert {"Runtime", "ICudaEngine", "IExecutionContext", "DataType"} <= names
    assert [found for name in names for found in differences(getattr(double, name), getattr(real, name), name)] == []
    assert all(int(getattr(real.ILogger.Severity, level.name)) == int(level) for level in double.ILogger.Severity)


def test_the_comparison_finds_what_version_11_dropped():
    import tensorrt_lean

    class Old:
        has_implicit_batch_dimension = False

        def get_tensor_name(self, position): ...

    assert len(list(differences(Old, tensorrt_lean.ICudaEngine, ""))) == 2


def test_the_real_logger_and_allocator_classes_take_our_subclasses():
    import tensorrt_lean

    from despina_tensorrt.library import Library, _Errors

    library = Library.__new__(Library)
    library.trt, library._errors = tensorrt_lean, _Errors()
    # Through the base class, the call goes by way of C++.
    tensorrt_lean.ILogger.log(library._make_logger(), tensorrt_lean.ILogger.Severity.ERROR, "no good")
    assert library.reason() == "no good"
    shapes = {}
    allocator = lane._allocator(tensorrt_lean, {}, shapes)
    allocator.notify_shape("y", tensorrt_lean.Dims([2, 0]))
    assert shapes == {"y": (2, 0)}
    for name, parameters in re.findall(r"def ([a-z]\w+)\((.*)\):", tensorrt_lean.IOutputAllocator.__doc__):
        assert len(inspect.signature(getattr(allocator, name)).parameters) == parameters.count(",")


def test_the_cuda_doubles_have_the_real_parameters_and_statuses():
    patches = list(bindings.patches(two_gpus()))
    assert len(patches) > 30
    for module, name, double in patches:
        declared = getattr(module, name).__doc__.partition("\n")[0].removeprefix(f"{name}(").removesuffix(")")
        real = [part.partition(":")[0].split()[-1] for part in declared.split(",") if part]
        assert list(inspect.signature(double).parameters) == real, name
    for name, code in libraries.CUDA_STATUSES.items():
        assert bindings.Driver.status(name) == code


def test_the_cores_driver_calls_have_the_real_parameter_counts():
    from despina.base.cuda.libcuda import (
        _PROTOTYPES,
        EVENT_BLOCKING_SYNC,
        EVENT_DISABLE_TIMING,
        FATAL_STATUSES,
        LAZY_ENABLE_PEER_ACCESS,
        STREAM_LEGACY,
        STREAM_NON_BLOCKING,
        IpcHandle,
    )

    assert int(bindings.driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) == LAZY_ENABLE_PEER_ACCESS
    assert int(bindings.driver.CUstream_flags.CU_STREAM_NON_BLOCKING) == STREAM_NON_BLOCKING
    assert int(bindings.driver.CU_STREAM_LEGACY) == STREAM_LEGACY
    assert int(bindings.driver.CUevent_flags.CU_EVENT_BLOCKING_SYNC) == EVENT_BLOCKING_SYNC
    assert int(bindings.driver.CUevent_flags.CU_EVENT_DISABLE_TIMING) == EVENT_DISABLE_TIMING
    assert {name: int(bindings.Driver.status(name)) for name in FATAL_STATUSES} == FATAL_STATUSES
    assert ctypes.sizeof(IpcHandle) == bindings.driver.CU_IPC_HANDLE_SIZE
    for name, types in _PROTOTYPES.items():
        text = getattr(bindings.driver, name.removesuffix("_v2")).__doc__
        # The bindings turn each output parameter into a result.
        assert len(re.findall(r"^\s*\w+ : ", text, re.MULTILINE)) == len(types), name


def test_the_doubles_leave_nothing_behind():
    real = bindings.driver.cuInit, ctypes.CDLL
    with installed(two_gpus()):
        assert bindings.driver.cuInit is not real[0]
    assert (bindings.driver.cuInit, ctypes.CDLL) == real


def test_reading_before_the_wait_gives_noise(simulated, monkeypatch):
    model = simulated.load(simulated.plan(DOUBLE, UP_TO_8))
    with monkeypatch.context() as patch:
        patch.setattr(Event, "wait", lambda self: None)
        assert not np.array_equal(infer(model, x=rows(2))["y"], 2 * rows(2))
    infer(model, x=rows(2))


@pytest.mark.parametrize(
    ("owner", "name", "mutant", "misuse"),
    [
        (lane.Lane, "_point", lambda self, slot, shape, lent=None: slot.bound.reserve(256), "without addresses"),
        (executor.Executor, "_scratch_size", lambda self, options: 1, "scratch memory is too small"),
        (cuda.DeviceBuffer, "_allocate", lambda self, size: int(cuda.call("cuMemAlloc", 8)), "are not allocated"),
        (lane.Lane, "enqueue", lambda self: self.slots["y"].bound.close(), "are not allocated"),
    ],
)
def test_misuse_is_caught(simulated, monkeypatch, owner, name, mutant, misuse):
    plan = simulated.plan(DOUBLE, UP_TO_8)
    monkeypatch.setattr(owner, name, mutant)
    with pytest.raises(Error):
        infer(simulated.load(plan), x=rows(2))
    assert misuse in simulated.machine.misuses[0]
    simulated.machine.misuses.clear()
