"""`despina.shortest_first_us`: short requests overtake long ones."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from despina.plugins import hookimpl
from despina.plugins.config import number_parameter
from despina.plugins.errors import Cancelled, ConfigError, Error
from despina.plugins.gateway import Request
from despina.plugins.scheduling import Deadlines, Scheduler

PARAMETER = "despina.shortest_first_us"
FIELD = f"parameters[{PARAMETER}]"


@hookimpl
def despina_config_fields() -> list[str]:
    return [FIELD]


@hookimpl
def despina_check_config(config: dict[str, Any]) -> Iterator[ConfigError]:
    try:
        wanted = number_parameter(config, PARAMETER)
    except ConfigError as fault:
        yield fault
        return
    for block in ("dynamic_batching", "sequence_batching"):
        if wanted and block in config:
            yield ConfigError(f"'{PARAMETER}' runs requests one by one, so it cannot be used with '{block}'", FIELD)


@hookimpl
def despina_scheduler(config: dict[str, Any]) -> Scheduler | None:
    microseconds = number_parameter(config, PARAMETER)
    return ShortestFirst(microseconds * 1000) if microseconds else None


class ShortestFirst(Scheduler):
    """Runs requests one by one, in order of their arrival plus a delay that grows with their length."""

    def __init__(self, nanoseconds_per_element: float) -> None:
        super().__init__()
        self._per_element = nanoseconds_per_element
        self._order: Deadlines[Request] = Deadlines()
        self._waiting: set[Request] = set()

    def __len__(self) -> int:
        return len(self._waiting)

    def waiting(self) -> Iterable[Request]:
        return self._waiting

    def append(self, request: Request, now: int) -> None:
        elements = sum(map(length_of, request.inputs.values()))
        self._order.add(request, request.arrived + int(elements * self._per_element))
        self._waiting.add(request)

    def next_batch(self, instance: int, now: int) -> list[Request]:
        earliest = self._order.earliest()
        if earliest is None:
            return []
        request = next(self._order.due(earliest))
        self._waiting.remove(request)
        return [request]

    def cancel(self, request: Request) -> None:
        if request in self._waiting:
            self._drop(request, Cancelled("the request was cancelled"))

    def drop_all(self, error: Error) -> None:
        for request in list(self._waiting):
            self._drop(request, error)

    def _drop(self, request: Request, error: Error) -> None:
        self._order.discard(request)
        self._waiting.remove(request)
        self.dropped.append((request, error))


def length_of(tensor: Any) -> int:
    """Its elements or, for text, its bytes."""
    if isinstance(tensor, np.ndarray) and tensor.dtype == object:
        return sum(map(len, tensor.flat))
    return int(math.prod(tensor.shape))
