"""A double of TensorRT's runtime that really computes. Like the real one, it reports errors only to its logger."""

import ctypes
import enum
import json
import math
import os
import weakref

import numpy as np
from support.gpu_doubles.machine import Refusal

MAGIC = b"plan of the double\n"
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class State:
    """Set by `install`."""

    machine = None
    version = ""
    libraries: set


class Enum(enum.Enum):
    """As in pybind11, a member converts to a number but is not one."""

    def __int__(self):
        return self.value


DataType = Enum("DataType", "FLOAT HALF INT8 INT32 BOOL UINT8 FP8 BF16 INT64", start=0)
TensorIOMode = Enum("TensorIOMode", "NONE INPUT OUTPUT", start=0)
TensorLocation = Enum("TensorLocation", "DEVICE HOST", start=0)
ExecutionContextAllocationStrategy = Enum("Strategy", "STATIC ON_PROFILE_CHANGE USER_MANAGED", start=0)
TensorFormat = Enum("TensorFormat", {"LINEAR": 0, "CHW32": 5})


class Dims:
    """Not a tuple: it has a length and items, and nothing else."""

    def __init__(self, shape):
        self._sizes = [int(size) for size in shape]

    def __len__(self):
        return len(self._sizes)

    def __getitem__(self, index):
        return self._sizes[index]


class ILogger:
    Severity = Enum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE", start=0)

    def __init__(self):
        self._constructed = True


class IOutputAllocator:
    def __init__(self):
        self._constructed = True


def fail(logger, message, result=False):
    assert logger._constructed
    logger.log(ILogger.Severity.ERROR, message)
    return result


class IPluginRegistry:
    def load_library(self, plugin_path):
        State.machine.note("load_library")


def get_plugin_registry():
    return IPluginRegistry()


class Runtime:
    __slots__ = ("DLA_core", "engine_host_code_allowed", "logger")
    num_DLA_cores = 2

    def __init__(self, logger):
        self.logger, self.engine_host_code_allowed, self.DLA_core = logger, False, -1

    def deserialize_cuda_engine(self, serialized_engine):
        from support.gpu_doubles.network import Network

        device, plan = State.machine.device(), bytes(memoryview(serialized_engine))
        header, _, content = plan.removeprefix(MAGIC).partition(b"\n")
        if not plan.startswith(MAGIC) or not content or (header := json.loads(header))["size"] != len(content):
            return fail(self.logger, "Serialization assertion failed: magic tag or size does not match", None)
        if header["host_code"] and not self.engine_host_code_allowed:
            return fail(self.logger, "Cannot deserialize engine with lean runtime: host code is not allowed", None)
        if header["version"] != State.version and not header["host_code"]:
            return fail(self.logger, f"Version tag does not match. Serialized version: {header['version']}", None)
        if tuple(header["capability"]) != State.machine.shown[device].capability:
            return fail(self.logger, "The engine plan file is generated on an incompatible device", None)
        network = Network(content)
        if network.plugin and network.plugin not in map(os.path.basename, State.libraries):
            return fail(self.logger, f"Cannot find plugin: {network.plugin}", None)
        State.machine.note(f"deserialize on GPU {device}" if self.DLA_core < 0 else f"DLA core {self.DLA_core}")
        return ICudaEngine(network, header["profiles"] or [{}], device, self.logger)


class ICudaEngine:
    def __init__(self, network, profiles, device, logger):
        self._network, self._profiles, self._device, self._logger = network, profiles, device, logger

    num_io_tensors = property(lambda self: len(self._network.shapes))
    num_optimization_profiles = property(lambda self: len(self._profiles))
    device_memory_size_v2 = property(lambda self: self.get_device_memory_size_for_profile_v2(len(self._profiles) - 1))

    def get_device_memory_size_for_profile_v2(self, profile_index):
        return 1 << (16 + profile_index)

    def get_tensor_name(self, index):
        return list(self._network.shapes)[index]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name in self._network.inputs else TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return DataType[self._network.datatypes[name]]

    def get_tensor_shape(self, name):
        return Dims(self._network.shapes[name])

    def get_tensor_format(self, name, profile_index):
        return TensorFormat[self._network.formats[name]]

    def get_tensor_location(self, name):
        return TensorLocation.HOST if self.is_shape_inference_io(name) else TensorLocation.DEVICE

    def is_shape_inference_io(self, name):
        return name in self._network.shape_tensors

    def get_aliased_input_tensor(self, name):
        return self._network.aliases.get(name)

    def get_tensor_profile_shape(self, name, profile_index):
        assert name in self._network.inputs and not self.is_shape_inference_io(name)
        return list(map(Dims, self._profiles[profile_index].get(name, [self._network.shapes[name]] * 3)))

    def get_tensor_profile_values(self, name, profile_index):
        # The real bindings have these two names the wrong way round, too.
        if not isinstance(name, int):
            raise TypeError("incompatible function arguments")
        assert self.is_shape_inference_io(profile_index)
        return self._profiles[name][profile_index]

    def create_execution_context(self, strategy):
        assert strategy is ExecutionContextAllocationStrategy.USER_MANAGED, "the double knows no other"
        return IExecutionContext(self)


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._network, self._logger = engine, engine._network, engine._logger
        self._profile = 0
        self._shapes, self._addresses, self._allocators = {}, {}, {}
        self._scratch = self._warm = self._meeting = None
        self._own_device()

    def _own_device(self):
        if (device := State.machine.device()) != self._engine._device:
            raise State.machine.misuse(f"an engine of GPU {self._engine._device} is used on GPU {device}")
        return device

    def set_optimization_profile_async(self, profile_index, stream_handle):
        State.machine.enqueue(stream_handle, lambda: None)
        self._profile, self._shapes = range(len(self._engine._profiles))[profile_index], {}
        return True

    def set_device_memory(self, memory, size):
        self._scratch = (memory, size)

    def set_communicator(self, communicator):
        device, self._meeting = State.machine.find(_capsule_pointer(communicator, None))
        assert device == self._own_device()
        self._meeting.wait()
        return True

    def set_input_shape(self, name, shape):
        if not self._within(name, shape):
            return fail(self._logger, f"Set dimension {list(shape)} for tensor {name} does not satisfy the profile")
        self._shapes[name] = tuple(shape)
        return True

    def _within(self, name, sizes):
        least, _, most = self._engine._profiles[self._profile].get(name, [self._network.shapes[name]] * 3)
        return len(sizes) == len(least) and all(a <= b <= c for a, b, c in zip(least, sizes, most, strict=True))

    def set_tensor_address(self, name, memory):
        if name not in self._network.shapes or not memory or (memory % 256 and name not in self._network.shape_tensors):
            return fail(self._logger, f"the address of {name} is null or not aligned to 256 bytes")
        self._addresses[name] = memory
        return True

    def set_output_allocator(self, name, output_allocator):
        assert output_allocator._constructed and name in self._network.outputs
        # The real context does not keep it alive.
        self._allocators[name] = weakref.ref(output_allocator)
        return True

    def _array(self, name, shape, address):
        dtype = np.dtype(self._network.dtypes[name])
        device = None if name in self._network.shape_tensors else self._engine._device
        if device is None and address >= 1 << 60:
            raise State.machine.misuse(f"shape tensor {name} is in device memory")
        return State.machine.view(address, math.prod(shape) * dtype.itemsize, device).view(dtype).reshape(shape)

    def _input_shapes(self):
        return {name: self._shapes.get(name, self._network.shapes[name]) for name in self._network.inputs}

    def _missing(self):
        unset = self._network.shape_tensors - set(self._addresses)
        return [name for name, shape in self._input_shapes().items() if -1 in shape or name in unset]

    def _trial(self):
        """The host's shape tensors, and the outputs for inputs of zeros."""
        network, inputs = self._network, {}
        for name, shape in self._input_shapes().items():
            inputs[name] = np.zeros(shape, network.dtypes[name])
            if name in network.shape_tensors:
                inputs[name] = self._array(name, shape, self._addresses[name]).copy()
                assert self._within(name, inputs[name].ravel()), f"shape tensor {name} is outside its profile"
        return {name: inputs[name] for name in network.shape_tensors & set(inputs)}, network.run(inputs)

    def infer_shapes(self):
        if missing := self._missing():
            return missing
        try:
            self._trial()
        except Exception as error:
            fail(self._logger, f"Shape Error: {error}")
            raise RuntimeError("Error: infer_shapes failed") from None
        return []

    def get_tensor_shape(self, name):
        if self._missing() or name in self._network.data_dependent:
            return Dims(self._network.shapes[name])
        return Dims(self._input_shapes().get(name) or self._trial()[1][name].shape)

    def execute_async_v3(self, stream_handle):
        State.machine.hold()
        try:
            return self._execute(stream_handle)
        except Refusal as refusal:
            return fail(self._logger, f"Cuda Runtime ({refusal})")

    def _execute(self, stream_handle):
        machine, network, device = State.machine, self._network, self._own_device()
        unbound = [n for n in network.shapes if n not in self._addresses and n not in self._allocators]
        if unbound or self._missing() or self._scratch is None:
            raise machine.misuse(f"a run without addresses {unbound}, shapes {self._missing()} or scratch memory")
        if any(self._addresses[output] != self._addresses[source] for output, source in network.aliases.items()):
            raise machine.misuse("an output that is updated in place does not have its input's address")
        if self._scratch[1] < self._engine.get_device_memory_size_for_profile_v2(self._profile):
            raise machine.misuse("the scratch memory is too small for the profile")
        shapes, addresses, scratch, stream = (
            self._input_shapes(),
            dict(self._addresses),
            self._scratch,
            machine.stream(stream_handle),
        )
        held, trial = self._trial()
        state = (self._profile, shapes, {name: values.tolist() for name, values in held.items()})
        if stream.capture is not None and not network.capturable:
            stream.capture_failed = True
            return fail(self._logger, "operation not permitted when stream is capturing")
        if stream.capture is not None and self._warm != state:
            raise machine.misuse("a capture without a run before it at the same shapes")
        self._warm, context = state, weakref.ref(self)
        machine.note(f"run on GPU {device} profile {self._profile}")
        if self._meeting is not None:
            self._meeting.wait()

        def work():
            if context() is None or context()._warm != state:
                raise machine.misuse("work runs after its context was destroyed or changed shape", "ILLEGAL_ADDRESS")
            machine.view(*scratch, device)
            arrays = {name: context()._array(name, shape, addresses[name]) for name, shape in shapes.items()}
            try:
                results = network.run(arrays | held)
            except Exception:
                raise Refusal("ILLEGAL_ADDRESS") from None
            for name, result in results.items():
                if name in context()._allocators:
                    allocator = context()._allocators[name]()
                    addresses[name] = allocator.reallocate_output_async(name, 0, result.nbytes, 4096, stream_handle)
                    if not addresses[name]:
                        raise MemoryError
                    if addresses[name] % 4096:
                        raise machine.misuse("an output allocator ignores the alignment that it was given")
                    allocator.notify_shape(name, Dims(result.shape))
                else:
                    assert name not in network.data_dependent and result.shape == trial[name].shape
                context()._array(name, result.shape, addresses[name])[...] = result

        machine.enqueue(stream_handle, work)
        if network.data_dependent:
            try:
                with machine.lock:
                    machine.synchronize(stream_handle)
            except MemoryError:
                return fail(self._logger, "the output allocator returned null")
        return True
