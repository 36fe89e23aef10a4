"""Sample tensors, and a reading of tensors that shares no code with the codecs."""

import math
import struct

import ml_dtypes
import numpy as np

from despina.base.datatypes import BY_NAME

_TYPES = {"BF16": ml_dtypes.bfloat16, "BOOL": np.bool_}


def numpy_type(datatype):
    return _TYPES.get(datatype) or np.dtype(datatype.lower().replace("fp", "float"))


def sample(datatype):
    """Four values."""
    if datatype in ("BOOL", "BYTES"):
        return [True, False, False, True] if datatype == "BOOL" else ["a", "", "café", "[1,2]"]
    return [0, 1, 100, 127] if "INT" in datatype else [0.5, -2, 1e3, 0.1]


def raw_of(datatype, values):
    if datatype == "BYTES":
        items = [value.encode() if isinstance(value, str) else value for value in values]
        return b"".join(struct.pack("<I", len(item)) + item for item in items)
    if "INT" not in datatype:
        values = np.array([float(value) for value in values])
    # Both codecs reach BF16 by way of FP32.
    return np.array(np.float32(values) if datatype == "BF16" else values, numpy_type(datatype)).tobytes()


def assert_holds(array, datatype, shape, raw):
    assert (array.dtype, array.shape) == (BY_NAME[datatype].dtype, tuple(shape))
    assert array.size == math.prod(shape)
    found = raw_of(datatype, array.ravel().tolist()) if datatype == "BYTES" else array.tobytes()
    if found != raw:
        # Zero's sign and a NaN's bits are not kept through text.
        assert datatype[:2] in ("FP", "BF"), (found, raw)
        ours, theirs = (np.frombuffer(each, numpy_type(datatype)).astype(float) for each in (found, raw))
        assert np.array_equal(ours, theirs, equal_nan=True), (ours, theirs)


def leaves(value):
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, list) else [value]
