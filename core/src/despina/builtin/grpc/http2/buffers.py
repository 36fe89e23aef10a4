"""Memory for messages that arrive in pieces."""

import ctypes

import numpy as np

LARGE = 1 << 16
_ALIGNMENT = 64


def allocate(size: int) -> memoryview:
    """Return uninitialised bytes. The end of a large message is aligned, because its last field is a tensor."""
    if size < LARGE:
        return memoryview(bytearray(size))
    view = np.empty(size + _ALIGNMENT, np.uint8).data
    start = -(ctypes.addressof(ctypes.c_char.from_buffer(view)) + size) % _ALIGNMENT
    return view[start : start + size]


def join(parts: list[bytes], size: int) -> bytes | memoryview:
    """Empty `parts` into one message. For a large one, other threads can run meanwhile."""
    if size < LARGE:
        return b"".join(parts)
    message = allocate(size)
    target = np.frombuffer(message, np.uint8)
    while parts:
        part = parts.pop()
        target[size - len(part) : size] = np.frombuffer(part, np.uint8)
        size -= len(part)
    return message
