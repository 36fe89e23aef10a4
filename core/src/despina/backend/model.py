"""`Model`, the base class of every backend: one instance, which executes a batch of requests."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from despina.backend.context import Context
from despina.backend.names import Names
from despina.base.records import Parameters, Response


class Request(Protocol):
    """A request as a backend sees it. It must end exactly once, and may be answered from any thread."""

    @property
    def inputs(self) -> Mapping[str, Any]:
        """Numpy arrays, reshaped as configured. Copy one before changing it, unless it is writeable."""

    @property
    def outputs(self) -> tuple[str, ...]:
        """The outputs to produce. Others are dropped."""

    @property
    def rows(self) -> int:
        """Its batch size, which is 1 for a model without batching."""

    @property
    def id(self) -> str: ...

    @property
    def parameters(self) -> Parameters: ...

    @property
    def priority(self) -> int: ...

    @property
    def timeout_us(self) -> int: ...

    @property
    def sequence_id(self) -> int | str: ...

    @property
    def sequence_start(self) -> bool: ...

    @property
    def sequence_end(self) -> bool: ...

    @property
    def trace(self) -> str:
        """The W3C `traceparent` that work done for this request goes under. Empty if it is not traced."""

    @property
    def keep_on_device(self) -> bool:
        """Whether the caller is another model, which may take a `DeviceTensor` as it is."""

    @property
    def cancelled(self) -> bool:
        """Whether the caller has gone. The request must still be ended."""

    def send(self, outputs: Mapping[str, Any], parameters: Parameters | None = None, *, final: bool = False) -> None:
        """Send a response, waiting while the caller is behind. Unless the model is decoupled, it ends the request.

        The arrays now belong to the server: do not change them afterwards.
        """

    def finish(self) -> None:
        """End the request without another response."""

    def fail(self, error: BaseException, *, final: bool = True) -> None:
        """Send an error. A decoupled model may go on afterwards with `final=False`."""

    def reschedule(self) -> None:
        """Queue the request again, as the next step of an iterative sequence."""


class Model(abc.ABC):
    """One instance of a model. It is built, executed and closed on one thread, unless it allows otherwise."""

    accepts_device_tensors = False
    """Whether inputs may arrive as `DeviceTensor`s. Otherwise they are copied to the host first."""

    pipelines_on_gpu = False
    """Whether its GPU instances have a `gpu_pipeline`. A worker then builds them on the thread that will launch."""

    _joins_batches = False

    def __init__(self, context: Context) -> None:
        self.context = context
        for name in ("batch_input", "batch_output"):
            if context.config.get(name) and not self._joins_batches:
                context.logger.warning("'%s' has no effect: this backend gets each request of a batch apart", name)

    @classmethod
    def can_use_gpu(cls) -> bool:
        """Whether the installed runtime has GPU support. If not, `KIND_AUTO` means the CPU even where GPUs exist."""
        return True

    @classmethod
    def describe(cls, context: Context) -> dict[str, Any]:
        """Return the config, completed from the model file and checked against it. Runs before any instance exists.

        With `context.auto_complete` off, it should only check. `complete_config` does both for most backends.
        """
        return context.config

    @classmethod
    def describe_names(cls, context: Context) -> Names:
        """The feature names and class labels in the model file. Runs right after `describe`, with the same context."""
        return Names()

    @abc.abstractmethod
    def execute(self, requests: Sequence[Request]) -> Sequence[Response | None] | None:
        """Work on a batch. The instance is free again when this returns, even if requests are still open.

        Answer through each request's methods, or return one final `Response` per request, which costs the server a
        single wake-up. `None` stands for a request that is answered the other way. An exception fails the open ones.
        If the batch has several requests, its text goes only to the log, unless it is a `BatchError`.
        """

    def ready(self) -> bool:
        """Asked by readiness probes, on another thread, if the class overrides it."""
        return True

    def metadata(self) -> dict[str, Any]:
        """Plain data about the loaded model, such as a chat template. It appears as `properties` in its metadata."""
        return {}

    def close(self) -> None:  # noqa: B027 - optional
        """Release what the instance holds. Its requests have all ended."""


class RequestModel(Model):
    """A model that handles each request of a batch itself. Write `execute`."""
