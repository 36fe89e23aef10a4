"""`@despina.model`, which only marks a function or a class, and so leaves it usable as it is."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, overload

T = TypeVar("T", bound=Callable[..., Any])

_MARK = "__despina_model__"


@dataclass(frozen=True)
class ModelOptions:
    name: str
    max_batch_size: int
    max_queue_delay_ms: float
    instances: int


@overload
def model(target: T, /) -> T: ...


@overload
def model(
    *, name: str = "", max_batch_size: int = 0, max_queue_delay_ms: float = 0, instances: int = 1
) -> Callable[[T], T]: ...


def model(
    target: Any = None, /, *, name: str = "", max_batch_size: int = 0, max_queue_delay_ms: float = 0, instances: int = 1
) -> Any:
    """Serve a function, or a class's `__call__`, as a model. Its arguments are a request's fields.

    With `max_batch_size`, each argument is a list with an item for each row, and so is the result. A batch waits up to
    `max_queue_delay_ms` for more rows. Each of the `instances` is a process.
    """
    for option, value, least in (("max_batch_size", max_batch_size, 0), ("instances", instances, 1)):
        if type(value) is not int or value < least:
            raise ValueError(f"{option} is {value!r} but must be a whole number, {least} or more")
    if not isinstance(max_queue_delay_ms, (int, float)) or not 0 <= max_queue_delay_ms < math.inf:
        raise ValueError(f"max_queue_delay_ms is {max_queue_delay_ms!r} but must be a number, 0 or more")
    if max_queue_delay_ms and not max_batch_size:
        raise ValueError("max_queue_delay_ms needs max_batch_size")

    def mark(target: T) -> T:
        if not callable(target):
            raise TypeError(f"despina.model takes a function or a class, not {target!r}; give a name as name=...")
        setattr(target, _MARK, ModelOptions(name or target.__name__, max_batch_size, max_queue_delay_ms, instances))
        return target

    return mark if target is None else mark(target)


def options_of(target: object) -> ModelOptions | None:
    """The options of a marked function or class. A subclass does not inherit them."""
    options: ModelOptions | None = getattr(target, "__dict__", {}).get(_MARK)
    return options
