"""The interface between a model version and whatever decides which of its requests run together, where and when."""

import abc
import collections
from collections.abc import Iterable

from despina.base.datatypes import Array
from despina.base.errors import Error, Unavailable
from despina.base.records import Request, Response, tagged


def queue_full(request: Request, detail: str) -> Unavailable:
    """The refusal of a request for which there is no room, in the words that Triton's clients match."""
    return Unavailable(tagged(request, f"Exceeds maximum queue size: {detail}"))


class Scheduler(abc.ABC):
    """Holds the waiting requests of one model version, and forms its batches.

    The version is the only caller. It calls on the event loop, so no method may block, and none needs a lock. A
    scheduler has no clock and answers no request: `now` is an argument, in nanoseconds of `time.monotonic_ns`.

    A request comes in through `append`, and leaves exactly once: in a result of `next_batch`, or through `dropped`.
    At the end of a turn of the loop in which requests came, when an instance is free again, and at `wake_at`, the
    version dispatches: it calls `expire`, then `next_batch` for each free instance, then empties `dropped`, and last
    asks `wake_at`.

    The first instances have the numbers 0, 1, 2 and so on. Only the five abstract methods must be written.
    What it raises while a reload is committed, or while the version drains or closes, is only logged. If it
    raises in a dispatch, the requests that wait fail. If it raises over a result, the requests with that result do.
    """

    observes_results = False
    """Set it to have `responded` and `batch_finished` called for every batch, and a dispatch after them."""
    first_in_first_out = False
    """Set it if each batch is just the oldest request, for any instance. Requests may then go to a worker early, and
    are appended again if that worker dies before it has begun them."""
    joins_what_waits = False
    """Set it if a batch grows with the requests that wait. On one core, sockets are then read before a batch starts."""
    expects_equal_shapes = False
    """Set it to have a warning logged when a batch is first cut short for the reason `shape`."""

    def __init__(self) -> None:
        self.dropped: list[tuple[Request, Error]] = []
        """Add each request that will never run. The version answers it with that error, and empties the list."""
        self.cuts: collections.Counter[str] = collections.Counter()
        """Count each batch under the reason why it is no larger, such as `full` or `delay`. Metrics show these."""

    # The queue.

    @abc.abstractmethod
    def __len__(self) -> int:
        """How many requests wait. While it is 0, a dispatch does not ask for a batch."""

    @abc.abstractmethod
    def append(self, request: Request, now: int) -> None:
        """Queue a request that has been checked against the config, or raise an `Error` to refuse it."""

    @abc.abstractmethod
    def next_batch(self, instance: int, now: int) -> list[Request]:
        """Remove and return the requests for an instance that is free now. An empty list leaves it idle.

        They must have equal `key`s, and their `rows` may add up to `max_batch_size` at most.
        """

    @abc.abstractmethod
    def cancel(self, request: Request) -> None:
        """The caller has cancelled a request. Drop it if it still waits."""

    @abc.abstractmethod
    def drop_all(self, error: Error) -> None:
        """Drop every waiting request: the version is closing, or none of its instances can start."""

    def waiting(self) -> Iterable[Request]:
        """The requests that wait, apart from the steps of `open_sequences`. Shutdown looks for a sequence's start."""
        return ()

    # Time.

    def expire(self, now: int) -> None:  # noqa: B027 - optional
        """Act on timeouts. It begins each dispatch, even if every instance is busy."""

    def wake_at(self) -> int | None:
        """When a timeout or a queue delay next runs out. The version dispatches then at the latest."""
        return None

    def stop_delaying(self) -> None:  # noqa: B027 - optional
        """Stop waiting for batches to grow: the version is being unloaded, or the server is stopping."""

    # Results. These are called reliably only with `observes_results`.

    def responded(self, request: Request, response: Response, now: int) -> None:  # noqa: B027 - optional
        """The model has given a response, which may still be changed here before the caller gets it."""

    def batch_finished(self, instance: int, batch: list[Request], now: int) -> None:  # noqa: B027 - optional
        """The instance has returned from this batch, or has died in it. A decoupled model may still respond."""

    # Instances.

    def add_instance(self, instance: int, now: int) -> None:  # noqa: B027 - optional
        """A reload has added an instance, under a number never used before."""

    def retire_instance(self, instance: int) -> None:  # noqa: B027 - optional
        """A reload removes an instance. It is offered batches, and stays, only while `needs_instance` is true."""

    def needs_instance(self, instance: int) -> bool:
        """Whether there is work, now or to come, that only this retired instance can do."""
        return False

    def instance_down(self, instance: int, error: Error) -> None:  # noqa: B027 - optional
        """An instance has died, and has lost whatever it remembered. It takes no batch until `instance_up`."""

    def instance_up(self, instance: int, now: int) -> None:  # noqa: B027 - optional
        """An instance has started or restarted, and is warm."""

    def instance_of(self, request: Request) -> int | None:
        """The only instance that can take a waiting request, if there is one. The deadlock detector asks."""
        return None

    # Sequences, for a scheduler that keeps state between requests.

    @property
    def open_sequences(self) -> int:
        """An unload or a shutdown waits until this is 0."""
        return 0

    def holds_sequence(self, sequence_id: int | str) -> bool:
        """Whether that sequence is open here. Routing asks, so that its later steps come here even after a reload."""
        return False

    def reschedule(self, request: Request, now: int) -> None:  # noqa: B027 - optional
        """The model wants a running request queued again, as the next step of an iterative sequence."""

    def warm_up_inputs(self) -> dict[str, Array]:
        """The inputs that it adds to each request, such as a sequence's controls. Warm-up adds them to its samples."""
        return {}
