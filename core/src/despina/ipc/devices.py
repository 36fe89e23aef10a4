"""How a plugin passes device tensors between the server and a worker without copying them to the host."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from despina.base.tensors import DeviceTensor


class DeviceCodec(Protocol):
    """Either end. A frame holds only a device tensor's place, which is a list of plain data."""

    def pack(self, tensor: DeviceTensor) -> list[Any] | None:
        """Its place, or None if it has to go through the host."""

    def unpack(self, place: list[Any], dtype: np.dtype[Any], shape: Sequence[int]) -> Any:
        """The tensor or, in a worker, a placeholder for `DeviceImporter.open`. It must not block."""


class DeviceImporter(DeviceCodec, Protocol):
    """A worker's end. It is built from the worker's `Channel`, and may import only numpy and `despina.backend`."""

    active: bool
    """Whether any device tensor has crossed. Until one has, `open` and `later` are not called."""

    def open(self, groups: Iterable[dict[str, Any]]) -> None:
        """Replace each placeholder by its tensor. It may wait for the server."""

    def stage(self, groups: Iterable[dict[str, Any]]) -> None:
        """Replace each device tensor by one that `pack` takes, or by an array. It may wait for the server."""

    def later(self, job: Callable[[], None]) -> None:
        """Run a job on a thread that may wait, after the earlier ones."""
