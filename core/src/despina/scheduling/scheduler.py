"""What the engine asks of a scheduler."""

import abc
import collections
from collections.abc import Iterable

from despina.base.datatypes import Array
from despina.base.errors import Error, Unavailable
from despina.base.records import Request, Response, tagged


def overflow(request: Request, detail: str) -> Unavailable:
    return Unavailable(tagged(request, f"Exceeds maximum queue size: {detail}"))


class Scheduler(abc.ABC):
    """Holds a model's waiting requests. A request leaves through `take` or through `dropped`, exactly once."""

    follows = False
    """Whether it needs `released` and `responded`."""
    first_in_first_out = False
    """Whether each batch is just the oldest request, for any instance. Then requests may be sent to a worker early."""
    joins_what_waits = False
    """Whether a batch grows with the requests that wait. On one core, sockets are then read before a batch starts."""

    def __init__(self) -> None:
        self.dropped: list[tuple[Request, Error]] = []
        """Requests that will never run, for the engine to answer and remove."""
        self.cuts: collections.Counter[str] = collections.Counter()
        """How many batches were cut, by reason."""

    @abc.abstractmethod
    def __len__(self) -> int:
        """How many requests wait."""

    @abc.abstractmethod
    def add(self, request: Request, now: int) -> None:
        """Queue a request, or raise to refuse it."""

    @abc.abstractmethod
    def take(self, instance: int, now: int) -> list[Request]:
        """The next batch for an instance that is free now. Empty means wait."""

    @abc.abstractmethod
    def cancel(self, request: Request) -> None:
        """Drop the request if it waits."""

    @abc.abstractmethod
    def drop_all(self, error: Error) -> None: ...

    def waiting(self) -> Iterable[Request]:
        """The requests that wait, apart from the steps of its own sequences."""
        return ()

    def expire(self, now: int) -> None:  # noqa: B027 - optional
        """Act on timeouts. Called before `take`, and at `wake_at` even if every instance is busy."""

    def stop_delaying(self) -> None:  # noqa: B027 - optional
        """Stop waiting for batches to grow: the model is going away."""

    def add_instance(self, instance: int, now: int) -> None:  # noqa: B027 - optional
        """Another instance, under a number never used before, is ready for work."""

    def retire_instance(self, instance: int) -> None:  # noqa: B027 - optional
        """An instance is to be removed. Keep asking `take` for it only while `needs` says so."""

    def needs(self, instance: int) -> bool:
        """Whether there is work, now or to come, that only this instance can do."""
        return False

    def instance_of(self, request: Request) -> int | None:
        """The only instance that can take a waiting request, if there is one."""
        return None

    def instance_down(self, instance: int, error: Error) -> None:  # noqa: B027 - optional
        """An instance has died, and has lost whatever it remembered. It takes no batch until `instance_up`."""

    def instance_up(self, instance: int, now: int) -> None:  # noqa: B027 - optional
        """An instance has started or restarted."""

    @property
    def open_sequences(self) -> int:
        """A model that is being unloaded stays until this is 0."""
        return 0

    def holds_sequence(self, sequence_id: int | str) -> bool:
        """Whether that sequence is open here. Its later steps then come here, even after a reload."""
        return False

    def reschedule(self, request: Request, now: int) -> None:  # noqa: B027 - optional
        """Queue a running request again, as the next step of an iterative sequence."""

    def warm_up_inputs(self) -> dict[str, Array]:
        """The inputs that it adds to each request, such as a sequence's controls, for warm-up to add too."""
        return {}

    def wake_at(self) -> int | None:
        """When a timeout or a queue delay next runs out."""
        return None

    def released(self, instance: int, batch: list[Request], now: int) -> None:  # noqa: B027 - optional
        """The instance has returned from this batch."""

    def responded(self, request: Request, response: Response, now: int) -> None:  # noqa: B027 - optional
        """A dispatched request has a response, which may still be changed here."""
