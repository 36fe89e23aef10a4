"""One execution context, bound to buffers."""

import math
from collections.abc import Mapping
from typing import Any

from despina.backend import Array, Error, InvalidArgument
from despina.backend.cuda import DriverError
from despina_tensorrt.cuda import DeviceBuffer, PinnedBuffer, Stream
from despina_tensorrt.engine import Binding, Engine, Profile, Shape


class Slot:
    """The memory that an instance keeps for one tensor. It is on the device, unless TensorRT wants it on the host."""

    def __init__(self, binding: Binding) -> None:
        self.binding = binding
        self.bound = PinnedBuffer() if binding.on_host else DeviceBuffer()
        self.start = 0
        """How far into `bound` the tensor begins, where TensorRT has asked for a stricter alignment."""

    def size(self, shape: Shape) -> int:
        return math.prod(shape) * self.binding.dtype.itemsize

    def array(self, shape: Shape) -> Array:
        """A view of a tensor that is on the host."""
        assert isinstance(self.bound, PinnedBuffer)
        self.bound.reserve(self.size(shape))
        return self.bound.array(shape, self.binding.dtype)

    def close(self) -> None:
        self.bound.close()


def slots_for(engine: Engine) -> dict[str, Slot]:
    slots = {name: Slot(binding) for name, binding in (engine.inputs | engine.outputs).items()}
    for slot in slots.values():
        if slot.binding.alias:
            slot.bound = slots[slot.binding.alias].bound
    return slots


class Lane:
    """An instance has a lane for each profile and for each CUDA graph. They take turns, so they share memory."""

    def __init__(
        self, engine: Engine, profile: Profile, stream: Stream, scratch: DeviceBuffer, slots: Mapping[str, Slot]
    ) -> None:
        self.profile = profile
        self.slots = slots
        self.shapes: dict[str, Shape] = {}
        """The shape of every output. One that depends on the data is known only after a run."""
        self.data_dependent: set[str] = set()
        self._engine = engine
        self._stream = stream
        self._extents: Mapping[str, Shape] | None = None
        self._addresses: dict[str, int] = {}
        trt = engine.library.trt
        self._allocator = _allocator(trt, slots, self.shapes)
        self.context: Any = engine.native.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        self._require(self.context is not None, "create an execution context")
        if profile.index:
            self._require(self.context.set_optimization_profile_async(profile.index, stream.handle), "set the profile")
            stream.wait()
        self.context.set_device_memory(scratch.address, scratch.capacity)

    def bind(self, extents: Mapping[str, Shape], lent: Mapping[str, int]) -> None:
        """Prepare for inputs of these shapes (values, for shape tensors) and for the outputs that follow.

        `lent` has the addresses of the inputs that are read where they lie. The others get room in their slots.
        """
        changed = extents != self._extents
        if changed:
            self._extents = None
        for name, binding in self._engine.inputs.items():
            slot = self.slots[name]
            if binding.holds_shape:
                slot.array(binding.shape).flat[:] = extents[name]
                # The address is set again, in case TensorRT has kept the values that it last read there.
                self._addresses.pop(name, None)
                self._point(slot, binding.shape)
                continue
            self._point(slot, extents[name], lent.get(name))
            if changed and -1 in binding.shape and not self.context.set_input_shape(name, extents[name]):
                raise InvalidArgument(f"TensorRT refuses the shape of '{name}': {self._engine.library.reason()}")
        if changed:
            self._infer_shapes()
            self._extents = extents
        for name, shape in self.shapes.items():
            if name not in self.data_dependent:
                slot = self.slots[name]
                self._point(slot, shape, lent.get(slot.binding.alias or ""))

    def address_of(self, name: str) -> int:
        slot = self.slots[name]
        return slot.bound.address + slot.start if name in self.data_dependent else self._addresses[name]

    def enqueue(self) -> None:
        self._allocator.failure = None
        started = self.context.execute_async_v3(self._stream.handle)
        if self._allocator.failure is not None:
            raise Error(f"no memory for an output: {self._allocator.failure}; {self._engine.library.reason()}")
        self._require(started, "run the engine")

    def _infer_shapes(self) -> None:
        for name, binding in self._engine.outputs.items():
            if binding.holds_shape:
                self._point(self.slots[name], binding.shape)
        try:
            missing = self.context.infer_shapes()
        except RuntimeError:
            raise InvalidArgument(f"the inputs' shapes do not agree: {self._engine.library.reason()}") from None
        self._require(not missing, f"work out shapes without {missing}")
        for name in self._engine.outputs:
            self.shapes[name] = tuple(self.context.get_tensor_shape(name))
            if -1 in self.shapes[name] and name not in self.data_dependent:
                self._require(self.context.set_output_allocator(name, self._allocator), "set an output allocator")
                self.data_dependent.add(name)

    def _point(self, slot: Slot, shape: Shape, lent: int | None = None) -> None:
        name, address = slot.binding.name, lent or slot.bound.reserve(slot.size(shape))
        slot.start = 0
        if self._addresses.get(name) != address:
            self._require(self.context.set_tensor_address(name, address), f"bind '{name}'")
            self._addresses[name] = address

    def _require(self, success: bool, action: str) -> None:
        if not success:
            raise Error(f"TensorRT could not {action}: {self._engine.library.reason()}")


def _allocator(trt: Any, slots: Mapping[str, Slot], shapes: dict[str, Shape]) -> Any:
    """TensorRT asks this for the memory of outputs whose size depends on the data, in the middle of a run."""

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)
            self.failure: str | None = None

        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            slot, alignment = slots[name], max(alignment, 1)
            try:
                address = slot.bound.reserve(size + alignment - 1)
            except DriverError as error:
                self.failure = error.message
                return 0
            slot.start = -address % alignment
            return address + slot.start

        def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
            return self.reallocate_output(name, memory, size, alignment)

        def notify_shape(self, name: str, shape: Any) -> None:
            shapes[name] = tuple(shape)

    return Allocator()
