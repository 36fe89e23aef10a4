"""A request and a response, as the program sees them."""

import asyncio
import queue
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tritonserver._devices import Device
from tritonserver._errors import TritonError
from tritonserver._tensor import Tensor

if TYPE_CHECKING:
    from tritonserver._model import Model


@dataclass
class InferenceRequest:
    model: "Model"
    request_id: str | None = None
    flags: int = 0
    """1 starts a sequence, and 2 ends it."""
    correlation_id: int | str | None = None
    priority: int = 0
    timeout: int = 0
    """In microseconds."""
    inputs: dict[str, Any] = field(default_factory=dict)
    """Each is a `Tensor`, a numpy array, a list or anything with `__dlpack__`. Leave them unchanged until the end."""
    parameters: dict[str, str | int | float | bool] = field(default_factory=dict)
    output_memory_type: Device | None = None
    response_queue: "queue.SimpleQueue[InferenceResponse] | asyncio.Queue[InferenceResponse] | None" = None
    """It gets every response, whether or not anyone iterates."""


@dataclass
class InferenceResponse:
    model: "Model"
    request_id: str | None = None
    parameters: dict[str, str | int | float | bool] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    error: TritonError | None = None
    classification_label: str | None = None
    """Always None, as on Triton."""
    final: bool = False
