"""DLPack capsules: their header, and those for CUDA memory."""

import ctypes
import math
from typing import Any

import numpy as np

from despina.base.datatypes import BFLOAT16
from despina.base.errors import InvalidArgument
from despina.base.tensors import DeviceTensor

CUDA = 2
_CUDA_DEVICES = (CUDA, 13)  # Device memory, and managed memory.
# The dtype for each of DLPack's type codes and bit counts.
_DTYPES: dict[tuple[int, int], np.dtype[Any]] = {
    **{(0, bits): np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{(1, bits): np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{(2, bits): np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    (4, 16): BFLOAT16,
    (6, 8): np.dtype(np.bool_),
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
# Where the DLTensor starts in what each kind of capsule points to.
_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 16 + 2 * ctypes.sizeof(ctypes.c_void_p)}

# Private prototypes: setting `argtypes` on `ctypes.pythonapi` would change them for every library.
_is_valid = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLTensor(ctypes.Structure):
    """The header in a DLPack capsule, with the fields of `dlpack.h`. It is valid only while the capsule lives."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    @classmethod
    def of(cls, capsule: object) -> "DLTensor":
        """The header itself, so a change to it changes the capsule."""
        for name, offset in _OFFSETS.items():
            if _is_valid(capsule, name):
                return cls.from_address(_pointer(capsule, name) + offset)
        raise InvalidArgument(f"a {type(capsule).__name__} is not a DLPack capsule that has yet to be used")

    @property
    def dtype(self) -> np.dtype[Any]:
        """It can be set, which gives a capsule from numpy a type that numpy does not know, such as BF16."""
        if self.lanes != 1 or (self.code, self.bits) not in _DTYPES:
            raise InvalidArgument(f"DLPack type code {self.code} of {self.bits} bits is not supported.")
        return _DTYPES[self.code, self.bits]

    @dtype.setter
    def dtype(self, dtype: np.dtype[Any]) -> None:
        self.code, self.bits = _CODES[dtype]


class _ArrayInterface:
    """Presents device memory to numpy as if it were host memory, only so that numpy makes a capsule for it."""

    def __init__(self, tensor: DeviceTensor, address: int) -> None:
        self.owner = tensor
        # numpy knows neither BF16 nor, before 1.25, bool.
        typestr = f"<u{tensor.dtype.itemsize}"
        self.__array_interface__ = {"version": 3, "shape": tensor.shape, "typestr": typestr, "data": (address, False)}


def export_cuda(tensor: DeviceTensor, address: int, device: int) -> Any:
    """A capsule that keeps `tensor` alive.

    numpy makes it and we correct the device and the type, because a deleter written with ctypes cannot run safely
    while an exception is being raised.
    """
    capsule = np.asarray(_ArrayInterface(tensor, address)).__dlpack__()
    header = DLTensor.of(capsule)
    header.device_type, header.device_id = CUDA, device
    header.dtype = tensor.dtype
    return capsule


def gpu_of(tensor: DeviceTensor) -> int | None:
    """None if it is on a device that CUDA does not drive."""
    kind, index = tensor.__dlpack_device__()
    return int(index) if kind in _CUDA_DEVICES else None


def borrow(tensor: DeviceTensor, *, finished: bool) -> tuple[int, Any] | None:
    """The address of row-major values and the capsule that holds them there, or None if they lie otherwise.

    Unless they are `finished`, their producer makes the default stream wait for them.
    """
    try:
        capsule = tensor.__dlpack__(stream=-1 if finished else None)
    except BufferError:
        return None
    header = DLTensor.of(capsule)
    shape = tensor.shape
    if (
        header.strides
        and 0 not in shape
        and any(size > 1 and header.strides[axis] != math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))
    ):
        return None
    return (header.data or 0) + header.byte_offset, capsule
