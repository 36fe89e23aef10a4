"""Previews: a step's outputs that a GPU is still computing, lent to later steps in the same worker.

The worker keeps the tensors, with their event, under the request's `preview_key`. The server hears only their types and
shapes, and passes references to them in later requests. `engine/execution/lookahead.py` decides which.

A reference means nothing in another process, such as the one that replaces a worker after a fault. A request that
holds one is refused there with `LOST`, so no model ever computes on memory that its producer did not finish.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from despina.base.datatypes import BY_NAME, NAME_OF
from despina.base.errors import Error
from despina.base.records import Request
from despina.base.tensors import DeviceTensor, Tensor

LOST = "an earlier step's unfinished outputs are not in this worker"

Forms = dict[str, tuple[str, Sequence[int]]]
"""The datatype and the shape of each output."""


class Preview(DeviceTensor):
    """A reference to one such output. Only the worker that has it can read it."""

    def __init__(
        self, key: int, name: str, dtype: np.dtype[Any], shape: Sequence[int], source: "PreviewedOutputs | None" = None
    ) -> None:
        """It has a `source` in the server, and none in a worker."""
        self.key = key
        self.name = name
        self.dtype = dtype
        self.shape = tuple(shape)
        self.source = source

    def latest(self) -> Tensor:
        """The finished output once the server has that, and until then this reference."""
        if self.source is None or self.source.finished is None:
            return self
        return self.source.finished[self.name].reshape(self.shape)

    def reshape(self, shape: tuple[int, ...]) -> Tensor:
        resolved = np.empty(self.shape, np.dtype([])).reshape(shape).shape
        return Preview(self.key, self.name, self.dtype, resolved, self.source)

    def to_host(self) -> NoReturn:
        raise Error(LOST)

    def __dlpack__(self, **options: Any) -> NoReturn:
        raise Error(LOST)

    def __dlpack_device__(self) -> NoReturn:
        raise Error(LOST)


class PreviewedOutputs:
    """In the server: what a worker has announced for one request. Whoever gets it calls `release`, once."""

    def __init__(self, request: Request, forms: Forms, worker: int | None, release: Callable[[], None]) -> None:
        self.request = request
        self.worker = worker
        self.release = release
        self.finished: Mapping[str, Tensor] | None = None
        """The outputs of the request's response, once that has come."""
        self._forms = forms

    def previews(self) -> dict[str, Preview]:
        return {
            name: Preview(self.request.preview_key, name, BY_NAME[datatype].dtype, shape, self)
            for name, (datatype, shape) in self._forms.items()
        }


def awaits_earlier_step(request: Request) -> bool:
    """In the server: whether one of the request's inputs comes from a request that has not been answered."""
    sources = [tensor.source for tensor in request.inputs.values() if isinstance(tensor, Preview)]
    return any(source is not None and source.request.owner is not None for source in sources)


_offered: dict[int, Mapping[str, Tensor]] = {}
"""In a worker: the outputs that any of its instances has announced, by their key."""


class Offers:
    """In a worker: owns one instance's entries among the announced outputs. Any thread may use it."""

    def __init__(self) -> None:
        self._keys: set[int] = set()

    def add(self, key: int, outputs: Mapping[str, Tensor]) -> Forms:
        self._keys.add(key)
        _offered[key] = outputs
        return {name: (NAME_OF[each.dtype], tuple(map(int, each.shape))) for name, each in outputs.items()}

    def release(self, keys: Sequence[int]) -> None:
        for key in keys:
            self._keys.discard(key)
            _offered.pop(key, None)

    def close(self) -> None:
        self.release(list(self._keys))


def claim(inputs: dict[str, Any]) -> bool:
    """In a worker: replace each `Preview` by its tensor. Returns false if this process does not have one of them."""
    for name, tensor in inputs.items():
        if type(tensor) is Preview:
            if (outputs := _offered.get(tensor.key)) is None:
                return False
            inputs[name] = outputs[tensor.name].reshape(tensor.shape)
    return True
