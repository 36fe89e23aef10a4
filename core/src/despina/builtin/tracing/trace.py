"""What is recorded of one sampled request at one model, and where it goes."""

from dataclasses import dataclass, field
from typing import Any, Protocol

Stamp = tuple[str, int]
"""One of Triton's names for a moment, and its `monotonic_ns`."""


@dataclass(eq=False)
class Trace:
    """One request's times and tensors at one model. A `Recording` fills it in, and a `Sink` writes it out."""

    id: int
    parent: "Trace | None"
    """That of the ensemble or model which made the request."""
    levels: tuple[str, ...]
    model: str
    version: str
    request_id: str
    wire: str
    outer: list[Stamp] = field(default_factory=list)
    """Receiving the request and sending its responses."""
    stamps: list[Stamp] = field(default_factory=list)
    compute: list[Stamp] = field(default_factory=list)
    batch_size: int = 0
    tensors: list[tuple[str, str, Any]] = field(default_factory=list)
    """The activity, name and a copy of each."""
    error: str = ""
    state: Any = None
    """The sink's own."""


class Sink(Protocol):
    """Where `Tracer` sends traces. It is called on the engine's loop."""

    def start(self, trace: Trace, traceparent: str) -> str:
        """Take a trace that goes under `traceparent`, if that is not empty, and return the one for its own calls."""

    def finish(self, trace: Trace) -> None: ...

    def rotate(self) -> None:
        """What has been finished so far makes a complete set."""

    def close(self, rotate: bool) -> None:
        """Wait, for a limited time, until all is written."""
